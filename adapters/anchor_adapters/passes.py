"""Following a model's forward passes, to learn what its hooks are not told, and what they did to the stream."""

import inspect
import math
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformer_lens.utilities import get_attention_mask

from anchor_adapters.frame import Frame
from anchor_adapters.inputs import is_text
from anchor_adapters.overrides import only_on, overriding
from anchor_adapters.stream import Model, Stream, is_bridge

Listener = Callable[[Frame], None]


@contextmanager
def watch_passes(model: Model, listener: Listener) -> Iterator["Watcher"]:
    """Call `listener` with the frame of each forward pass, before its first block runs."""
    watcher = Watcher(model, listener)
    with ExitStack() as stack:
        if is_bridge(model):
            inner = model.original_model
            stack.enter_context(overriding(model, "forward", watcher.bridge_forward))
            stack.enter_context(
                inner.register_forward_pre_hook(only_on(inner, watcher.transformers_forward), with_kwargs=True)
            )
            stack.enter_context(inner.register_forward_hook(only_on(inner, watcher.note_end), always_call=True))
            if hasattr(inner, "generate"):
                stack.enter_context(overriding(inner, "generate", watcher.generate))
        elif Stream(model).on_sphere:
            stack.enter_context(overriding(model, "forward", watcher.ngpt_forward))
        else:
            stack.enter_context(overriding(model, "forward", watcher.hooked_transformer_forward))
            stack.enter_context(model.embed.register_forward_pre_hook(only_on(model.embed, watcher.note_embedded)))
        stack.enter_context(overriding(model, "generate", watcher.generate))
        if hasattr(type(model), "generate_stream"):
            stack.enter_context(overriding(model, "generate_stream", watcher.generate_stream))
        yield watcher


@contextmanager
def watch_slices(model: Model, visit: Callable[[int, Tensor, Tensor], None]) -> Iterator[None]:
    """Call `visit(slice, arriving, leaving)` with the states from before the first and after the last hook there."""
    stream = Stream(model)
    arriving: dict[int, Tensor] = {}
    last: dict[int, Any] = {}

    def before(index: int, args: tuple[Tensor]) -> None:
        # Hooks may have been added since ours, and may work in place.
        hooks: Any = stream.point(index)._forward_hooks
        hooks.move_to_end(last[index].id)
        arriving[index] = args[0].clone() if len(hooks) > 1 else args[0]

    def after(index: int, _: Any, leaving: Tensor) -> None:
        visit(index, arriving.pop(index), leaving)

    with ExitStack() as stack:
        for index in stream.slices:
            point = stream.point(index)
            stack.enter_context(point.register_forward_pre_hook(only_on(point, partial(before, index))))
            last[index] = stack.enter_context(point.register_forward_hook(only_on(point, partial(after, index))))
        yield


@cache
def _parameter_names(method: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(method).parameters)[1:]


def _past_among(values: Mapping[str, Any]) -> Any:
    """A transformers cache, found by kind, since its name depends on the architecture and the version."""
    return next((value for value in values.values() if hasattr(value, "get_seq_length")), None)


class _Generation(NamedTuple):
    """A running `generate` call."""

    new_tokens: float
    prompt_columns: int | None
    beam_search: bool


