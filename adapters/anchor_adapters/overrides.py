"""Attaching to one model instance for a while, in ways that a copy of it doesn't inherit."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any


@contextmanager
def overriding(owner: Any, name: str, method: Callable[..., Any]) -> Iterator[None]:
    """Replace one object's method for a while. `method` gets the method that it replaces, then the arguments.

    Module hooks won't do: TransformerLens calls `forward` directly, and `generate` has none.
    """
    attributes, earlier, active = vars(owner), vars(owner).get(name), True

    def replacement(self: Any, *args: Any, **kwargs: Any) -> Any:
        # Bound through `self`, so that a deep copy made meanwhile is a plain model with its own weights.
        original = earlier if earlier is not None and self is owner else getattr(type(self), name).__get__(self)
        return method(original, *args, **kwargs) if active and self is owner else original(*args, **kwargs)

    attributes[name] = ours = MethodType(replacement, owner)
    try:
        yield
    finally:
        active = False  # if contexts end out of order, a later override still calls this one
        if attributes.get(name) is ours:
            del attributes[name]
            if earlier is not None:
                attributes[name] = earlier


def only_on(owner: Any, hook: Callable[..., Any]) -> Callable[..., Any]:
    """A module hook that does nothing on a deep copy of `owner`, from which nobody could remove it."""
    return lambda module, *arguments: hook(*arguments) if module is owner else None
