"""Many edits on many models, to one labelled result."""

import itertools
import numbers
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
import xarray as xr
from tqdm.auto import tqdm

from anchor_adapters.errors import AnchorHooksError, brief
from anchor_adapters.frame import Frame
from anchor_adapters.stream import Model, Stream
from anchor_hooks.analysis.batching import Batch, in_batches
from anchor_hooks.analysis.labelling import coordinates, labelled, measured
from anchor_hooks.analysis.metrics import EVERYWHERE, Metric
from anchor_hooks.analysis.trace import Trace, answer_position
from anchor_hooks.hooks.edit import as_edit
from anchor_hooks.hooks.plan import Plan


class Grid:
    """An edit for each combination of settings, which become dimensions of a sweep's result.

    `Grid(lambda depth, strength: ah.Project(sub, strength).at(depth), depth=range(5), strength=[0.5, 1])`. Give a
    setting as a dict to label its values.
    """

    def __init__(self, make: Callable[..., Any], /, **settings: Iterable[Any]) -> None:
        options = {name: _by_label(name, each, lambda value: value) for name, each in settings.items()}
        self.axes = {name: list(each) for name, each in options.items()}
        combinations = itertools.product(*(each.values() for each in options.values()))
        self.edits = [make(**dict(zip(options, values, strict=True))) for values in combinations]


def sweep(
    models: Any,
    tokens: Any,
    edits: Any,
    metrics: Mapping[str, Any],
    *,
    attention_mask: Any = None,
    batch_size: int | None = None,
    progress: bool = False,
) -> xr.Dataset:
    """Measure every edit on every model, in batches. Each metric becomes a variable over (model, edit, line, ...).

    `models` and `edits` are dicts by label, lists, or a single one, which then has no dimension; `edits` may also be
    a `Grid`. An edit is an Edit, None for the clean pass, or a function from the model to an Edit or to another
    model, such as `lambda model: ah.ablate(model, subspace)`.

    For several inputs, make `tokens` a dict by name, and `metrics` a dict of metrics for each. An input's name then
    replaces `line`.
    """
    axes: dict[str, list[Any]] = {}
    if isinstance(models, Mapping | list | tuple):
        models = _by_label("models", models, lambda model: Stream(model).model.cfg.model_name)
        axes["model"] = list(models)
    if isinstance(edits, Mapping | list | tuple):
        edits = _by_label(
            "edits", edits, lambda edit: "clean" if edit is None else getattr(edit, "__name__", repr(edit))
        )
        axes["edit"] = list(edits)
    elif isinstance(edits, Grid):
        axes |= edits.axes
    each_model = list(models.values()) if isinstance(models, dict) else [models]
    each_edit = edits.edits if isinstance(edits, Grid) else list(edits.values()) if isinstance(edits, dict) else [edits]

    inputs = _inputs(tokens, metrics, attention_mask, axes, (len(each_model), len(each_edit)))
    for number, model in enumerate(each_model):
        plans = [_plan(model, edit) for edit in each_edit]
        for table in inputs:
            table.fill(number, Stream(model), plans, batch_size, progress)
    return xr.merge([array for table in inputs for array in table.arrays(axes)], compat="no_conflicts").drop_attrs(
        deep=False
    )


