"""Many short lines through the nGPT's blocks, with shared prefixes computed once."""

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from anchor_adapters.frame import Frame, Mask, trailing_run
from anchor_adapters.ngpt.block import Block, Context, States
from anchor_adapters.ngpt.contexts.inference import are_many_and_short
from anchor_adapters.ngpt.contexts.shared_prefixes import FirstBlock, SharedPrefixes
from anchor_adapters.ngpt.network import Network
from anchor_adapters.packing import ByPoint, EditStates, Packing
from anchor_adapters.points import STREAM, Point


class PackedBatch(Packing):
    """A batch in the `SharedPrefixes` layout. Rows are the fast axis in memory."""

    def __init__(self, model: Network, frame: Frame, first_read: int) -> None:
        tokens = frame.ids[:, frame.window]
        self.model, self.first_read = model, first_read
        self.context = SharedPrefixes(model.architecture, tokens, model.cfg.dtype)
        self.first_context = FirstBlock(self.context, tokens)
        self.last_context = self.context.from_column(first_read)
        self.rows = self.context.rows
        self.embedded = model.embed(tokens.flatten()[self.context.owners]).T.contiguous().T[None]

    @staticmethod
    def suits(model: Network, frame: Frame) -> bool:
        """Whether the layout can hold a batch, and gains from it."""
        pads_come_last = trailing_run(~frame.real).equal(~frame.real)
        return model.architecture.line_mask_token is None and pads_come_last and are_many_and_short(*frame.shape)

    def arrange(self, mask: Mask) -> Bool[Tensor, "1 row"]:
        return mask.flatten()[self.context.owners][None]

    def run(self, edit: EditStates, start: tuple[int, Tensor] | None = None) -> tuple[ByPoint, ByPoint]:
        first, states = start or (0, self.embedded)
        arriving, leaving = {}, {}
        for index in range(first, len(self.model.blocks) + 1):
            if index > first:
                states = self._through(index - 1, states)
            point = Point(STREAM, index)
            arriving[point] = states
            leaving[point] = states = edit(point, states)
        return arriving, leaving

    def take(self, states: Float[Tensor, "1 row d_model"], rows: Int[Tensor, " chosen"]) -> Tensor:
        features_first = states[0].T
        return features_first.gather(1, rows.expand(len(features_first), -1)).T

    def unembed(self, states: Float[Tensor, "chosen d_model"]) -> Float[Tensor, "chosen d_vocab"]:
        return self.context.linear(states, self.model.unembed.W_U)  # states @ W_U

    def _through(self, layer: int, states: Tensor) -> Tensor:
        h = states[0].T.contiguous()
        # Not through the module's own call, on which another thread's scope may have hooks.
        out = Block.forward(self.model.blocks[layer], h, self._context_for(layer, h))  # type: ignore[arg-type]
        if unread := h.shape[1] - out.shape[1]:
            out = F.pad(out, (unread, 0), value=torch.nan)
        return out.T[None]

    def _context_for(self, layer: int, h: States) -> Context:
        if layer == len(self.model.blocks) - 1:
            return self.last_context
        return self.first_context if layer == 0 and self.first_context.suits(h) else self.context
