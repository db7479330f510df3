"""An edit worked out for one model: which operators act at each slice, and on which tokens of a pass."""

from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from anchor_adapters import cpu
from anchor_adapters.errors import AnchorHooksError
from anchor_adapters.frame import Frame
from anchor_adapters.stream import Stream
from anchor_hooks.hooks.positions import Mask

if TYPE_CHECKING:
    from anchor_hooks.hooks.edit import Operator


class Site(NamedTuple):
    """What an operator knows besides the states."""

    slice: int
    subspace: Any
    frame: Frame
    selected: Mask | None
    """None where every state is selected."""


Actions = list[tuple["Operator", Site]]


class Plan:
    def __init__(self, operators: "tuple[Operator, ...]", stream: Stream) -> None:
        self.stream = stream
        self.steps = [(operator, operator.resolve(stream)) for operator in operators]
        self.slices = sorted({index for _, subspaces in self.steps for index in subspaces})
        self.tokenwise = all(operator.tokenwise for operator in operators)
        self.positional = any(operator.positions is not None for operator in operators)

    def check(self, frame: Frame, past_was_edited: bool = True) -> None:
        for positions in (operator.positions for operator, _ in self.steps if operator.positions is not None):
            positions.check(self.stream, frame)
            if frame.start and not past_was_edited and positions.mask(self.stream, frame)[:, : frame.start].any():
                raise AnchorHooksError(
                    f"The positions {positions} reach into a KV cache that was filled without this edit. "
                    "Fill it inside `applied`, or select later positions."
                )

    def masks(self, frame: Frame) -> list[Mask | None]:
        """The tokens of a pass that each operator acts on, or None for all."""
        real = frame.real if frame.is_padded else None
        selectors = (operator.positions for operator, _ in self.steps)
        masks = (real if positions is None else positions.mask(self.stream, frame) for positions in selectors)
        return [mask if mask is None else mask[:, frame.start :] for mask in masks]

    def for_pass(self, frame: Frame, masks: list[Mask | None] | None = None) -> "Pass":
        """Give `masks` if the states are laid out in some other way than the frame's new columns."""
        actions: dict[int, Actions] = {}
        masks = self.masks(frame) if masks is None else masks
        for (operator, subspaces), mask in zip(self.steps, masks, strict=True):
            if mask is not None and not mask.any():
                continue
            selected = None if mask is None or mask.all() else mask
            for index, subspace in subspaces.items():
                actions.setdefault(index, []).append((operator, Site(index, subspace, frame, selected)))
        return Pass(actions, self.stream.on_sphere)


class Pass(NamedTuple):
    actions: dict[int, Actions]
    on_sphere: bool

    def edit(self, index: int, states: Tensor) -> Tensor:
        actions = self.actions.get(index, [])
        splits = actions and not states.requires_grad and all(operator.tokenwise for operator, _ in actions)
        if splits and len(runs := cpu.cache_sized(states)) > 1:
            return torch.cat([self._act(_narrowed(actions, lines), states[lines]) for lines in runs])
        return self._act(actions, states)

    def _act(self, actions: Actions, states: Tensor) -> Tensor:
        for operator, site in actions:
            states = operator.act(states, site, self.on_sphere)
        return states


def _narrowed(actions: Actions, lines: slice) -> Actions:
    return [
        (operator, site if site.selected is None else site._replace(selected=site.selected[lines]))
        for operator, site in actions
    ]
