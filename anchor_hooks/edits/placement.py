"""What edits, losses and fits share: a place in a model, and a subspace for each point of it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import MISSING, dataclass, field, fields, replace
from typing import Self

from anchor_adapters.base import Adapter
from anchor_adapters.errors import AnchorHooksError, brief, is_whole
from anchor_adapters.io.values import Storable
from anchor_adapters.points import STREAM, Point, point_name
from anchor_adapters.positions import MAX_TERMS, Positions, Selection
from anchor_adapters.survey import widths_at
from anchor_hooks.subspaces.origin import Origin
from anchor_hooks.subspaces.subspace import Subspace

Indices = int | slice | Iterable[int]
"""An integer, a list of them, or a `slice`. Negative ones count from the end."""
Key = int | tuple[int, int]
"""A slice, a layer, or a (layer, head)."""
_PLACE = ("slices", "positions", "point", "layers", "heads")


@dataclass(frozen=True, repr=False)
class PerSlice(Storable):
    """A different subspace for each of some slices, layers or heads."""

    items: tuple[tuple[Key, Subspace], ...]

    def __repr__(self) -> str:
        labels = " or ".join(dict.fromkeys(subspace.label for _, subspace in self.items))
        point = self.items[0][1].point
        where = "slices" if point == STREAM else f"{point} in"
        return f"<{labels} for each of {where} {[key for key, _ in self.items]}>"


Subspaces = Subspace | PerSlice | Mapping[int, Subspace] | Mapping[Key, Subspace] | Sequence[Subspace]
"""One subspace for everywhere; a dict by slice, layer or (layer, head), as a fit gives; or a list from slice 0."""


@dataclass(frozen=True, eq=False, repr=False)
class Placed:
    """Something that acts in a place. See `at` for the fields."""

    slices: Indices | None = field(default=None, kw_only=True)
    positions: Positions | None = field(default=None, kw_only=True)
    point: str | None = field(default=None, kw_only=True)
    layers: Indices | None = field(default=None, kw_only=True)
    heads: Indices | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        self._set(**{name: _parse_indices(name, getattr(self, name)) for name in ("slices", "layers", "heads")})
        self._set(positions=None if self.positions is None else Positions.of(self.positions))
        self._set(point=None if self.point is None else point_name(self.point))
        if self.slices is not None and self._is_inside_a_block:
            raise AnchorHooksError("slices= means the residual stream. Inside blocks, use point= with layers=.")
        if self.heads is not None and self.point not in (None, "z"):
            raise AnchorHooksError(f"{self.point} has no heads. They are at point='z'.")

    @property
    def _is_inside_a_block(self) -> bool:
        return self.point not in (None, STREAM) or self.layers is not None or self.heads is not None

    def at(
        self,
        slices: Indices | None = None,
        positions: Selection | None = None,
        *,
        point: str | None = None,
        layers: Indices | None = None,
        heads: Indices | None = None,
    ) -> Self:
        """The same thing somewhere else. What is left out stays as it was: at first, the whole stream.

        Args:
            slices: Depths of the residual stream. Slice 0 is the embedding, and slice k follows layer k - 1.
            positions: Tokens, by index, slice, name, `ah.Token`, boolean mask or `ah.Selector`, or a list of those.
            point: A place inside the blocks: `"attn_out"`, `"resid_mid"`, `"mlp_out"`, `"post"` (the MLP's neurons) or
                `"z"` (the attention heads' outputs). A fit's dict of subspaces brings its own.
            layers: With a point, the blocks. They count from 0.
            heads: At `"z"`, the heads in each of those layers.
        """
        given = dict(zip(_PLACE, (slices, positions, point, layers, heads), strict=True))
        return replace(self, **{name: value for name, value in given.items() if value is not None})  # type: ignore[arg-type]

    def points(self, adapter: Adapter) -> list[Point]:
        """The points that this place means in the model of `adapter`. At `"z"`, one for each head."""
        name = self.point or ("z" if self.heads is not None else STREAM)
        if name == STREAM and self.layers is not None:
            raise AnchorHooksError("layers= needs a point=, such as 'mlp_out'. For the residual stream, use slices=.")
        if name == STREAM:
            return [adapter.point(name, index) for index in chosen_indices("slices", self.slices, len(adapter.slices))]
        layers = chosen_indices("layers", self.layers, len(adapter.blocks))
        heads = chosen_indices("heads", self.heads, adapter.n_heads) if name == "z" else [None]
        points = [adapter.point(name, layer, head) for layer in layers for head in heads]
        widths_at(adapter, points)
        return points

    def subspaces(self, given: Subspaces, adapter: Adapter, reads_cosine: bool = True) -> dict[Point, Subspace]:
        """The subspace for each point of this place, checked to mean there what it did where it was fitted.

        Args:
            given: The subspaces. A dict narrows a place that names no depths or heads to its own keys.
            adapter: The model.
            reads_cosine: Whether their use depends on the states' lengths.
        """
        parsed = parse_subspaces(given)
        if isinstance(parsed, Subspace):
            by_point = dict.fromkeys(self.points(adapter), parsed)
        else:
            by_point = self._look_up(parsed, adapter)
        for (point, subspace), width in zip(by_point.items(), widths_at(adapter, by_point), strict=True):
            subspace.check_width(width, "the stream" if point.name == STREAM else point.name)
        if fitted := {subspace for subspace in by_point.values() if subspace.origin}:
            here = Origin.of(adapter)
            for subspace in fitted:
                subspace.check_origin(here, reads_cosine)
        return by_point

    def _look_up(self, subspaces: PerSlice, adapter: Adapter) -> dict[Point, Subspace]:
        name = self._point_for(subspaces)
        available = {adapter.point(name, *_as_tuple(key)): subspace for key, subspace in subspaces.items}
        if len(available) < len(subspaces.items):
            raise AnchorHooksError(f"{subspaces} names one place twice, counting from each end.")
        depths = self.slices if name == STREAM else self.layers
        own_depths = {"slices" if name == STREAM else "layers": [point.depth for point in available]}
        wanted = Placed(slices=self.slices, point=name, layers=self.layers, heads=self.heads)
        wanted = wanted if depths is not None else replace(wanted, **own_depths)  # type: ignore[arg-type]
        found = {point: available.get(point, available.get(point.whole)) for point in wanted.points(adapter)}
        missing = [point for point, subspace in found.items() if subspace is None]
        if self.heads is None:  # a layer needs only some of its heads
            missing = [point for point in missing if not any(each.depth == point.depth for each in available)]
        if missing:
            raise AnchorHooksError(f"There is no subspace for {missing[0]}, only for {[p.key for p in available]}.")
        return {point: subspace for point, subspace in found.items() if subspace is not None}

    def _point_for(self, subspaces: PerSlice) -> str:
        """A dict's keys mean slices or layers by where it was fitted, so it may not move between the two."""
        fitted_at = {subspace.point for _, subspace in subspaces.items if subspace.origin or subspace.point != STREAM}
        has_heads = self.heads is not None or any(isinstance(key, tuple) for key, _ in subspaces.items)
        stated = STREAM if self.slices is not None else self.point
        name = stated or ("z" if has_heads else min(fitted_at, default=STREAM))
        if any((each == STREAM) != (name == STREAM) for each in fitted_at) or (len(fitted_at) > 1 and not self.point):
            raise AnchorHooksError(
                f"{subspaces} was fitted at {' and '.join(sorted(fitted_at))}, so its keys mean something else at "
                f"{name}. Fit with point={name!r}, or take one subspace from the dict."
            )
        if has_heads and name != "z":
            raise AnchorHooksError(f"{subspaces} is by (layer, head), and {name} has no heads.")
        return name

    def _set(self, **values: object) -> None:
        for name, value in values.items():
            object.__setattr__(self, name, value)

    def __repr__(self) -> str:
        settings: list[str] = []
        place: list[str] = []
        for each in sorted(fields(self), key=lambda each: each.kw_only is True):
            value = getattr(self, each.name)
            is_plain = isinstance(value, float | bool | str | None)
            if not each.repr or (each.default is not MISSING and is_plain and value == each.default):
                continue
            shown = getattr(value, "__name__", None) or repr(list(value) if isinstance(value, tuple) else value)
            named = shown if each.name in ("subspace", "fn", "cache") else f"{each.name}={shown}"
            (place if each.name in _PLACE else settings).append(named)
        return f"{type(self).__name__}({', '.join(settings)})" + (f".at({', '.join(place)})" if place else "")


def parse_subspaces(given: object) -> Subspace | PerSlice:
    """Any form of `Subspaces`, checked."""
    if isinstance(given, Subspace):
        return given
    given = dict(given.items) if isinstance(given, PerSlice) else given
    given = dict(enumerate(given)) if isinstance(given, list | tuple) else given
    items = tuple(given.items()) if isinstance(given, Mapping) else ()
    if not items or not all(_is_key(key) and isinstance(subspace, Subspace) for key, subspace in items):
        raise AnchorHooksError(
            f"Expected a Subspace, or a dict of them by slice, not {brief(given)}. "
            "Wrap a vector with Subspace.from_vectors, and finish a fit with .leace() or .diff_in_means()."
        )
    return PerSlice(tuple((int(key) if is_whole(key) else (int(key[0]), int(key[1])), each) for key, each in items))


def point_of(given: Subspaces, point: str | None) -> str:
    """The name of the point at which some subspaces are read: `point`, or else where a fit's dict was made."""
    parsed = parse_subspaces(given)
    return point_name(point) if isinstance(parsed, Subspace) else Placed(point=point)._point_for(parsed)


def each_subspace(given: Subspaces) -> list[Subspace]:
    """All the subspaces in any form of `Subspaces`."""
    parsed = parse_subspaces(given)
    return [parsed] if isinstance(parsed, Subspace) else [subspace for _, subspace in parsed.items]


def _is_key(key: object) -> bool:
    return is_whole(key) or (isinstance(key, tuple) and len(key) == 2 and all(map(is_whole, key)))


def _as_tuple(key: Key) -> tuple[int, ...]:
    return key if isinstance(key, tuple) else (key,)


def _parse_indices(name: str, given: object) -> tuple[int, ...] | slice | None:
    given = given.tolist() if hasattr(given, "tolist") else given
    if given is None:
        return None
    if isinstance(given, slice):
        bounds = given.start, given.stop, given.step
        if given.step != 0 and all(bound is None or is_whole(bound) for bound in bounds):
            return slice(*(None if bound is None else int(bound) for bound in bounds))
    items = given if isinstance(given, list | tuple | set | range) else [given]
    if not 0 < len(items) <= MAX_TERMS or not all(map(is_whole, items)):
        raise AnchorHooksError(f"{name} must be an integer, a non-empty list of them or a slice, not {brief(given)}.")
    return tuple(int(item) for item in items if is_whole(item))


def chosen_indices(name: str, indices: Indices | None, count: int) -> list[int]:
    """In order, and each once. One that is out of range stays, for `Adapter.point` to name."""
    if isinstance(indices, tuple):
        return sorted({index + count if -count <= index < 0 else index for index in indices})
    assert indices is None or isinstance(indices, slice)
    if not (chosen := range(count)[indices or slice(None)]):
        raise AnchorHooksError(f"{indices} selects none of this model's {name}, which are 0 to {count - 1}.")
    return sorted(chosen)
