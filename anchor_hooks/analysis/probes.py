"""Ridge probes at every site of a cache, scored out of fold."""

import functools
import itertools
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
import xarray as xr
from jaxtyping import Bool, Float, Int
from torch import Tensor
from transformer_lens import ActivationCache

from anchor_adapters import cpu
from anchor_adapters.cache_reading import trace_of
from anchor_adapters.errors import AnchorHooksError, brief, is_whole, real_number, whole_number
from anchor_adapters.inputs import Array
from anchor_adapters.points import Point, dims_at, point_name
from anchor_adapters.positions import Selection
from anchor_hooks.analysis.classes import Classes
from anchor_hooks.analysis.labelling import coordinates_of
from anchor_hooks.subspaces.labels import parse_labels
from anchor_hooks.subspaces.moments import finite_array

MAX_FOLDS = 256
_FOLDS_FOR_CLASSES = 5


@torch.no_grad()
def probe_map(
    cache: ActivationCache,
    targets: Array | Mapping[str, Array],
    folds: str | int | Array | None = None,
    penalty: float = 1e-2,
    *,
    position: Selection | None = None,
    point: str | None = None,
    attention_mask: Array | None = None,
) -> xr.Dataset:
    """Decode each line's targets at every site, with a centered ridge probe in float64.

    R² is over the pooled out-of-fold predictions. Text, booleans, or 0s and 1s are classes; for other integers as
    classes, pass them as text. "strict" folds need 3 to 256 values.

    Args:
        cache: Any cache.
        targets: `[line]`, `[line, channel]` or `[line, target, channel]`, as an array, a DataArray, or a dict of arrays
            by target. Or a class for each line, as text or as booleans. A line with -100, NaN or None is left out.
        folds: A number of interleaved folds, each line's fold label, or "strict": to score a channel at a value, leave
            out of the fit every line where any target has that value in that channel. By default that, but for classes
            five folds, among which each class is dealt out in order.
        penalty: The weight on a probe's summed squares.
        position: One token in each line, such as -1. The result then has no positions.
        point: A point inside the blocks. The result is then by layer and head in place of slice.
        attention_mask: Which of the cache's tokens are real, if it doesn't know.

    Returns:
        `r2` by (slice, position, ...), and the out-of-fold `prediction` by (slice, position, line, ...). For
        classes, each is a channel of 0 or 1, and there is also the `accuracy` of the highest, as a mean over classes.
    """
    name, penalty = point_name(point), real_number("penalty", penalty, 1e-12)
    trace = trace_of(cache, attention_mask, name)
    classes = Classes.among(targets)
    labelled = _labelled_targets(targets if classes is None else classes.as_targets(targets), len(trace.frame.real))
    if folds is None:
        folds = "strict" if classes is None else classes.dealt(_FOLDS_FOR_CLASSES)
    values = parse_labels(labelled.values)
    if not (has_targets := torch.from_numpy(values.given_over(1))).any():
        raise AnchorHooksError("Every line has a target of NaN or -100, so there is nothing to decode.")
    y = finite_array("targets", np.where(values.is_given, values.values, 0)).double()
    y = y.reshape(len(y), -1, 1 if labelled.dims[-1] in ("line", "target") else y.shape[-1])
    y = y.where(has_targets[:, None, None], y[has_targets][:1])  # so that the gaps make no strict fold of their own

    heads = range(trace.adapter.n_heads) if name == "z" else [None]
    points = [Point(name, depth, head) for depth in trace.depths(name) for head in heads]
    states = [trace.frame.by_position(trace.stored(each), 0.0) for each in points]
    lengths = trace.frame.lengths.cpu()
    if position is not None:
        lines, columns = torch.arange(len(lengths)), trace.column(position).cpu()
        states, lengths = [trace.stored(each)[lines, columns][:, None] for each in points], torch.ones_like(lengths)
    lengths = lengths.where(has_targets, 0)
    r2, predictions = _probe_every_site(states, lengths, y.flatten(1), _schemes(y, folds), penalty)

    site = (*dims_at(name), "position")
    shape = (len(trace.depths(name)), *[len(heads)] * (name == "z"), -1)
    coords = {key: each for key, each in coordinates_of(trace, name).items() if each[0] in (*site, "line")}
    variables = {
        "r2": ((*site, *labelled.dims[1:]), r2.reshape(shape + labelled.shape[1:]).numpy()),
        "prediction": ((*site, *labelled.dims), predictions.reshape(shape + labelled.shape).numpy()),
    }
    if position is not None:
        coords = {key: each for key, each in coords.items() if each[0] != "position"}
    result = xr.Dataset(variables, coords).assign_coords(labelled.coords)
    result = result if position is None else result.squeeze("position")
    return result if classes is None else result.assign(accuracy=classes.accuracy(result.prediction))


