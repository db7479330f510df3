"""Following the calls of a `transformers` model."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Protocol, cast

import torch
from torch import nn

from anchor_adapters.errors import AnchorHooksError
from anchor_adapters.frame import Frame
from anchor_adapters.hf.decoding import listed_ids
from anchor_adapters.passes import Arguments, Generation, Method, Watcher, frame_held_by

_DRAFTING = ("assistant_model", "prompt_lookup_num_tokens", "assistant_early_exit")


class _Past(Protocol):
    def get_seq_length(self) -> int: ...

    def has_previous_state(self) -> bool: ...


class TransformersWatcher(Watcher):
    """Follows a language model, and its decoder where that is called alone for its hidden states."""

    def methods(self) -> list[tuple[nn.Module, str, Method]]:
        decoder = getattr(self.model, "base_model", self.model)
        return super().methods() + [(decoder, "forward", self.forward)] * (decoder is not self.model)

    def past_among(self, values: Mapping[str, object]) -> _Past | None:
        """Found by kind, since its name depends on the architecture and the version."""
        return next((cast(_Past, value) for value in values.values() if hasattr(value, "get_seq_length")), None)

    def frame_of_call(self, arguments: Arguments) -> tuple[Frame, bool]:
        if self.model.training and torch.is_grad_enabled() and any(map(_is_checkpointed, self.model.modules())):
            raise AnchorHooksError(
                "Gradient checkpointing runs blocks again during the backward pass, where edits and recordings can't "
                "follow. Turn it off."
            )
        tokens, past = arguments.get("input_ids"), self.past_among(arguments)
        new = arguments.get("inputs_embeds") if tokens is None else tokens
        if not isinstance(new, torch.Tensor) or new.ndim < 2:
            raise AnchorHooksError("The model needs input_ids [line, position]. For a tokenizer's output, use **.")
        start = self._columns_in(past)
        frame = self.continued(tokens, new, self.mask_of_call(arguments), start or 0)
        if start is None:
            frame = replace(frame, blind_spot="its recurrent state was not filled in our sight, and has no length")
        return frame, past is not None or bool(arguments.get("use_cache"))

    def mask_of_call(self, arguments: Arguments) -> object:
        """The attention mask of a call of `forward`, if it has one."""
        return arguments.get("attention_mask")

    def generation_of_call(self, arguments: Arguments) -> Generation:
        generation = super().generation_of_call(arguments)
        if "input" in arguments:  # a bridge's own loop, which reads no generation config
            return generation
        configs = arguments.get("generation_config"), getattr(self.model, "generation_config", None)

        def setting(name: str) -> object:
            values = [arguments.get(name), *(getattr(config, name, None) for config in configs)]
            return next((value for value in values if value is not None), None)

        fillers = listed_ids(setting("eos_token_id")) + listed_ids(setting("pad_token_id"))
        is_guided = setting("guidance_scale") not in (None, 1)
        return replace(
            generation,
            is_beam_search=setting("num_beams") not in (None, 1),
            has_drafts=any(setting(name) is not None for name in _DRAFTING),
            blind_spot="guidance_scale runs a second sequence between its steps" if is_guided else None,
            fillers=tuple(fillers),
        )

    def _columns_in(self, past: _Past | None) -> int | None:
        if past is None:
            return 0
        try:
            return int(past.get_seq_length())
        except ValueError:  # a model with no attention, such as Mamba, so we count for it
            if not past.has_previous_state():
                return 0
            held = frame_held_by(past)
            return None if held is None or held.blind_spot else held.real.shape[1]


def _is_checkpointed(module: nn.Module) -> bool:
    return bool(vars(module).get("gradient_checkpointing"))
