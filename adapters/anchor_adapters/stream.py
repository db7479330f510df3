"""A model's residual stream, described the same way for the nGPT, a bridge and a HookedTransformer."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Bool, Int
from torch import Tensor, nn
from transformer_lens.hook_points import HookPoint

from anchor_adapters.errors import AnchorHooksError, brief, is_whole
from anchor_adapters.frame import Frame, LineLayout
from anchor_adapters.inputs import encode_lines, is_text, token_batch, token_ids, trailing_run

Model = Any
"""The nGPT, a TransformerBridge or a HookedTransformer. They share no base class."""


def is_bridge(model: Model) -> bool:
    return hasattr(model, "original_model")


def slice_name(index: int) -> str:
    """Slice 0 is the embedding, and slice k is the stream after block k."""
    return f"blocks.{index - 1}.hook_resid_post" if index else "blocks.0.hook_resid_pre"


@dataclass(frozen=True, eq=False)
class Stream:
    model: Model

    def __post_init__(self) -> None:
        if hasattr(self.model, "decoder_blocks"):
            raise AnchorHooksError("This model has an encoder and a decoder, and edits need a single stream.")
        if not all(hasattr(self.model, name) for name in ("cfg", "blocks", "run_with_hooks")):
            raise AnchorHooksError(
                f"Expected a TransformerLens model with one stack of blocks, not a {type(self.model).__name__}. "
                "Load an nGPT with ah.load, or a language model with TransformerBridge.boot_transformers."
            )

    @property
    def width(self) -> int:
        return int(self.model.cfg.d_model)

    @property
    def slices(self) -> range:
        return range(self.model.cfg.n_layers + 1)

    @property
    def on_sphere(self) -> bool:
        return getattr(self.model.cfg, "stream_on_sphere", False)

    @property
    def can_skip_blocks(self) -> bool:
        """Whether later blocks need nothing from earlier ones but the stream. Gemma 4's read their keys and values."""
        config = self.model.original_model.config.get_text_config() if is_bridge(self.model) else None
        return not getattr(config, "num_kv_shared_layers", 0)

    @property
    def layout(self) -> LineLayout | None:
        return self.model.tokenizer.layout if self.on_sphere else None

    @property
    def device(self) -> torch.device:
        return self.model.W_E.device

    def special_token(self, kind: str) -> int | None:
        return getattr(self.model.tokenizer, f"{kind}_token_id", None)

    def slice_index(self, index: int) -> int:
        if not is_whole(index) or not -len(self.slices) <= index < len(self.slices):
            raise AnchorHooksError(f"Slice {brief(index)} doesn't exist: this model has slices 0 to {self.slices[-1]}.")
        return self.slices[index]

    def point(self, index: int) -> HookPoint:
        _, layer, name = self.point_name(index).split(".")
        return getattr(self.model.blocks[int(layer)], name)

    def point_name(self, index: int) -> str:
        if is_bridge(self.model):
            return f"blocks.{index - 1}.hook_out" if index else "blocks.0.hook_in"
        return slice_name(index)

    def token_ids(self, name: str, tokens: Any) -> Int[Tensor, "..."]:
        """Ids, from ids or from the text of single tokens."""
        if is_text(tokens):
            tokens = self._single_token(tokens) if isinstance(tokens, str) else list(map(self._single_token, tokens))
        return token_ids(name, tokens, self.model.cfg.d_vocab)

    def tokenize(self, inputs: Any, attention_mask: Any = None) -> Frame:
        """Text or ids as one batch. Lines of different lengths are padded on the right."""
        if was_text := is_text(inputs):
            inputs = encode_lines(inputs, self.encode)
        pad = self.special_token("pad") or 0
        tokens, real = token_batch(inputs, self.model.cfg.d_vocab, pad, attention_mask=attention_mask)
        if attention_mask is None and not was_text and real.all():
            real = self.unpadded_part(tokens)
        frame = Frame(real.to(self.device), tokens.to(self.device))
        if not frame.lengths.all():
            raise AnchorHooksError(
                f"Line {int(frame.lengths.argmin())} has no real token: attention_mask hides them all."
            )
        if (longest := int(frame.lengths.max())) > self.model.cfg.n_ctx:
            raise AnchorHooksError(
                f"A line has {longest} tokens, and this model takes {self.model.cfg.n_ctx}. Split it."
            )
        return frame

    def unpadded_part(self, tokens: Int[Tensor, "line column"]) -> Bool[Tensor, "line column"]:
        """The real tokens of ids that come without a mask, as from a language model's `to_tokens`.

        Pads are runs of the pad token at a line's ends, short of a BOS token that is the same token. The nGPT attends
        to leading pads, as it did in training, so for it those are real.
        """
        pad = self.special_token("pad")
        if pad is None:
            return torch.ones_like(tokens, dtype=torch.bool)
        leading, trailing = (tokens == pad).cummin(1).values, trailing_run(tokens == pad)
        if self.on_sphere:
            return ~trailing | trailing.all(1, keepdim=True)
        if pad == self.special_token("bos") and (self.model.cfg.default_prepend_bos or leading[:, 0].all()):
            leading = leading & leading.roll(-1, 1)
        if (trailing.sum(1) == 1).all():  # no line is short, so these are end-of-text tokens
            trailing = torch.zeros_like(trailing)
        real = ~(leading | trailing)
        return real | ~real.any(1, keepdim=True)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Turn dropout off for a while."""
        if not self.model.training:
            yield
            return
        frozen = [module for module in self.modules() if not module.training]
        self.model.eval()
        try:
            yield
        finally:
            self.model.train()
            for module in frozen:
                module.training = False

    def modules(self) -> list[nn.Module]:
        """A bridge's own `modules` leaves out some of the model that it wraps."""
        return [*self.model.modules(), *(self.model.original_model.modules() if is_bridge(self.model) else ())]

    def encode(self, text: str, **options: Any) -> list[int]:
        if self.model.tokenizer is None:
            raise AnchorHooksError("This model has no tokenizer, so give it token ids instead of text.")
        if self.on_sphere:
            return self.model.tokenizer.encode(text)
        return self.model.to_tokens(str(text), truncate=False, **options)[0].tolist()

    def _single_token(self, text: str) -> int:
        ids = self.encode(text, prepend_bos=False)
        if len(ids) != 1:
            raise AnchorHooksError(f"{brief(text)} is {len(ids)} tokens for this model, not one.")
        return ids[0]
