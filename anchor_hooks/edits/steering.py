"""The operator that adds a direction."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from torch import Tensor

from anchor_adapters.base import Adapter
from anchor_adapters.errors import AnchorHooksError, brief, whole_number
from anchor_adapters.geometry import States, widened
from anchor_adapters.inputs import Array, as_tensor
from anchor_adapters.points import STREAM, Point
from anchor_hooks.edits.control_vectors import ControlVectors
from anchor_hooks.edits.operators import Number, SubspaceOperator, check_direction, setting
from anchor_hooks.edits.placement import PerSlice, chosen_indices, each_subspace
from anchor_hooks.edits.plan import Site
from anchor_hooks.subspaces.moments import finite_array
from anchor_hooks.subspaces.subspace import Feature, Subspace


@dataclass(frozen=True, eq=False, repr=False)
class Steer(SubspaceOperator):
    """Add a multiple of a direction.

    Args:
        subspace: One orthogonal direction or SAE feature, or a dict of them.
        amount: How much to add. A dict gives an amount for each slice, or each layer, and the edit then acts at those.
            A list or an array gives one for each line.
        unit: "length", or "gap" for the distance between the two classes that each direction was fitted to. An amount
            of 1 then takes one class's mean to the other's, at any slice.
    """

    amount: Number | Mapping[int, Number] | Array
    unit: Literal["length", "gap"] = field(default="length", kw_only=True)

    reads_cosine = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(amount=_parsed_amount(self.amount))
        if self.unit not in ("length", "gap"):
            raise AnchorHooksError(f"unit must be 'length' or 'gap', not {brief(self.unit)}.")
        for subspace in each_subspace(self.subspace):
            if not isinstance(subspace, Feature):
                check_direction("Steer", subspace)
            if self.unit == "gap" and subspace.rank and subspace.gap is None:
                raise AnchorHooksError(f"unit='gap' needs a direction fitted to two classes, and {subspace} is not.")

    @staticmethod
    def adding(vectors: ControlVectors) -> Steer:
        """The edit that adds a vector at each of some slices.

        Args:
            vectors: The vectors, by slice.
        """
        directions = {index: Subspace.from_vectors(vector) for index, vector in vectors.items()}
        return Steer(directions, {index: float(vector.norm()) for index, vector in vectors.items()})

    @property
    def tokenwise(self) -> bool:  # type: ignore[override]
        return not isinstance(self.amount, Tensor) or not self.amount.ndim

    def resolve(self, adapter: Adapter) -> Mapping[Point, Subspace | None]:
        subspaces = super().resolve(adapter)
        if not isinstance(self.amount, Mapping):
            return subspaces
        if self.slices is None and self.layers is None:
            is_on_stream = all(point.name == STREAM for point in subspaces)
            return self._at_own_depths("slices" if is_on_stream else "layers").resolve(adapter)
        for point in subspaces:
            self._amount_at(point.depth)
        return subspaces

    def move(self, states: States, site: Site) -> States:
        states = widened(states)
        amount = self._amount_at(site.point.depth)
        if not self.tokenwise:
            assert isinstance(amount, Tensor)
            if len(amount) != site.frame.total_lines:
                raise AnchorHooksError(
                    f"Steer has amounts for {len(amount)} lines, but there are {site.frame.total_lines}. "
                    "For an amount at each slice, give a dict."
                )
            amount = site.frame.for_each_line(amount).to(states)[:, None, None]
        return states + amount * self._unit_length(site.subspace) * site.subspace.like(states).basis[0]

    def control_vectors(self) -> ControlVectors:
        was_fitted_inside = isinstance(self.subspace, PerSlice) and self._point_for(self.subspace) != STREAM
        obstacles = {
            "positions": self.positions is not None,
            "a point inside the blocks": self._is_inside_a_block or was_fitted_inside,
            "a condition": bool(self.conditions),
            "keep_norm": self.keep_norm,
            "an amount for each line": not self.tokenwise,
        }
        for obstacle in filter(obstacles.get, obstacles):
            raise AnchorHooksError(f"A control vector can't hold {obstacle}, which {self!r} has.")
        return {
            index: self._amount_at(index) * self._unit_length(each) * each.basis[0]
            for index, each in self._directions_by_slice().items()
            if each.rank
        }

    def _directions_by_slice(self) -> dict[int, Subspace]:
        """Worked out with no model at hand, so only a fit knows how many slices there are."""
        keyed = dict(self.subspace.items) if isinstance(self.subspace, PerSlice) else {}
        slices = self.slices
        if slices is None and isinstance(self.amount, Mapping):
            slices = tuple(self.amount)
        if slices is None and keyed:
            slices = tuple(keyed)  # type: ignore[arg-type]
        first = each_subspace(self.subspace)[0]
        if first.origin is not None:
            slices = tuple(chosen_indices("slices", slices, first.origin.depth + 1))
            whole_number("A slice", slices[-1], 0, first.origin.depth)
        if not isinstance(slices, tuple) or min(slices) < 0:
            raise AnchorHooksError("A control vector needs its slices listed, from 0, as in .at(slices=range(8, 16)).")
        if missing := [index for index in slices if keyed and index not in keyed]:
            raise AnchorHooksError(f"There is no subspace for slice {missing[0]}, only for {list(keyed)}.")
        return {index: keyed.get(index, first) for index in slices}

    def _at_own_depths(self, name: str) -> Steer:
        assert isinstance(self.amount, Mapping)
        return replace(self, **{name: tuple(self.amount)})  # type: ignore[arg-type]

    def _amount_at(self, depth: int) -> Number:
        if not isinstance(self.amount, Mapping):
            return self.amount  # type: ignore[return-value]
        if depth not in self.amount:
            raise AnchorHooksError(f"Steer is placed at {depth}, and has amounts only for {list(self.amount)}.")
        return self.amount[depth]

    def _unit_length(self, subspace: Subspace) -> float:
        return (subspace.gap or 0.0) if self.unit == "gap" else 1.0


def _parsed_amount(amount: object) -> Number | dict[int, Number]:
    if isinstance(amount, Mapping) and amount:
        return {whole_number("A key of amount", key, 0): setting("amount", each) for key, each in amount.items()}
    if not isinstance(amount, list | tuple) and not getattr(amount, "ndim", 0):
        return setting("amount", amount)
    by_line = as_tensor("amount", amount)
    if by_line.numel() == 1:
        return setting("amount", by_line)
    if by_line.ndim != 1 or not len(by_line):
        raise AnchorHooksError(f"amount must be a number, a dict by slice, or one for each line, not {brief(amount)}.")
    checked = finite_array("amount", by_line)
    return checked if by_line.requires_grad else checked.clone()
