"""Frozen dataclasses, with their tensors, as the JSON document of a file. No code is stored, and none is imported."""

from dataclasses import fields, is_dataclass
from typing import ClassVar

import numpy as np
from torch import Tensor

from anchor_adapters.errors import AnchorHooksError, brief

_OUR_PACKAGES = ("anchor_hooks", "anchor_adapters")


class Storable:
    """A dataclass that a file can hold. Its name and the names of its fields are then part of the file's format."""

    _classes: ClassVar[dict[str, type[Storable]]] = {}

    def __init_subclass__(cls) -> None:
        Storable._classes[_stored_name(cls)] = cls

    def stored_fields(self) -> dict[str, object]:
        """What a file keeps of this value."""
        declared: dict[str, bool] = {each.name: each.init for each in fields(self)} if is_dataclass(self) else {}
        lost = [name for name in vars(self) if name not in declared and not hasattr(type(self), name)]
        if lost:
            raise AnchorHooksError(
                f"Can't save {type(self).__name__}, as {lost[0]} is not one of its fields. "
                "Make the class a @dataclass(frozen=True) with a field for each setting."
            )
        return {name: getattr(self, name) for name, is_argument in declared.items() if is_argument}

    @classmethod
    def from_stored(cls, stored: dict[str, object]) -> Storable:
        """The value that has these `stored_fields`."""
        return cls(**stored)


def encode(value: object, tensors: dict[str, Tensor]) -> object:
    """`value` as JSON, with its tensors put in `tensors` and named in their place."""
    match value:
        case None | bool() | int() | float() | str():
            return value
        case np.generic():
            return value.item()
        case Tensor():
            tensors[name := str(len(tensors))] = value
            return {"type": "tensor", "name": name}
        case tuple() | list():
            return [encode(item, tensors) for item in value]
        case dict():
            return {"type": "dict", "items": encode(tuple(value.items()), tensors)}
        case slice():
            return {"type": "slice", "bounds": [value.start, value.stop, value.step]}
        case Storable() if "type" not in (stored := value.stored_fields()):
            return {"type": _stored_name(type(value))} | {key: encode(each, tensors) for key, each in stored.items()}
    shown = f"the function {value.__name__}" if hasattr(value, "__name__") else brief(value)
    raise AnchorHooksError(
        f"Can't save an edit that holds {shown}. Files hold numbers, text and tensors, and no code or field named "
        "'type'. Save the other parts."
    )


def decode(value: object, tensors: dict[str, Tensor]) -> object:
    """The value that `encode` made this of. Lists come back as tuples."""
    match value:
        case list():
            return tuple(decode(item, tensors) for item in value)
        case {"type": "tensor", "name": name}:
            return tensors[name]
        case {"type": "dict", "items": list(items)}:
            return {decode(key, tensors): decode(item, tensors) for key, item in items}
        case {"type": "slice", "bounds": bounds}:
            return slice(*bounds)
        case {"type": str(name), **stored}:
            return _class_named(name).from_stored({str(key): decode(item, tensors) for key, item in stored.items()})
    return value


def _stored_name(cls: type) -> str:
    is_ours = cls.__module__.partition(".")[0] in _OUR_PACKAGES
    return cls.__name__ if is_ours else f"{cls.__module__}.{cls.__name__}"


def _class_named(name: str) -> type[Storable]:
    if name in Storable._classes:
        return Storable._classes[name]
    # A class moves between a notebook or a script, where its module is __main__, and a file that is imported.
    module, _, short = name.rpartition(".")
    moved = [
        cls
        for known, cls in Storable._classes.items()
        if known.endswith(f".{short}") and "__main__" in (module, cls.__module__)
    ]
    if len(moved) != 1:
        raise AnchorHooksError(f"it holds a {brief(name)}, and no such class is defined. Import its module first.")
    return moved[0]