class _Table:
    """One input's results, as they fill in."""

    def __init__(self, name: str, tokens: Any, mask: Any, metrics: Any, shape: tuple[int, int]) -> None:
        if not isinstance(metrics, Mapping) or not metrics:
            raise AnchorHooksError(f"metrics must be a dict such as {{'kl': ah.metrics.kl()}}, not {brief(metrics)}.")
        for key, metric in metrics.items():
            if not isinstance(metric, Metric) and (not callable(metric) or metric.__module__ == Metric.__module__):
                raise AnchorHooksError(f"The metric {key!r} must be a Metric, as ah.metrics.kl() gives, or a function.")
        self.name, self.tokens, self.mask, self.shape = name, tokens, mask, shape
        self.metrics = {
            key: each if isinstance(each, Metric) else Metric(_one_at_a_time(each)) for key, each in metrics.items()
        }
        self.values: dict[str, np.ndarray] = {}
        self.coords: dict[str, Any] = {}

    def fill(self, model: int, stream: Stream, plans: list[Plan], batch_size: int | None, progress: bool) -> None:
        frame = stream.tokenize(self.tokens, self.mask)
        for plan in plans:
            plan.check(frame)
        coords = coordinates(stream, frame, stream.slices)
        for key in ("slice", "position"):  # models may differ in depth, and in how they tokenize
            coords[key] = max(coords[key], self.coords.get(key, coords[key]), key=lambda coord: len(coord[1]))
        self.coords = coords
        tokenwise = all(plan.tokenwise for plan in plans)

        def measure(trace: Trace) -> dict[str, np.ndarray]:
            return {key: measured(key, metric, trace) for key, metric in self.metrics.items()}

        def work(batch: Batch) -> tuple[Frame, list[dict[str, np.ndarray]]]:
            return batch.frame, [measure(batch.edited(plan)) for plan in plans]

        columns = self._columns_read(stream, frame) if tokenwise else None
        with tqdm(total=len(frame.real), desc=stream.model.cfg.model_name, unit="line", disable=not progress) as bar:
            for part, by_edit in in_batches(work, stream, frame, batch_size, columns, tokenwise):
                for edit, by_metric in enumerate(by_edit):
                    for key, values in by_metric.items():
                        self._store(key, (model, edit, part.lines), values, len(frame.real))
                bar.update(len(part.real))

    def arrays(self, axes: dict[str, list[Any]]) -> Iterable[xr.DataArray]:
        coords = {name: coord for name, coord in self.coords.items() if coord[0] not in axes}
        coords |= {name: (name, labels) for name, labels in axes.items()}
        for key, values in self.values.items():
            shaped = values.reshape(*map(len, axes.values()), *values.shape[2:])
            array = labelled(key, self.metrics[key], shaped, coords, list(axes))
            if self.name != "line" and "position" in array.dims:
                array = array.drop_vars("role", errors="ignore").rename(position=f"{self.name}_position")
            yield array if self.name == "line" else array.rename(line=self.name)

    def _columns_read(self, stream: Stream, frame: Frame) -> range | None:
        reads = [answer_position(stream, metric.reads) for metric in self.metrics.values()]
        if EVERYWHERE in reads or any("position" in metric.dims for metric in self.metrics.values()):
            return None
        columns = torch.cat([positions.column(stream, frame) for positions in set(reads)])
        return range(int(columns.min()), int(columns.max()) + 1)

    def _store(self, key: str, where: tuple[Any, ...], values: np.ndarray, lines: int) -> None:
        dims = self.metrics[key].dims
        full = [
            len(self.coords[dim][1]) if dim in self.coords else n
            for dim, n in zip(dims, values.shape[1:], strict=False)
        ]
        shape = (*self.shape, lines, *(full or values.shape[1:]))
        table = self.values.get(key)
        if table is None or table.shape != shape or not np.can_cast(values.dtype, table.dtype):
            dtype = values.dtype if table is None else np.result_type(values, table)
            self.values[key] = np.full(shape, np.nan if dtype.kind == "f" else 0, dtype)
            if table is not None:
                if not dims and table.shape != shape:
                    raise AnchorHooksError(f"The metric {key!r} changes shape. Name its dimensions with ah.Metric.")
                self.values[key][tuple(map(slice, table.shape))] = table
        self.values[key][(*where, *map(slice, values.shape[1:]))] = values


def _inputs(tokens: Any, metrics: Any, mask: Any, axes: Iterable[str], shape: tuple[int, int]) -> list[_Table]:
    if not isinstance(tokens, Mapping):
        tables = [_Table("line", tokens, mask, metrics, shape)]
    elif not isinstance(metrics, Mapping) or tokens.keys() != metrics.keys() or not isinstance(mask, Mapping | None):
        raise AnchorHooksError(f"tokens has the inputs {list(tokens)}, so metrics and any masks need the same keys.")
    else:
        tables = [_Table(name, tokens[name], (mask or {}).get(name), metrics[name], shape) for name in tokens]
    dims = {dim for table in tables for metric in table.metrics.values() for dim in metric.dims}
    names = ["role", *axes, *dims, *(name for table in tables for name in (table.name, *table.metrics))]
    if clashes := [name for name in names if names.count(name) > 1]:
        raise AnchorHooksError(f"{clashes[0]!r} names two things among the metrics, inputs and dimensions. Rename one.")
    return tables


def _one_at_a_time(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """A plain function may keep state, so batches take turns with it."""
    turn = threading.Lock()

    def measure(trace: Any) -> Any:
        with turn:
            return function(trace)

    return measure


def _by_label(name: str, given: Any, label: Callable[[Any], Any]) -> dict[Any, Any]:
    given = given.tolist() if hasattr(given, "tolist") else given
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise AnchorHooksError(f"{name} must be a list or a dict of values, not {brief(given)}.")
    items = list(given.items()) if isinstance(given, Mapping) else [(label(value), value) for value in given]
    items = [(key if isinstance(key, str | numbers.Real) else str(key), value) for key, value in items]
    if not items:
        raise AnchorHooksError(f"{name} is empty.")
    if len(dict(items)) < len(items):  # nothing is dropped for want of a name
        return {f"{number}: {key}": value for number, (key, value) in enumerate(items)}
    return dict(items)


def _plan(model: Model, edit: Any) -> Plan:
    made = edit(model) if callable(edit) and not isinstance(edit, torch.nn.Module) else edit
    if isinstance(made, torch.nn.Module):
        return as_edit(None).plan(made)
    return as_edit(made).plan(model)
