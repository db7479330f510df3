"""The forward passes of training, through compiled blocks where that pays."""

import functools
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor

from anchor_adapters.adapting import adapt
from anchor_adapters.frame import Frame
from anchor_adapters.inputs import Array
from anchor_adapters.ngpt.block import Block, States
from anchor_adapters.ngpt.contexts.training import Training, Watched
from anchor_adapters.ngpt.model import NGPT
from anchor_adapters.points import STREAM, Point
from anchor_adapters.trace import Trace
from anchor_hooks.edits.edit import Edit, as_edit
from anchor_hooks.edits.plan import Pass
from anchor_hooks.training.batch import Tokens, checked_tokens
from anchor_hooks.training.compiling import compiled

ByPoint = dict[Point, Tensor]
"""States features-first, `[..., line, column]`."""
_NO_EDIT = Pass({})
_compiled = functools.cache(compiled)


def product_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware multiplies it natively."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32


class Passes:
    """Runs one model without attaching anything to it, so that several threads can at once."""

    def __init__(self, model: NGPT, products: torch.dtype, inside: Collection[str]) -> None:
        self.model, self.adapter, self.device = model, adapt(model), model.W_E.device
        self.products = products
        self.inside = tuple(sorted(set(inside) - {STREAM}))
        """The names of the points inside the blocks that are read."""
        self.shapes: set[torch.Size] = set()
        """The shapes of tokens that have been run."""
        self.compiled_shapes: set[torch.Size] = set()
        self._contexts: dict[int, Training] = {}

    def fastest[Result](self, function: Callable[..., Result], tokens: Tokens) -> Callable[..., Result]:
        """`function`, compiled if tokens of this shape are to be."""
        return _compiled(function, self.device) if tokens.shape in self.compiled_shapes else function

    def frame(self, tokens: Tokens) -> Frame:
        """The frame of some lines, as the model takes bare ids."""
        return Frame.of_bare_ids(tokens, self.adapter.tokenization)

    def context(self, tokens: Tokens) -> Training:
        """How these tokens see one another."""
        if (columns := tokens.shape[1]) not in self._contexts:
            self._contexts[columns] = Training.of(self.model.architecture, columns, self.device, self.products)
        return self._contexts[columns].within_lines(tokens, self.model.architecture.line_mask_token)

    def run(self, tokens: Array, edit: Edit) -> Trace:
        """A pass under an edit."""
        ids = checked_tokens("The tokens to run", tokens, self.model.architecture).to(self.device)
        frame, plan = self.frame(ids), edit.plan(self.adapter)
        plan.check(frame)
        trace = self.trace(frame, *self.states(ids, plan.for_pass(frame)))
        make_clean = functools.cache(lambda: self.run(ids, as_edit(None))) if edit.steps else None
        return replace(trace, editors=[plan], make_clean=make_clean)

    def trace(self, frame: Frame, arriving: ByPoint, leaving: ByPoint) -> Trace:
        """The trace of a pass that had these states."""
        left = {point: by_token(states) for point, states in leaving.items()}
        edited = {point: by_token(states) for point, states in arriving.items() if states is not leaving[point]}
        return Trace(self.adapter, frame, left | edited, left)

    def states(self, tokens: Tokens, edit: Pass = _NO_EDIT) -> tuple[ByPoint, ByPoint]:
        """The states that arrive at each point, and those that leave it."""
        arriving: ByPoint = {}
        leaving: ByPoint = {}

        def visit(point: Point, states: States) -> States:
            arriving[point] = states
            if point in edit.actions:
                states = edit(point, by_token(states)).movedim((0, 1), (-2, -1)).contiguous()
            leaving[point] = states
            return states

        def visit_inside(layer: int, name: str, states: States) -> States:
            return visit(Point(name, layer), states)

        if not torch.compiler.is_compiling():
            self.shapes.add(tokens.shape)
        read_block = self.fastest(_read_block, tokens)
        context = self.context(tokens)
        h = visit(Point(STREAM, 0), self.model.embed(tokens).movedim(-1, 0).contiguous())
        for layer, block in enumerate(cast(Iterable[Block], self.model.blocks)):
            edited_inside = [point.name for point in edit.actions if point.name != STREAM and point.depth == layer]
            if edited_inside:  # an edit can be any code, so this block runs uncompiled
                names = (*self.inside, *edited_inside)
                h = block(h, Watched(context, block, names, functools.partial(visit_inside, layer)))
            else:
                h, inside = read_block(block, h, context, self.inside)
                for name, states in inside.items():
                    visit_inside(layer, name, states)
            h = visit(Point(STREAM, layer + 1), h)
        return arriving, leaving


def by_token(states: Tensor) -> Tensor:
    """Features-first states, viewed as `[line, column, ...]`."""
    return states.movedim((-2, -1), (0, 1))


def _read_block(block: Block, h: States, context: Training, names: tuple[str, ...]) -> tuple[States, dict[str, Tensor]]:
    """A block's output, and its states at the points with these `names`."""
    inside: dict[str, Tensor] = {}
    return block.forward(h, Watched(context, block, names, inside.setdefault)), inside