def _probe_every_site(
    states: list[Tensor],
    lengths: Int[Tensor, " line"],
    y: Float[Tensor, "line column"],
    schemes: list[_Scheme],
    penalty: float,
) -> tuple[Float[Tensor, "point position column"], Float[Tensor, "point position line column"]]:
    """R² and the predictions. At each position, only the lines that reach it count."""
    predictions = torch.full((len(states), states[0].shape[1], *y.shape), torch.nan, dtype=torch.float64)
    r2 = torch.full_like(predictions[:, :, 0], torch.nan)

    @functools.lru_cache(maxsize=2 * cpu.MOST_WORKERS)
    def solvers_for(length: int) -> tuple[slice | Tensor, list[_Solver]]:
        lines = slice(None) if length == lengths.min() else lengths >= length
        return lines, [_Solver(scheme.columns, scheme.fold[lines], scheme.fits[:, lines]) for scheme in schemes]

    def probe(site: tuple[int, int]) -> None:
        position, number = site
        lines, solvers = solvers_for(int(lengths[lengths > position].min()))
        found = _out_of_fold(states[number][lines, position].cpu(), y[lines], solvers, penalty)
        predictions[number, position, lines] = found
        r2[number, position] = 1 - (found - y[lines]).square().sum(0) / (y[lines] - y[lines].mean(0)).square().sum(0)

    with cpu.workers(cpu.thread_count()) as pool_map:
        list(pool_map(probe, itertools.product(range(int(lengths.max())), range(len(states)))))
    return r2.where(r2.isfinite(), torch.nan), predictions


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
        self.membership = fits[:, torch.from_numpy(first)].double()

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


def _labelled_targets(given: object, lines: int) -> xr.DataArray:
    def with_gaps_as_nan(labels: object) -> np.ndarray:
        values, is_given = parse_labels(labels)
        if values.dtype.kind not in "biuf":
            raise AnchorHooksError(f"targets must be numbers, not {brief(labels)}.")
        return values if is_given.all() else np.where(is_given, values, np.nan)

    if isinstance(given, xr.DataArray):
        targets = given.reset_coords(drop=True).transpose("line", "target", ..., "channel", missing_dims="ignore")
    elif isinstance(given, Mapping):
        values = np.moveaxis(np.atleast_2d(with_gaps_as_nan(list(given.values()))), 0, 1)
        targets = xr.DataArray(values, dims=_dims(values, "target"), coords={"target": list(given)})
    else:
        values = with_gaps_as_nan(given)
        targets = xr.DataArray(values, dims=_dims(values, "channel" if values.ndim == 2 else "target"))
    if not 0 < targets.ndim < 4 or len(targets) != lines or not targets.size:
        raise AnchorHooksError(
            f"targets has shape {list(targets.shape)}. For this cache it must be [{lines}], [{lines}, channel] "
            f"or [{lines}, target, channel]."
        )
    return targets.rename({targets.dims[0]: "line"})


def _dims(values: np.ndarray, second: str) -> tuple[str, ...] | None:
    return ("line", second, "channel")[: values.ndim] if values.ndim < 4 else None


def _schemes(y: Float[Tensor, "line target channel"], folds: object) -> list[_Scheme]:
    columns = torch.arange(y[0].numel()).view(y.shape[1:])
    if isinstance(folds, str) and folds == "strict":
        return [_strict(values, columns[:, channel]) for channel, values in enumerate(y.unbind(2))]
    labels = (
        np.arange(len(y)) % whole_number("folds", folds, 2, MAX_FOLDS)
        if is_whole(folds)
        else parse_labels(folds).values
    )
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
