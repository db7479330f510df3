"""Analyses of a cache, as labelled arrays.

Positions count real tokens, and are NaN past the end of a short line. A cache from a language model's own
`run_with_cache` doesn't record its mask, so pads are told from its tokens unless you pass `attention_mask`.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
import xarray as xr

from anchor_adapters import cpu
from anchor_adapters.errors import AnchorHooksError, real_number
from anchor_adapters.inputs import as_tensor
from anchor_adapters.runners import has_hooks
from anchor_hooks.analysis import metrics
from anchor_hooks.analysis.contract import contract_errors
from anchor_hooks.analysis.labelling import coordinates, labelled, measured
from anchor_hooks.analysis.trace import Trace, answer_position
from anchor_hooks.hooks.edit import Edit, as_edit
from anchor_hooks.hooks.plan import Plan
from anchor_hooks.subspaces.subspace import Subspace


def alignment(cache: Any, subspace: Any, *, arriving: bool = False, attention_mask: Any = None) -> xr.DataArray:
    """The cosine to a subspace, by (slice, line, position). With `arriving`, before any edit at the site."""
    trace = Trace.of(cache, None, attention_mask, needs_arrivals=arriving)
    return _measure("alignment", metrics.alignment(subspace, arriving), trace)


def writes(cache: Any) -> xr.DataArray:
    """How far the edits turned each state, by (slice, line, position), in radians."""
    return _measure("write", metrics.writes(), Trace.of(cache, needs_arrivals=True))


def displacement(cache: Any, clean: Any, slice: int | None = -1, *, attention_mask: Any = None) -> xr.DataArray:
    """The angle between edited and clean states at a slice, by (line, position). `slice=None` gives every slice."""
    return _measure("displacement", metrics.displacement(slice), Trace.of(cache, clean, attention_mask))


def amplification(cache: Any, clean: Any, position: Any = None) -> xr.DataArray:
    """Each line's final displacement at `position` over the sum of its writes up to there; NaN if there were none.

    Both parts come along as coordinates. To summarize lines, take the ratio of their means.
    """
    trace = Trace.of(cache, clean, needs_arrivals=True)
    moved = _measure("displacement", metrics.displacement(-1, answer_position(trace.stream, position)), trace)
    written = _measure("write_sum", metrics.write_sum(position), trace)
    ratio = (moved / written.where(written > 0)).drop_attrs()
    return ratio.rename("amplification").assign_coords(displacement=moved, write_sum=written)


def response(cache: Any, answers: Any, position: Any = None, *, attention_mask: Any = None) -> xr.DataArray:
    """The probability of each line's answer, read at `position`: by default the `=`, or else the last token."""
    return _measure("response", metrics.response(answers, position), Trace.of(cache, None, attention_mask))


def accuracy(cache: Any, answers: Any, position: Any = None, *, attention_mask: Any = None) -> xr.DataArray:
    """1 for each line whose answer is the likeliest token, and otherwise 0."""
    return _measure("accuracy", metrics.accuracy(answers, position), Trace.of(cache, None, attention_mask))


def damage(cache: Any, clean: Any, answers: Any, position: Any = None, *, attention_mask: Any = None) -> xr.DataArray:
    """The clean response minus the edited one, for each line."""
    return _measure("damage", metrics.damage(answers, position), Trace.of(cache, clean, attention_mask))


def write_bound(
    clean: Any, edit: Edit, quantile: float = 0.99, *, lines: Any = None, attention_mask: Any = None
) -> xr.DataArray:
    """The write that an edit would make on clean states, as a quantile over `lines`, by (slice, position).

    Nothing is run. At the first edited slice this is exact; deeper, it is a prediction, since the states that
    arrive there follow from edited ones.
    """
    trace = Trace.of(clean, None, attention_mask)
    if getattr(clean, "edited_slices", None):
        raise AnchorHooksError("The bound comes from a clean cache, and this one was made under an edit.")
    plan = _checked_plan(trace, edit)

    def measure(part: Trace) -> torch.Tensor:
        planned = plan.for_pass(part.frame)
        leaving = {index: planned.edit(index, part.stored(index)) for index in {*part.slices, *planned.actions}}
        return Trace(part.runner, part.leaving, leaving).writes()

    would_write = _measure("write_bound", replace(metrics.writes(), measure=measure), trace, splits=plan.tokenwise)
    return order_statistic(would_write if lines is None else _select_lines(would_write, lines), quantile)


