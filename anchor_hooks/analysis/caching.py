"""Making caches that the analyses can read."""

from typing import Any

import torch
from torch import Tensor

from anchor_adapters.cache import StreamCache
from anchor_adapters.stream import Model, Stream
from anchor_hooks.analysis.batching import Batch, in_batches
from anchor_hooks.hooks.edit import Edit, as_edit


def run_with_cache(
    model: Model, tokens: Any, edit: Edit | None = None, *, attention_mask: Any = None, **options: Any
) -> tuple[Any, StreamCache]:
    """The model's own `run_with_cache` under an edit. The cache also holds the states that arrived at the edit.

    Text of different lengths is padded on the right and masked. No autograd graph is kept unless `incl_bwd` is set.
    """
    if options.keys() & {"prepend_bos", "padding_side", "start_at_layer"}:  # these ask the model to read the input
        inputs, mask = tokens, attention_mask
    else:
        frame = Stream(model).tokenize(tokens, attention_mask)
        inputs, mask = frame.tokens, frame.real.long()
    with as_edit(edit).applied(model), torch.set_grad_enabled(bool(options.get("incl_bwd"))):
        return model.run_with_cache(inputs, attention_mask=mask, **options)


@torch.no_grad()
def cache_stream(
    model: Model, tokens: Any, edit: Edit | None = None, *, attention_mask: Any = None, batch_size: int | None = None
) -> StreamCache:
    """A cache of the slices alone, which is all that the analyses read. It is made in batches, as a sweep is."""
    plan = as_edit(edit).plan(model)
    frame = plan.stream.tokenize(tokens, attention_mask)
    plan.check(frame)
    after: dict[int, Tensor] = {}
    before: dict[int, Tensor] = {}

    def work(batch: Batch) -> tuple[slice, list[tuple[Tensor, Tensor | None]]]:
        trace = batch.edited(plan, alone=True)
        return trace.lines, [
            (trace.states(index), None if trace.arriving[index] is trace.leaving[index] else trace.states(index, True))
            for index in trace.slices
        ]

    for lines, by_slice in in_batches(work, plan.stream, frame, batch_size, tokenwise=plan.tokenwise):
        for index, (leaving, arriving) in enumerate(by_slice):
            where = lines, slice(leaving.shape[1])
            if index not in after:
                after[index] = leaving.new_zeros(*frame.real.shape, plan.stream.width)
            if arriving is not None and index not in before:
                before[index] = after[index].clone()  # the edit left this slice alone in earlier batches
            after[index][where] = leaving
            if index in before:
                before[index][where] = leaving if arriving is None else arriving
    return StreamCache.of_slices(after, before, model, frame)
