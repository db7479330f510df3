"""The interface for running a batch in a layout of the model's own choice."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from jaxtyping import Bool, Float, Int
from torch import Tensor

from anchor_adapters.frame import Mask
from anchor_adapters.points import Point

ByPoint = dict[Point, Tensor]
EditStates = Callable[[Point, Tensor], Tensor]
"""An edit, worked out for one pass: from the states that arrive at a point to those that leave it."""


class Packing(ABC):
    """A batch whose states are `[1, row, d_model]`, with tokens that must have equal states sharing a row.

    It runs without hooks, so several threads may run one model at once.
    """

    rows: Int[Tensor, "line column"]
    """Each token's row."""
    first_read: int
    """The last slice's columns before this one may be left as NaN."""

    @abstractmethod
    def arrange(self, mask: Mask) -> Bool[Tensor, "1 row"]:
        """A mask over the tokens as one over the rows."""

    @abstractmethod
    def run(self, edit: EditStates, start: tuple[int, Tensor] | None = None) -> tuple[ByPoint, ByPoint]:
        """The states that arrive at and leave each slice. `start` gives those arriving at a later one, to skip to."""

    @abstractmethod
    def take(self, states: Float[Tensor, "1 row d_model"], rows: Int[Tensor, " chosen"]) -> Tensor:
        """Some rows of a slice's states, as `[chosen, d_model]`."""

    @abstractmethod
    def unembed(self, states: Float[Tensor, "chosen d_model"]) -> Float[Tensor, "chosen d_vocab"]:
        """The logits of some final states."""

    def can_arrange(self, mask: Mask) -> bool:
        """Whether a mask treats alike all tokens that share a row."""
        return self.arrange(mask)[0, self.rows].equal(mask)
