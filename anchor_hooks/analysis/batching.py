"""Running an input through a model a batch at a time, under any number of edits."""

from collections.abc import Iterator

from anchor_adapters.allocator import keep_working_memory
from anchor_adapters.errors import whole_number
from anchor_adapters.frame import Frame
from anchor_adapters.runners import PackedRunner, Runner, has_hooks
from anchor_adapters.stream import Stream
from anchor_hooks.analysis.trace import Trace
from anchor_hooks.hooks.plan import Plan

_NUMBERS_PER_SLICE = 2**19
_LOGITS_PER_BATCH = 2**27


class Batch:
    """Some lines and their clean pass, from which each edited pass starts."""

    def __init__(self, stream: Stream, frame: Frame, columns: int, hooked: bool) -> None:
        self.stream, self.frame, self.hooked = stream, frame, hooked
        # Hooks that aren't ours may depend on anything, so with them every pass runs whole.
        self.columns = frame.real.shape[1] if hooked else min(columns, int(frame.real.any(0).nonzero()[-1]) + 1)
        self._packed = None
        if not hooked and PackedRunner.suits(stream, frame, self.columns):
            self._packed = PackedRunner(stream, frame, self.columns)
        self._clean: dict[bool, Trace] = {}

    def clean(self, packed: bool = True) -> Trace:
        packed = packed and self._packed is not None
        if packed not in self._clean:
            runner = self._packed if packed and self._packed else Runner(self.stream, self.frame, self.columns)
            self._clean[packed] = Trace(runner, *runner.run(lambda _, states: states), None)
        return self._clean[packed]

    def edited(self, plan: Plan) -> Trace:
        if plan.stream.model is not self.stream.model:
            other = Batch(plan.stream, self.frame, self.columns, self.hooked or has_hooks(plan.stream)).clean()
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


def batches(stream: Stream, frame: Frame, batch_size: int | None = None, columns: int | None = None) -> Iterator[Batch]:
    """By default as many lines at a time as keep a slice's states in the processor's cache."""
    lines, columns = len(frame.real), columns or frame.real.shape[1]
    if batch_size is None:
        room = _NUMBERS_PER_SLICE * (1 if stream.device.type == "cpu" else 32)
        tokens = min(room // stream.width, _LOGITS_PER_BATCH // stream.model.cfg.d_vocab)
        batch_size = -(-lines // -(-lines // max(tokens // columns, 1)))  # evened out over the batches
    size, hooked = whole_number("batch_size", batch_size, 1), has_hooks(stream)
    keep_working_memory()
    for start in range(0, lines, size):
        yield Batch(stream, frame.batch(slice(start, start + size)), columns, hooked)
