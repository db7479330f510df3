"""What the figures share."""

from collections.abc import Hashable

import xarray as xr
from matplotlib.axes import Axes
lazy from matplotlib import pyplot  # importing it picks a backend

from anchor_adapters.errors import AnchorHooksError

# Okabe and Ito's palette, which readers with a color deficiency can tell apart.
SERIES = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
GUIDE = "#777777"


def canvas(ax: Axes | None, xlabel: object = "", ylabel: object = "") -> Axes:
    """`ax`, or a new figure's Axes, with its labels set."""
    if ax is None:
        ax = pyplot.subplots(figsize=(5, 3.4), layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    ax.set(xlabel=literal(xlabel), ylabel=literal(ylabel))
    return ax


def literal(label: object) -> str:
    """A label that matplotlib won't read as TeX."""
    return str(label).replace("$", r"\$")


def quantity(values: xr.DataArray) -> str:
    """What an axis should call these values, with any units."""
    name = values.attrs.get("long_name") or str(values.name or "").replace("_", " ")
    return f"{name} ({values.attrs['units']})" if "units" in values.attrs else name


def require_dims(values: object, *dims: str) -> None:
    """Refuse anything but a DataArray that has these dimensions."""
    if not isinstance(values, xr.DataArray) or not set(dims) <= set(values.dims):
        found = f"dimensions {list(values.dims)}" if isinstance(values, xr.DataArray) else f"a {type(values).__name__}"
        raise AnchorHooksError(f"This figure needs a DataArray with the dimensions {list(dims)}, and got {found}.")


def other_dims(values: xr.DataArray, *kept: Hashable) -> list[Hashable]:
    """The dimensions of `values` that are not among `kept`."""
    return [dim for dim in values.dims if dim not in kept]


def position_labels(values: xr.DataArray) -> list[str]:
    """Each position's role if it has one, or else its number."""
    labels = values["role" if "role" in values.coords else "position"].values
    return [r"\n" if label == "newline" else literal(label) for label in labels]
