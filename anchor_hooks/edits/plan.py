"""An edit worked out for one model: which operators act at each point, and on which tokens of a pass."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from anchor_adapters import cpu
from anchor_adapters.base import Adapter
from anchor_adapters.errors import AnchorHooksError
from anchor_adapters.frame import Frame, Mask
from anchor_adapters.packing import Packing
from anchor_adapters.points import STREAM, Point
from anchor_adapters.positions import Positions
from anchor_adapters.scope import Editor
from anchor_hooks.subspaces.subspace import Subspace


class Site(NamedTuple):
    """What an operator knows besides the states.

    Attributes:
        point: Where the states are.
        given_subspace: The operator's subspace there, if it has one.
        frame: The batch.
        selected: The tokens whose states will be kept, or None for all.
        on_sphere: Whether the states have unit length, and will be given it again.
    """

    point: Point
    given_subspace: Subspace | None
    frame: Frame
    selected: Tensor | None
    on_sphere: bool

    @property
    def subspace(self) -> Subspace:
        """The subspace of a `SubspaceOperator` at this point."""
        assert self.given_subspace is not None
        return self.given_subspace


class Step(Protocol):
    """What a plan needs of an operator."""

    @property
    def positions(self) -> Positions | None:
        """The tokens that it acts on."""

    @property
    def tokenwise(self) -> bool:
        """Whether each state's fate depends on that state alone."""

    @property
    def mixes_lines(self) -> bool:
        """Whether a line's fate may depend on the other lines."""

    def resolve(self, adapter: Adapter) -> Mapping[Point, Subspace | None]:
        """The points that it acts on, each with its subspace."""

    def act(self, states: Tensor, site: Site) -> Tensor:
        """The states that leave it."""


Actions = list[tuple[Step, Site]]


class Plan(Editor):
    """Some operators, in order, on one model."""

    def __init__(self, operators: Sequence[Step], adapter: Adapter) -> None:
        self.adapter, self.operators = adapter, operators
        self._resolved = [operator.resolve(adapter) for operator in operators]
        self.points = dict.fromkeys(point.whole for subspaces in self._resolved for point in subspaces).keys()
        self.selectors = [operator.positions for operator in operators if operator.positions is not None]
        self.tokenwise = all(operator.tokenwise for operator in operators)
        self.mixes_lines = any(operator.mixes_lines for operator in operators)

    def check(self, frame: Frame) -> None:
        for positions in self.selectors:
            positions.check(frame)

    def check_start(self, frame: Frame, earlier: Frame | None) -> None:
        for positions in self.selectors if frame.start else ():
            _check_cached_part(positions, frame, earlier)
        skipped = [point for point in self.points if point.depth < frame.first_layer + (point.name == STREAM)]
        if frame.first_layer and skipped and earlier is None:
            raise AnchorHooksError(
                f"start_at_layer={frame.first_layer} starts after {min(skipped)}, where this edit acts. "
                "Compute the earlier states inside `applied` too, or place the edit later."
            )

    def masks(self, frame: Frame) -> list[Mask | None]:
        """The tokens of a pass that each operator acts on, or None for all."""
        real = frame.real if frame.is_padded else None
        masks = (real if each.positions is None else each.positions.select(frame) for each in self.operators)
        return [None if mask is None else mask[:, frame.window] for mask in masks]

    def for_pass(self, frame: Frame, packing: Packing | None = None, masks: list[Mask | None] | None = None) -> "Pass":
        """What the plan does in a pass whose states may have a `packing`. Give `masks` if you have them already."""
        actions: dict[Point, Actions] = {}
        masks = self.masks(frame) if masks is None else masks
        for operator, subspaces, mask in zip(self.operators, self._resolved, masks, strict=True):
            if mask is not None and not mask.any():
                continue
            selected = None if mask is None or mask.all() else mask if packing is None else packing.arrange(mask)
            for point, subspace in subspaces.items():
                on_sphere = self.adapter.on_sphere and point.name in (STREAM, "resid_mid")
                site = Site(point, subspace, frame, selected, on_sphere)
                actions.setdefault(point.whole, []).append((operator, site))
        return Pass(actions)


@dataclass(frozen=True)
class Pass:
    """A plan for one forward pass: call it with a point and the states that arrive there."""

    actions: dict[Point, Actions]

    def __call__(self, point: Point, states: Tensor) -> Tensor:
        actions = self.actions.get(point)
        if not actions:
            return states
        runs = cpu.cache_sized(states)
        if len(runs) > 1 and not states.requires_grad and all(operator.tokenwise for operator, _ in actions):
            return torch.cat([_act(_narrowed(actions, lines), states[lines]) for lines in runs])
        return _act(actions, states)


def _check_cached_part(positions: Positions, frame: Frame, earlier: Frame | None) -> None:
    wanted = positions.select(frame)[:, : frame.start]
    if earlier is None and wanted.any():
        raise AnchorHooksError(
            f"The positions {positions} reach into a KV cache that was filled without this edit. "
            "Fill it inside `applied`, or select later positions."
        )
    was_prefix = earlier is not None and earlier.real.shape == wanted.shape and not earlier.has_generated
    if earlier is not None and was_prefix and not positions.select(earlier).equal(wanted):
        raise AnchorHooksError(
            f"The positions {positions} took the end of an earlier pass for the end of the prompt, which now goes on. "
            "Give the prompt in one pass, or fill the KV cache before `applied`."
        )


def _act(actions: Actions, states: Tensor) -> Tensor:
    if actions[0][1].point.head is None:
        for operator, site in actions:
            states = operator.act(states, site)
        return states
    heads = dict(enumerate(states.unbind(2)))
    for operator, site in actions:
        assert site.point.head is not None
        heads[site.point.head] = operator.act(heads[site.point.head], site)
    return torch.stack(list(heads.values()), dim=2)


def _narrowed(actions: Actions, lines: slice) -> Actions:
    return [
        (operator, site if site.selected is None else site._replace(selected=site.selected[lines]))
        for operator, site in actions
    ]
