"""Making caches that the analyses can read."""

from typing import Any

import torch
from torch import Tensor

from anchor_adapters.cache import StreamCache, arriving_name
from anchor_adapters.stream import Model, Stream, slice_name
from anchor_hooks.analysis.batching import batches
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
    entries: dict[str, Tensor] = {}
    for batch in batches(plan.stream, frame, batch_size):
        trace = batch.edited(plan)
        for index in trace.slices:
            states, name = trace.states(index), slice_name(index)
            if name not in entries:
                entries[name] = states.new_zeros(*frame.real.shape, plan.stream.width)
            entries[name][trace.lines, : batch.columns] = states
            if trace.arriving[index] is not trace.leaving[index] and arriving_name(index) not in entries:
                entries[arriving_name(index)] = entries[name].clone()  # earlier batches left this slice alone
            if arriving_name(index) in entries:
                entries[arriving_name(index)][trace.lines, : batch.columns] = trace.states(index, arriving=True)
    return StreamCache(entries, model, frame)
