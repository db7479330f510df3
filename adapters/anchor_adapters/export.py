"""A bridge as a folder that plain `transformers` loads."""

import copy
import os
import shutil
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from torch import Tensor, nn

from anchor_adapters.errors import AnchorHooksError
from anchor_adapters.files import PathLike, local_path, staging_path
from anchor_adapters.runners import has_hooks
from anchor_adapters.stream import Model, Stream, is_bridge


def sample_tokens(model: Model) -> Tensor:
    """A fixed input, for checking that two models agree."""
    shape, generator = (2, min(12, model.cfg.n_ctx)), torch.Generator().manual_seed(0)
    return torch.randint(model.cfg.d_vocab, shape, generator=generator).to(Stream(model).device)


def logits_agree(found: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    error = (found.float() - expected.float()).norm() / expected.float().norm()
    return bool(error <= max(1e-4, 8 * torch.finfo(dtype).eps))


@torch.no_grad()
def export(model: Model, folder: PathLike) -> None:
    """Write a TransformerBridge, with its tokenizer, to a new folder, having checked that it gives the same logits."""
    if not is_bridge(model):
        raise AnchorHooksError(
            "Only a TransformerBridge has a transformers model to export. An nGPT saves with model.save; in place of "
            "a HookedTransformer, ablate TransformerBridge.boot_transformers(name)."
        )
    if has_hooks(Stream(model)):
        raise AnchorHooksError("Export a model without hooks on it: a folder holds only weights.")
    target = local_path(folder)
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise AnchorHooksError(f"{target} already exists, and is left as it is. Export to a new folder.")
    plain, tokens = _plain_model(model), sample_tokens(model)
    with Stream(model).evaluating():
        expected = model(tokens).cpu()
    if not logits_agree(plain(tokens.cpu()).logits, expected, model.W_E.dtype):
        mend = "Export a bridge without compatibility mode." if model.compatibility_mode else "It can't be exported."
        raise AnchorHooksError(f"With this bridge's weights, {type(plain).__name__} gives other logits. {mend}")
    tokenizer = model.tokenizer and _as_published(model.tokenizer)
    staged = staging_path(target)
    try:
        plain.save_pretrained(staged)
        if tokenizer is not None:
            tokenizer.save_pretrained(staged)
        os.replace(staged, target)
    except (OSError, SafetensorError) as error:
        raise AnchorHooksError(f"Can't write {target}: {error}") from error
    finally:
        shutil.rmtree(staged, ignore_errors=True)


def _as_published(tokenizer: Any) -> Any:
    """A bridge's tokenizer without the BOS and pad tokens that TransformerLens set, but with the user's changes."""
    try:
        published = transformers.AutoTokenizer.from_pretrained(tokenizer.name_or_path)
    except (OSError, ValueError) as error:
        raise AnchorHooksError(
            f"TransformerLens changes a tokenizer, and the original can't be loaded: {error}"
        ) from error
    added = sorted(tokenizer.added_tokens_decoder.items())
    published.add_tokens([token for index, token in added if index >= len(published)])
    published.chat_template = tokenizer.chat_template
    return published


def _plain_model(bridge: Model) -> Any:
    wrapped = bridge.original_model
    config = copy.deepcopy(wrapped.config)
    config.tie_word_embeddings, config.output_attentions = False, False
    with torch.random.fork_rng(devices=[]):
        plain = type(wrapped)._from_config(config, dtype=bridge.W_E.dtype).eval()
    if wrapped.can_generate():
        plain.generation_config = copy.deepcopy(wrapped.generation_config)
    weights = {name.replace("._original_component", ""): each for name, each in wrapped.state_dict().items()}
    for name, target in plain.state_dict().items():
        source = _fused(name, weights, plain, bridge.cfg.n_heads) if _is_fused(name) else weights.get(name)
        if source is None or source.shape != target.shape:
            raise AnchorHooksError(f"This bridge has no counterpart of {type(plain).__name__}'s {name} to export.")
        target.copy_(source)
    head, bias = plain.get_output_embeddings(), bridge.unembed.original_component.bias
    norm = plain.get_submodule(bridge.ln_final.name) if hasattr(bridge, "ln_final") else None
    if head.bias is None and bias is not None and bias.any() and isinstance(norm, nn.LayerNorm):
        _absorb_bias(head, norm, bias.cpu())
    return plain


def _is_fused(name: str) -> bool:
    return name.split(".")[-2] in ("c_attn", "query_key_value", "qkv_proj")


def _fused(name: str, weights: dict[str, Tensor], plain: Any, heads: int) -> Tensor | None:
    """A bridge runs q, k and v as three layers, and leaves the fused original to go stale."""
    attention, layer, kind = name.rsplit(".", 2)
    if f"{attention}.q.{kind}" not in weights:
        return weights.get(name)
    parts = [weights[f"{attention}.{part}.{kind}"] for part in "qkv"]
    if layer == "query_key_value" and parts[0].shape == parts[1].shape:
        return torch.stack([part.unflatten(0, (heads, -1)) for part in parts], dim=1).flatten(0, 2)
    joined = torch.cat(parts)
    return (
        joined.T
        if kind == "weight" and not isinstance(plain.get_submodule(f"{attention}.{layer}"), nn.Linear)
        else joined
    )


def _absorb_bias(head: Any, norm: nn.LayerNorm, bias: Tensor) -> None:
    """Give a head with no bias the effect of one, along the all-ones direction that normalization leaves free."""
    bias = bias.double() + head.weight.double() @ norm.bias.double()
    weight = head.weight.double() * norm.weight
    head.weight.copy_(weight + (bias - weight.sum(1))[:, None] / weight.shape[1])
    norm.weight.fill_(1)
    norm.bias.fill_(1)
