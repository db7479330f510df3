"""Following the user's own calls of a model, to state the frame of each forward pass."""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from anchor_adapters.frame import Frame
from anchor_adapters.inputs import is_text
from anchor_adapters.tokenization import Tokenization

Method = Callable[..., Any]
Arguments = dict[str, Any]
"""A call's arguments by name, which can be anything."""


@dataclass(frozen=True)
class Generation:
    """What a running `generate` call has said."""

    new_tokens: float
    prompts: int | None
    prompt_columns: int | None
    is_text: bool
    is_beam_search: bool = False
    fillers: tuple[int, ...] = ()


class Watcher:
    """Follows a model whose `forward` takes ids first, and maybe an `attention_mask`. Subclass it for a KV cache.

    Args:
        model: The module whose calls to follow.
        tokenization: How that model reads text.
    """

    def __init__(self, model: nn.Module, tokenization: Tokenization) -> None:
        self.model, self.tokenization = model, tokenization
        self.listener: Callable[[Frame | None], None] = lambda frame: None
        """Told the frame before each pass, and None after it."""
        self.last: Frame | None = None
        self.generation: Generation | None = None
        self.is_in_pass = False

    def methods(self) -> list[tuple[nn.Module, str, Method]]:
        """The methods to follow, each with a stand-in that gets the method and then its arguments.

        Hooks won't do: TransformerLens calls `forward` directly, and `generate` has none.
        """
        stand_ins = {"forward": self.forward, "generate": self.generate, "generate_stream": self.generate_stream}
        return [(self.model, name, each) for name, each in stand_ins.items() if hasattr(type(self.model), name)]

    def frame_of_call(self, arguments: Arguments) -> tuple[Frame, bool]:
        """The frame of a call of `forward`, and whether that call keeps a cache for later ones."""
        tokens = torch.atleast_2d(next(iter(arguments.values())))
        return self.continued(tokens, tokens, arguments.get("attention_mask"), 0), False

    def first_layer_of_call(self, arguments: Arguments) -> int:
        """The layer at which a call of `forward` starts."""
        return 0

    def generation_of_call(self, arguments: Arguments) -> Generation:
        """What a call of `generate` says."""
        names = ("input", "inputs", "input_ids", "inputs_embeds")
        prompt = next((arguments[name] for name in names if arguments.get(name) is not None), None)
        count = arguments.get("max_new_tokens")
        if isinstance(prompt, Tensor):
            prompts, columns = torch.atleast_2d(prompt).shape[:2]
        else:
            prompts, columns = len(prompt) if isinstance(prompt, list) and is_text(prompt) else 1, None
        return Generation(
            new_tokens=count if isinstance(count, int) else math.inf,
            prompts=prompts if isinstance(prompt, Tensor) or is_text(prompt) else None,
            prompt_columns=columns,
            is_text=is_text(prompt),
        )

    def forward(self, method: Method, *args: Any, **kwargs: Any) -> object:
        """Run a forward pass between two calls of the listener."""
        if self.is_in_pass:  # an outer module has already stated this one
            return method(*args, **kwargs)
        arguments = named(method, args, kwargs)
        frame, keeps_cache = self.frame_of_call(arguments)
        self.last = self._placed(replace(frame, first_layer=self.first_layer_of_call(arguments)), keeps_cache)
        try:
            self.is_in_pass = True
            self.listener(self.last)
            return method(*args, **kwargs)
        finally:
            self.is_in_pass = False
            self.listener(None)

    def generate(self, method: Method, *args: Any, **kwargs: Any) -> object:
        """Run `generate`, knowing that its passes continue one prompt."""
        with self._generating(named(method, args, kwargs)):
            return method(*args, **kwargs)

    def generate_stream(self, method: Method, *args: Any, **kwargs: Any) -> Iterator[object]:
        """The same, for a generator."""
        with self._generating(named(method, args, kwargs)):
            yield from method(*args, **kwargs)

    def continued(self, tokens: Tensor | None, new: Tensor, mask: object, start: int) -> Frame:
        """The frame of a pass that adds `new` (its ids, or else its states) to `start` cached columns."""
        shape = len(new), start + new.shape[1]
        earlier = self.last if self.last and len(self.last.real) == len(new) else None
        all_tokens = _joined(earlier, tokens, start) if start else tokens
        frame = Frame(
            torch.ones(shape, dtype=torch.bool, device=new.device), all_tokens, self.tokenization, start=start
        )
        if isinstance(mask, Tensor) and mask.shape == shape:
            return replace(frame, real=mask.to(new.device).bool())
        if mask is not None:
            reason = f"its attention mask is not of shape {list(shape)}, as under a static KV cache"
            return replace(frame, blind_spot=f"{reason}. An edit without positions still works")
        if earlier and start and earlier.real.shape[1] == start:  # recurrent models get the mask only once
            return replace(
                frame, real=F.pad(earlier.real, (0, new.shape[1]), value=True), blind_spot=earlier.blind_spot
            )
        return frame if start or tokens is None else self._without_mask(tokens, frame)

    def _without_mask(self, tokens: Tensor, all_real: Frame) -> Frame:
        if self.generation is None:
            return Frame.of_bare_ids(tokens, self.tokenization)
        real = None if self.generation.is_text else self.tokenization.real_tokens(tokens)
        # Generation goes on from a line's last token, so only those before its first real one can be pads.
        return all_real if real is None else replace(all_real, real=real.cummax(1).values)

    def _placed(self, frame: Frame, keeps_cache: bool) -> Frame:
        """The frame, with where its prompt ends and what is still to come."""
        columns, generation = frame.real.shape[1], self.generation
        so_far = self.last.prompt_columns if self.last else None
        if generation is None:
            # In a loop of the user's own, one token on top of a KV cache is generated, and more are further prompt.
            prompt = so_far if so_far and 0 < frame.start == columns - 1 else columns
            return replace(frame, prompt_columns=prompt, to_come=math.inf if keeps_cache else 0)
        prompt = generation.prompt_columns or so_far or columns
        return replace(
            frame,
            prompt_columns=prompt,
            to_come=max(generation.new_tokens - 1 - (columns - prompt), 0),  # the last token is never fed back
            is_generated=True,
            copies=max(len(frame.real) // (generation.prompts or len(frame.real)), 1),
            is_beam_search=generation.is_beam_search,
            fillers=generation.fillers,
        )

    @contextmanager
    def _generating(self, arguments: Arguments) -> Iterator[None]:
        outer = self.generation
        try:
            self.generation, self.last = self.generation_of_call(arguments), None
            yield
        finally:
            self.generation = outer


def named(method: Method, args: tuple[object, ...], kwargs: Mapping[str, object]) -> Arguments:
    """A call's arguments by name, in order."""
    method = inspect.unwrap(method, stop=inspect.ismethod)
    names = _parameter_names(method.__func__)[1:] if inspect.ismethod(method) else _parameter_names.__wrapped__(method)
    return dict(zip(names, args, strict=False)) | dict(kwargs)


@cache
def _parameter_names(function: Method) -> list[str]:
    return list(inspect.signature(function).parameters)


def _joined(earlier: Frame | None, tokens: Tensor | None, start: int) -> Tensor | None:
    if tokens is None or earlier is None or earlier.tokens is None or earlier.tokens.shape[1] < start:
        return None
    return torch.cat([earlier.tokens[:, :start], tokens], dim=1)
