"""Following the user's own calls of a model, to state the frame of each forward pass."""

import inspect
import math
import weakref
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

_frames_by_past: dict[int, Frame] = {}
"""The frame that each live KV cache holds, by its id. It outlasts a scope, as a loop may open one for each step."""


@dataclass(frozen=True)
class Generation:
    """What a running `generate` call has said."""

    new_tokens: float
    prompts: int | None
    prompt: Tensor | None
    """The prompts' ids or states, unless they are text."""
    is_text: bool
    is_beam_search: bool = False
    has_drafts: bool = False
    blind_spot: str | None = None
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
        return self._stand_ins(self.model, self.forward)

    def _stand_ins(self, module: nn.Module, forward: Method) -> list[tuple[nn.Module, str, Method]]:
        by_name = {"forward": forward, "generate": self.generate, "generate_stream": self.generate_stream}
        return [(module, name, each) for name, each in by_name.items() if hasattr(type(module), name)]

    def frame_of_call(self, arguments: Arguments) -> tuple[Frame, bool]:
        """The frame of a call of `forward`, and whether that call keeps a cache for later ones."""
        tokens = torch.atleast_2d(next(iter(arguments.values())))
        return self.continued(tokens, tokens, arguments.get("attention_mask"), 0), False

    def past_among(self, values: Mapping[str, object]) -> object:
        """The KV cache among the `values` that `forward` takes or gives, if there is one."""
        return values.get("past_kv_cache")

    def first_layer_of_call(self, arguments: Arguments) -> int:
        """The layer at which a call of `forward` starts."""
        return 0

    def generation_of_call(self, arguments: Arguments) -> Generation:
        """What a call of `generate` says."""
        names = ("input", "inputs", "input_ids", "inputs_embeds")
        prompt = next((arguments[name] for name in names if arguments.get(name) is not None), None)
        count = arguments.get("max_new_tokens")
        batch = torch.atleast_2d(prompt) if isinstance(prompt, Tensor) else None
        texts = len(prompt) if isinstance(prompt, list) else 1
        return Generation(
            new_tokens=count if isinstance(count, int) else math.inf,
            prompts=len(batch) if batch is not None else texts if is_text(prompt) else None,
            prompt=batch,
            is_text=is_text(prompt),
        )

    def forward(self, method: Method, *args: Any, **kwargs: Any) -> object:
        """Run a forward pass between two calls of the listener."""
        if self.is_in_pass:  # an outer module has already stated this one
            return method(*args, **kwargs)
        arguments = named(method, args, kwargs)
        if self.generation is None:
            self.last = frame_held_by(self.past_among(arguments)) or self.last
        frame, keeps_cache = self.frame_of_call(arguments)
        self.last = frame = self._placed(frame, keeps_cache, self.first_layer_of_call(arguments))
        try:
            self.is_in_pass = True
            self.listener(frame)
            output = method(*args, **kwargs)
        finally:
            self.is_in_pass = False
            self.listener(None)
        _remember(self.past_among(output if isinstance(output, Mapping) else arguments), frame)
        return output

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
        shape = new.shape[0], start + new.shape[1]
        earlier = self.last if self.last and self.last.real.shape[0] == shape[0] else None
        all_tokens = _joined(earlier, tokens, start) if start else tokens
        if isinstance(mask, Tensor) and mask.shape == shape:
            return Frame(mask.to(new.device, torch.bool), all_tokens, self.tokenization, start=start)
        all_real = torch.ones(shape, dtype=torch.bool, device=new.device)
        frame = Frame(all_real, all_tokens, self.tokenization, start=start)
        if mask is not None:
            reason = f"its attention mask is not of shape {list(shape)}, as under a static KV cache"
            return replace(frame, blind_spot=f"{reason}. An edit without positions still works")
        # Recurrent models get the mask only once.
        if earlier and earlier.real.shape[1] == start and (earlier.is_padded or earlier.blind_spot):
            return replace(
                frame, real=F.pad(earlier.real, (0, new.shape[1]), value=True), blind_spot=earlier.blind_spot
            )
        return frame if start or tokens is None else self._without_mask(tokens, frame)

    def _without_mask(self, tokens: Tensor, all_real: Frame) -> Frame:
        if self.generation is None:
            return Frame.of_bare_ids(tokens, self.tokenization)
        real = None if self.generation.is_text else self.tokenization.real_tokens(tokens)
        # Generation goes on from a line's last token, so only those before its first real one can be pads.
        return all_real if real is None else replace(all_real, real=real.cumsum(1) > 0)

    def _placed(self, frame: Frame, keeps_cache: bool, first_layer: int) -> Frame:
        """The frame, with where its prompt ends and what is still to come."""
        (lines, columns), generation = frame.real.shape, self.generation
        so_far = self.last.prompt_columns if self.last else None
        if generation is None:
            # In a loop of the user's own, one token on top of a KV cache is generated, and more are further prompt.
            prompt = so_far if so_far and 0 < frame.start == columns - 1 else columns
            return replace(
                frame, prompt_columns=prompt, first_layer=first_layer, to_come=math.inf if keeps_cache else 0
            )
        prompt = (so_far or columns) if generation.prompt is None else generation.prompt.shape[1]
        return replace(
            frame,
            prompt_columns=prompt,
            to_come=max(generation.new_tokens - 1 - (columns - prompt), 0),  # the last token is never fed back
            is_generated=True,
            copies=max(lines // (generation.prompts or lines), 1),
            is_beam_search=generation.is_beam_search,
            has_drafts=generation.has_drafts,
            fillers=generation.fillers,
            blind_spot=generation.blind_spot or frame.blind_spot,
        )

    @contextmanager
    def _generating(self, arguments: Arguments) -> Iterator[None]:
        outer = self.generation
        try:
            self.generation, self.last = self.generation_of_call(arguments), None
            prompt = self.generation.prompt
            if prompt is not None and not prompt.is_floating_point():  # a KV cache may already hold some of these ids
                self.last = Frame(torch.ones_like(prompt, dtype=torch.bool), prompt, self.tokenization)
            yield
        finally:
            self.generation = outer


def frame_held_by(past: object) -> Frame | None:
    """The frame of the last pass that we saw fill a KV cache."""
    return _frames_by_past.get(id(past))


def _remember(past: object, frame: Frame) -> None:
    if past is None or getattr(past, "frozen", False):
        return
    if id(past) not in _frames_by_past:
        weakref.finalize(past, _frames_by_past.pop, id(past), None)
    _frames_by_past[id(past)] = frame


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
    cached = earlier.tokens if earlier.tokens.shape[1] == start else earlier.tokens[:, :start]
    return torch.cat([cached, tokens], dim=1)
