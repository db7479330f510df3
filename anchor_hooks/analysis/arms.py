"""The forms in which many edits are given, and the dimensions that they become."""

import itertools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import cast

import numpy as np

from anchor_adapters.adapting import adapt
from anchor_adapters.base import Adapter, Model
from anchor_adapters.errors import AnchorHooksError, brief
from anchor_adapters.frame import Frame
from anchor_hooks.edits.edit import Edit, as_edit
from anchor_hooks.edits.plan import Plan

Arm = Edit | Model | Callable[[Model], Edit | Model | None] | None
"""An edit, None for the clean pass, another model, or a function from the model to one of those."""
Axes = dict[str, list[Hashable]]
"""The labels of each dimension."""


class Grid:
    """An edit for each combination of settings, which become dimensions of a sweep's result.

        ah.Grid(lambda depth, strength: ah.Project(sub, strength).at(depth), depth=range(5), strength=[0.5, 1])

    Args:
        make: Takes one value of each setting by name, and returns the edit.
        **settings: The values of each. Give them as a dict to label them.
    """

    def __init__(self, make: Callable[..., Arm], /, **settings: Iterable[object]) -> None:
        options = {name: _by_label(name, each, lambda value: value) for name, each in settings.items()}
        self.axes: Axes = {name: list(each) for name, each in options.items()}
        combinations = itertools.product(*(each.values() for each in options.values()))
        self.edits = [make(**dict(zip(options, values, strict=True))) for values in combinations]


Arms = Arm | Grid | Sequence[Arm] | Mapping[str, Arm]


def listed_arms(edits: Arms, axes: Axes) -> list[Arm]:
    """Each of some `edits`, in the order of the dimensions that this adds to `axes`."""
    if not isinstance(edits, Grid):
        return listed("edit", edits, _edit_label, axes)
    axes |= edits.axes
    return edits.edits


def check_distinct(names: Sequence[str], among: str) -> None:
    """Refuse names that would clash in one Dataset."""
    if clashes := [name for name in names if names.count(name) > 1]:
        raise AnchorHooksError(f"{clashes[0]!r} names two things among the {among} and dimensions. Rename one.")


def check_stands_in(other: Adapter, adapter: Adapter, frame: Frame, is_hooked: bool) -> None:
    """Refuse an `other` model as an edit of this one, if it would read `frame` otherwise or lack its hooks."""
    if is_hooked:
        raise AnchorHooksError("This model has hooks on it, which the other model in the sweep would lack.")
    if not other.tokenization.reads_alike(frame.tokenization, frame.ids.unique().tolist()):
        raise AnchorHooksError(
            f"{other.name} has another vocabulary than {adapter.name}, so it is no edit of it. Give both as `models`."
        )


def listed[Item](dim: str, given: object, label: Callable[[Item], object], axes: Axes) -> list[Item]:
    """The values of a dict or a list, whose labels go in `axes`; or a single value, which gets no dimension."""
    if not isinstance(given, Mapping | list | tuple):
        return [cast(Item, given)]
    by_label = _by_label(f"{dim}s", given, label)
    axes[dim] = list(by_label)
    return list(by_label.values())


def _edit_label(edit: Arm) -> str:
    if isinstance(edit, Model):
        return adapt(edit).name
    return "clean" if edit is None else getattr(edit, "__name__", repr(edit))


def _by_label[Item](name: str, given: object, label: Callable[[Item], object]) -> dict[Hashable, Item]:
    given = given.tolist() if hasattr(given, "tolist") else given
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise AnchorHooksError(f"{name} must be a list or a dict of values, not {brief(given)}.")
    pairs = list(given.items()) if isinstance(given, Mapping) else [(label(value), value) for value in given]
    items: list[tuple[Hashable, Item]] = [(_as_coordinate(key), value) for key, value in pairs]
    if not items:
        raise AnchorHooksError(f"{name} is empty.")
    if len(dict(items)) < len(items):  # nothing is dropped for want of a name
        return {f"{number}: {key}": value for number, (key, value) in enumerate(items)}
    return dict(items)


def _as_coordinate(label: object) -> Hashable:
    return label if isinstance(label, str | int | float | np.number) else str(label)


def made_for(model: Model, arm: Arm) -> Edit | Model | None:
    """What an arm is for one model."""
    return arm(model) if callable(arm) and not isinstance(arm, Model) else arm


def plan_of(model: Model, adapter: Adapter, arm: Arm) -> Plan:
    """An arm's plan. That of another model has no operators."""
    made = made_for(model, arm)
    return as_edit(None).plan(made) if isinstance(made, Model) else as_edit(made).plan(adapter)
