"""The two ways to put an edit on a model."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from anchor_adapters.cache import giving_stream_caches
from anchor_adapters.errors import AnchorHooksError
from anchor_adapters.frame import Frame
from anchor_adapters.inputs import as_tensor, real_tokens
from anchor_adapters.overrides import only_on
from anchor_adapters.passes import watch_passes
from anchor_adapters.stream import Model
from anchor_hooks.hooks.plan import Pass, Plan


@contextmanager
def applied(plan: Plan) -> Iterator[Model]:
    model, current = plan.stream.model, Pass({}, False)
    last: Frame | None = None

    def begin(frame: Frame) -> None:
        nonlocal current, last
        if frame.start < (frame.prompt_columns or 0) <= frame.real.shape[1]:
            plan.check(frame, past_was_edited=last is not None)
        current, last = plan.for_pass(frame), frame

    def hook(index: int, _: Any, states: Tensor) -> Tensor:
        if last is None or states.shape[:2] != (len(last.real), last.real.shape[1] - last.start):
            # Either a block was called directly, or the model has dropped tokens partway through its pass.
            blind_spot = f"slice {index} sees only some of its tokens" if watcher.in_transformers else None
            begin(replace(Frame.unpadded(states), prompt_columns=states.shape[1], blind_spot=blind_spot))
        return current.edit(index, states)

    with ExitStack() as stack:
        watcher = stack.enter_context(watch_passes(model, begin))
        stack.enter_context(giving_stream_caches(model))
        for index in plan.slices:
            # As PyTorch hooks, which `reset_hooks` leaves alone: the edit lasts exactly as long as the block.
            point = plan.stream.point(index)
            stack.enter_context(point.register_forward_hook(only_on(point, partial(hook, index))))
        yield model
    if last is not None and last.to_come == math.inf:  # only now is it known how far the passes went
        plan.check(replace(last, to_come=0))


def fwd_hooks(plan: Plan, attention_mask: Any, tokens: Any) -> list[tuple[str, Callable[..., Tensor]]]:
    ids = None if tokens is None else plan.stream.tokenize(tokens, attention_mask)
    given = attention_mask if ids is None else ids.real
    mask = None if given is None else torch.atleast_2d(as_tensor("attention_mask", given))
    last_columns: dict[int, int] = {}

    def edit(index: int, states: Tensor, hook: Any) -> Tensor:
        columns, expected = states.shape[1], last_columns.get(index) if mask is None else mask.shape[1]
        is_step = columns != expected and columns in (1, (expected or 0) + 1)
        if plan.positional and (is_step or (mask is not None and columns == 1 and index in last_columns)):
            raise AnchorHooksError(
                "These hooks edit by position, and met what looks like a decoding step. fwd_hooks serves one forward "
                "pass: generate inside `with edit.applied(model)`. For a one-token input, give it attention_mask."
            )
        last_columns[index] = expected or columns
        frame = Frame.unpadded(states)
        if mask is not None and not is_step:
            frame = Frame(real_tokens(mask, states.shape[:2]).to(states.device), None if ids is None else ids.tokens)
        plan.check(frame)
        return plan.for_pass(frame).edit(index, states)

    # A point's own name, not an alias: a bridge may run a hook once for each name that it goes by.
    return [(plan.stream.point_name(index), partial(edit, index)) for index in plan.slices]