def order_statistic(values: xr.DataArray, quantile: float = 0.99) -> xr.DataArray:
    """A quantile over lines that is one of the values: at 0.99, the 17th largest of 1,689. NaN doesn't count."""
    if "line" not in getattr(values, "dims", ()):
        raise AnchorHooksError("order_statistic takes a DataArray with a line dimension, as ah.writes gives.")
    ordered = np.sort(values.transpose(..., "line").values)
    rank = np.ceil(real_number("quantile", quantile, 0, 1) * ((~np.isnan(ordered)).sum(-1, keepdims=True) - 1) - 1e-9)
    picked = np.take_along_axis(ordered, rank.clip(0).astype(int), axis=-1)[..., 0]
    return values.isel(line=0, drop=True).copy(data=picked)


def check_contract(cache: Any, edit: Edit | None = None, *, ablated: Subspace | None = None) -> xr.DataArray:
    """Check that a run did what its edit promises, and return each clause's worst error. Raises if one fails.

    `closed_form`: each orthogonal projection's write equals its formula. `skipped`: other sites didn't move.
    `carried`: the stream of a model with `ablated` taken out of its weights has no part in that subspace.
    Sites where another kind of operator acts are not checked.
    """
    trace = Trace.of(cache, needs_arrivals=edit is not None)
    plan = _checked_plan(trace, edit)
    contract = replace(metrics.contract(), measure=lambda part: contract_errors(part, plan.for_pass(part.frame)))
    errors = _measure("contract", contract, trace).max("line")
    if ablated is not None:
        carried = abs(_measure("contract", metrics.alignment(ablated), trace)).max()
        errors = xr.concat([errors, carried.expand_dims(clause=["carried"])], "clause")
    enforce_contract(errors, trace.stored(trace.slices[0]).dtype)
    return errors


def enforce_contract(errors: xr.DataArray, dtype: torch.dtype = torch.float32) -> None:
    """Raise unless each clause's error, as from `ah.metrics.contract`, is within the rounding of `dtype`."""
    rounding = max(1e-5, 2 * torch.finfo(dtype).eps)
    for clause, error in zip(errors.clause.values, errors.values, strict=True):
        if not error <= (allowed := 0 if clause == "skipped" else rounding):
            raise AnchorHooksError(
                f"The contract fails in its clause '{clause}': the error is {error:.3g}, and {allowed:.3g} is allowed. "
                "The cache is from another edit or model, or other hooks were at work."
            )


@torch.no_grad()
def _measure(name: str, metric: metrics.Metric, trace: Trace, *, splits: bool = True) -> xr.DataArray:
    def in_parts(_: Trace) -> torch.Tensor:
        runs = cpu.cache_sized(trace.stored(trace.slices[0]))
        # Taking logits runs a language model, and hooks on it may expect every line.
        if len(runs) == 1 or not splits or has_hooks(trace.stream):
            return metric.measure(trace)
        return torch.cat([metric.measure(trace.part(lines)) for lines in runs])

    values = measured(name, replace(metric, measure=in_parts), trace)
    return labelled(name, metric, values, coordinates(trace.stream, trace.frame, trace.slices))


def _checked_plan(trace: Trace, edit: Edit | None) -> Plan:
    plan = as_edit(edit).plan(trace.stream.model)
    plan.check(trace.frame)
    return plan


def _select_lines(values: xr.DataArray, lines: Any) -> xr.DataArray:
    given = lines if isinstance(lines, slice) else as_tensor("lines", lines).cpu().numpy().reshape(-1)
    if not isinstance(given, slice) and given.dtype != bool and len(set(given)) < len(given):
        raise AnchorHooksError("lines repeats an index. If it is a mask of 0s and 1s, make it boolean.")
    try:
        chosen = values.isel(line=given)
        if chosen.sizes["line"]:
            return chosen
    except (IndexError, TypeError) as error:
        raise AnchorHooksError(f"lines doesn't fit the cache's {values.sizes['line']} lines: {error}") from error
    raise AnchorHooksError("lines selects no line.")
