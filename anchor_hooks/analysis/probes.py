"""Ridge probes at every site of a cache, scored out of fold."""

import functools
import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import xarray as xr
from jaxtyping import Bool, Float, Int
from torch import Tensor

from anchor_adapters import cpu
from anchor_adapters.errors import AnchorHooksError, brief, is_whole, real_number, whole_number
from anchor_hooks.analysis.labelling import coordinates
from anchor_hooks.analysis.trace import Trace
from anchor_hooks.subspaces.fitter import label_array
from anchor_hooks.subspaces.subspace import finite_array

MAX_FOLDS = 256


@torch.no_grad()
def probe_map(
    cache: Any, targets: Any, folds: Any = "strict", penalty: float = 1e-2, *, attention_mask: Any = None
) -> xr.Dataset:
    """Decode per-line `targets` at each site with a centered ridge probe, in float64.

    `targets` is `[line]`, `[line, channel]` or `[line, target, channel]`: an array, a DataArray, or a dict of arrays
    by target. `folds` is a number of interleaved folds, each line's fold label, or "strict": to score a channel at
    a value, leave out of the fit every line where any target has that value in that channel.

    The result has `r2` by (slice, position, ...) and the out-of-fold `prediction` by (slice, position, line, ...).
    """
    trace, penalty = Trace.of(cache, None, attention_mask), real_number("penalty", penalty, 1e-12)
    labelled = _labelled_targets(targets, len(trace.frame.real))
    y = finite_array("targets", labelled.values).double()
    y = y.reshape(len(y), -1, 1 if labelled.dims[-1] in ("line", "target") else y.shape[-1])
    schemes, lengths = _schemes(y, folds), trace.frame.lengths.cpu()
    y = y.flatten(1)

    stream = [trace.frame.by_position(trace.leaving[index], 0.0) for index in trace.slices]
    predictions = torch.full((len(stream), int(lengths.max()), *y.shape), torch.nan, dtype=torch.float64)
    r2 = torch.empty_like(predictions[:, :, 0])

    @functools.lru_cache(maxsize=2 * cpu.MOST_WORKERS)
    def solvers_for(length: int) -> tuple[Any, list[_Solver]]:
        lines = slice(None) if length == lengths.min() else lengths >= length
        return lines, [_Solver(scheme.columns, scheme.fold[lines], scheme.fits[:, lines]) for scheme in schemes]

    def probe(site: tuple[int, int]) -> None:
        position, number = site
        lines, solvers = solvers_for(int(lengths[lengths > position].min()))
        predictions[number, position, lines] = found = _out_of_fold(
            stream[number][lines, position].cpu(), y[lines], solvers, penalty
        )
        r2[number, position] = 1 - (found - y[lines]).square().sum(0) / (y[lines] - y[lines].mean(0)).square().sum(0)

    with cpu.workers(cpu.thread_count()) as pool_map:
        list(pool_map(probe, itertools.product(range(predictions.shape[1]), range(len(stream)))))

    coords = coordinates(trace.stream, trace.frame, trace.slices)
    coords = {name: value for name, value in coords.items() if name != "clause"}
    coords |= {str(name): value for name, value in labelled.coords.items()}
    site, shape = ("slice", "position"), predictions.shape[:2]
    variables = {
        "r2": ((*site, *labelled.dims[1:]), r2.where(r2.isfinite(), torch.nan).reshape(shape + labelled.shape[1:])),
        "prediction": ((*site, *labelled.dims), predictions.reshape(shape + labelled.shape)),
    }
    return xr.Dataset({name: (dims, values.numpy()) for name, (dims, values) in variables.items()}, coords)


@dataclass
class _Scheme:
    """Folds that some of the target columns share."""

    columns: Int[Tensor, " column"]
    fold: Int[Tensor, "line column"]
    """The fold that predicts each value."""
    fits: Bool[Tensor, "fold line"]
    """The lines that each fold is fitted on."""


