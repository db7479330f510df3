"""Running many edits of a small batch in a few large passes."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache

import torch
from torch import Tensor

from anchor_adapters.frame import Frame
from anchor_adapters.points import Point
from anchor_adapters.positions import Positions
from anchor_adapters.running import run_to
from anchor_adapters.stacking import Stack
from anchor_adapters.trace import Trace
from anchor_hooks.analysis.batching import Batch
from anchor_hooks.edits.plan import Plan

_FEWEST_THAT_GAIN = 3


def each_trace(batch: Batch, plans: Sequence[Plan], most_lines: int | None) -> Iterator[tuple[int, Trace]]:
    """Each plan's number and trace, in any order. Plans that first act at one depth share passes, where they fit."""
    lines, columns = batch.frame.shape
    usual_lines = batch.job.most_tokens // columns
    room = min(most_lines or usual_lines, usual_lines) // lines - 1  # one copy stays clean
    by_depth: dict[int, list[int]] = {}
    for number, plan in enumerate(plans):
        if room >= _FEWEST_THAT_GAIN and plan.points and batch.can_stack(plan):
            by_depth.setdefault(min(point.depth for point in plan.points), []).append(number)
        else:
            yield number, batch.edited(plan)

    for depth, numbers in by_depth.items():
        # A copy shares the tokens before its edit with the copy above it, if that one's edit comes later still.
        numbers.sort(key=lambda number: -_first_column(plans[number], batch.frame))
        size = math.ceil(len(numbers) / math.ceil(len(numbers) / room))
        for first in range(0, len(numbers), size):
            some = numbers[first : first + size]
            if len(some) < _FEWEST_THAT_GAIN:
                yield from ((number, batch.edited(plans[number])) for number in some)
            else:
                yield from zip(some, _stacked(batch, [plans[number] for number in some], depth), strict=True)


def _first_column(plan: Plan, frame: Frame) -> int:
    return min(0 if mask is None else int(mask.any(0).int().argmax()) for mask in plan.masks(frame))


def _stacked(batch: Batch, plans: Sequence[Plan], depth: int) -> Iterator[Trace]:
    """The traces of one pass.

    It has a clean copy too. Products of another size round otherwise, so only against that copy does an edit that
    changes nothing show no effect at all.
    """
    stack = Stack(batch.frame, [[], *([plan] for plan in plans)])
    earlier, start = batch.start_at(depth)
    start = None if start is None else (depth, start[1].repeat(len(stack.rows), 1, 1))
    whole = Trace(batch.adapter, stack.frame, *run_to(batch.adapter, stack.frame, batch.job.points, [stack], start))

    shared_columns: dict[Positions, Tensor] = {}

    @cache
    def logits_at(columns: tuple[int, ...]) -> Tensor:
        column = torch.tensor(columns * len(stack.rows), device=whole.real.device)
        return whole.logits_of((torch.arange(len(column), device=column.device), column))

    def trace_of(rows: slice, editors: Sequence[Plan], make_clean: Callable[[], Trace] | None) -> Trace:
        edited = {point for plan in editors for point in plan.points}
        kept = edited | set(batch.job.points)
        leaving = earlier | {point: states[rows] for point, states in whole.leaving.items() if point in kept}
        arriving: dict[Point, Tensor] = {point: whole.arriving[point][rows] for point in edited & set(whole.arriving)}
        changed = {point: states for point, states in arriving.items() if not states.equal(leaving[point])}
        trace = Trace(batch.adapter, batch.frame, leaving | changed, leaving, editors, make_clean=make_clean)
        trace.columns = shared_columns
        trace.stacked_logits = lambda column: logits_at(tuple(column.tolist()))[rows].clone()
        return trace

    clean = trace_of(stack.rows[0], [], None)
    for rows, plan in zip(stack.rows[1:], plans, strict=True):
        yield trace_of(rows, [plan], lambda: clean)
