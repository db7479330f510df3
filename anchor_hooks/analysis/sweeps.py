"""Many edits on many models, to one labelled result."""

import threading
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import cast

import numpy as np
import torch
import xarray as xr
from tqdm.auto import tqdm

from anchor_adapters.adapting import adapt
from anchor_adapters.base import Adapter, Model
from anchor_adapters.errors import AnchorHooksError, brief
from anchor_adapters.frame import Frame
from anchor_adapters.inputs import Array, Lines, is_tokenizer_output
from anchor_adapters.positions import EVERYWHERE
from anchor_adapters.trace import Trace, answer_position
from anchor_hooks.analysis.arms import Arms, Axes, check_distinct, listed, listed_arms, plan_of
from anchor_hooks.analysis.batching import Batch, Job, in_batches
from anchor_hooks.analysis.labelling import DEPTH_DIMS, Coordinates, coordinates, labelled, measured
from anchor_hooks.analysis.metrics import Metric
from anchor_hooks.analysis.stacks import each_trace
from anchor_hooks.edits.attaching import points_to_keep
from anchor_hooks.edits.plan import Plan

Metrics = Mapping[str, Metric | Callable[[Trace], Array]]


def sweep(
    models: Model | Sequence[Model] | Mapping[Hashable, Model],
    tokens: Lines | Mapping[str, Lines],
    edits: Arms,
    metrics: Metrics | Mapping[str, Metrics],
    *,
    attention_mask: Array | Mapping[str, Array] | None = None,
    batch_size: int | None = None,
    progress: bool = False,
) -> xr.Dataset:
    """Measure every edit on every model, in batches, with dropout off.

    Each edit starts from the clean stream at its first slice, and only what is read is unembedded. `Apply`, `Patch` and
    hooks that are already on the model turn some of that off. Working memory doesn't grow with the lines, though the
    results do. An enclosing `applied` counts in a sweep, and an open recording doesn't see it.

    Args:
        models: A dict by label, a list, or a single model, which then has no dimension.
        tokens: Text, chats, ids or a tokenizer's output. For several inputs, a dict by name; an input's name then
            replaces `line`.
        edits: A dict by label, a list, a `Grid`, or a single one. Each is an edit, None for the clean pass, or a
            function from the model to an edit or to another model, such as `lambda model: ah.ablate(model, sub)`.
        metrics: A dict of `ah.metrics`, or of functions from an `ah.Trace` to `[line, ...]`. For several inputs, a
            dict of those by the same names.
        attention_mask: Which of the ids are real. For several inputs, a dict.
        batch_size: How many lines to run at a time, counting each once for every edit that is stacked with it. By
            default, as many as is fastest.
        progress: Whether to show a progress bar.

    Returns:
        A variable for each metric, over (model, edit, line, ...).
    """
    axes: Axes = {}
    each_model: list[Model] = listed("model", models, lambda model: adapt(model).name, axes)
    each_edit = listed_arms(edits, axes)

    inputs = _inputs(tokens, metrics, attention_mask, axes, (len(each_model), len(each_edit)))
    for number, model in enumerate(each_model):
        adapter = adapt(model)
        plans = [plan_of(model, adapter, edit) for edit in each_edit]
        for table in inputs:
            table.fill(number, adapter, plans, batch_size, progress)
    arrays = [array for table in inputs for array in table.arrays(axes)]
    return xr.merge(arrays, compat="no_conflicts").drop_attrs(deep=False)