class _Solver:
    """Lines that belong to the same fits form a group. One Gram matrix for each group then sums into every fold's."""

    def __init__(self, columns: Tensor, fold: Tensor, fits: Tensor) -> None:
        self.columns, self.fold = columns, fold
        packed = np.ascontiguousarray(np.packbits(fits.numpy(), axis=0).T)
        _, first, group = np.unique(packed.view(f"V{packed.shape[1]}")[:, 0], return_index=True, return_inverse=True)
        self.order, self.sizes = torch.from_numpy(group).argsort(stable=True), np.bincount(group).tolist()
        self.membership = fits[:, first].double()

    def predict(self, table: Float[Tensor, "line width"], width: int, penalty: float) -> Float[Tensor, "line column"]:
        """`table` is the states, a column of ones and all the targets, side by side."""
        grams = table.new_zeros(len(self.membership), table.shape[1] ** 2)
        for group, member in zip(table.index_select(0, self.order).split(self.sizes), self.membership.T, strict=True):
            grams.addr_(member, (group.T @ group).flatten())
        grams = grams.unflatten(1, (table.shape[1], -1))[:, : width + 1]
        unfitted = grams[:, width, width] == 0
        # Leaving the intercept unpenalized is the same as centering within the fold.
        grams.diagonal(dim1=1, dim2=2)[:, :width] += penalty
        grams[unfitted, width, width] = 1
        factor = torch.linalg.cholesky(grams[..., : width + 1])
        weights = torch.cholesky_solve(grams[..., width + 1 + self.columns], factor)
        weights[unfitted] = torch.nan
        by_fold = (table[:, : width + 1] @ weights.transpose(0, 1).flatten(1)).unflatten(1, (len(weights), -1))
        return by_fold.gather(1, self.fold[:, None])[:, 0]


def _out_of_fold(x: Tensor, y: Tensor, solvers: list[_Solver], penalty: float) -> Float[Tensor, "line column"]:
    width = x.shape[1]
    table = torch.empty(len(x), width + 1 + y.shape[1], dtype=torch.float64)
    table[:, :width], table[:, width], table[:, width + 1 :] = x, 1, y
    mean = table[:, :width].mean(0)
    if not mean.isfinite().all():
        raise AnchorHooksError("The cache holds NaN or infinite states, so no probe can be fitted.")
    table[:, :width] -= mean
    predicted = torch.empty_like(y)
    for solver in solvers:
        predicted[:, solver.columns] = solver.predict(table, width, penalty)
    return predicted


def _labelled_targets(targets: Any, lines: int) -> xr.DataArray:
    if isinstance(targets, xr.DataArray):
        targets = targets.reset_coords(drop=True).transpose("line", "target", ..., "channel", missing_dims="ignore")
    else:
        names = {"target": list(targets)} if isinstance(targets, Mapping) else {}
        values = label_array(list(map(label_array, targets.values()))).swapaxes(0, 1) if names else label_array(targets)
        dims = ("line", "target", "channel") if names or values.ndim > 2 else ("line", "channel")
        targets = xr.DataArray(values, dims=dims[: values.ndim], coords=names) if 0 < values.ndim < 4 else values
    if not 0 < targets.ndim < 4 or len(targets) != lines or not targets.size:
        raise AnchorHooksError(
            f"targets has shape {list(targets.shape)}. For this cache it must be [{lines}], [{lines}, channel] "
            f"or [{lines}, target, channel]."
        )
    return targets.rename({targets.dims[0]: "line"})


def _schemes(y: Float[Tensor, "line target channel"], folds: Any) -> list[_Scheme]:
    columns = torch.arange(y[0].numel()).view(y.shape[1:])
    if isinstance(folds, str) and folds == "strict":
        return [_strict(values, columns[:, channel]) for channel, values in enumerate(y.unbind(2))]
    labels = np.arange(len(y)) % whole_number("folds", folds, 2, MAX_FOLDS) if is_whole(folds) else label_array(folds)
    names, fold = np.unique(labels, return_inverse=True)
    if labels.shape != (len(y),) or not 2 <= len(names) <= MAX_FOLDS:
        raise AnchorHooksError(
            f"folds must be 'strict', a number, or a label for each of the {len(y)} lines that makes 2 to {MAX_FOLDS} "
            f"folds, not {brief(folds)}."
        )
    number = torch.from_numpy(fold)
    fits = number != torch.arange(len(names))[:, None]
    return [_Scheme(columns.flatten(), number[:, None].expand(-1, columns.numel()), fits)]


def _strict(values: Float[Tensor, "line target"], columns: Tensor) -> _Scheme:
    # In single precision, so that one level computed in two ways is still one level.
    levels, fold = values.float().unique(return_inverse=True)
    if not 3 <= len(levels) <= MAX_FOLDS:
        raise AnchorHooksError(
            f"The strict holdout leaves out one value at a time, and needs 3 to {MAX_FOLDS} distinct ones in each "
            f"channel, not {len(levels)}. Pass folds=5, or your own fold labels."
        )
    fits = (fold != torch.arange(len(levels))[:, None, None]).all(2)
    if not fits.any(1).all():
        raise AnchorHooksError("Every line holds one same value, so its strict fold has nothing to fit. Pass folds=.")
    return _Scheme(columns, fold, fits)
