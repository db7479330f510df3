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

_NUMBERS_PER_SLICE = 2**19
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
        clean = self.clean(packed=self._can_pack(plan))
        edit = plan.for_pass(self.frame, clean.runner.arrange)
        if not edit.actions:
            return clean
        first = min(edit.actions)
        arriving, leaving = clean.runner.run(edit.edit, None if self.hooked else (first, clean.leaving[first]))
        return Trace(clean.runner, clean.arriving | arriving, clean.leaving | leaving, clean, edit)

    def _can_pack(self, plan: Plan) -> bool:
        if self._packed is None or not plan.tokenwise:
            return False
        sites = [site for actions in plan.for_pass(self.frame).actions.values() for _, site in actions]
        masks = {id(site.selected): site.selected for site in sites if site.selected is not None}
        return all(map(self._packed.can_arrange, masks.values()))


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
    read = read or range(frame.real.shape[1])
    lines, columns, hooked = len(frame.real), read.stop, has_hooks(stream)
    on_cpu = stream.device.type == "cpu"
    threads = (
        cpu.worker_count() if on_cpu and tokenwise and not hooked and PackedRunner.suits(stream, frame, columns) else 1
    )
    if batch_size is None:
        tokens = min(
            _NUMBERS_PER_SLICE * (1 if on_cpu else 32) // stream.width, _LOGITS_PER_BATCH // stream.model.cfg.d_vocab
        )
        count = math.ceil(lines / max(tokens // columns, 1))
        batch_size = math.ceil(lines / (count + (-count % threads if count > 1 else 0)))  # an even load on the threads
    starts = range(0, lines, size := whole_number("batch_size", batch_size, 1))

    @torch.no_grad()
    def run(start: int) -> Result:
        return work(Batch(stream, frame.batch(slice(start, start + size)), read, hooked))

    at_once = 1 if threads == 1 else 4 * threads  # few enough that waiting results take little memory
    for first in range(0, len(starts), at_once):
        some = starts[first : first + at_once]
        with stream.evaluating(), cpu.workers(min(threads, len(some))) as pool_map:
            results = list(pool_map(run, some))
        yield from results
