"""The measurement that patching and tuning share: a number for each line."""

from collections.abc import Callable

import xarray as xr

from anchor_adapters.base import Model
from anchor_adapters.errors import AnchorHooksError
from anchor_adapters.frame import Frame
from anchor_adapters.inputs import Array
from anchor_adapters.trace import Trace
from anchor_hooks.analysis.arms import Arms
from anchor_hooks.analysis.metrics import Metric
from anchor_hooks.analysis.sweeps import sweep

LineMetric = Metric | Callable[[Trace], Array]


def value_by_line(
    model: Model, frame: Frame, edits: Arms, metric: LineMetric, batch_size: int | None, progress: bool = False
) -> xr.DataArray:
    """A sweep of one metric, which must give one number for each line."""
    values = sweep(model, frame, edits, {"metric": metric}, batch_size=batch_size, progress=progress).metric
    if extra := [dim for dim in values.dims if dim not in ("edit", "line")]:
        raise AnchorHooksError(f"The metric must give one number for each line, but it also has {extra[0]}.")
    return values.astype(float) if values.dtype.kind != "f" else values