class Watcher:
    def __init__(self, model: Model, listener: Listener) -> None:
        self.model, self.listener = model, listener
        self.last: Frame | None = None
        self.generation: _Generation | None = None
        self.text_mask: Tensor | None = None
        self.embedded: Tensor | None = None
        self.in_transformers = False
        self.last_past: weakref.ref[Any] | None = None

    def generate(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self._generating(args, kwargs):
            return original(*args, **kwargs)

    def generate_stream(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Iterator[Any]:
        with self._generating(args, kwargs):
            yield from original(*args, **kwargs)

    def ngpt_forward(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        given = self._named(args, kwargs)
        frame, cached = self.model.frame_of(**given), given.get("past_kv_cache") is not None
        if frame.tokens is not None and given.get("attention_mask") is None and not cached:
            frame = replace(frame, real=frame.real & Stream(self.model).unpadded_part(frame.tokens))
        self._announce(frame, cached)
        return original(*args, **kwargs)

    def bridge_forward(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # A bridge that pads on the right passes no mask down.
        self.text_mask = self._padding_of(self._named(args, kwargs))
        try:
            return original(*args, **kwargs)
        finally:
            self.text_mask = None

    def transformers_forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        tokens = args[0] if args else kwargs.get("input_ids")
        states, mask = kwargs.get("inputs_embeds"), kwargs.get("attention_mask")
        past = _past_among(kwargs)
        start = self._columns_in(past)
        frame = self._extend(tokens, states, self.text_mask if mask is None else mask, start or 0)
        if start is None:
            frame = replace(frame, blind_spot="its recurrent state is not the last pass's, and has no length")
        self._announce(frame, cached=past is not None or bool(kwargs.get("use_cache")))
        self.in_transformers = True

    def note_end(self, _: Any, output: Any) -> None:
        past = _past_among(output) if isinstance(output, Mapping) else None
        self.in_transformers, self.last_past = False, None if past is None else weakref.ref(past)

    def note_embedded(self, args: tuple[Tensor, ...]) -> None:
        """HookedTransformer's `generate` embeds tokens itself, and hands `forward` only their states."""
        continues = self.embedded is not None and self.generation is not None
        self.embedded = torch.cat([self.embedded, args[0]], dim=1) if continues else args[0]  # type: ignore[list-item]

    def hooked_transformer_forward(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        given = self._named(args, kwargs)
        states, mask, past = given["input"], given.get("attention_mask"), given.get("past_kv_cache")
        start = 0 if past is None else past[0].past_keys.shape[1]
        if given.get("start_at_layer") is not None:
            embedded = self.embedded if self.generation is not None else None
            tokens = given.get("tokens") if embedded is None else embedded[:, start:]
        else:
            options = {name: given[name] for name in ("prepend_bos", "padding_side") if name in given}
            tokens = self.model.to_tokens(states, **options) if is_text(states) else torch.atleast_2d(states)
            mask = self._padding_of(given) if mask is None else mask
            side = given.get("padding_side") or getattr(self.model.tokenizer, "padding_side", None)
            if mask is None and side == "left":
                mask = self._padding_in_ids(tokens, given)
            if mask is not None and past is not None:
                mask = torch.cat([past.previous_attention_mask, mask.to(past.previous_attention_mask)], dim=1)
        self._announce(self._extend(tokens, states, mask, start), cached=past is not None)
        return original(*args, **kwargs)

    @contextmanager
    def _generating(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[None]:
        count = kwargs.get("max_new_tokens", args[1] if len(args) > 1 else None)
        prompt = (
            args[0]
            if args
            else next((kwargs[name] for name in ("input", "inputs", "input_ids") if name in kwargs), None)
        )
        outer, self.last, self.embedded = self.generation, None, None
        self.generation = _Generation(
            new_tokens=count if isinstance(count, int) else math.inf,
            prompt_columns=prompt.shape[1] if isinstance(prompt, Tensor) and prompt.ndim > 1 else None,
            beam_search=(kwargs.get("num_beams") or 1) > 1,
        )
        try:
            yield
        finally:
            self.generation = outer

    def _named(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(_parameter_names(type(self.model).forward), args, strict=False)) | kwargs

    def _columns_in(self, past: Any) -> int | None:
        try:
            return 0 if past is None else int(past.get_seq_length())
        except ValueError:  # a model with no attention, such as Mamba, so we count for it
            if not past.has_previous_state():
                return 0
            is_latest = self.last_past is not None and self.last_past() is past
            return self.last.real.shape[1] if is_latest and self.last and not self.last.blind_spot else None

    def _padding_of(self, given: dict[str, Any]) -> Tensor | None:
        """The mask for padding that the model will add to text, or that `padding_side` declares."""
        inputs, side = given["input"], given.get("padding_side")
        if isinstance(inputs, Tensor) and side and not inputs.is_floating_point():
            return self._padding_in_ids(torch.atleast_2d(inputs), given)
        if isinstance(inputs, str) or not is_text(inputs):
            return None
        lengths = torch.tensor([self.model.to_tokens(line, given.get("prepend_bos")).shape[1] for line in inputs])
        real = torch.arange(int(lengths.max())) < lengths[:, None]
        return real.flip(1) if (side or self.model.tokenizer.padding_side) == "left" else real

    def _padding_in_ids(self, tokens: Tensor, given: dict[str, Any]) -> Tensor:
        """The mask that TransformerLens makes for itself, once it has been told the side."""
        bos = self.model.cfg.default_prepend_bos if given.get("prepend_bos") is None else given["prepend_bos"]
        return get_attention_mask(self.model.tokenizer, tokens, bos, padding_side=given.get("padding_side"))

    def _extend(self, tokens: Tensor | None, states: Any, mask: Any, start: int) -> Frame:
        """The frame of a pass that adds `tokens` (or, without them, `states`) to `start` cached columns."""
        new = states if tokens is None else tokens
        shape = (len(new), start + new.shape[1])
        blind_spot = None
        if mask is None and tokens is not None and not start and self.generation is None:
            mask = Stream(self.model).unpadded_part(tokens)
        elif mask is None and self.generation and self.last and self.last.real.shape == (len(new), start):
            mask = F.pad(self.last.real, (0, new.shape[1]), value=True)  # recurrent models get the mask only once
        elif mask is not None and getattr(mask, "shape", None) != shape:
            mask, blind_spot = None, f"its attention mask is not of shape {list(shape)}, as under a static KV cache"
        if start and tokens is not None:
            earlier = None if self.last is None else self.last.tokens
            known = earlier is not None and len(earlier) == len(tokens) and earlier.shape[1] >= start
            tokens = torch.cat([earlier[:, :start], tokens], dim=1) if known else None  # type: ignore[index]
        real = torch.ones(shape, dtype=torch.bool, device=new.device) if mask is None else mask.to(new.device).bool()
        return Frame(real, tokens, start=start, blind_spot=blind_spot)

    def _announce(self, frame: Frame, cached: bool) -> None:
        columns, so_far = frame.real.shape[1], self.last and self.last.prompt_columns
        if self.generation is None:
            # In a loop of the user's own, one token on top of a KV cache is generated, and more are further prompt.
            prompt = so_far if so_far and 0 < frame.start == columns - 1 else columns
            self.last = replace(frame, prompt_columns=prompt, to_come=math.inf if cached else 0)
        else:
            prompt = self.generation.prompt_columns or so_far or columns
            to_come = max(self.generation.new_tokens - 1 - (columns - prompt), 0)  # the last token is never fed back
            self.last = replace(frame, prompt_columns=prompt, to_come=to_come, beam_search=self.generation.beam_search)
        self.listener(self.last)
