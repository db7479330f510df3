"""Making caches that the analyses can read."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from anchor_adapters import cpu
from anchor_adapters.base import Model
from anchor_adapters.cache import PassCollector, StreamCache
from anchor_adapters.errors import AnchorHooksError
from anchor_adapters.frame import Frame
from anchor_adapters.inputs import Array, Lines
from anchor_adapters.packing import ByPoint
from anchor_adapters.points import Point
from anchor_adapters.scope import Scope
from anchor_adapters.survey import sound_points
from anchor_adapters.trace import Trace, readout_check
from anchor_hooks.analysis.batching import Batch, Job, in_batches
from anchor_hooks.edits.attaching import points_to_keep
from anchor_hooks.edits.edit import Edit, as_edit
from anchor_hooks.edits.placement import Indices
from anchor_hooks.edits.plan import Plan

NamesFilter = str | Iterable[str] | Callable[[str], bool] | None


def run_with_cache(
    model: Model, tokens: Lines, edit: Edit | None = None, *, attention_mask: Array | None = None, **options: Any
) -> tuple[Tensor, StreamCache]:
    """Run a model once under an edit, and keep every activation under TransformerLens's names.

    A TransformerLens model keeps all that its own `run_with_cache` does. Any other keeps the embeddings, the stream and
    the points inside its blocks.

    `decompose_resid` of an edited cache has one more component for each place where a hook changed the stream, labelled
    `<slice>_edit` or `<layer>_mid_edit`. `get_full_resid_decomposition` refuses such a cache.

    Args:
        model: Any model.
        tokens: Text, chats, ids or a tokenizer's output. Lines of different lengths are padded on the right.
        edit: The edit, if any.
        attention_mask: Which of the ids are real.
        **options: Those of the model's own `run_with_cache`; for a model without one, `names_filter`. No autograd
            graph is kept unless `incl_bwd` is set.

    Returns:
        The logits, and a cache that also holds the states that arrived at the edit.
    """
    edit = as_edit(edit)
    plan = edit.plan(model)
    own_method = getattr(plan.adapter.model, "run_with_cache", None)
    with torch.set_grad_enabled(bool(options.get("incl_bwd"))):
        if own_method is None:
            return _run_with_our_cache(plan, plan.adapter.frame(tokens, attention_mask), **options)
        if not options.keys() & {"prepend_bos", "padding_side", "start_at_layer"}:  # these ask the model to read it
            frame = plan.adapter.frame(tokens, attention_mask)
            tokens, attention_mask = frame.ids, frame.real.long()
        with edit.applied(plan.adapter):
            return plan.adapter.model.run_with_cache(tokens, attention_mask=attention_mask, **options)  # type: ignore[operator]


def cache_stream(
    model: Model,
    tokens: Lines,
    edit: Edit | None = None,
    *,
    point: str | Iterable[str] | None = None,
    layers: Indices | None = None,
    attention_mask: Array | None = None,
    batch_size: int | None = None,
) -> StreamCache:
    """A cache of the slices alone, which is all that most analyses read. It is made in batches, as a sweep is.

    It is an `ActivationCache` under TransformerLens's names, which also knows its pads, its edits and the states that
    arrived at each. It takes its logits from its model, and refuses to once the weights outside the blocks have
    changed.

    The analyses also take a TransformerLens model's own cache, as a clean one. A language model's needs its embedding
    to show its pads, or else `attention_mask=`, and its `unembed` points to give logits.

    Args:
        model: Any model.
        tokens: Text, chats, ids or a tokenizer's output.
        edit: The edit, if any.
        point: One or more points inside the blocks to keep as well. Edited points always are.
        layers: The layers in which to keep them. By default, all.
        attention_mask: Which of the ids are real.
        batch_size: How many lines to run at a time. By default, as many as is fastest.
    """
    plan = as_edit(edit).plan(model)
    adapter, frame = plan.adapter, plan.adapter.frame(tokens, attention_mask)
    plan.check(frame)
    job = Job.of(adapter, frame, list(dict.fromkeys([*points_to_keep(adapter, point, layers), *plan.points])))
    arriving: ByPoint = {}
    leaving: ByPoint = {}

    def work(batch: Batch) -> tuple[slice, ByPoint, ByPoint]:
        trace = batch.edited(plan, is_only_pass=True)
        changed = {at: trace.per_token(trace.arriving[at]) for at in trace.edited}
        return trace.lines, changed, {at: trace.per_token(states) for at, states in trace.leaving.items()}

    def take(result: tuple[slice, ByPoint, ByPoint]) -> None:
        lines, changed, left = result
        for at, states in left.items():
            where = lines, slice(states.shape[1])
            if at not in leaving:
                leaving[at] = cpu.fresh(states, *frame.real.shape, *states.shape[2:]).zero_()
            if at in changed and at not in arriving:
                # The edit left this point alone in earlier batches.
                arriving[at] = cpu.fresh(states, *leaving[at].shape).copy_(leaving[at])
            leaving[at][where] = states
            if at in arriving:
                arriving[at][where] = changed.get(at, states)

    in_batches(job, frame, work, take, batch_size, [plan])
    editors, check = (*job.enclosing, plan), readout_check(adapter)
    return StreamCache.of(Trace(adapter, frame, leaving | arriving, leaving, editors, check_readout=check))


def _run_with_our_cache(
    plan: Plan, frame: Frame, names_filter: NamesFilter = None, **others: object
) -> tuple[Tensor, StreamCache]:
    adapter = plan.adapter
    if others:
        raise AnchorHooksError(f"{', '.join(others)} is an option of TransformerLens models. This takes names_filter.")
    is_wanted = _as_test(names_filter)

    def has_wanted_name(point: Point) -> bool:
        return any(map(is_wanted, point.hook_names(len(adapter.blocks))))

    points = list(filter(has_wanted_name, [*adapter.stream, *sound_points(adapter)]))
    if not points:
        raise AnchorHooksError(f"names_filter keeps nothing. The names are like {adapter.stream[-1].hook_name!r}.")
    collector = PassCollector(adapter, points)
    with Scope(adapter, [plan], collector).following():
        logits = adapter.forward(frame.ids, frame.real)
    return logits, StreamCache.of(collector.trace)


def _as_test(names_filter: NamesFilter) -> Callable[[str], bool]:
    if names_filter is None or callable(names_filter):
        return names_filter or (lambda name: True)
    return set([names_filter] if isinstance(names_filter, str) else names_filter).__contains__
