"""A bridge's weights and tokenizer, as plain `transformers` has them."""

import copy
from typing import cast

import einops
import torch
import transformers
from torch import Tensor, nn
lazy from transformers import PreTrainedModel, PreTrainedTokenizerBase

from anchor_adapters.errors import AnchorHooksError

_FUSED_LAYERS = ("c_attn", "query_key_value", "qkv_proj")


@torch.no_grad()
def plain_model(bridge: nn.Module, wrapped: PreTrainedModel, heads: int) -> PreTrainedModel:
    """A new model of the class that `bridge` has `wrapped`, with the weights that the bridge runs."""
    config = copy.deepcopy(wrapped.config)
    config.tie_word_embeddings, config.output_attentions = False, False
    with torch.random.fork_rng(devices=[]):
        plain = type(wrapped)._from_config(config, dtype=cast(Tensor, bridge.W_E).dtype).eval()
    if wrapped.can_generate():
        plain.generation_config = copy.deepcopy(wrapped.generation_config)
    weights = {name.replace("._original_component", ""): each for name, each in wrapped.state_dict().items()}
    for name, target in plain.state_dict().items():
        is_fused = name.split(".")[-2] in _FUSED_LAYERS
        source = _fused(name, weights, plain, heads) if is_fused else weights.get(name)
        if source is None or source.shape != target.shape:
            raise AnchorHooksError(f"This bridge has no counterpart of {type(plain).__name__}'s {name} to export.")
        target.copy_(source)
    head, bias = plain.get_output_embeddings(), cast(nn.Linear, bridge.get_submodule("unembed").original_component).bias
    norm = plain.get_submodule(bridge.get_submodule("ln_final").name) if hasattr(bridge, "ln_final") else None
    if head.bias is None and bias is not None and bias.any() and isinstance(norm, nn.LayerNorm):
        _absorb_bias(head, norm, bias.cpu())
    return plain


def published_tokenizer(tokenizer: PreTrainedTokenizerBase) -> PreTrainedTokenizerBase:
    """A bridge's tokenizer without the BOS and pad tokens that TransformerLens set, but with the user's changes."""
    try:
        published = transformers.AutoTokenizer.from_pretrained(tokenizer.name_or_path)
    except (OSError, ValueError) as error:
        raise AnchorHooksError(
            f"TransformerLens changes a tokenizer, and the original can't be loaded ({error}). Pass tokenizer=."
        ) from error
    added = sorted(tokenizer.added_tokens_decoder.items())
    published.add_tokens([token for index, token in added if index >= len(published)])
    published.chat_template = tokenizer.chat_template
    return published


def _fused(name: str, weights: dict[str, Tensor], plain: nn.Module, heads: int) -> Tensor | None:
    """A bridge runs q, k and v as three layers, and leaves the fused original to go stale."""
    attention, layer, kind = name.rsplit(".", 2)
    if f"{attention}.q.{kind}" not in weights:
        return weights.get(name)
    parts = [weights[f"{attention}.{part}.{kind}"] for part in "qkv"]
    if layer == "query_key_value" and parts[0].shape == parts[1].shape:
        return einops.rearrange(parts, "part (head d_head) ... -> (head part d_head) ...", head=heads)
    is_transposed = kind == "weight" and not isinstance(plain.get_submodule(f"{attention}.{layer}"), nn.Linear)
    return torch.cat(parts).T if is_transposed else torch.cat(parts)


def _absorb_bias(head: nn.Linear, norm: nn.LayerNorm, bias: Tensor) -> None:
    """Give a head with no bias the effect of one, along the all-ones direction that normalization leaves free."""
    bias = bias.double() + head.weight.double() @ norm.bias.double()
    weight = head.weight.double() * norm.weight
    head.weight.copy_(weight + (bias - weight.sum(1))[:, None] / weight.shape[1])
    norm.weight.fill_(1)
    norm.bias.fill_(1)
