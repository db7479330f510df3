"""Running a batch many times over with different edits, doing no work twice that can be done once."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor
from transformer_lens.hook_points import HookPoint

from anchor_adapters.cache_reading import BySlice
from anchor_adapters.frame import Frame
from anchor_adapters.ngpt.block import Block
from anchor_adapters.ngpt.contexts.inference import are_many_and_short
from anchor_adapters.ngpt.contexts.shared_prefixes import SharedPrefixes
from anchor_adapters.overrides import overriding
from anchor_adapters.passes import watch_slices
from anchor_adapters.stream import Stream, is_bridge

EditStates = Callable[[int, Tensor], Tensor]
_HOOKING = threading.RLock()  # hooks belong to the whole model, so only one thread's run may have them on it


def has_hooks(stream: Stream) -> bool:
    """Whether any hook point has hooks, besides those that wire up some bridges, such as OPT's."""

    def is_wiring(handle: Any) -> bool:
        return getattr(getattr(handle, "user_hook", None), "__module__", "").startswith("transformer_lens.model_bridge")

    points = (module for module in stream.model.modules() if isinstance(module, HookPoint))
    return any(
        point._forward_pre_hooks
        or len(point._forward_hooks) > sum(is_wiring(h) and h.is_permanent for h in point.fwd_hooks)
        for point in points
    )


class Runner:
    """Runs the first `columns` of a frame through any model's own forward pass. States are `[line, column, d]`."""

    rows: Int[Tensor, "line column"] | None = None
    first_read = 0

    def __init__(self, stream: Stream, frame: Frame, columns: int) -> None:
        self.stream, self.frame, self.columns = stream, frame, columns
        self._block_output: Any = None

    def arrange(self, mask: Bool[Tensor, "line column"]) -> Tensor:
        """A mask over the frame's tokens, laid out as the states are."""
        return mask[:, : self.columns]

    def run(self, edit: EditStates, start: tuple[int, Tensor] | None = None) -> tuple[BySlice, BySlice]:
        """The states arriving at and leaving each slice. `start` gives those arriving at a later one, to skip to."""
        arriving: BySlice = {}
        leaving: BySlice = {}

        def keep(index: int, before: Tensor, after: Tensor) -> None:
            arriving[index], leaving[index] = after if torch.equal(before, after) else before, after

        def stop(_: Any, __: Any, output: Any) -> None:
            self._block_output = output
            raise _Stop

        with _HOOKING, ExitStack() as stack:
            if start is not None:
                keep(*start, edit(*start))
                stack.enter_context(self._bypassing(start[0], leaving[start[0]]))
            for index in self.stream.slices:
                hook = partial(lambda index, _, __, states: edit(index, states), index)
                stack.enter_context(self.stream.point(index).register_forward_hook(hook))
            stack.enter_context(watch_slices(self.stream.model, keep))
            stack.enter_context(self.stream.model.blocks[-1].register_forward_hook(stop))
            with suppress(_Stop):
                if self.stream.slices[-1] not in leaving:
                    self._forward()
        return arriving, leaving

    def logits(self, final: Tensor, chosen: tuple[Tensor, Tensor]) -> Float[Tensor, "chosen d_vocab"]:
        """The logits at the chosen lines and columns only, from the states that left the last slice."""
        model = self.stream.model
        if self.stream.on_sphere:
            return model.unembed(final[chosen].to(model.W_E))
        # Through the model's own forward pass, which knows its final norm, scale and cap.
        narrowing = model.unembed.register_forward_pre_hook(lambda _, args: (args[0][chosen][None],))
        with narrowing, self._bypassing(len(model.blocks), final.to(model.W_U)):
            return self._forward()[0]

    def _forward(self) -> Any:
        real = self.frame.real[:, : self.columns].long()
        tokens = torch.zeros_like(real) if self.frame.tokens is None else self.frame.tokens[:, : self.columns]
        options = {"use_cache": False} if is_bridge(self.stream.model) else {}
        return self.stream.model(tokens, attention_mask=real, **options)

    @contextmanager
    def _bypassing(self, blocks: int, states: Tensor) -> Iterator[None]:
        """Have the first blocks hand on `states` without computing."""

        def hand_on(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if self._block_output is None:  # whether blocks return a tuple depends on the architecture
                self._block_output = original(*args, **kwargs)
            if isinstance(self._block_output, tuple | list):
                return type(self._block_output)([states, *self._block_output[1:]])
            return states.permute(2, 1, 0).contiguous() if self.stream.on_sphere else states

        with ExitStack() as stack:
            for block in list(self.stream.model.blocks)[:blocks]:
                stack.enter_context(overriding(block, "forward", hand_on))
            yield


class PackedRunner(Runner):
    """Runs the nGPT's blocks with shared prefixes computed once. States are `[1, row, d]`, and `rows` maps to them."""

    rows: Int[Tensor, "line column"]

    def __init__(self, stream: Stream, frame: Frame, columns: int, first_read: int = 0) -> None:
        """The last slice's columns before `first_read` may be left as NaN."""
        super().__init__(stream, frame, columns)
        assert frame.tokens is not None
        self.context = SharedPrefixes(stream.model.architecture, frame.tokens[:, :columns], stream.model.cfg.dtype)
        self.first_read = first_read
        self.last_context = self.context.from_column(first_read)
        self.rows = self.context.rows
        self.embedded = stream.model.embed(self.arrange(frame.tokens))[0].T.contiguous().T[None]

    @staticmethod
    def suits(stream: Stream, frame: Frame, columns: int) -> bool:
        if not stream.on_sphere or stream.model.architecture.line_mask_token is not None:
            return False
        pads_come_last = torch.equal(frame.real, frame.real.cummin(1).values)
        return pads_come_last and are_many_and_short(len(frame.real), columns)

    def arrange(self, mask: Tensor) -> Tensor:
        return super().arrange(mask).flatten()[self.context.owners][None]

    def can_arrange(self, mask: Bool[Tensor, "line column"]) -> bool:
        """Whether the mask treats alike all tokens that share a row."""
        return torch.equal(self.arrange(mask)[0, self.rows], mask[:, : self.columns])

    def run(self, edit: EditStates, start: tuple[int, Tensor] | None = None) -> tuple[BySlice, BySlice]:
        model = self.stream.model
        first, states = start or (0, self.embedded)
        arriving, leaving = {}, {}
        for index in self.stream.slices[first:]:
            if index > first:
                h, is_last = states[0].T.contiguous(), index == self.stream.slices[-1]
                # Not through the module's own call, where another thread's Runner may have hooks.
                out = Block.forward(model.blocks[index - 1], h, self.last_context if is_last else self.context)
                states = (
                    out if out.shape == h.shape else F.pad(out, (h.shape[1] - out.shape[1], 0), value=torch.nan)
                ).T[None]
            arriving[index] = states
            leaving[index] = states = edit(index, states)
        return arriving, leaving

    def logits(self, final: Tensor, chosen: tuple[Tensor, Tensor]) -> Float[Tensor, "chosen d_vocab"]:
        states = take_rows(final, self.rows[chosen])
        return self.context.linear(states, self.stream.model.W_U)  # states @ W_U


def take_rows(packed: Float[Tensor, "1 row d_model"], rows: Int[Tensor, " chosen"]) -> Float[Tensor, "chosen d_model"]:
    columns = packed[0].T  # rows are the fast axis in memory, so gather along it
    return columns.gather(1, rows.expand(len(columns), -1)).T


class _Stop(Exception):
    """Ends a forward pass after its last block."""
