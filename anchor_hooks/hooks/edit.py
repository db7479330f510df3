"""Edits: what every operator can do, and how they compose."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor

from anchor_adapters.errors import AnchorHooksError, brief
from anchor_adapters.files import PathLike
from anchor_adapters.stream import Model, Stream
from anchor_hooks.hooks import attaching
from anchor_hooks.hooks.placement import Placed
from anchor_hooks.hooks.plan import Plan, Site
from anchor_hooks.subspaces.geometry import States, dot, widened
from anchor_hooks.subspaces.subspace import Subspace


class Edit(ABC):
    """An immutable change to the residual stream. `a >> b` is `a` and then `b`."""

    @property
    @abstractmethod
    def steps(self) -> tuple["Operator", ...]: ...

    @abstractmethod
    def at(self, slices: Any = None, positions: Any = None) -> "Edit": ...

    def __rshift__(self, other: "Edit") -> "Chain":
        return Chain(self.steps + other.steps) if isinstance(other, Edit) else NotImplemented

    def applied(self, model: Model) -> AbstractContextManager[Model]:
        """A context in which the model runs edited. It follows padding and generation."""
        return attaching.applied(self.plan(model))

    def fwd_hooks(
        self, model: Model, attention_mask: Any = None, tokens: Any = None
    ) -> list[tuple[str, Callable[..., Tensor]]]:
        """Hooks for TransformerLens's `run_with_hooks` and `hooks`, for one forward pass.

        They see only states, so give them the mask if the batch is padded, and the ids if you select by `Token` or
        by role in a prompt that starts mid-line.
        """
        return attaching.fwd_hooks(self.plan(model), attention_mask, tokens)

    def plan(self, model: Model) -> Plan:
        return Plan(self.steps, Stream(model))

    def save(self, path: PathLike) -> None:
        """Write the whole edit to one safetensors file, for `ah.load_edit`."""
        from anchor_hooks.hooks.storage import save_edit  # it rebuilds the operators, so it imports this module

        save_edit(self, path)


@dataclass(frozen=True, eq=False, repr=False)
class Operator(Placed, Edit):
    """One kind of change in one place. `keep_norm` restores each state's length, as the nGPT's stream always does."""

    keep_norm: bool = field(default=False, kw_only=True)

    tokenwise: ClassVar[bool] = True
    """Whether a state's fate depends on that state alone, so that a sweep may compute equal states once."""

    @property
    def steps(self) -> tuple["Operator", ...]:
        return (self,)

    @abstractmethod
    def resolve(self, stream: Stream) -> dict[int, Subspace | None]:
        """The slices that this acts on in a model, each with its subspace."""

    @abstractmethod
    def move(self, states: States, site: Site) -> States: ...

    def act(self, states: States, site: Site, on_sphere: bool) -> States:
        moved = self.move(states, site)
        if on_sphere or self.keep_norm:
            moved = _rescaled(widened(moved), widened(states), on_sphere)
        moved = moved if moved.dtype == states.dtype else moved.to(states.dtype)
        return (
            moved if site.selected is None else torch.where(site.selected.to(states.device)[..., None], moved, states)
        )


@dataclass(frozen=True, eq=False, repr=False)
class Chain(Edit):
    parts: tuple[Operator, ...]

    @property
    def steps(self) -> tuple[Operator, ...]:
        return self.parts

    def at(self, slices: Any = None, positions: Any = None) -> "Chain":
        """Move every part."""
        return Chain(tuple(part.at(slices, positions) for part in self.parts))

    def __repr__(self) -> str:
        return " >> ".join(map(repr, self.parts))


def as_edit(edit: Any) -> Edit:
    """None is the edit that does nothing."""
    if edit is not None and not isinstance(edit, Edit):
        raise AnchorHooksError(f"Expected an edit such as ah.Project(subspace), not {brief(edit)}.")
    return Chain(()) if edit is None else edit


def _rescaled(moved: States, states: States, to_unit: bool) -> States:
    before, after = dot(states, states), dot(moved, moved)
    target = before
    if to_unit:
        # A state that didn't move, or that is unit to within rounding, is scaled by exactly 1.
        target = torch.where((after == before) | ((after - 1).abs() < 1e-6), after.detach(), 1.0)
    survives = after > 1e-12 * before  # below this only rounding is left, and it points anywhere
    ratio = torch.where(survives, target, 1.0) / torch.where(survives, after, 1.0)
    return moved * (ratio.sqrt() * survives)[..., None]
