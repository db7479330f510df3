"""Recording a model while the user runs it: for losses, and for analyses of generated text."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from anchor_adapters.base import Adapter
from anchor_adapters.cache import StreamCache
from anchor_adapters.errors import AnchorHooksError
from anchor_adapters.frame import Frame, trailing_run
from anchor_adapters.points import Point
from anchor_adapters.scope import Editor, Observer
from anchor_adapters.trace import Trace, readout_check


class _Step(NamedTuple):
    """What one pass added at a point."""

    start: int
    arriving: Tensor
    leaving: Tensor


class Recording(Observer):
    """What `ah.record` gives: the latest forward pass or `generate` call, with its autograd graph."""

    def __init__(self, adapter: Adapter, points: Collection[Point]) -> None:
        self.adapter, self.points = adapter, points
        self._begun: Trace | None = None
        self._steps: dict[Point, list[_Step]] = {}

    @property
    def trace(self) -> Trace:
        """The states of all the passes, joined."""
        frame = self.frame
        assert self._begun is not None
        arriving, leaving = {}, {}
        for point, steps in self._steps.items():
            if sum(step.leaving.shape[1] for step in steps) != frame.real.shape[1]:
                raise AnchorHooksError(f"The recording lacks {point} for some tokens. Record every pass, and whole.")
            leaving[point] = arriving[point] = _joined([step.leaving for step in steps])
            if any(step.arriving is not step.leaving for step in steps):
                arriving[point] = _joined([step.arriving for step in steps])
        return replace(self._begun, frame=frame, arriving=arriving, leaving=leaving, columns={})

    @property
    def cache(self) -> StreamCache:
        """The recording as a cache, for `ah.writes` and the other analyses."""
        return StreamCache.of(self.trace)

    @property
    def frame(self) -> Frame:
        """All the tokens, without those that fill out a line that has ended."""
        if self._begun is None:
            raise AnchorHooksError("Nothing was recorded. Run the model inside the `with ah.record(model)` block.")
        frame = replace(self._begun.frame, start=0, to_come=0)
        frame.check_readable()
        if frame.is_beam_search:
            raise AnchorHooksError("Beam search reorders its lines at every step. Record a pass over its result.")
        if frame.has_drafts:
            raise AnchorHooksError("Speculative decoding takes back some tokens. Record a pass over its result.")
        if frame.tokens is None:
            return frame
        usual = [token for token in (frame.tokenization.eos, frame.tokenization.pad) if token is not None]
        is_filler = torch.isin(frame.tokens, frame.tokens.new_tensor([*usual, *frame.fillers]))
        is_filler[:, : frame.prompt_columns] = False
        return replace(frame, real=frame.real & ~trailing_run(is_filler))

    def states(
        self, slice: int, arriving: bool = False, *, point: str | None = None
    ) -> Float[Tensor, "line column ..."]:
        """The states at one depth, as `Trace.states` gives them.

        Args:
            slice: The slice, or with `point` the layer.
            arriving: Whether to give them from before any edit there.
            point: A point inside the block.
        """
        return self.trace.states(slice, arriving, point=point)

    def begin(self, frame: Frame, editors: Sequence[Editor]) -> None:
        if frame.start and self._begun is not None:
            if self._begun.frame.real.shape[1] != frame.start:  # it continues some other pass than the last
                self._steps = {}
            self._begun = replace(self._begun, frame=frame)
            return
        self._begun = Trace(self.adapter, frame, {}, {}, editors, check_readout=readout_check(self.adapter))
        self._steps = {}

    def read(self, point: Point, arriving: Tensor, leaving: Tensor) -> None:
        assert self._begun is not None
        start = self._begun.frame.start
        kept = [step for step in self._steps.get(point, []) if step.start < start]
        self._steps[point] = [*kept, _Step(start, arriving, leaving)]


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)