class _Table:
    """One input's results, as they fill in."""

    def __init__(self, name: str, tokens: object, mask: object, metrics: object, shape: tuple[int, int]) -> None:
        if not isinstance(metrics, Mapping) or not metrics:
            raise AnchorHooksError(f"metrics must be a dict such as {{'kl': ah.metrics.kl()}}, not {brief(metrics)}.")
        for key, metric in metrics.items():
            if not isinstance(metric, Metric) and (not callable(metric) or metric.__module__ == Metric.__module__):
                raise AnchorHooksError(f"The metric {key!r} must be a Metric, as ah.metrics.kl() gives, or a function.")
        self.name, self.shape = name, shape
        self.tokens, self.mask = cast(Lines, tokens), cast(Array | None, mask)
        self.metrics = {
            key: each if isinstance(each, Metric) else Metric(_one_at_a_time(each)) for key, each in metrics.items()
        }
        self.values: dict[str, np.ndarray] = {}
        self.coords: Coordinates = {}

    def fill(self, model: int, adapter: Adapter, plans: list[Plan], batch_size: int | None, progress: bool) -> None:
        frame = adapter.frame(self.tokens, self.mask)
        for plan in plans:
            plan.check(frame)
        coords = coordinates(adapter, frame)
        for key in (*DEPTH_DIMS, "position"):  # models may differ in size, and in how they tokenize
            coords[key] = max(coords[key], self.coords.get(key, coords[key]), key=lambda coord: len(coord[1]))
        self.coords = coords

        def measure(trace: Trace) -> dict[str, np.ndarray]:
            return {key: measured(key, metric, trace) for key, metric in self.metrics.items()}

        def work(batch: Batch) -> tuple[Frame, list[dict[str, np.ndarray]]]:
            by_edit: dict[int, dict[str, np.ndarray]] = {}
            for number, trace in each_trace(batch, plans, batch_size):
                by_edit[number] = measure(trace)
                del trace  # before the next one is made
                bar.update(len(batch.frame.real))
            return batch.frame, [by_edit[number] for number in range(len(plans))]

        def take(result: tuple[Frame, list[dict[str, np.ndarray]]]) -> None:
            part, by_edit = result
            for edit, by_metric in enumerate(by_edit):
                for key, values in by_metric.items():
                    self._store(key, (model, edit, part.lines), values, len(frame.real))

        points = points_to_keep(adapter, {str(metric.point) for metric in self.metrics.values()})
        read = self._columns_read(frame) if all(plan.tokenwise for plan in plans) else None
        with tqdm(total=len(frame.real) * len(plans), desc=adapter.name, unit="line", disable=not progress) as bar:
            in_batches(Job.of(adapter, frame, points, read), frame, work, take, batch_size, plans)

    def arrays(self, axes: Axes) -> Iterable[xr.DataArray]:
        coords = {name: coord for name, coord in self.coords.items() if coord[0] not in axes}
        coords |= {name: (name, labels) for name, labels in axes.items()}
        for key, values in self.values.items():
            shaped = values.reshape(*map(len, axes.values()), *values.shape[2:])
            array = labelled(key, self.metrics[key], shaped, coords, list(axes))
            if self.name != "line" and "position" in array.dims:
                array = array.drop_vars("role", errors="ignore").rename(position=f"{self.name}_position")
            yield array if self.name == "line" else array.rename(line=self.name)

    def _columns_read(self, frame: Frame) -> range | None:
        reads = [answer_position(frame.tokenization, metric.reads) for metric in self.metrics.values()]
        if EVERYWHERE in reads or any("position" in metric.dims for metric in self.metrics.values()):
            return None
        columns = torch.cat([positions.column(frame) for positions in set(reads)])
        return range(int(columns.min()), int(columns.max()) + 1)

    def _store(self, key: str, where: tuple[int, int, slice], values: np.ndarray, lines: int) -> None:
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
        cells: tuple[int | slice, ...] = (*where, *map(slice, values.shape[1:]))
        self.values[key][cells] = values


def _inputs(tokens: object, metrics: object, mask: object, axes: Axes, shape: tuple[int, int]) -> list[_Table]:
    if not isinstance(tokens, Mapping) or is_tokenizer_output(tokens):
        tables = [_Table("line", tokens, mask, metrics, shape)]
    elif not isinstance(metrics, Mapping) or tokens.keys() != metrics.keys() or not isinstance(mask, Mapping | None):
        raise AnchorHooksError(f"tokens has the inputs {list(tokens)}, so metrics and any masks need the same keys.")
    else:
        tables = [_Table(name, tokens[name], (mask or {}).get(name), metrics[name], shape) for name in tokens]
    dims = {dim for table in tables for metric in table.metrics.values() for dim in metric.dims}
    names = ["role", *axes, *dims, *(name for table in tables for name in (table.name, *table.metrics))]
    check_distinct(names, "metrics, inputs")
    return tables


def _one_at_a_time(function: Callable[[Trace], Array]) -> Callable[[Trace], Array]:
    """A plain function may keep state, so batches take turns with it."""
    turn = threading.Lock()

    def measure(trace: Trace) -> Array:
        with turn:
            return function(trace)

    return measure
