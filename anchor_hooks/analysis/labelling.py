"""From a metric's tensors to labelled arrays."""

from collections.abc import Hashable, Sequence

import numpy as np
import torch
import xarray as xr

from anchor_adapters.base import Adapter
from anchor_adapters.errors import AnchorHooksError
from anchor_adapters.frame import Frame
from anchor_adapters.inputs import as_tensor
from anchor_adapters.points import STREAM
from anchor_adapters.trace import Trace
from anchor_hooks.analysis.contract import CLAUSES
from anchor_hooks.analysis.metrics import Metric

Coordinates = dict[str, tuple[str, Sequence[Hashable] | np.ndarray]]
"""Each coordinate's dimension and values, by its name."""
DEPTH_DIMS = ("slice", "layer", "head")


def measured(name: str, metric: Metric, trace: Trace) -> np.ndarray:
    """A metric's values for one batch, with columns turned into positions and NaN past each line's end."""
    values, lines = as_tensor(f"The metric {name!r}", metric.measure(trace)).detach(), len(trace.frame.real)
    if values.shape[:1] != (lines,) or (metric.dims and values.ndim != len(metric.dims) + 1):
        raise AnchorHooksError(
            f"The metric {name!r} must return {['line', *metric.dims]} for a batch of {lines} lines, "
            f"but returned shape {list(values.shape)}."
        )
    by_position = metric.dims[:1] == ("position",)
    if values.dtype in (torch.float16, torch.bfloat16) or (by_position and not values.is_floating_point()):
        values = values.float()
    return (trace.frame.by_position(values, torch.nan) if by_position else values).cpu().numpy()


def labelled(
    name: str, metric: Metric, values: np.ndarray, coords: Coordinates, leading: Sequence[str] = ()
) -> xr.DataArray:
    """`values`, which are `[*leading, line, *metric.dims]`, with depths moved before the lines."""
    extra = metric.dims or tuple(f"{name}_{axis}" for axis in range(values.ndim - len(leading) - 1))
    array = xr.DataArray(values, dims=(*leading, "line", *extra), name=name)
    array = array.assign_coords({key: value for key, value in coords.items() if value[0] in array.dims})
    array.attrs = {"units": metric.units} if metric.units else {}
    return array.transpose(*leading, *(dim for dim in DEPTH_DIMS if dim in extra), ...)


def coordinates(adapter: Adapter, frame: Frame) -> Coordinates:
    """Those of a whole model and input. Positions also get a `role`, if it is the same in every line."""
    coords: Coordinates = {
        "slice": ("slice", np.arange(len(adapter.slices))),
        "layer": ("layer", np.arange(len(adapter.blocks))),
        "head": ("head", np.arange(adapter.n_heads)),
        "line": ("line", np.arange(len(frame.real))),
        "position": ("position", np.arange(int(frame.lengths.max()))),
        "clause": ("clause", list(CLAUSES)),
    }
    if (layout := frame.tokenization.layout) is not None:
        roles = frame.by_position(frame.roles, -1)
        if ((roles == roles.amax(0)) | (roles < 0)).all():
            coords["role"] = ("position", [layout.roles[role] for role in roles.amax(0)])
    return coords


def coordinates_of(trace: Trace, point: str = STREAM) -> Coordinates:
    """Those of a cache, which may hold only some depths of `point`."""
    dim = "slice" if point == STREAM else "layer"
    return coordinates(trace.adapter, trace.frame) | {dim: (dim, np.array(trace.depths(point)))}
