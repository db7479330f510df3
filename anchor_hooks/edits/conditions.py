"""What `edit.when` adds to an operator: a test of each state."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from jaxtyping import Bool
from torch import Tensor

from anchor_adapters.base import Adapter
from anchor_adapters.errors import AnchorHooksError, brief, real_number, whole_number
from anchor_adapters.geometry import States
from anchor_adapters.io.values import Storable
from anchor_adapters.points import STREAM, Point
from anchor_hooks.edits.placement import Placed, Subspaces, each_subspace, parse_subspaces
from anchor_hooks.subspaces.subspace import Subspace

Reading = Literal["alignment", "coefficient"]


@dataclass(frozen=True, eq=False, repr=False)
class Condition(Storable):
    """See `Edit.when`.

    Attributes:
        steps_back: How many operators before this one the same `when` covers. All test what reached the first.
    """

    subspace: Subspaces
    above: float | None
    below: float | None
    reads: Reading
    steps_back: int = 0

    def __post_init__(self) -> None:
        if self.reads not in ("alignment", "coefficient"):
            raise AnchorHooksError(f"reads must be 'alignment' or 'coefficient', not {brief(self.reads)}.")
        vars(self)["subspace"] = parse_subspaces(self.subspace)
        if self.reads == "coefficient" and any(each.rank > 1 for each in each_subspace(self.subspace)):
            raise AnchorHooksError("A condition on the coefficient needs one direction. Use the alignment for a span.")
        span = (-1, 1) if self.reads == "alignment" else ()
        limits = {name: limit for name in ("above", "below") if (limit := getattr(self, name)) is not None}
        vars(self).update({name: real_number(f"The {self.reads} {name}=", x, *span) for name, x in limits.items()})
        if not limits or limits.get("above", -float("inf")) >= limits.get("below", float("inf")):
            raise AnchorHooksError("when needs above= or below=, or both with above the lower.")
        whole_number("steps_back", self.steps_back, 0)

    def resolve(self, adapter: Adapter, points: Collection[Point]) -> dict[Point, Subspace]:
        """Its subspace at each of the `points` where its operator acts."""
        found: dict[Point, Subspace] = {}
        for point in points:
            inside = {"point": point.name, "layers": point.depth, "heads": point.head}
            place = Placed(slices=point.depth) if point.name == STREAM else Placed(**inside)  # type: ignore[arg-type]
            found |= place.subspaces(self.subspace, adapter, reads_cosine=self.reads == "alignment")
        return found

    def holds(self, states: States, subspace: Subspace) -> Bool[Tensor, "*sites"]:
        """Which `states` pass."""
        values = subspace.alignment(states) if self.reads == "alignment" else subspace.coefficients(states).sum(-1)
        passes = values.isfinite()
        if self.above is not None:
            passes &= values > self.above
        if self.below is not None:
            passes &= values < self.below
        return passes

    def __repr__(self) -> str:
        limits = [f"{name}={getattr(self, name)}" for name in ("above", "below") if getattr(self, name) is not None]
        settings = [repr(self.subspace), *limits, *[f"reads={self.reads!r}"] * (self.reads != "alignment")]
        return f"when({', '.join(settings)})"
