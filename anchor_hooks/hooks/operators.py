"""The operators that move states relative to a subspace, and the one that runs your own function."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from anchor_adapters.errors import AnchorHooksError, brief, real_number
from anchor_adapters.stream import Stream
from anchor_hooks.hooks.edit import Operator
from anchor_hooks.hooks.placement import PerSlice, parse_subspaces, resolve_slices, subspace_by_slice
from anchor_hooks.hooks.plan import Site
from anchor_hooks.subspaces.geometry import States, length, widened
from anchor_hooks.subspaces.subspace import Subspace

Number = float | Tensor
"""A setting may be a one-element tensor, so that it can be learned."""


@dataclass(frozen=True, eq=False, repr=False)
class SubspaceOperator(Operator):
    subspace: Any
    """A Subspace, or a dict with one for each slice."""

    needs_direction: ClassVar[bool] = True
    reads_cosine: ClassVar[bool] = True
    ranges: ClassVar[dict[str, tuple[float, ...]]]

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(subspace=parse_subspaces(self.subspace))
        self._set(**{name: _number(name, getattr(self, name), *bounds) for name, bounds in self.ranges.items()})
        for _, subspace in self.subspace.items if isinstance(self.subspace, PerSlice) else [(None, self.subspace)]:
            if self.needs_direction and (subspace.rank > 1 or not subspace.is_orthogonal):
                raise AnchorHooksError(
                    f"{type(self).__name__} needs one orthogonal direction, and {subspace} is "
                    f"{'of higher rank' if subspace.rank > 1 else 'oblique or has a mean'}. "
                    "Use Project, or take a direction with Subspace.from_vectors(subspace.basis[0])."
                )

    def resolve(self, stream: Stream) -> dict[int, Subspace | None]:
        subspaces = subspace_by_slice(self.subspace, self.slices, stream)
        for subspace in set(subspaces.values()):
            subspace.check_against(stream, self.reads_cosine or self.keep_norm)
        return {index: subspace for index, subspace in subspaces.items() if subspace.rank}


@dataclass(frozen=True, eq=False, repr=False)
class Project(SubspaceOperator):
    """Remove `strength` times the state's part in the subspace. Strength 2 is a reflection."""

    strength: Number = 1.0

    needs_direction = False
    reads_cosine = False
    ranges: ClassVar = {"strength": ()}

    def move(self, states: States, site: Site) -> States:
        states = widened(states)
        return site.subspace.add(states, site.subspace.coefficients(states), -self.strength)


@dataclass(frozen=True, eq=False, repr=False)
class Lobe(SubspaceOperator):
    """Where the alignment α reaches `threshold`, remove `strength · ((α − threshold) / (1 − threshold)) ^ power` of
    the state's component. Less aligned states are left exactly as they are.
    """

    threshold: Number
    strength: Number = 1.0
    power: Number = 1.0

    ranges: ClassVar = {"threshold": (0, 0.999999), "strength": (), "power": (0,)}

    def move(self, states: States, site: Site) -> States:
        states = widened(states)
        component = site.subspace.coefficients(states)
        excess = (component / length(states)[..., None] - self.threshold) / (1 - self.threshold)
        # The floor keeps the gradient of a fractional power finite.
        fraction = torch.where(excess >= 0, excess.clamp(1e-30, 1) ** self.power, 0.0)
        return site.subspace.add(states, component * fraction, -self.strength)


@dataclass(frozen=True, eq=False, repr=False)
class Repel(SubspaceOperator):
    """Rotate states whose alignment reaches `threshold` until it is `ceiling`, or with `smooth` onto a curve that
    leaves the identity at the threshold and levels off at the ceiling. A state exactly on the axis stays.
    """

    threshold: Number
    ceiling: Number
    smooth: bool = False

    ranges: ClassVar = {"threshold": (-1, 0.999999), "ceiling": (-1, 1)}

    def move(self, states: States, site: Site) -> States:
        states = widened(states)
        along = site.subspace.coefficients(states)
        across = site.subspace.add(states, -along)
        size, across_size = length(states)[..., None], length(across)[..., None]
        alignment = along / size
        target = self._landing(alignment)
        sine = (1 - target * target).clamp_min(1e-24).sqrt()
        rotated = site.subspace.add(across * (sine * size / across_size), target * size)
        return torch.where((alignment >= self.threshold) & (across_size > 1e-6 * size), rotated, states)

    def _landing(self, alignment: Tensor) -> Tensor:
        if not self.smooth:
            return torch.zeros_like(alignment) + self.ceiling
        # The Bézier's control points are evenly spaced in α, so its parameter is linear in α.
        t = ((alignment - self.threshold) / (1 - self.threshold)).clamp(0, 1)
        second = self.threshold + (1 - self.threshold) / 3
        return (1 - t) ** 3 * self.threshold + 3 * (1 - t) ** 2 * t * second + t * t * (3 - 2 * t) * self.ceiling


@dataclass(frozen=True, eq=False, repr=False)
class Steer(SubspaceOperator):
    """Add `amount` times the unit direction."""

    amount: Number

    reads_cosine = False
    ranges: ClassVar = {"amount": ()}

    def move(self, states: States, site: Site) -> States:
        states = widened(states)
        return states + self.amount * site.subspace.like(states)[0][0]


@dataclass(frozen=True, eq=False, repr=False)
class Apply(Operator):
    """Run `fn` on a copy of a slice's states, `[batch, pos, d_model]`, and keep its result at the selected tokens."""

    fn: Callable[[Tensor], Tensor]

    tokenwise = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not callable(self.fn):
            raise AnchorHooksError(f"Apply takes a function from states to states, not {brief(self.fn)}.")

    @property
    def name(self) -> str:
        return getattr(self.fn, "__name__", None) or brief(self.fn)

    def resolve(self, stream: Stream) -> dict[int, Subspace | None]:
        return dict.fromkeys(resolve_slices(self.slices, stream))

    def move(self, states: States, site: Site) -> States:
        moved = self.fn(states.clone())
        if not isinstance(moved, Tensor) or moved.shape != states.shape:
            found = f"shape {list(moved.shape)}" if isinstance(moved, Tensor) else brief(moved)
            raise AnchorHooksError(f"{self.name} must return states of shape {list(states.shape)}, not {found}.")
        return moved


def _number(name: str, value: Any, *bounds: float) -> Number:
    if not isinstance(value, Tensor) or value.numel() != 1:
        return real_number(name, value, *bounds)
    checked = real_number(name, value.item(), *bounds)
    return value.reshape(()) if value.requires_grad else checked
