"""The operators that move states relative to a subspace, and the one that runs your own function."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from anchor_adapters.base import Adapter
from anchor_adapters.errors import AnchorHooksError, brief, real_number
from anchor_adapters.geometry import States, length, widened
from anchor_adapters.points import Point
from anchor_hooks.edits.edit import Operator
from anchor_hooks.edits.placement import Subspaces, each_subspace, parse_subspaces
from anchor_hooks.edits.plan import Site
from anchor_hooks.subspaces.subspace import Subspace

Number = float | Tensor
"""A setting may be a one-element tensor, so that it can be learned."""


@dataclass(frozen=True, eq=False, repr=False)
class SubspaceOperator(Operator):
    """An operator that has a subspace at each point, which its `move` gets as `site.subspace`.

        @dataclass(frozen=True)
        class Cap(ah.SubspaceOperator):
            limit: float

            def move(self, states, site):
                excess = (site.subspace.coefficients(states) - self.limit).relu()
                return site.subspace.add(states, -excess)

    Args:
        subspace: One subspace for everywhere, or a dict of them as a fit gives. The edit then acts where it has one.
    """

    subspace: Subspaces

    needs_direction: ClassVar[bool] = False
    """Set this to refuse any subspace but one orthogonal direction."""
    reads_cosine: ClassVar[bool] = True
    """Clear this if the result doesn't depend on a state's length, so that centering the stream can't change it."""
    ranges: ClassVar[dict[str, tuple[float, ...]]] = {}
    """The fields that are numbers, each with any lowest and highest value."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(subspace=parse_subspaces(self.subspace))
        self._set(**{name: setting(name, getattr(self, name), *bounds) for name, bounds in self.ranges.items()})
        for subspace in each_subspace(self.subspace) if self.needs_direction else ():
            check_direction(type(self).__name__, subspace)

    def resolve(self, adapter: Adapter) -> Mapping[Point, Subspace | None]:
        subspaces = self.subspaces(self.subspace, adapter, self.reads_cosine or self.keep_norm)
        return {point: subspace for point, subspace in subspaces.items() if subspace.rank}


@dataclass(frozen=True, eq=False, repr=False)
class Project(SubspaceOperator):
    """Remove `strength` times the state's part in the subspace.

    Args:
        subspace: One subspace, or a dict of them as a fit gives.
        strength: The share to remove. 2 is a reflection.
    """

    strength: Number = 1.0

    tokenwise = True
    reads_cosine = False
    ranges: ClassVar = {"strength": ()}

    def move(self, states: States, site: Site) -> States:
        states = widened(states)
        return site.subspace.add(states, site.subspace.coefficients(states), -self.strength)


@dataclass(frozen=True, eq=False, repr=False)
class Lobe(SubspaceOperator):
    """Remove more of a direction the better a state is aligned with it, and leave other states exactly as they are.

    At an alignment α, the share `strength · ((α − threshold) / (1 − threshold)) ^ power` goes.

    Args:
        subspace: One orthogonal direction, or a dict of them.
        threshold: The alignment at which it starts.
        strength: The share removed from a state that lies on the direction.
        power: How the share grows in between. At 0 it is a step.
    """

    threshold: Number
    strength: Number = 1.0
    power: Number = 1.0

    tokenwise = needs_direction = True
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
    """Rotate well-aligned states away from a direction. A state that lies exactly on it stays.

    Args:
        subspace: One orthogonal direction, or a dict of them.
        threshold: The alignment from which a state is rotated.
        ceiling: The alignment that it ends at.
        smooth: Whether it lands on a curve instead, which leaves the identity at the threshold and levels off at the
            ceiling.
    """

    threshold: Number
    ceiling: Number
    smooth: bool = False

    tokenwise = needs_direction = True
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
class Clamp(SubspaceOperator):
    """Set each state's coefficient, whatever it was. At 0 this is `Project`.

    Where lengths are restored afterwards, as on the nGPT, that scales the coefficient too.

    Args:
        subspace: One subspace, or a dict of them as a fit gives.
        value: The coefficient of each of its directions. For an SAE feature, its activation.
    """

    value: Number

    tokenwise = True
    reads_cosine = False
    ranges: ClassVar = {"value": ()}

    def move(self, states: States, site: Site) -> States:
        states = widened(states)
        return site.subspace.add(states, self.value - site.subspace.coefficients(states))


@dataclass(frozen=True, eq=False, repr=False)
class Apply(Operator):
    """Run a function of your own, and keep its result at the selected tokens. To save one, write an `Operator`.

    Args:
        fn: From a copy of the states at one point, `[line, column, width]`, to new ones. At `"z"` it gets one head at
            a time. In a sweep it gets all the lines at once, unless you give a `batch_size`; past 16 batches' worth
            it asks for one.
    """

    fn: Callable[[Tensor], Tensor]

    mixes_lines = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if not callable(self.fn):
            raise AnchorHooksError(f"Apply takes a function from states to states, not {brief(self.fn)}.")

    def move(self, states: States, site: Site) -> States:
        return self.fn(states.clone())


def check_direction(operator: str, subspace: Subspace) -> None:
    """Refuse any subspace but one orthogonal direction."""
    if subspace.rank > 1 or not subspace.is_orthogonal:
        raise AnchorHooksError(
            f"{operator} needs one orthogonal direction, and {subspace} is "
            f"{'of higher rank' if subspace.rank > 1 else 'oblique or has a mean'}. "
            "Use Project, or take a direction with Subspace.from_vectors(subspace.basis[0])."
        )


def setting(name: str, value: object, *bounds: float) -> Number:
    """One number within any `bounds`. It stays a tensor if it is being learned."""
    if not isinstance(value, Tensor) or value.numel() != 1:
        return real_number(name, value, *bounds)
    checked = real_number(name, value.item(), *bounds)
    return value.reshape(()) if value.requires_grad else checked
