"""The terms that are added to a task's loss, and what one of your own is given."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import cached_property

import numpy as np
from torch import Tensor

from anchor_adapters.errors import AnchorHooksError, brief, real_number
from anchor_adapters.inputs import Array
from anchor_adapters.ngpt.model import NGPT
from anchor_adapters.points import point_name
from anchor_adapters.trace import Trace
from anchor_hooks.edits.edit import Edit, as_edit
from anchor_hooks.edits.losses import Anchor, StreamLoss
from anchor_hooks.training.batch import Batch
from anchor_hooks.training.passes import ByPoint, Passes
from anchor_hooks.training.schedules import Schedule


class Step:
    """One step of training, as a term of your own sees it.

    Args:
        batch: The task's batch.
        rng: Random numbers for this term and step. Draw from no others, so that a run can be repeated and resumed.
        passes: How the trainer runs the model.
        states: Gives the states of the batch's pass.
    """

    def __init__(self, batch: Batch, rng: np.random.Generator, passes: Passes, states: Callable[[], ByPoint]) -> None:
        self.batch, self.rng = batch, rng
        self._passes, self._states = passes, states

    @property
    def model(self) -> NGPT:
        """The model that is being trained."""
        return self._passes.model

    @cached_property
    def trace(self) -> Trace:
        """The pass over the whole batch, with its autograd graph."""
        states = self._states()
        return self._passes.trace(self._passes.frame(self.batch.inputs), states, states)

    def run(self, tokens: Array, edit: Edit | None = None) -> Trace:
        """Another pass, with its autograd graph. Keep its shape the same in every step, and it is compiled too.

        Args:
            tokens: Lines of ids, such as `step.batch.inputs`.
            edit: An edit to run the model through.
        """
        return self._passes.run(tokens, as_edit(edit))


@dataclass(frozen=True)
class Term:
    """A loss and its weight.

        ah.Term("anchor", ah.Anchor(axis).at(slices=[1, 2]), ah.schedules.anchor(0.1), concept="red")
        ah.Term("quiet", lambda step: step.trace.states(2)[..., 0].abs().mean(), 0.01)

    Args:
        name: The history has it as `<name>_loss`.
        loss: An `ah.Anchor`, an `ah.AntiSubspace`, or a function from an `ah.Step` to one number.
        weight: A number, or a function of the share of the run that is done, as in `ah.schedules`.
        concept: The batch's label that picks the tokens. An anchor needs one; otherwise all tokens count.
        point: A point inside the blocks that a function reads.
    """

    name: str
    loss: StreamLoss | Callable[[Step], Tensor]
    weight: float | Schedule = 1.0
    _: KW_ONLY
    concept: str | None = None
    point: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name or not callable(self.loss):
            raise AnchorHooksError(f"A term has a name and then a loss, not {brief((self.name, self.loss))}.")
        if isinstance(self.loss, Anchor) and self.concept is None:
            raise AnchorHooksError(
                f"The term {self.name!r} needs concept=, the name of the label whose tokens it pulls."
            )
        if isinstance(self.loss, StreamLoss) and self.point is not None:
            raise AnchorHooksError(f"Place the loss of {self.name!r} itself, with .at(point={self.point!r}).")
        if not isinstance(self.loss, StreamLoss) and self.concept is not None:
            raise AnchorHooksError(f"A function reads its own labels, with step.batch.labelled({self.concept!r}).")
        point_name(self.point)
        self.weight_at(0.0)

    def weight_at(self, done: float) -> float:
        """The weight at some time.

        Args:
            done: The share of the run that is done.
        """
        weight = self.weight(done) if callable(self.weight) else self.weight
        return real_number(f"The weight of {self.name!r}", weight, 0)
