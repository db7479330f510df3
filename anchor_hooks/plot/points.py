"""Figures with a point for each line or color. `colors` gives each point's RGB."""

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from anchor_adapters.errors import AnchorHooksError
from anchor_adapters.inputs import Array, as_numpy
from anchor_hooks.plot.canvas import GUIDE, SERIES, canvas, literal, other_dims, quantity, require_dims


def damage_cloud(damage: xr.DataArray, against: Array, ax: Axes | None = None, *, colors: Array | None = None) -> Axes:
    """Damage against a dose or an alignment, each as the mean over any dimensions but the last of `against`.

    Args:
        damage: By line, or by whatever the last dimension of `against` is.
        against: Labelled values, or a plain array with a value for each line.
        ax: Where to draw. By default, in a new figure.
        colors: Each point's RGB, in the order of `against`.
    """
    against = against if isinstance(against, xr.DataArray) else xr.DataArray(as_numpy("against", against), dims="line")
    point = str(against.dims[-1])
    require_dims(damage, point)
    if damage.sizes[point] != against.sizes[point]:
        raise AnchorHooksError(f"There are {damage.sizes[point]} values to plot against {against.sizes[point]}.")
    against, damage = xr.align(against, damage, join="left")
    ax = canvas(ax, quantity(against), quantity(damage))
    x, y = (each.mean(other_dims(each, point)).values for each in (against, damage))
    _scatter(ax, x, y, colors)
    return ax


def amplification(
    displacement: xr.DataArray,
    write_sum: xr.DataArray | None = None,
    ax: Axes | None = None,
    *,
    colors: Array | None = None,
) -> Axes:
    """Each line's final displacement against the sum of its writes. Above the diagonal, the blocks amplified them.

    Args:
        displacement: The result of `ah.amplification`, or each line's displacement.
        write_sum: The sum of each line's writes, unless `displacement` brings it along.
        ax: Where to draw. By default, in a new figure.
        colors: Each line's RGB.
    """
    if write_sum is None:
        if "write_sum" not in getattr(displacement, "coords", ()):
            raise AnchorHooksError("Give the result of ah.amplification, or both displacements and write sums.")
        displacement, write_sum = displacement.displacement, displacement.write_sum
    ax = damage_cloud(displacement, write_sum.transpose(..., "line"), ax, colors=colors)
    reach = max(ax.get_xlim()[1], ax.get_ylim()[1])
    ax.plot([0, reach], [0, reach], color=GUIDE, linestyle="--", linewidth=1)
    ax.set(xlim=(0, reach), ylim=(0, reach))
    return ax


def response_strip(
    response: xr.DataArray, ax: Axes | None = None, *, by: str = "seed", colors: Array | None = None
) -> Axes:
    """Every line's response, in a strip for each value of `by`, with a bar at its mean.

    Args:
        response: By line and `by`. Any other dimension is averaged.
        ax: Where to draw. By default, in a new figure.
        by: The dimension that tells the strips apart.
        colors: Each line's RGB.
    """
    require_dims(response, by, "line")
    values = response.mean(other_dims(response, by, "line")).transpose(by, "line").values
    ax = canvas(ax, by, quantity(response))
    strips = np.arange(len(values))
    x = strips[:, None] + np.random.default_rng(0).uniform(-0.32, 0.32, values.shape[1])
    _scatter(
        ax, x.ravel(), values.ravel(), None if colors is None else np.tile(as_numpy("colors", colors), (len(values), 1))
    )
    ax.hlines(values.mean(1), strips - 0.4, strips + 0.4, color="black")
    ax.set_xticks(strips, list(map(literal, response[by].values)))
    return ax


def _scatter(ax: Axes, x: np.ndarray, y: np.ndarray, colors: Array | None) -> None:
    size = 26 if len(x) < 500 else 7
    ax.set_facecolor("#efefef")  # so that white points show
    ax.scatter(x, y, size, SERIES[0] if colors is None else as_numpy("colors", colors), linewidths=0, alpha=0.85)
