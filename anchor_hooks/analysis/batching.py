"""Running an input through a model a batch at a time, under any number of edits."""

import math
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch

from anchor_adapters import cpu
from anchor_adapters.errors import AnchorHooksError, whole_number
from anchor_adapters.frame import Frame
from anchor_adapters.runners import PackedRunner, Runner, has_hooks
from anchor_adapters.stream import Stream
from anchor_hooks.analysis.trace import Trace
from anchor_hooks.hooks.plan import Plan

_LOGITS_PER_BATCH = 2**27
Result = TypeVar("Result")


class Batch:
    """Some lines and their clean pass, from which each edited pass starts."""

    def __init__(self, stream: Stream, frame: Frame, columns: range, hooked: bool) -> None:
        self.stream, self.frame, self.read, self.hooked = stream, frame, columns, hooked
        # Hooks that aren't ours may depend on anything, so with them every pass runs whole.
        self.columns = frame.real.shape[1] if hooked else min(columns.stop, int(frame.real.any(0).nonzero()[-1]) + 1)
        self._packed = None
        if not hooked and PackedRunner.suits(stream, frame, self.columns):
            self._packed = PackedRunner(stream, frame, self.columns, min(columns.start, self.columns - 1))
        self._clean: dict[bool, Trace] = {}

    def clean(self, packed: bool = True) -> Trace:
        packed = packed and self._packed is not None
        if packed not in self._clean:
            runner = self._packed if packed and self._packed else Runner(self.stream, self.frame, self.columns)
            self._clean[packed] = Trace(runner, *runner.run(lambda _, states: states), None)
        return self._clean[packed]

    def edited(self, plan: Plan) -> Trace:
        if plan.stream.model is not self.stream.model:
            if self.hooked:
                raise AnchorHooksError("This model has hooks on it, which the other model in the sweep would lack.")
            with plan.stream.evaluating():
                other = Batch(plan.stream, self.frame, self.read, has_hooks(plan.stream)).clean()
            return Trace(other.runner, other.arriving, other.leaving, self.clean())
        masks, packer = plan.masks(self.frame), self._packed if plan.tokenwise else None
        clean = self.clean(packer is not None and all(mask is None or packer.can_arrange(mask) for mask in masks))
        edit = plan.for_pass(self.frame, [mask if mask is None else clean.runner.arrange(mask) for mask in masks])
        if not edit.actions:
            return clean
        first = min(edit.actions)
        skips = self.stream.can_skip_blocks and not self.hooked
        arriving, leaving = clean.runner.run(edit.edit, (first, clean.leaving[first]) if skips else None)
        return Trace(clean.runner, clean.arriving | arriving, clean.leaving | leaving, clean, edit)


def in_batches(
    work: Callable[[Batch], Result],
    stream: Stream,
    frame: Frame,
    batch_size: int | None = None,
    read: range | None = None,
    tokenwise: bool = True,
) -> Iterator[Result]:
    """`work` of each batch, in order. The nGPT's batches run side by side, if the edits are `tokenwise`.

    `read` is the columns that `work` looks at. By default a batch is as many lines as keep a slice's states in cache.
    """
    # In other models a state may depend on later tokens, through bidirectional attention or a length-scaled rotation.
    read = read if read and stream.on_sphere else range(frame.real.shape[1])
    lines, columns, hooked = len(frame.real), read.stop, has_hooks(stream)
    side_by_side = stream.device.type == "cpu" and tokenwise and not hooked
    threads = cpu.thread_count() if side_by_side and PackedRunner.suits(stream, frame, columns) else 1
    size = _batch_size(stream, lines, columns, threads) if batch_size is None else batch_size
    starts = range(0, lines, whole_number("batch_size", size, 1))

    @torch.no_grad()
    def run(start: int) -> Result:
        return work(Batch(stream, frame.batch(slice(start, start + size)), read, hooked))

    at_once = 1 if threads == 1 else 4 * threads  # few enough that waiting results take little memory
    for first in range(0, len(starts), at_once):
        some = starts[first : first + at_once]
        with stream.evaluating(), cpu.workers(min(threads, len(some))) as pool_map:
            results = list(pool_map(run, some))
        yield from results


def _batch_size(stream: Stream, lines: int, columns: int, threads: int) -> int:
    numbers = cpu.NUMBERS_IN_CACHE * (1 if stream.device.type == "cpu" else 16)
    most = max(min(numbers // stream.width, _LOGITS_PER_BATCH // stream.model.cfg.d_vocab) // columns, 1)
    threads = min(threads, math.ceil(4 * lines / most))  # on less than a quarter of a batch, threads mostly wait
    return math.ceil(lines / (threads * math.ceil(lines / (threads * most))))
