"""What TransformerLens's two classes of language model share."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol, cast

import torch
from jaxtyping import Bool, Int
from torch import Tensor, nn
from transformer_lens.config import TransformerLensConfig
from transformer_lens.hook_points import HookPoint
from transformer_lens.utilities import get_attention_mask
lazy from transformers import PreTrainedTokenizerBase

from anchor_adapters.attachments import others_hooks
from anchor_adapters.base import Adapter
from anchor_adapters.cache import with_stream_cache
from anchor_adapters.hf.decoding import listed_ids
from anchor_adapters.inputs import is_text
from anchor_adapters.passes import Arguments, Method
from anchor_adapters.tokenization import PretrainedTokenization, Tokenization


class LensModel(Protocol):
    """The surface of a TransformerLens language model, whose classes share no base that says so."""

    cfg: TransformerLensConfig
    tokenizer: PreTrainedTokenizerBase | None
    W_E: Tensor
    embed: nn.Module
    blocks: nn.ModuleList
    unembed: nn.Module
    to_tokens: Callable[..., Tensor]


class LensTokenization(PretrainedTokenization):
    """Text and bare ids as TransformerLens reads them."""

    def __init__(self, model: LensModel) -> None:
        assert model.tokenizer is not None
        super().__init__(model.tokenizer, model.cfg.d_vocab)
        self.model = model

    def encode_with_specials(self, text: str) -> list[int]:
        return self.model.to_tokens(text, truncate=False)[0].tolist()

    def real_tokens(self, tokens: Int[Tensor, "line column"]) -> Bool[Tensor, "line column"] | None:
        """Runs of the pad token at either end of a line are pads, short of a BOS token, as in `get_attention_mask`."""
        if self.pad is None:
            return super().real_tokens(tokens)
        may_have_bos = self.model.cfg.default_prepend_bos or self.tokenizer.padding_side == "right"
        left, right = (
            get_attention_mask(self.tokenizer, tokens, may_have_bos, side).bool() for side in ("left", "right")
        )
        if self.pad == self.eos and not right[:, -1].any():
            return None  # no line is the longest, so these may all be ends of text
        real = left & right
        return real | ~real.any(1, keepdim=True)


class LensAdapter(Adapter):
    """A TransformerLens language model."""

    can_pad_left = True

    def __init__(self, model: nn.Module) -> None:
        self.lens = lens = cast(LensModel, model)
        super().__init__(
            model,
            embedding=lens.embed,
            blocks=lens.blocks,
            head=lens.unembed,
            tokenization=Tokenization(lens.cfg.d_vocab) if lens.tokenizer is None else LensTokenization(lens),
            name=getattr(lens.cfg, "model_name", None),
            width=lens.cfg.d_model,
            n_heads=lens.cfg.n_heads,
            n_ctx=lens.cfg.n_ctx,
        )

    @property
    def W_E(self) -> Tensor:
        return self.lens.W_E

    @property
    def end_tokens(self) -> Sequence[int]:
        """A chat model's config may list more than its tokenizer does."""
        return listed_ids(getattr(self.lens.cfg, "eos_token_id", None)) or super().end_tokens

    def has_others_hooks(self) -> bool:
        """Only hook points count, and not the hooks that wire up some bridges, such as OPT's."""
        points = (module for module in self.model.modules() if isinstance(module, HookPoint))
        return any(len(others_hooks(point)) > sum(map(_is_wiring, point.fwd_hooks)) for point in points)

    def stream_cache_method(self) -> tuple[nn.Module, str, Method]:
        """A stand-in for `run_with_cache`, so that a cache that is made under an edit knows of it."""
        return self.model, "run_with_cache", partial(with_stream_cache, self)

    def mask_of_input(self, arguments: Arguments) -> Tensor | None:
        """The mask of a call's text once the model has padded it, or the one that `padding_side` declares for ids."""
        lines, side = arguments["input"], arguments.get("padding_side")
        if isinstance(lines, Tensor) and side and not lines.is_floating_point():
            return self.mask_on_side(torch.atleast_2d(lines), arguments)
        if not is_text(lines):
            return None
        texts = [lines] if isinstance(lines, str) else lines
        lengths = torch.tensor([self.lens.to_tokens(text, arguments.get("prepend_bos")).shape[1] for text in texts])
        real = torch.arange(int(lengths.max())) < lengths[:, None]
        return real.flip(1) if (side or getattr(self.lens.tokenizer, "padding_side", None)) == "left" else real

    def mask_on_side(self, tokens: Tensor, arguments: Arguments) -> Tensor:
        """The mask that TransformerLens makes for itself, once it knows the side."""
        if self.lens.tokenizer is None:
            return torch.ones_like(tokens)
        prepends = arguments.get("prepend_bos")
        prepends = self.lens.cfg.default_prepend_bos if prepends is None else prepends
        return get_attention_mask(self.lens.tokenizer, tokens, prepends, arguments.get("padding_side"))

    def copied_model(self) -> nn.Module:
        """A deep copy of the model."""
        # TransformerLens 3 keeps views of weights as attributes, which deepcopy refuses while they are part of a graph.
        tensors = [value for module in self.modules() for value in vars(module).values() if isinstance(value, Tensor)]
        memo: dict[int, Any] = {id(view): view.detach().clone() for view in tensors if not view.is_leaf}
        return copy.deepcopy(self.model, memo)


def _is_wiring(handle: object) -> bool:
    library = getattr(getattr(handle, "user_hook", None), "__module__", "")
    return getattr(handle, "is_permanent", False) and library.startswith("transformer_lens.model_bridge")
