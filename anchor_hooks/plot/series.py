"""Figures that compare a few series. Each draws the mean over its other dimensions."""

from collections.abc import Hashable, Iterator
from itertools import cycle

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from anchor_adapters.inputs import Array, as_numpy
from anchor_hooks.plot.canvas import GUIDE, SERIES, canvas, literal, other_dims, quantity, require_dims


def curves(
    values: xr.DataArray, x: str, ax: Axes | None = None, *, by: str | None = None, reference: Array | None = None
) -> Axes:
    """Values along the coordinate `x`, one curve for each value of `by`, over the range of any other dimension.

    Args:
        values: What to draw. Lines are averaged first, unless `x` runs along them.
        x: The coordinate on the horizontal axis.
        ax: Where to draw. By default, in a new figure.
        by: The dimension that tells the curves apart.
        reference: One more curve, drawn dashed.
    """
    needed = [] if x in getattr(values, "coords", ()) else [x]
    require_dims(values, *needed)
    along = values[x]
    ax = canvas(ax, quantity(along), quantity(values))
    for label, series, color in _series(values, by):
        mean, low, high = _spread(series, along.dims[0])
        ax.plot(along.values, mean, marker="o" if len(mean) < 20 else "", markersize=4, color=color, label=label)
        ax.fill_between(along.values, low, high, color=color, alpha=0.15, linewidth=0)
    if reference is not None:
        name = reference.name if isinstance(reference, xr.DataArray) else None
        ax.plot(along.values, as_numpy("reference", reference), color=GUIDE, linestyle="--", label=literal(name or ""))
    if along.dtype.kind == "i":
        ax.locator_params(axis="x", integer=True)
    return _with_legend(ax)


def dose_steps(damage: xr.DataArray, ax: Axes | None = None, *, by: str | None = None) -> Axes:
    """Damage in each `dose_bin` as steps, one for each value of `by`, over the range of any other dimension.

    Args:
        damage: By `dose_bin`.
        ax: Where to draw. By default, in a new figure.
        by: The dimension that tells the series apart.
    """
    require_dims(damage, "dose_bin")
    ax = canvas(ax, "dose", quantity(damage))
    edges = np.arange(damage.sizes["dose_bin"] + 1) - 0.5
    for label, series, color in _series(damage, by):
        mean, low, high = _spread(series, "dose_bin")
        ax.stairs(mean, edges, baseline=None, color=color, linewidth=1.8, label=label)
        ax.stairs(high, edges, baseline=low, fill=True, color=color, alpha=0.15)
    ax.set_xticks(edges[1:] - 0.5, list(map(literal, damage["dose_bin"].values)))
    return _with_legend(ax)


def answer_kinds(counts: xr.DataArray, ax: Axes | None = None, *, by: str = "seed") -> Axes:
    """The share of each `kind` of answer, as a stacked bar for each value of `by`.

    Args:
        counts: How many answers there are, by `kind` and `by`.
        ax: Where to draw. By default, in a new figure.
        by: The dimension that tells the bars apart.
    """
    require_dims(counts, by, "kind")
    shares = (counts / counts.sum("kind")).mean(other_dims(counts, by, "kind"))
    ax = canvas(ax, by, "share of answers")
    bottom = np.zeros(counts.sizes[by])
    for label, series, color in _series(shares, "kind"):
        ax.bar(list(map(literal, counts[by].values)), series.values, bottom=bottom, color=color, label=label)
        bottom = bottom + series.values
    ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, frameon=False, fontsize="small")
    return ax


def frontier(effect: xr.DataArray, collateral: xr.DataArray, ax: Axes | None = None, *, by: str | None = None) -> Axes:
    """Each edit's effect against its collateral, and for each value of `by` the best effect at any cost.

    The dimensions that the two share are the edits. More effect and less collateral are better.

    Args:
        effect: What each edit does where it should act.
        collateral: What each edit does where it should not.
        ax: Where to draw. By default, in a new figure.
        by: The dimension that tells families of edits apart.
    """
    require_dims(effect)
    require_dims(collateral)
    ax = canvas(ax, quantity(collateral), quantity(effect))
    edits = [dim for dim in effect.dims if dim in collateral.dims and dim != "line"]
    gains, costs = (each.mean(other_dims(each, *edits)).transpose(*edits) for each in (effect, collateral))
    for (label, gain, color), (_, cost, _) in zip(_series(gains, by), _series(costs, by), strict=True):
        order = cost.values.ravel().argsort()
        x, y = cost.values.ravel()[order], gain.values.ravel()[order]
        ax.scatter(x, y, 18, color, label=label)
        ax.step(x, np.fmax.accumulate(y), where="post", color=color, linewidth=1, alpha=0.6)
    ax.set_xscale("symlog", linthresh=1e-3, linscale=0.5)
    return _with_legend(ax)


def _series(values: xr.DataArray, by: str | None) -> Iterator[tuple[str | None, xr.DataArray, str]]:
    if by is None:
        yield None, values, SERIES[0]
        return
    require_dims(values, by)
    for (number, label), color in zip(enumerate(values[by].values), cycle(SERIES)):
        yield literal(label).replace("_", " "), values.isel({by: number}), color


def _spread(values: xr.DataArray, along: Hashable) -> tuple[np.ndarray, ...]:
    values = values.mean("line") if "line" in values.dims and along != "line" else values
    rest = other_dims(values, along)
    return values.mean(rest).values, values.min(rest).values, values.max(rest).values


def _with_legend(ax: Axes) -> Axes:
    if ax.get_legend_handles_labels()[0]:
        ax.legend(frameon=False, fontsize="small")
    return ax
