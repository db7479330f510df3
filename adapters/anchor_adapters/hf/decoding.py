"""Continuing a batch with a `transformers` model's KV cache, whatever its generation config says."""

import inspect
from typing import TYPE_CHECKING

from jaxtyping import Float, Int
from torch import Tensor

from anchor_adapters.frame import Mask
from anchor_adapters.passes import Arguments

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class CachedDecoder:
    """A `Decoder` that runs only the columns that it has not seen."""

    def __init__(self, model: "PreTrainedModel") -> None:
        self.model = model
        self.accepted = inspect.signature(type(model).forward).parameters
        self.past: object = None
        self.seen = 0

    def __call__(self, tokens: Int[Tensor, "line column"], real: Mask) -> Float[Tensor, "line d_vocab"]:
        positions = (real.cumsum(1) - 1).clamp_min(0)
        optional: Arguments = {"position_ids": positions[:, self.seen :], "logits_to_keep": 1}
        output = self.model(
            input_ids=tokens[:, self.seen :],
            attention_mask=real.long(),
            past_key_values=self.past,
            use_cache=True,
            return_dict=True,
            **{name: value for name, value in optional.items() if name in self.accepted},
        )
        self.past, self.seen = output.past_key_values, tokens.shape[1]
        return output.logits[:, -1]
