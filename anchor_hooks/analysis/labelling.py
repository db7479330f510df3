"""From a metric's tensors to labelled arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import xarray as xr

from anchor_adapters.errors import AnchorHooksError
from anchor_adapters.frame import Frame
from anchor_adapters.inputs import as_tensor
from anchor_adapters.stream import Stream
from anchor_hooks.analysis.contract import CLAUSES
from anchor_hooks.analysis.metrics import Metric
from anchor_hooks.analysis.trace import Trace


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
    name: str, metric: Metric, values: np.ndarray, coords: dict[str, Any], leading: Sequence[str] = ()
) -> xr.DataArray:
    extra = metric.dims or tuple(f"{name}_{axis}" for axis in range(values.ndim - len(leading) - 1))
    array = xr.DataArray(values, dims=(*leading, "line", *extra), name=name)
    array = array.assign_coords({key: value for key, value in coords.items() if value[0] in array.dims})
    array.attrs = {"units": metric.units} if metric.units else {}
    return array.transpose(*leading, "slice", ...) if "slice" in extra else array


def coordinates(stream: Stream, frame: Frame, slices: Sequence[int]) -> dict[str, Any]:
    """Each is `(dimension, values)`. Positions also get a `role`, if it is the same in every line."""
    coords: dict[str, Any] = {
        "slice": ("slice", np.array(slices)),
        "line": ("line", np.arange(len(frame.real))),
        "position": ("position", np.arange(int(frame.lengths.max()))),
        "clause": ("clause", list(CLAUSES)),
    }
    if stream.layout is not None:
        roles = frame.by_position(stream.layout.role_numbers(frame), -1)
        if ((roles == roles.amax(0)) | (roles < 0)).all():
            coords["role"] = ("position", [stream.layout.roles[role] for role in roles.amax(0)])
    return coords
