"""Reading the stream, and the tokens behind it, out of any ActivationCache."""

from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from transformer_lens import ActivationCache

from anchor_adapters.cache import arriving_name
from anchor_adapters.errors import AnchorHooksError
from anchor_adapters.frame import Frame
from anchor_adapters.inputs import real_tokens
from anchor_adapters.stream import Stream, slice_name

BySlice = dict[int, Float[Tensor, "line column d_model"]]


class CacheReader:
    """`leaving` has each cached slice, and `arriving` the states that reached those that a hook changed."""

    def __init__(self, cache: Any, attention_mask: Any = None) -> None:
        if not isinstance(cache, ActivationCache):
            raise AnchorHooksError(
                f"Expected an ActivationCache, not a {type(cache).__name__}. run_with_cache returns (logits, cache)."
            )
        self.cache, self.stream = cache, Stream(cache.model)
        self.knows_arrivals = hasattr(cache, "frame")
        self.leaving: BySlice = {}
        self.arriving: BySlice = {}
        for index in self.stream.slices:
            names = slice_name(index), self.stream.point_name(index), f"blocks.{index}.hook_resid_pre"
            if (leaving := self.entry(*names)) is not None:
                self.leaving[index] = leaving
                if (arriving := self.entry(arriving_name(index))) is not None:
                    self.arriving[index] = arriving
        if not self.leaving:
            raise AnchorHooksError(
                "This cache holds no residual stream. Let names_filter keep the hook_resid_* points."
            )
        self.frame = self._frame(next(iter(self.leaving.values())), attention_mask)

    def entry(self, *names: str) -> Tensor | None:
        found = next((self.cache.cache_dict[name] for name in names if name in self.cache.cache_dict), None)
        return found if found is None or self.cache.has_batch_dim else found[None]

    def _frame(self, states: Tensor, attention_mask: Any) -> Frame:
        frame = getattr(self.cache, "frame", None)
        tokens = self.entry("embed.hook_in") if frame is None else frame.tokens
        known = tokens if frame is None else frame.real
        if states.ndim != 3 or (known is not None and known.shape != states.shape[:2]):
            raise AnchorHooksError(
                "This cache holds only some positions of its input. Make it without pos_slice or past_kv_cache; "
                "for generation, use ah.record."
            )
        if attention_mask is not None:
            return Frame(real_tokens(attention_mask, states.shape[:2]).to(states.device), tokens)
        return frame or Frame(self._unpadded_part(tokens, states), tokens)

    def _unpadded_part(self, tokens: Tensor | None, states: Tensor) -> Bool[Tensor, "line column"]:
        pad, embedded = self.stream.special_token("pad"), self.entry("hook_embed")
        if tokens is None and embedded is not None and pad is not None:  # all that matters is which tokens are pads
            tokens = torch.where((embedded == self.stream.model.W_E[pad].to(embedded)).all(-1), pad, -1)
        return Frame.unpadded(states).real if tokens is None else self.stream.unpadded_part(tokens)

    def check_same_input(self, other: "CacheReader") -> None:
        ours, theirs = self.frame, other.frame
        if ours.real.shape != theirs.real.shape:
            shapes = f"{list(ours.real.shape)} and {list(theirs.real.shape)}"
            raise AnchorHooksError(
                f"The caches are of different inputs, shaped {shapes}. Run the same tokens for both."
            )
        if ours.tokens is not None and theirs.tokens is not None:
            same = torch.equal(ours.tokens[ours.real].cpu(), theirs.tokens[theirs.real].cpu())
        else:
            same = self._embeds_alike(other)
        if not same or not torch.equal(ours.real.cpu(), theirs.real.cpu()):
            raise AnchorHooksError("The caches are of different inputs. Run the same tokens and mask for both.")

    def _embeds_alike(self, other: "CacheReader") -> bool:
        ours, theirs = (reader.arriving.get(0, reader.leaving.get(0)) for reader in (self, other))
        if ours is None or theirs is None or self.stream.model is not other.stream.model:
            raise AnchorHooksError("Can't tell whether these caches share an input. Make both with ah.run_with_cache.")
        return torch.allclose(ours[self.frame.real], theirs[self.frame.real].to(ours), atol=1e-5)
