"""Analyses of a cache, as labelled arrays.

Positions count real tokens, and are NaN past the end of a short line. Each `attention_mask` is for a cache from a
TransformerLens language model's own `run_with_cache`, where its ids don't show the pads.
"""

from dataclasses import replace

import numpy as np
import torch
import xarray as xr
from transformer_lens import ActivationCache

from anchor_adapters import cpu
from anchor_adapters.cache_reading import compared, trace_of
from anchor_adapters.errors import AnchorHooksError, real_number
from anchor_adapters.inputs import Array, as_numpy, as_tensor
from anchor_adapters.points import STREAM, point_name
from anchor_adapters.positions import Selection
from anchor_adapters.trace import Trace, answer_position
from anchor_hooks.analysis import metrics
from anchor_hooks.analysis.answers import Answers
from anchor_hooks.analysis.contract import contract_errors
from anchor_hooks.analysis.labelling import coordinates_of, labelled, measured
from anchor_hooks.edits.ablation import is_ablation_of
from anchor_hooks.edits.edit import Edit, as_edit
from anchor_hooks.edits.placement import Subspaces
from anchor_hooks.edits.plan import Plan
from anchor_hooks.subspaces.subspace import Subspace


def alignment(
    cache: ActivationCache,
    subspace: Subspaces,
    *,
    point: str | None = None,
    arriving: bool = False,
    attention_mask: Array | None = None,
) -> xr.DataArray:
    """The cosine to a subspace, by (slice, line, position). At a point, by layer and head in place of slice.

    As in every result, positions count real tokens and are NaN past a line's end. On the nGPT they also have a `role`.

    Args:
        cache: Any cache.
        subspace: One subspace, or a dict of them as a fit gives. Above rank 1 the cosine is unsigned.
        point: A point inside the blocks. A fit's dict brings its own.
        arriving: Whether to read the states from before any edit at the site.
        attention_mask: Which of the cache's tokens are real, if it doesn't know.
    """
    metric = metrics.alignment(subspace, arriving, point=point)
    return _measure("alignment", metric, trace_of(cache, attention_mask, metric.point, needs_arrivals=arriving))


def writes(cache: ActivationCache, *, point: str | None = None) -> xr.DataArray:
    """How far the edits turned each state, in radians, by (slice, line, position).

    Args:
        cache: A cache that was made under an edit.
        point: A point inside the blocks. The result is then by layer and head in place of slice.
    """
    trace = trace_of(cache, point=point_name(point), needs_arrivals=True)
    names = {each.name for each in trace.edited}
    if point is None and names and STREAM not in names:
        raise AnchorHooksError(f"This cache was edited only inside its blocks. Pass point={min(names)!r}.")
    return _measure("write", metrics.writes(point), trace)


def displacement(
    cache: ActivationCache, clean: ActivationCache, slice: int | None = -1, *, attention_mask: Array | None = None
) -> xr.DataArray:
    """The angle between edited and clean states, in radians, by (line, position).

    Args:
        cache: The edited cache.
        clean: A cache of the same input without the edit.
        slice: Where to compare them, or None for every slice.
        attention_mask: Which of the caches' tokens are real, if they don't know.
    """
    return _measure("displacement", metrics.displacement(slice), compared(cache, clean, attention_mask))


def amplification(cache: ActivationCache, clean: ActivationCache, position: Selection | None = None) -> xr.DataArray:
    """Each line's final displacement over the sum of its writes; NaN if there were none.

    Both parts come along as coordinates. To summarize lines, take the ratio of their means.

    Args:
        cache: The edited cache.
        clean: A cache of the same input without the edit.
        position: The token whose displacement counts, and the last whose writes do.
    """
    trace = _in_order(compared(cache, clean, needs_arrivals=True))
    at = answer_position(trace.frame.tokenization, position)
    moved = _measure("displacement", metrics.displacement(-1, at), trace)
    written = _measure("write_sum", metrics.write_sum(at), trace)
    ratio = (moved / written.where(written > 0)).drop_attrs()
    return ratio.rename("amplification").assign_coords(displacement=moved, write_sum=written)


