"""Figures with a value at each (slice, position)."""

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from anchor_hooks.plot.canvas import canvas, literal, other_dims, position_labels, quantity, require_dims

_RGB = {"R": "#d62728", "G": "#2ca02c", "B": "#1f5fd6"}
_MOST_LABELS = 16


def site_map(values: xr.DataArray, ax: Axes | None = None, *, limit: float | None = None) -> Axes:
    """A heat map of alignments, writes, damage or R², as the mean over any other dimensions.

    Args:
        values: By slice or layer, and by head or else position. Signed values get a diverging color scale.
        ax: Where to draw. By default, in a new figure.
        limit: The top of the color scale. By default, the largest magnitude.
    """
    dims = getattr(values, "dims", ())
    up, across = "layer" if "layer" in dims else "slice", "head" if "head" in dims else "position"
    require_dims(values, up, across)
    grid = values.mean(other_dims(values, up, across)).transpose(up, across).values
    limit = limit or float(np.abs(np.nan_to_num(grid)).max()) or 1.0
    signed = np.nan_to_num(grid).min() < -0.02 * limit
    ax = canvas(ax, across, up)
    colormap = "RdBu_r" if signed else "Reds"
    lowest = -limit if signed else 0
    image = ax.imshow(grid, origin="lower", aspect="auto", cmap=colormap, vmin=lowest, vmax=limit)
    ax.figure.colorbar(image, ax=ax, label=literal(quantity(values)))
    every_row, every_column = (-(-size // _MOST_LABELS) for size in grid.shape)
    ax.set_yticks(range(0, len(grid), every_row), values[up].values[::every_row])
    columns = position_labels(values) if across == "position" else values[across].values
    ax.set_xticks(range(0, grid.shape[1], every_column), columns[::every_column])
    if grid.shape[1] <= 8 and len(grid) <= _MOST_LABELS:
        for (row, column), value in np.ndenumerate(grid):
            text = f"{value:z.2f}".replace("nan", "")
            ink = "white" if abs(value) > 0.6 * limit else "black"
            ax.text(column, row, text, ha="center", va="center", fontsize="small", color=ink)
    return ax


def probe_traces(r2: xr.DataArray, ax: Axes | None = None, *, own: int | None = None) -> Axes:
    """One target's probe map: a row for each slice on a 0 to 1 scale, and in it a bar for each channel and position.

    Whiskers span any other dimension, such as seeds. Negative scores are drawn at 0.

    Args:
        r2: By slice and position, and by channel if there are several.
        ax: Where to draw. By default, in a new figure.
        own: The position whose label is in bold.
    """
    if isinstance(r2, xr.DataArray) and "channel" not in r2.dims:
        r2 = r2.expand_dims("channel")
    require_dims(r2, "slice", "position")
    ax = canvas(ax, "position", "slice (each row spans R² 0 to 1)")
    rest = other_dims(r2, "slice", "position", "channel")
    mean, low, high = (
        each.clip(0, 1).transpose("channel", "slice", "position").values * 0.92
        for each in (r2.mean(rest), r2.min(rest), r2.max(rest))
    )
    rows, columns = np.indices(mean.shape[1:]).reshape(2, -1)
    width = 0.78 / len(mean)
    for number, channel in enumerate(r2["channel"].values):
        x = columns + (number - (len(mean) - 1) / 2) * width
        color = _RGB.get(str(channel), f"C{number}")
        ax.bar(x, mean[number].ravel(), width * 0.9, bottom=rows, color=color, alpha=0.75, label=literal(channel))
        ax.vlines(x, rows + low[number].ravel(), rows + high[number].ravel(), color="black", linewidth=0.7)
    ax.hlines(range(mean.shape[1]), -0.5, mean.shape[2] - 0.5, color="#bbbbbb", linewidth=0.6)
    ax.set(xlim=(-0.5, mean.shape[2] - 0.5), ylim=(0, mean.shape[1]))
    ax.set_yticks(np.arange(mean.shape[1]) + 0.46, r2["slice"].values)
    ax.set_xticks(range(mean.shape[2]), position_labels(r2))
    ax.tick_params(length=0)
    if own is not None:
        ax.get_xticklabels()[own].set_fontweight("bold")
    return ax
