"""The two kinds of panel that recur in this chapter."""

from functools import partial

import xarray as xr

import anchor_hooks as ah
from anchor_hooks.colors.studies.page import Panel, number


def map_panel(title: str, values: xr.DataArray, limit: float | None = None) -> Panel:
    """A heat map of the seed mean, whose alternative text names its peak."""
    mean = values.mean("seed")
    peak = mean.isel(mean.argmax(...))
    alt = f"A heat map by slice and position. It peaks at {number(float(peak), 2)}, at slice {int(peak['slice'])}, "
    return Panel(title, f"{alt}position {peak.role.item()}.", partial(ah.plot.site_map, values, limit=limit))


def curve_panel(title: str, values: xr.DataArray, x: str, by: str) -> Panel:
    """Curves along `x`, whose alternative text gives the ends of each."""
    mean = values.mean("seed").transpose(by, ...)
    ends = "; ".join(
        f"{row[by].item()} goes from {number(float(row[0]), 2)} to {number(float(row[-1]), 2)}" for row in mean
    )
    return Panel(title, f"Curves along {x}: {ends}.", partial(ah.plot.curves, values, x, by=by))
