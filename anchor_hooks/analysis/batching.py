"""Running an input through a model a batch at a time, under any number of edits."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from anchor_adapters import cpu
from anchor_adapters.base import Adapter
from anchor_adapters.errors import AnchorHooksError, whole_number
from anchor_adapters.frame import Frame
from anchor_adapters.interrupts import surely
from anchor_adapters.packing import ByPoint, Packing
from anchor_adapters.points import STREAM, Point
from anchor_adapters.positions import Positions
from anchor_adapters.running import passes_on_only_the_stream, run_to
from anchor_adapters.scope import Editor, is_hooked, open_editors
from anchor_adapters.trace import Trace
from anchor_hooks.analysis.arms import check_stands_in
from anchor_hooks.edits.plan import Plan

_LOGITS_PER_BATCH = 2**27
_MOST_BATCHES_AS_ONE = 16


@dataclass(frozen=True)
class Job:
    """What the batches of one input share.

    Attributes:
        adapter: The model.
        points: The points whose states are wanted.
        read: The columns that are looked at.
        enclosing: The edits of any `applied` block around the call, which count in the clean pass too.
        is_hooked: Whether those, or hooks that aren't ours, are on the model. They may depend on anything, so every
            pass then runs whole.
    """

    adapter: Adapter
    points: Collection[Point]
    read: range
    enclosing: tuple[Editor, ...]
    is_hooked: bool

    @staticmethod
    def of(adapter: Adapter, frame: Frame, points: Collection[Point], read: range | None = None) -> Job:
        """The job of keeping `points` for `frame`, of which only the columns `read` are looked at."""
        enclosing = open_editors(adapter)
        for editor in enclosing:
            editor.check(frame)
        # Elsewhere a state may depend on later tokens, through bidirectional attention or a length-scaled rotation.
        read = read if read and adapter.is_causal else range(frame.real.shape[1])
        return Job(adapter, points, read, enclosing, is_hooked(adapter))

    @property
    def most_tokens(self) -> int:
        """How many tokens keep a slice's states in the processor's cache, and all that is kept within bounds."""
        adapter = self.adapter
        numbers = cpu.NUMBERS_IN_CACHE * (1 if adapter.W_E.is_cpu else 16)
        return min(
            numbers // adapter.width,
            16 * numbers // (adapter.width * len(self.points)),  # a deep model has many slices to keep
            _LOGITS_PER_BATCH // adapter.tokenization.d_vocab,
        )

    def can_pack(self, frame: Frame) -> bool:
        """Whether the lines of `frame` can run in the model's own faster layout, which shows only the stream."""
        only_stream = all(point.name == STREAM for point in self.points)
        return only_stream and not self.is_hooked and self.adapter.can_pack(frame)


class Batch:
    """Some lines and their clean pass, which is run when something first needs it."""

    def __init__(self, job: Job, frame: Frame) -> None:
        self.job, self.adapter = job, job.adapter
        longest = int(frame.real.any(0).nonzero()[-1]) + 1
        self.frame = frame if job.is_hooked else replace(frame, stop=min(job.read.stop, longest))
        first_read = min(job.read.start, self.frame.shape[1] - 1)
        self._packing = self.adapter.packing(self.frame, first_read) if job.can_pack(self.frame) else None
        self._clean: dict[Packing | None, Trace] = {}
        self._columns: dict[Positions, Tensor] = {}

    def clean(self) -> Trace:
        """The pass without any edit but the enclosing ones."""
        return self._clean_in(self._packing)

    def edited(self, plan: Plan, is_only_pass: bool = False) -> Trace:
        """The pass under `plan`. Unless it `is_only_pass`, it starts from the clean stream where that is edited."""
        if plan.adapter.model is not self.adapter.model:
            return self._on_other_model(plan.adapter)
        masks = plan.masks(self.frame)
        packing = self._packing if self._can_pack(plan, masks) else None
        edit = plan.for_pass(self.frame, packing, masks)
        if not edit.actions:
            return self._clean_in(packing)
        earlier, start = ({}, None) if is_only_pass else self.start_at(min(at.depth for at in edit.actions), packing)
        editors = (*self.job.enclosing, plan)
        if packing is None:
            arriving, leaving = run_to(self.adapter, self.frame, self.job.points, editors, start)
        else:
            arriving, leaving = packing.run(edit, start)
        trace = self._trace(earlier | arriving, earlier | leaving, editors, packing)
        trace.make_clean = partial(self._clean_in, packing)
        return trace

    def start_at(self, depth: int, packing: Packing | None = None) -> tuple[ByPoint, tuple[int, Tensor] | None]:
        """The clean states, and the `start` of a pass that takes them up at a slice. Nothing if it must run whole."""
        if (
            not depth
            or self.job.is_hooked
            or (packing is None and not passes_on_only_the_stream(self.adapter, self.frame))
        ):
            return {}, None
        earlier = self._clean_in(packing).leaving
        return earlier, (depth, earlier[Point(STREAM, depth)])

    def can_stack(self, plan: Plan) -> bool:
        """Whether `plan` may share a pass with others. Hooks would see that, and a packed pass is faster alone."""
        is_own = plan.adapter.model is self.adapter.model and not self.job.is_hooked
        return is_own and (self._packing is None or not self._can_pack(plan, plan.masks(self.frame)))

    def _clean_in(self, packing: Packing | None) -> Trace:
        if packing not in self._clean:
            with torch.no_grad():  # a metric may ask for it in any mode
                if packing is None:
                    states = run_to(self.adapter, self.frame, self.job.points, self.job.enclosing)
                else:
                    states = packing.run(lambda _, states: states)
            self._clean[packing] = self._trace(*states, self.job.enclosing, packing)
        return self._clean[packing]

    def _trace(self, arriving: ByPoint, leaving: ByPoint, editors: Sequence[Editor], packing: Packing | None) -> Trace:
        return Trace(self.adapter, self.frame, arriving, leaving, editors, packing, columns=self._columns)

    def _can_pack(self, plan: Plan, masks: list[Tensor | None]) -> bool:
        if self._packing is None or not plan.tokenwise or any(point.name != STREAM for point in plan.points):
            return False
        return all(mask is None or self._packing.can_arrange(mask) for mask in masks)

    def _on_other_model(self, other: Adapter) -> Trace:
        check_stands_in(other, self.adapter, self.frame, self.job.is_hooked)
        points = [*other.stream, *(point for point in self.job.points if point.name != STREAM)]
        frame = replace(self.frame, stop=None).to(other.W_E.device)
        trace = Batch(Job.of(other, frame, points, self.job.read), frame).clean()
        return replace(trace, make_clean=self.clean)


