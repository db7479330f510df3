"""Continuing a batch with a `transformers` model: by its own `generate`, or bare with its KV cache."""

import inspect

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
lazy from transformers import PreTrainedModel

from anchor_adapters.decoding import Choose, NewTokens, NextLogits
from anchor_adapters.frame import Frame, Mask
from anchor_adapters.passes import Arguments


def generated(model: nn.Module, prompts: Frame, steps: int, choose: Choose) -> NewTokens:
    """By the model's own greedy search, so that its generation config's penalties and bans hold."""

    def force_choice(_: Tensor, logits: NextLogits) -> NextLogits:
        return logits.scatter(1, choose(logits).to(logits.device)[:, None], torch.finfo(logits.dtype).max)

    tokens = model.generate(  # type: ignore[operator]
        input_ids=prompts.ids,
        attention_mask=prompts.real.long(),
        max_new_tokens=steps,
        logits_processor=[force_choice],
        pad_token_id=prompts.tokenization.pad or 0,
        do_sample=False,
        num_beams=1,
        num_return_sequences=1,
        return_dict_in_generate=False,
    )
    return tokens[:, prompts.real.shape[1] :]


def end_tokens_of(model: PreTrainedModel) -> list[int]:
    """The ids at which its `generate` stops."""
    return listed_ids(getattr(model.generation_config, "eos_token_id", None))


def listed_ids(setting: object) -> list[int]:
    """The ids of a setting such as `eos_token_id`, which may be one, several or None."""
    return [] if setting is None else torch.as_tensor(setting).flatten().tolist()


def position_ids(real: Mask) -> Int[Tensor, "line column"]:
    """Positions that don't count pads, as transformers' `generate` makes them."""
    return (real.cumsum(1) - 1).clamp_min(0)


class CachedDecoder:
    """A `Decoder` that runs only the columns that it has not seen, whatever the generation config says."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model
        self.accepted = inspect.signature(type(model).forward).parameters
        self.past: object = None
        self.seen = 0

    def __call__(self, tokens: Int[Tensor, "line column"], real: Mask) -> Float[Tensor, "line d_vocab"]:
        optional: Arguments = {"position_ids": position_ids(real)[:, self.seen :], "logits_to_keep": 1}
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
