"""An edit or a recording on the user's own calls of a model."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from anchor_adapters.adapting import adapt
from anchor_adapters.base import Adapter, Model
from anchor_adapters.errors import AnchorHooksError
from anchor_adapters.frame import Frame
from anchor_adapters.hf.named_hooks import NamedHook
from anchor_adapters.inputs import Array, Lines, as_tensor, real_tokens
from anchor_adapters.points import STREAM, Point, point_name
from anchor_adapters.recording import Recording
from anchor_adapters.scope import Scope
from anchor_hooks.edits.placement import Indices, Placed
from anchor_hooks.edits.plan import Plan


@contextmanager
def applied[AnyModel: Model](plan: Plan, model: AnyModel) -> Iterator[AnyModel]:
    """A context in which every call of `model` goes through `plan`."""
    scope = Scope(plan.adapter, [plan])
    with scope.following():
        yield model
    last = scope.last_frame
    if last is not None and last.to_come == math.inf:  # only now is it known how far the passes went
        plan.check(replace(last, to_come=0))


@contextmanager
def record(
    model: Model, point: str | Iterable[str] | None = None, layers: Indices | None = None
) -> Iterator[Recording]:
    """Record the stream, before and after any edits, while the block runs.

        with ah.record(model) as recording:
            model.generate(prompts, max_new_tokens=20)
        ah.alignment(recording.cache, subspace)

    Beam search, and speculative or guided decoding, are refused. Record a pass over their result.

    Args:
        model: Any model.
        point: One or more points inside the blocks to record as well. Edited points always are.
        layers: The layers in which to record them. By default, all.
    """
    adapter = adapt(model)
    recording = Recording(adapter, points_to_keep(adapter, point, layers))
    with Scope(adapter, observer=recording).following():
        yield recording


def points_to_keep(adapter: Adapter, names: str | Iterable[str] | None, layers: Indices | None = None) -> list[Point]:
    """Every slice, and the points with these `names` in these `layers`."""
    listed = names if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    places = [
        Placed(point=name, layers=layers) for name in map(point_name, listed) if name != STREAM or layers is not None
    ]
    return list(dict.fromkeys([*adapter.stream, *(point.whole for each in places for point in each.points(adapter))]))


class ForwardHooks:
    """A plan as TransformerLens hooks, which are shown only states, and have to work out the frame from those."""

    def __init__(self, plan: Plan, attention_mask: Array | None, tokens: Lines | None) -> None:
        self.plan, self.adapter = plan, plan.adapter
        self.stated = None if tokens is None else self.adapter.frame(tokens, attention_mask)
        mask = attention_mask if self.stated is None else self.stated.real
        self.mask = None if mask is None else torch.atleast_2d(as_tensor("attention_mask", mask))
        self.seen: Frame | None = None
        """The frame that the embedding's hook showed."""
        self.last_columns: dict[Point, int] = {}

    def pairs(self) -> list[NamedHook]:
        """Each hook with the name of its point."""
        pairs: list[NamedHook] = [(self._name(point), partial(self._edit, point)) for point in self.plan.points]
        if self.plan.selectors and self.stated is None and (shown := self.adapter.tokens_hook()):
            pairs.append((shown[0], partial(self._note_tokens, shown[1])))
        return pairs

    def _name(self, point: Point) -> str:
        if (name := self.adapter.hook_name(point)) is None:
            raise AnchorHooksError(
                f"On {self.adapter.name}, a hook at {point} would reach only the MLP. Use `with edit.applied(model)`."
            )
        return name

    def _note_tokens(self, as_tokens: Callable[[Tensor], Tensor], shown: Tensor, hook: object) -> None:
        self.seen = Frame.of_shown_ids(as_tokens(shown), self.adapter.tokenization)

    def _edit(self, point: Point, states: Tensor, hook: object) -> Tensor:
        frame = getattr(hook, "frame", None) or self._frame(point, states)
        self.plan.check(frame)
        return self.plan.for_pass(frame)(point, states)

    def _frame(self, point: Point, states: Tensor) -> Frame:
        columns, has_run = states.shape[1], point in self.last_columns
        expected = self.last_columns.get(point) if self.mask is None else self.mask.shape[1]
        is_step = columns != expected and columns in (1, (expected or 0) + 1)
        if self.plan.selectors and (is_step or (self.mask is not None and columns == 1 and has_run)):
            raise AnchorHooksError(
                "These hooks edit by position, and met what looks like a decoding step. fwd_hooks serves one forward "
                "pass: generate inside `with edit.applied(model)`. For a one-token input, give it attention_mask."
            )
        self.last_columns[point] = expected or columns
        frame = self.stated or self.seen
        if frame is None or frame.real.shape != states.shape[:2]:
            frame = Frame.unpadded(states, self.adapter.tokenization)
        if self.mask is None or is_step:
            return frame
        return replace(frame, real=real_tokens(self.mask, states.shape[:2]).to(frame.real.device), blind_spot=None)