def response(
    cache: ActivationCache, answers: Answers, position: Selection | None = None, *, attention_mask: Array | None = None
) -> xr.DataArray:
    """The probability of each line's answer.

    Text gets a space before a new word: `"Paris"` after `"The capital of France is"` is `" Paris"`. For the end of a
    word, give ids. An answer of several tokens takes one more pass under the same edits, to which its tokens count as
    generated.

    Args:
        cache: Any cache.
        answers: Text or ids, for each line or for all. Text is tokenized as it continues the prompt, and scored whole.
        position: The token that the answer follows: by default the `=` on the nGPT, and otherwise the last.
        attention_mask: Which of the cache's tokens are real, if it doesn't know.
    """
    return _measure("response", metrics.response(answers, position), trace_of(cache, attention_mask))


def accuracy(
    cache: ActivationCache, answers: Answers, position: Selection | None = None, *, attention_mask: Array | None = None
) -> xr.DataArray:
    """1 for each line in which greedy decoding gives the answer, and otherwise 0.

    Args:
        cache: Any cache.
        answers: As for `response`.
        position: The token that the answer follows.
        attention_mask: Which of the cache's tokens are real, if it doesn't know.
    """
    return _measure("accuracy", metrics.accuracy(answers, position), trace_of(cache, attention_mask))


def damage(
    cache: ActivationCache,
    clean: ActivationCache,
    answers: Answers,
    position: Selection | None = None,
    *,
    attention_mask: Array | None = None,
) -> xr.DataArray:
    """The clean response minus the edited one, for each line. Swapped caches are refused.

    Args:
        cache: The edited cache.
        clean: A cache of the same input without the edit.
        answers: As for `response`.
        position: The token that the answer follows.
        attention_mask: Which of the caches' tokens are real, if they don't know.
    """
    return _measure("damage", metrics.damage(answers, position), _in_order(compared(cache, clean, attention_mask)))


def write_bound(
    clean: ActivationCache,
    edit: Edit,
    quantile: float = 0.99,
    *,
    lines: Array | slice | None = None,
    point: str | None = None,
    attention_mask: Array | None = None,
) -> xr.DataArray:
    """The write that an edit would make on clean states, as a quantile over lines, by (slice, position).

    Nothing is run. At the first edited slice this is exact. Deeper it is a prediction, since the states that arrive
    there follow from edited ones.

    Args:
        clean: A cache without any edit.
        edit: The edit.
        quantile: As for `order_statistic`.
        lines: The lines to take it over, as indices or a boolean mask. By default, all.
        point: A point inside the blocks, which the cache must hold.
        attention_mask: Which of the cache's tokens are real, if it doesn't know.
    """
    name = point_name(point)
    trace = trace_of(clean, attention_mask, name)
    if trace.edited:
        raise AnchorHooksError("The bound comes from a clean cache, and this one was made under an edit.")
    if not trace.is_finite().all():
        raise AnchorHooksError("The cache holds NaN or infinite states, so it bounds nothing.")
    plan = _checked_plan(trace, edit)
    if plan.points and name not in (names := {each.name for each in plan.points}):
        raise AnchorHooksError(f"This edit doesn't act at {name}. Pass point={min(names)!r}.")

    def measure(part: Trace) -> torch.Tensor:
        planned = plan.for_pass(part.frame)
        points = [each for each in {*part.leaving, *planned.actions} if each.name == name]
        return replace(part, leaving={each: planned(each, part.stored(each)) for each in points}).writes(name)

    would_write = _measure("write_bound", replace(metrics.writes(name), measure=measure), trace, plan.tokenwise)
    return order_statistic(would_write if lines is None else _select_lines(would_write, lines), quantile)


def order_statistic(values: xr.DataArray, quantile: float = 0.99) -> xr.DataArray:
    """A quantile over lines that is one of the values. NaN, as past the end of a short line, doesn't count.

    Args:
        values: Any result with a `line` dimension.
        quantile: From 0 to 1. At 0.99 it is the 17th largest of 1,689.
    """
    if "line" not in getattr(values, "dims", ()):
        raise AnchorHooksError("order_statistic takes a DataArray with a line dimension, as ah.writes gives.")
    ordered = np.sort(values.transpose(..., "line").values)
    counts = (~np.isnan(ordered)).sum(-1, keepdims=True)
    rank = np.ceil(real_number("quantile", quantile, 0, 1) * (counts - 1) - 1e-9)
    picked = np.take_along_axis(ordered, rank.clip(0).astype(int), axis=-1)[..., 0]
    return values.isel(line=0, drop=True).copy(data=picked)


