"""Running copies of one batch as a single larger one, each under its own edits."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor, nn

from anchor_adapters import cpu
from anchor_adapters.frame import Frame
from anchor_adapters.packing import EditStates
from anchor_adapters.points import Point
from anchor_adapters.products import linear_layers, product
from anchor_adapters.scope import Editor, Scope


class Stack(Editor):
    """Shows each copy's editors only that copy, as if it were the whole pass.

    Args:
        frame: The batch.
        editors: Those of each copy.
    """

    def __init__(self, frame: Frame, editors: Sequence[Sequence[Editor]]) -> None:
        self.editors, self.part_of = editors, frame.part_of
        self.points = {point for each in editors for editor in each for point in editor.points}
        lines = len(frame.real)
        self.rows = [slice(first, first + lines) for first in range(0, lines * len(editors), lines)]
        """The lines of each copy."""
        self.frame = frame.select(torch.arange(lines).repeat(len(editors)))
        """All the copies, one after another."""

    def prepare(self, scope: Scope) -> None:
        if scope.adapter.W_E.is_cpu:  # a GPU would only wait for the comparisons
            cpu.keep_working_memory()
            for layer in linear_layers([*scope.adapter.blocks, scope.adapter.head]):
                scope.attachments.set_attribute(layer, "forward", partial(self._once_each, layer))

    def for_pass(self, frame: Frame) -> EditStates:
        one_copy = (replace(frame.select(rows), part_of=self.part_of) for rows in self.rows)
        edits = [[editor.for_pass(each) for editor in own] for each, own in zip(one_copy, self.editors, strict=True)]

        def edit(point: Point, states: Tensor) -> Tensor:
            copies = [states[rows] for rows in self.rows]
            for number, own in enumerate(edits):
                for each in own:
                    copies[number] = each(point, copies[number])
            return torch.cat(copies)

        return edit

    def _once_each(self, layer: nn.Module, states: Float[Tensor, "*tokens width"]) -> Float[Tensor, "*tokens out"]:
        """A layer's output, in which a token that is the same as in the copy before is not computed again.

        So the tokens before a patch cost little, whatever the architecture.
        """
        copies = len(self.rows)
        if states.ndim != 3 or states.shape[1] == 1 or len(states) % copies:  # while decoding, little is shared
            return product(layer, states)
        by_copy = states.reshape(copies, -1, states.shape[-1])
        is_new = torch.ones(by_copy.shape[:2], dtype=torch.bool)
        is_new[1:] = (by_copy[1:] - by_copy[:-1]).abs_().amax(-1) != 0
        if is_new.all():
            return product(layer, states)
        # Each token takes the result of the latest copy in which it was new.
        sources = (is_new.flatten().cumsum(0) - 1).view_as(is_new).where(is_new, 0).cummax(0).values
        results = product(layer, by_copy.flatten(0, 1).index_select(0, is_new.flatten().nonzero()[:, 0]))
        return results.index_select(0, sources.flatten()).unflatten(0, states.shape[:2])
