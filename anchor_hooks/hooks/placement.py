"""What edits and losses share: a place in the stream, and a subspace for each slice of it."""

from collections.abc import Mapping
from dataclasses import MISSING, dataclass, field, fields, replace
from typing import Any, Self

from anchor_adapters.errors import AnchorHooksError, brief, is_whole
from anchor_adapters.stream import Stream
from anchor_hooks.hooks.positions import MAX_TERMS, Positions
from anchor_hooks.subspaces.subspace import Subspace

Slices = tuple[int, ...] | slice | None


def parse_slices(selector: Any) -> Slices:
    selector = selector.tolist() if hasattr(selector, "tolist") else selector
    if selector is None:
        return None
    if isinstance(selector, slice):
        bounds = selector.start, selector.stop, selector.step
        if selector.step != 0 and all(bound is None or is_whole(bound) for bound in bounds):
            return slice(*(None if bound is None else int(bound) for bound in bounds))
    items = selector if isinstance(selector, list | tuple | set | range) else [selector]
    if not 0 < len(items) <= MAX_TERMS or not all(map(is_whole, items)):
        raise AnchorHooksError(
            f"slices must be an integer, a non-empty list of them or a slice, not {brief(selector)}."
        )
    return tuple(map(int, items))


def resolve_slices(slices: Slices, stream: Stream) -> list[int]:
    if isinstance(slices, tuple):
        return sorted({stream.slice_index(index) for index in slices})
    if not stream.slices[slices or slice(None)]:
        raise AnchorHooksError(f"{slices} selects none of this model's slices, which are 0 to {stream.slices[-1]}.")
    return sorted(stream.slices[slices or slice(None)])


@dataclass(frozen=True, repr=False)
class PerSlice:
    """A different subspace for each of some slices."""

    items: tuple[tuple[int, Subspace], ...]

    def __repr__(self) -> str:
        labels = " or ".join(dict.fromkeys(subspace.label for _, subspace in self.items))
        return f"<{labels} for each of slices {[index for index, _ in self.items]}>"


Subspaces = Subspace | PerSlice


def parse_subspaces(given: Any) -> Subspaces:
    """One subspace for all slices, a mapping from slices to subspaces, or a list with one for each slice from 0."""
    if isinstance(given, Subspace):
        return given
    given = dict(given.items) if isinstance(given, PerSlice) else given
    items = given.items() if isinstance(given, Mapping) else enumerate(given) if isinstance(given, list | tuple) else ()
    pairs = tuple(items)
    if not pairs or not all(is_whole(index) and isinstance(subspace, Subspace) for index, subspace in pairs):
        raise AnchorHooksError(
            f"Expected a Subspace, or a dict of them by slice, not {brief(given)}. "
            "Wrap a vector with Subspace.from_vectors, and finish a fit with .leace() or .diff_in_means()."
        )
    return PerSlice(tuple((int(index), subspace) for index, subspace in pairs))


def subspace_by_slice(subspaces: Subspaces, slices: Slices, stream: Stream) -> dict[int, Subspace]:
    """Without `slices`, every slice that has a subspace."""
    if isinstance(subspaces, Subspace):
        return dict.fromkeys(resolve_slices(slices, stream), subspaces)
    available = {stream.slice_index(index): subspace for index, subspace in subspaces.items}
    if len(available) < len(subspaces.items):
        raise AnchorHooksError(f"{subspaces} names one slice twice, counting from each end.")
    wanted = sorted(available) if slices is None else resolve_slices(slices, stream)
    if missing := [index for index in wanted if index not in available]:
        raise AnchorHooksError(f"There is no subspace for slice {missing[0]}, only for {sorted(available)}.")
    return {index: available[index] for index in wanted}


@dataclass(frozen=True, eq=False, repr=False)
class Placed:
    slices: Slices = field(default=None, kw_only=True)
    positions: Positions | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        self._set(slices=parse_slices(self.slices))
        self._set(positions=None if self.positions is None else Positions.of(self.positions))

    def at(self, slices: Any = None, positions: Any = None) -> Self:
        """The same thing somewhere else. An argument that is left out stays as it was; at first, everywhere."""
        given = {"slices": slices, "positions": positions}
        return replace(self, **{name: value for name, value in given.items() if value is not None})

    def _set(self, **values: Any) -> None:
        for name, value in values.items():
            object.__setattr__(self, name, value)

    def __repr__(self) -> str:
        settings: list[str] = []
        place: list[str] = []
        for each in sorted(fields(self), key=lambda each: each.kw_only is True):
            value = getattr(self, each.name)
            if each.default is not MISSING and isinstance(value, float | bool | None) and value == each.default:
                continue
            shown = getattr(value, "__name__", None) or repr(list(value) if isinstance(value, tuple) else value)
            named = shown if each.name in ("subspace", "fn", "cache") else f"{each.name}={shown}"
            (place if each.name in ("slices", "positions") else settings).append(named)
        return f"{type(self).__name__}({', '.join(settings)})" + (f".at({', '.join(place)})" if place else "")