def check_contract(
    cache: ActivationCache, edit: Edit | None = None, *, ablated: Subspace | None = None
) -> xr.DataArray:
    """Check that a run did what its edit promises, and return each clause's worst error. Raises if one fails.

    `closed_form`: each orthogonal projection's write equals its formula. `skipped`: other sites didn't move.
    `carried`: the stream has no part in `ablated`. Sites where another kind of operator acts are not checked. States
    that are not finite fail every clause.

    Args:
        cache: The run's cache.
        edit: The edit that it was made under.
        ablated: A subspace that was taken out of the model's weights.
    """
    trace = trace_of(cache, needs_arrivals=edit is not None)
    plan = _checked_plan(trace, edit)
    contract = replace(metrics.contract(), measure=lambda part: contract_errors(part, [plan]))
    errors = _measure("contract", contract, trace).max("line", skipna=False)
    if ablated is not None:
        carried = abs(_measure("contract", metrics.alignment(ablated), trace)).max()
        errors = xr.concat([errors, carried.expand_dims(clause=["carried"])], "clause")
    enforce_contract(errors, next(iter(trace.leaving.values())).dtype)
    return errors


def enforce_contract(errors: xr.DataArray, dtype: torch.dtype = torch.float32) -> None:
    """Raise unless each clause's error is within rounding.

    Args:
        errors: By `clause` and any other dimensions, as from `ah.metrics.contract`.
        dtype: The precision of the states.
    """
    rounding = max(1e-5, 2 * torch.finfo(dtype).eps)
    worst = errors.max([dim for dim in errors.dims if dim != "clause"], skipna=False)
    for clause, error in zip(worst.clause.values, worst.values, strict=True):
        if not error <= (allowed := 0 if clause == "skipped" else rounding):
            cause = "The cache is from another edit or model, or other hooks were at work."
            raise AnchorHooksError(
                f"The contract fails in its clause '{clause}': the error is {error:.3g}, and {allowed:.3g} is allowed. "
                + ("Some states are NaN or infinite." if np.isnan(error) else cause)
            )


@torch.no_grad()
def _measure(name: str, metric: metrics.Metric, trace: Trace, may_split: bool = True) -> xr.DataArray:
    coords = coordinates_of(trace, point_name(metric.point))

    def in_parts(_: Trace) -> Array:
        runs = cpu.cache_sized(next(iter(trace.leaving.values())))
        # Taking logits runs a language model, and hooks on it may expect every line.
        if len(runs) == 1 or not may_split or trace.adapter.has_others_hooks():
            return metric.measure(trace)
        return torch.cat([as_tensor(name, metric.measure(trace.part(lines))) for lines in runs])

    return labelled(name, metric, measured(name, replace(metric, measure=in_parts), trace), coords)


def _in_order(trace: Trace) -> Trace:
    """`trace`, unless its clean cache is plainly the edited one."""

    def changes(each: Trace) -> set[object]:
        plans = [editor for editor in each.editors if isinstance(editor, Plan)]
        return {id(operator) for plan in plans for operator in plan.operators} | set(each.edited)

    clean = trace.clean
    is_same_model = trace.adapter.core is clean.adapter.core
    has_more_edits = is_same_model and clean.edited and changes(trace) < changes(clean)
    if has_more_edits or (is_ablation_of(clean.adapter, trace.adapter) and not trace.edited):
        raise AnchorHooksError("The second cache is the edited one, so these look swapped. The clean one comes second.")
    return trace


def _checked_plan(trace: Trace, edit: Edit | None) -> Plan:
    plan = as_edit(edit).plan(trace.adapter)
    plan.check(trace.frame)
    return plan


def _select_lines(values: xr.DataArray, lines: Array | slice) -> xr.DataArray:
    given = lines if isinstance(lines, slice) else as_numpy("lines", lines).reshape(-1)
    if not isinstance(given, slice) and given.dtype != bool and len(set(given)) < len(given):
        raise AnchorHooksError("lines repeats an index. If it is a mask of 0s and 1s, make it boolean.")
    try:
        chosen = values.isel(line=given)
    except (IndexError, TypeError) as error:
        raise AnchorHooksError(f"lines doesn't fit the cache's {values.sizes['line']} lines: {error}") from error
    if not chosen.sizes["line"]:
        raise AnchorHooksError("lines selects no line.")
    return chosen