def in_batches[Result](
    job: Job,
    frame: Frame,
    work: Callable[[Batch], Result],
    take: Callable[[Result], None],
    batch_size: int | None = None,
    plans: Sequence[Plan] = (),
) -> None:
    """Call `take` with the `work` of each batch, in order. Packed batches run side by side, if the `plans` allow.

    By default a batch is as many lines as keep a slice's states in the processor's cache.
    """
    side_by_side = job.adapter.W_E.is_cpu and not torch.is_autocast_enabled("cpu")
    side_by_side = side_by_side and all(plan.tokenwise for plan in plans)
    threads = cpu.thread_count() if side_by_side and job.can_pack(replace(frame, stop=job.read.stop)) else 1
    size = _batch_size(job, len(frame.real), threads, plans) if batch_size is None else batch_size
    starts = range(0, len(frame.real), whole_number("batch_size", size, 1))
    at_once = 1 if threads == 1 else 4 * threads  # few enough that waiting results take little memory

    def run(start: int) -> Result:
        return work(Batch(job, frame.batch(slice(start, start + size))))

    def run_all() -> None:
        torch.set_grad_enabled(False)
        for first in range(0, len(starts), at_once):
            some = starts[first : first + at_once]
            with cpu.workers(min(threads, len(some))) as pool_map:
                results = list(pool_map(run, some))
            while results:
                take(results.pop(0))

    surely(run_all, then=partial(_restore_modes, torch.is_grad_enabled(), torch.get_num_threads()))


def mixes_lines(editors: Sequence[Editor]) -> bool:
    """Whether one of them has to see all the lines at once."""
    return any(isinstance(editor, Plan) and editor.mixes_lines for editor in editors)


def check_fits_as_one(lines: int, usual_lines: int) -> None:
    """Refuse one batch of far more `lines` than is usual."""
    if lines > _MOST_BATCHES_AS_ONE * usual_lines:
        raise AnchorHooksError(
            f"An Apply sees all {lines:,} lines at once, which are too many. If it treats each line by itself, "
            f"say so with batch_size={usual_lines}."
        )


def _restore_modes(grad: bool, threads: int) -> None:
    torch.set_grad_enabled(grad)
    if torch.get_num_threads() != threads:
        torch.set_num_threads(threads)


def _batch_size(job: Job, lines: int, threads: int, plans: Sequence[Plan]) -> int:
    """Equal batches that fit the cache, as many for each thread."""
    most_lines = max(job.most_tokens // job.read.stop, 1)
    if mixes_lines([*job.enclosing, *plans]):
        check_fits_as_one(lines, most_lines)
        return lines
    full_batches = lines / most_lines
    threads = min(threads, math.ceil(4 * full_batches))  # on less than a quarter of a batch, threads mostly wait
    return math.ceil(lines / (threads * math.ceil(full_batches / threads)))
