"""Changes to a model that come off whole, and that a copy of it doesn't inherit.

A hook, a replaced method and a flag are all entries in some dict of a module, so one mechanism serves them all.
"""

import copy
from collections import OrderedDict
from collections.abc import Callable, Hashable, MutableMapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from torch import nn

from anchor_adapters.interrupts import Turns
from anchor_adapters.points import Point, Tap

Entries = MutableMapping[Any, Any]
"""A dict of a module or of a library, which can hold anything."""
_ABSENT = object()
_HOOK_DICTS = ("_forward_hooks", "_forward_pre_hooks", "_forward_pre_hooks_with_kwargs")


class HookKey(NamedTuple):
    """What one of our hooks is listed under, where PyTorch's own have a number."""

    role: str
    point: Point


@dataclass
class _Slot:
    """One entry, with what it held before us and what each of its owners wants there. The latest owner wins."""

    entries: Entries
    key: Hashable
    earlier: object
    wanted: dict[Attachments, object] = field(default_factory=dict)

    def write(self) -> None:
        _set(self.entries, self.key, next(reversed(self.wanted.values()), self.earlier))


_slots: dict[tuple[int, Hashable], _Slot] = {}
_turns = Turns()


class Attachments:
    """One owner's changes. Each is noted before it is made, so `remove` is right after an interrupt at any moment."""

    def __init__(self) -> None:
        self._addresses: list[tuple[int, Hashable]] = []

    def put(self, entries: Entries, key: Hashable, value: object) -> None:
        """Set `entries[key]` until `remove`."""

        def note_and_write() -> None:
            self._addresses.append(address := (id(entries), key))
            slot = _slots.setdefault(address, _Slot(entries, key, entries.get(key, _ABSENT)))
            slot.wanted[self] = value
            slot.write()

        _turns.run(note_and_write)

    def set_attribute(self, module: nn.Module, name: str, value: object) -> None:
        """Set an attribute of this one module, such as a method or its `training` flag."""
        self._hide_from_copies(module)
        self.put(vars(module), name, value)

    def wrap_method(self, module: nn.Module, name: str, wrap: Callable[[Callable[..., Any]], object]) -> None:
        """Replace a method with `wrap(method)`, unless another owner has done so."""
        is_wrapped = (id(vars(module)), name) in _slots
        method = getattr(module, name)
        self.set_attribute(module, name, method if is_wrapped else wrap(method))

    def add_hook(self, tap: Tap, key: HookKey, hook: Callable[..., object]) -> None:
        """Add a PyTorch hook, which TransformerLens's `reset_hooks` leaves alone. Owners share a hook by its key."""
        self._hide_from_copies(tap.module)
        if tap.side == "input":
            self.put(tap.module._forward_pre_hooks_with_kwargs, key, True)
        self.put(hooks_at(tap), key, hook)

    def remove(self) -> None:
        """Undo every change. Calling it again does no harm, and finishes a call that was cut short."""
        _turns.run(self._undo)

    def _undo(self) -> None:
        while self._addresses:
            if slot := _slots.get(address := self._addresses[-1]):
                slot.wanted.pop(self, None)
                slot.write()
                if not slot.wanted:
                    del _slots[address]
            self._addresses.pop()

    def _hide_from_copies(self, module: nn.Module) -> None:
        self.put(vars(module), "__getstate__", partial(_state_without_ours, module))


def hooks_at(tap: Tap) -> OrderedDict[Hashable, Callable[..., object]]:
    """The hooks that see a tap's states, in the order in which they run."""
    return getattr(tap.module, "_forward_pre_hooks" if tap.side == "input" else "_forward_hooks")


def others_hooks(module: nn.Module) -> list[Callable[..., object]]:
    """The forward hooks and pre-hooks on a module that are not ours."""
    listed = [*module._forward_pre_hooks.items(), *module._forward_hooks.items()]
    return [hook for key, hook in listed if not isinstance(key, HookKey)]


def _state_without_ours(module: nn.Module) -> Entries:
    """What `copy` and `pickle` take from a module."""
    state = type(module).__getstate__(module)
    copies = {id(vars(module)): state}
    for name in _HOOK_DICTS:
        state[name] = copies[id(vars(module)[name])] = copy.copy(state[name])
    for slot in list(_slots.values()):
        if id(slot.entries) in copies:
            _set(copies[id(slot.entries)], slot.key, slot.earlier)
    return state


def _set(entries: Entries, key: Hashable, value: object) -> None:
    if value is _ABSENT:
        entries.pop(key, None)
    else:
        entries[key] = value
