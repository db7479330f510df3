"""Recording the stream while a model runs: for losses, and for analyses of generated text."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor

from anchor_adapters.cache import StreamCache
from anchor_adapters.errors import AnchorHooksError
from anchor_adapters.frame import Frame
from anchor_adapters.inputs import trailing_run
from anchor_adapters.passes import watch_passes, watch_slices
from anchor_adapters.stream import Model, Stream


class Recording:
    """The stream of the latest forward pass or `generate` call, with its autograd graph."""

    def __init__(self, model: Model) -> None:
        self.stream = Stream(model)
        self._frame: Frame | None = None
        self._steps: dict[int, list[tuple[int, Tensor, Tensor]]] = {}

    @property
    def frame(self) -> Frame:
        if self._frame is None:
            raise AnchorHooksError("Nothing was recorded. Run the model inside the `with ah.record(model)` block.")
        if self._frame.beam_search:
            raise AnchorHooksError(
                "Beam search reorders its lines at every step. Record a pass over its result instead."
            )
        if self._frame.tokens is None:
            return self._frame
        # A line that ends early is filled out with end-of-text or pad tokens.
        fillers = [token for token in map(self.stream.special_token, ("eos", "pad")) if token is not None]
        is_filler = torch.isin(self._frame.tokens, self._frame.tokens.new_tensor(fillers))
        is_filler[:, : self._frame.prompt_columns] = False
        return replace(self._frame, real=self._frame.real & ~trailing_run(is_filler))

    def states(self, index: int, arriving: bool = False) -> Float[Tensor, "line column d_model"]:
        """The states that left a slice, or those that arrived at it."""
        parts = [before if arriving else after for _, before, after in self._steps.get(index, [])]
        if sum(part.shape[1] for part in parts) != self.frame.real.shape[1]:
            raise AnchorHooksError(f"Slice {index} was not recorded for every token. Record the whole forward pass.")
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)

    @property
    def cache(self) -> StreamCache:
        """The recording as a cache, for `ah.writes` and the other analyses."""
        leaving = {index: self.states(index).detach() for index in self._steps}
        arriving = {index: self.states(index, arriving=True).detach() for index in self._steps}
        changed = {index: states for index, states in arriving.items() if not torch.equal(states, leaving[index])}
        whole = replace(self.frame, start=0)  # the frame is the last decoding step's, and the states are every step's
        return StreamCache.of_slices(leaving, changed, self.stream.model, whole)

    def _begin(self, frame: Frame) -> None:
        self._frame = frame
        if not frame.start:
            self._steps = {}

    def _visit(self, index: int, arriving: Tensor, leaving: Tensor) -> None:
        steps, start = self._steps.setdefault(index, []), self._frame.start if self._frame else 0
        steps[:] = [step for step in steps if step[0] < start] + [(start, arriving, leaving)]


@contextmanager
def record(model: Model) -> Iterator[Recording]:
    """Record every slice, before and after any edits, while the block runs."""
    recording = Recording(model)
    with watch_passes(model, recording._begin), watch_slices(model, recording._visit):
        yield recording
