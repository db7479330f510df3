"""Running an input through a model a batch at a time, under any number of edits."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeVar

import torch

from anchor_adapters import cpu
from anchor_adapters.errors import AnchorHooksError, whole_number
from anchor_adapters.frame import Frame
from anchor_adapters.runners import PackedRunner, Runner, has_hooks
from anchor_adapters.stream import Stream
from anchor_hooks.analysis.trace import AnswerColumns, Trace
from anchor_hooks.hooks.plan import Plan
from anchor_hooks.hooks.positions import Mask

_LOGITS_PER_BATCH = 2**27
Result = TypeVar("Result")


class Batch:
    """Some lines and their clean pass, which is run when something first needs it."""

    def __init__(self, stream: Stream, frame: Frame, read: range, hooked: bool) -> None:
        self.stream, self.frame, self.read, self.hooked = stream, frame, read, hooked
        # Hooks that aren't ours may depend on anything, so with them every pass runs whole.
        self.columns = frame.real.shape[1] if hooked else min(read.stop, int(frame.real.any(0).nonzero()[-1]) + 1)
        self._plain, self._packed = Runner(stream, frame, self.columns), None
        if not hooked and PackedRunner.suits(stream, frame, self.columns):
            self._packed = PackedRunner(stream, frame, self.columns, min(read.start, self.columns - 1))
        self._clean: dict[Runner, Trace] = {}
        self._answer_columns: AnswerColumns = {}

    def clean(self, runner: Runner | None = None) -> Trace:
        runner = runner or self._packed or self._plain
        if runner not in self._clean:
            with torch.no_grad(), self.stream.evaluating():  # a metric may ask for it in any mode
                arriving, leaving = runner.run(lambda _, states: states)
            self._clean[runner] = Trace(runner, arriving, leaving, columns=self._answer_columns)
        return self._clean[runner]

    def edited(self, plan: Plan, alone: bool = False) -> Trace:
        """Unless it is the batch's only pass, it starts from the clean stream at the first edited slice."""
        if plan.stream.model is not self.stream.model:
            return self._on_other_model(plan.stream)
        masks = plan.masks(self.frame)
        runner = self._runner_for(masks) if plan.tokenwise else self._plain
        edit = plan.for_pass(self.frame, [mask if mask is None else runner.arrange(mask) for mask in masks])
        if not edit.actions:
            return self.clean(runner)
        first = min(edit.actions)
        if first == 0 or alone or self.hooked or not self.stream.can_skip_blocks:
            arriving, leaving = runner.run(edit.edit)
        else:
            clean = self.clean(runner)
            arriving, leaving = runner.run(edit.edit, (first, clean.leaving[first]))
            arriving, leaving = clean.arriving | arriving, clean.leaving | leaving
        return Trace(runner, arriving, leaving, partial(self.clean, runner), edit, self._answer_columns)

    def _runner_for(self, masks: list[Mask | None]) -> Runner:
        packed = self._packed
        return packed if packed and all(mask is None or packed.can_arrange(mask) for mask in masks) else self._plain

    def _on_other_model(self, stream: Stream) -> Trace:
        if self.hooked:
            raise AnchorHooksError("This model has hooks on it, which the other model in the sweep would lack.")
        other = Batch(stream, self.frame, self.read, has_hooks(stream)).clean()
        return Trace(other.runner, other.arriving, other.leaving, self.clean, columns=self._answer_columns)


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
    side_by_side = stream.device.type == "cpu" and tokenwise and not hooked and not torch.is_autocast_enabled("cpu")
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
    """Equal batches that fit the cache, as many for each thread."""
    numbers = cpu.NUMBERS_IN_CACHE * (1 if stream.device.type == "cpu" else 16)
    most_tokens = min(numbers // stream.width, _LOGITS_PER_BATCH // stream.model.cfg.d_vocab)
    most_tokens = min(most_tokens, 16 * numbers // (stream.width * len(stream.slices)))  # a deep model keeps many
    full_batches = lines / max(most_tokens // columns, 1)
    threads = min(threads, math.ceil(4 * full_batches))  # on less than a quarter of a batch, threads mostly wait
    return math.ceil(lines / (threads * math.ceil(full_batches / threads)))
