"""Running part of a model, in a pass of our own that open edits and recordings never see."""

import weakref
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from anchor_adapters.attachments import HookKey
from anchor_adapters.base import Adapter
from anchor_adapters.frame import Frame, states_of
from anchor_adapters.packing import ByPoint
from anchor_adapters.points import STREAM, Point, Tap
from anchor_adapters.products import speed_up
from anchor_adapters.scope import Editor, Observer, Scope

Chosen = tuple[Int[Tensor, " chosen"], Int[Tensor, " chosen"]]
"""The line and the column of each of some tokens."""
_block_outputs: weakref.WeakKeyDictionary[nn.Module, tuple[type, int, bool]] = weakref.WeakKeyDictionary()


class Collector(Observer):
    """Keeps the states of one pass."""

    def __init__(self, points: Collection[Point]) -> None:
        self.points = points
        self.arriving: ByPoint = {}
        self.leaving: ByPoint = {}

    def read(self, point: Point, arriving: Tensor, leaving: Tensor) -> None:
        self.arriving[point], self.leaving[point] = arriving, leaving


class _Finished(Exception):
    """Ends a forward pass once it has shown all that was wanted."""


class _StoppingCollector(Collector):
    def read(self, point: Point, arriving: Tensor, leaving: Tensor) -> None:
        super().read(point, arriving, leaving)
        if point in self.points and all(each in self.leaving for each in self.points):
            raise _Finished


def run_to(
    adapter: Adapter,
    frame: Frame,
    points: Collection[Point],
    editors: Sequence[Editor] = (),
    start: tuple[int, Tensor] | None = None,
    keeps_graph: bool = False,
) -> tuple[ByPoint, ByPoint]:
    """The states that arrive at and leave `points` and every edited point. The pass stops when it has them.

    `start` is a slice and the states that arrive there. The blocks before it are then skipped.
    """
    first = start[0] if start else -1
    collector = _StoppingCollector({point for point in points if point.depth > first - (point.name != STREAM)})
    scope = Scope(adapter, editors, collector)

    def work() -> None:
        if start is not None:
            point, arriving = Point(STREAM, first), start[1]
            Collector.read(collector, point, arriving, leaving := scope.edit(point, arriving))
            _bypass(scope, adapter.blocks[:first], leaving)
        if collector.points:
            speed_up(adapter.blocks[max(first, 0) :], frame.shape[0] * frame.shape[1], scope.attachments)
            with suppress(_Finished):
                _forward(adapter, frame)

    with torch.set_grad_enabled(keeps_graph):
        scope.run(frame, work)
    return collector.arriving, collector.leaving


def run_whole(
    adapter: Adapter,
    frame: Frame,
    editors: Sequence[Editor] = (),
    observer: Observer | None = None,
    chosen: Chosen | None = None,
) -> Float[Tensor, "*tokens d_vocab"]:
    """The logits of a whole pass, by line and column; or only those of the `chosen` tokens."""
    scope = Scope(adapter, editors, observer)
    return scope.run(frame, lambda: _forward(adapter, frame) if chosen is None else _narrowed(scope, frame, chosen))


def unembed(adapter: Adapter, frame: Frame, final: Tensor, chosen: Chosen) -> Float[Tensor, "chosen d_vocab"]:
    """The logits of some tokens, from the states that left the last slice.

    They go through the model's own forward pass, which knows its final norm, scale and cap.
    """
    scope, frame = Scope(adapter), frame.to(adapter.W_E.device)

    def work() -> Tensor:
        _bypass(scope, adapter.blocks, final.to(adapter.W_E))
        return _narrowed(scope, frame, chosen)

    return scope.run(frame, work)


def passes_on_only_the_stream(adapter: Adapter, frame: Frame) -> bool:
    """Whether a model's blocks can be skipped. Some hand more than the stream to the next."""
    if adapter.core not in _block_outputs:
        states = adapter.W_E.new_zeros(1, 1, adapter.width)
        token = Frame(frame.real.new_ones(1, 1), frame.ids[frame.real][None, :1], frame.tokenization)
        with torch.no_grad():
            unembed(adapter, token, states, (frame.ids.new_zeros(1), frame.ids.new_zeros(1)))
    return adapter.can_skip_blocks and not _block_outputs[adapter.core][2]


def _forward(adapter: Adapter, frame: Frame) -> Tensor:
    real = frame.real[:, frame.window]
    tokens = torch.zeros_like(real, dtype=torch.long) if frame.tokens is None else frame.tokens[:, frame.window]
    return adapter.forward(tokens.to(adapter.W_E.device), real.to(adapter.W_E.device))


def _narrowed(scope: Scope, frame: Frame, chosen: Chosen) -> Tensor:
    """A forward pass whose head is given only some tokens."""
    head = Tap(scope.adapter.head, "input")

    def keep_chosen(_: nn.Module, *arguments: Any) -> object:
        return head.replaced(arguments, states_of(head.read(arguments), chosen)[None])

    speed_up([scope.adapter.head], len(chosen[0]), scope.attachments)
    scope.attachments.add_hook(head, HookKey("narrow", scope.adapter.stream[-1]), keep_chosen)
    return _forward(scope.adapter, frame)[0]


def _bypass(scope: Scope, blocks: Sequence[nn.Module], states: Tensor) -> None:
    """Have some blocks hand on `states`, without computing and without running their hooks."""
    adapter = scope.adapter
    states = adapter.as_block_output(states)

    def hand_on(*args: Any, **kwargs: Any) -> object:
        if adapter.core not in _block_outputs:  # whether blocks return a tuple depends on the architecture
            output = blocks[0].forward(*args, **kwargs)
            extras = output[1:] if isinstance(output, tuple | list) else ()
            _block_outputs[adapter.core] = type(output), len(extras), any(each is not None for each in extras)
        kind, extra_count, _ = _block_outputs[adapter.core]
        return kind([states, *[None] * extra_count]) if issubclass(kind, tuple | list) else states

    for block in blocks:
        # Where PyTorch keeps a compiled stand-in for the whole call, hooks included.
        scope.attachments.set_attribute(block, "_compiled_call_impl", hand_on)
