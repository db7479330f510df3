"""Edits in files."""

from dataclasses import fields, replace
from typing import Any

from torch import Tensor

from anchor_adapters.container import Format, target_for
from anchor_adapters.errors import AnchorHooksError
from anchor_adapters.files import Location, PathLike, reading, write_atomically
from anchor_hooks.hooks.edit import Chain, Edit, Operator
from anchor_hooks.hooks.operators import Apply, Lobe, Project, Repel, Steer
from anchor_hooks.hooks.patch import Patch, Source
from anchor_hooks.hooks.placement import PerSlice
from anchor_hooks.hooks.positions import Positions, Token
from anchor_hooks.subspaces.origin import Origin
from anchor_hooks.subspaces.subspace import Subspace

EDIT_FORMAT = Format("edit", version=1)
# These names, and those of their fields, are the file format.
_OPERATORS = (Project, Lobe, Repel, Steer, Patch)
_STORED = {kind.__name__: kind for kind in (*_OPERATORS, Subspace, PerSlice, Origin, Positions, Token, Source)}


def save_edit(edit: Edit, path: PathLike) -> None:
    tensors: dict[str, Tensor] = {}
    document = {"steps": [_encode(_trimmed(step), tensors) for step in edit.steps]}
    write_atomically({target_for("edit", path): EDIT_FORMAT.pack(document, tensors)})


def load_edit(path: PathLike) -> Edit:
    """Open an edit written by `edit.save`."""
    location = Location.of(path)
    with reading(location), location.on_disk() as file:
        document, tensors = EDIT_FORMAT.read(file)
        steps = tuple(_decode(step, tensors) for step in document["steps"])
        if not steps or not all(isinstance(step, Operator) for step in steps):
            raise AnchorHooksError("it lists no operators.")
        return steps[0] if len(steps) == 1 else Chain(steps)


def _trimmed(step: Operator) -> Operator:
    """A Patch without the slices that it never reads."""
    if type(step) not in _OPERATORS:
        name = f"the function {step.name}" if isinstance(step, Apply) else f"your own {type(step).__name__}"
        raise AnchorHooksError(f"Can't save an edit that holds {name}: files hold no code. Save the other parts.")
    if not isinstance(step, Patch) or step.slices is None:
        return step
    every = range(step.cache.slice_count)
    used = every[step.slices] if isinstance(step.slices, slice) else [index % len(every) for index in step.slices]
    states = {index: each for index, each in step.cache.states.items() if index in used}
    return replace(step, cache=replace(step.cache, states=states))


def _encode(value: Any, tensors: dict[str, Tensor]) -> Any:
    if isinstance(value, Tensor):
        tensors[name := str(len(tensors))] = value
        return {"type": "tensor", "name": name}
    if isinstance(value, tuple):
        return [_encode(item, tensors) for item in value]
    if isinstance(value, dict):
        return {"type": "dict", "items": _encode(tuple(value.items()), tensors)}
    if isinstance(value, slice):
        return {"type": "slice", "bounds": [value.start, value.stop, value.step]}
    if type(value) in _STORED.values():
        stored = {each.name: _encode(getattr(value, each.name), tensors) for each in fields(value) if each.init}
        return {"type": type(value).__name__} | stored
    return value


def _decode(value: Any, tensors: dict[str, Tensor]) -> Any:
    match value:
        case list():
            return tuple(_decode(item, tensors) for item in value)
        case {"type": "tensor", "name": name}:
            return tensors[name]
        case {"type": "dict", "items": items}:
            return dict(_decode(items, tensors))
        case {"type": "slice", "bounds": bounds}:
            return slice(*bounds)
        case {"type": "Positions", "terms": terms}:
            # One by one, since terms such as [1, 0, 1] would be refused together as a mistyped mask.
            return Positions.of([Positions.of(term) for term in _decode(terms, tensors)])
        case {"type": kind, **stored}:
            return _STORED[kind](**{str(name): _decode(item, tensors) for name, item in stored.items()})
    return value
