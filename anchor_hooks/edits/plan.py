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
from anchor_hooks.edits.conditions import Condition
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

    @property
    def conditions(self) -> Sequence[Condition]:
        """What a state must pass, to be acted on."""

    def resolve(self, adapter: Adapter) -> Mapping[Point, Subspace | None]:
        """The points that it acts on, each with its subspace."""

    def act(self, states: Tensor, site: Site) -> Tensor:
        """The states that leave it."""


class Action(NamedTuple):
    """One operator at one site.

    Attributes:
        step: Its place in the edit.
        gates: Its conditions, each with its subspace here.
    """

    operator: Step
    site: Site
    step: int
    gates: list[tuple[Condition, Subspace]]


Actions = list[Action]


class Plan(Editor):
    """Some operators, in order, on one model."""

    def __init__(self, operators: Sequence[Step], adapter: Adapter) -> None:
        self.adapter, self.operators = adapter, operators
        self._resolved = [operator.resolve(adapter) for operator in operators]
        self._gates = [
            [(condition, condition.resolve(adapter, points)) for condition in operator.conditions]
            for operator, points in zip(operators, self._resolved, strict=True)
        ]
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

    def for_pass(self, frame: Frame, packing: Packing | None = None, masks: list[Mask | None] | None = None) -> Pass:
        """What the plan does in a pass whose states may have a `packing`. Give `masks` if you have them already."""
        actions: dict[Point, Actions] = {}
        masks = self.masks(frame) if masks is None else masks
        for step, (operator, subspaces, mask) in enumerate(zip(self.operators, self._resolved, masks, strict=True)):
            if mask is not None and not mask.any():
                continue
            selected = None if mask is None or mask.all() else mask if packing is None else packing.arrange(mask)
            for point, subspace in subspaces.items():
                on_sphere = self.adapter.on_sphere and point.name in (STREAM, "resid_mid")
                site = Site(point, subspace, frame, selected, on_sphere)
                gates = [(condition, by_point[point]) for condition, by_point in self._gates[step]]
                actions.setdefault(point.whole, []).append(Action(operator, site, step, gates))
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
        if len(runs) > 1 and not states.requires_grad and all(each.operator.tokenwise for each in actions):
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
    if actions[0].site.point.head is None:
        return _in_turn(actions, states)
    heads = [
        _in_turn([action for action in actions if action.site.point.head == head], head_states)
        for head, head_states in enumerate(states.unbind(2))
    ]
    return torch.stack(heads, dim=2)


def _in_turn(actions: Actions, states: Tensor) -> Tensor:
    arrived: dict[int, Tensor] = {}
    for operator, site, step, gates in actions:
        arrived[step] = states
        for condition, subspace in gates:
            first_covered = min(each for each in arrived if each >= step - condition.steps_back)
            passes = condition.holds(arrived[first_covered].detach(), subspace)
            site = site._replace(selected=passes if site.selected is None else passes & site.selected.to(passes.device))
        states = operator.act(states, site)
    return states


def _narrowed(actions: Actions, lines: slice) -> Actions:
    def narrowed(site: Site) -> Site:
        return site if site.selected is None else site._replace(selected=site.selected[lines])

    return [action._replace(site=narrowed(action.site)) for action in actions]
