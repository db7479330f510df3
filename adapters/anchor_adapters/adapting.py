"""From any model to its adapter."""

from torch import nn
lazy from transformers import PreTrainedTokenizerBase

from anchor_adapters.base import Adapter, Model
from anchor_adapters.errors import AnchorHooksError
from anchor_adapters.hf.adapter import TransformersAdapter
from anchor_adapters.lens.bridge import BridgeAdapter
from anchor_adapters.lens.hooked import HookedTransformerAdapter
from anchor_adapters.ngpt.adapter import NGPTAdapter
from anchor_adapters.ngpt.network import Network


def adapt(model: Model, tokenizer: PreTrainedTokenizerBase | None = None) -> Adapter:
    """Pair a model with its tokenizer, so that every call takes text and chats. The model is not changed.

    Every call also takes the bare model. A `transformers` model then takes ids or a tokenizer's output.

        model = ah.adapt(AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name))
        with edit.applied(model):
            replies = model.generate(chats, max_new_tokens=40)

    A plain model's parts are found by TransformerLens's list of architectures. One that isn't listed has its stream,
    and no points inside its blocks. An adapted model's `generate` takes text or chats, and returns the new texts.

    Args:
        model: A `transformers` causal language model, with or without PEFT; a TransformerLens model; or the nGPT.
        tokenizer: The tokenizer of a `transformers` model. The others have their own.

    Returns:
        An `Adapter`, with the model as `.model`.
    """
    if isinstance(model, TransformersAdapter):
        model.refresh()
        model = model if tokenizer is None else model.model
    while hasattr(model, "_orig_mod"):  # what torch.compile returns
        model = model._orig_mod  # type: ignore[assignment]
    adapter = _with_its_own_tokenizer(model)
    if adapter is None:
        return TransformersAdapter(model, tokenizer)  # type: ignore[arg-type]
    if tokenizer is not None and tokenizer is not getattr(adapter.model, "tokenizer", None):
        raise AnchorHooksError(f"{adapter.name} has its own tokenizer. Leave the other out.")
    return adapter


def _with_its_own_tokenizer(model: object) -> Adapter | None:
    """The adapter of any model but one from `transformers`."""
    if isinstance(model, Adapter):
        return model
    if isinstance(model, Network):
        return NGPTAdapter(model)
    if isinstance(model, nn.Module):
        if hasattr(model, "decoder_blocks") or getattr(getattr(model, "config", None), "is_encoder_decoder", False):
            raise AnchorHooksError("This model has an encoder and a decoder, and edits need a single stream.")
        if all(hasattr(model, name) for name in ("cfg", "blocks", "run_with_hooks")):
            return BridgeAdapter(model) if hasattr(model, "original_model") else HookedTransformerAdapter(model)
        if hasattr(model, "get_output_embeddings"):
            return None
    raise AnchorHooksError(
        f"Expected a TransformerLens model, a transformers causal language model or an ah.Adapter, not a "
        f"{type(model).__name__}. An nGPT comes from ah.load."
    )
