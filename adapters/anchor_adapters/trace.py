"""What a pass left. Every analysis, metric and loss reads a `Trace`, and a cache is a view of one."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from anchor_adapters.base import Adapter
from anchor_adapters.errors import AnchorHooksError
from anchor_adapters.frame import Frame, Mask, states_of
from anchor_adapters.geometry import angle, angle_on_sphere, widened
from anchor_adapters.packing import ByPoint, Packing
from anchor_adapters.points import STREAM, Point, point_name
from anchor_adapters.positions import Positions, Selection, Token
from anchor_adapters.running import Chosen, unembed
from anchor_adapters.scope import Editor
from anchor_adapters.tokenization import Tokenization

_LOGITS_AT_ONCE = 2**24
_LAST = Positions(-1)
_EQUALS = Positions("=")


@dataclass(eq=False, repr=False)
class Trace:
    """The states of one batch under one edit.

    A `position` picks one token in each line. By default that is the `=` on the nGPT, and otherwise the last token.

    Attributes:
        adapter: The model.
        frame: The batch's tokens and mask.
        arriving: The states that reached each point. Where nothing changed them, the same tensor as in `leaving`.
        leaving: The states that left each point.
        editors: The edits that acted in the pass.
        packing: The states' layout, if it isn't `[line, column, ...]`.
        make_clean: Gives the trace of the same batch without the edit.
        check_readout: Raises if the weights that make logits are no longer those of the pass.
        columns: Where each selector falls, which the traces of one batch share.
        stacked_logits: Gives the logits at a column of each line, from one unembedding for several traces.
    """

    adapter: Adapter
    frame: Frame
    arriving: ByPoint
    leaving: ByPoint
    editors: Sequence[Editor] = ()
    packing: Packing | None = None
    make_clean: Callable[[], Trace] | None = None
    check_readout: Callable[[], None] | None = None
    columns: dict[Positions, Int[Tensor, " line"]] = field(default_factory=dict)
    stacked_logits: Callable[[Int[Tensor, " line"]], Tensor] | None = None
    _log_probs: dict[bytes, Tensor] = field(default_factory=dict, init=False)
    _writes: dict[str, Tensor] = field(default_factory=dict, init=False)

    @property
    def clean(self) -> Trace:
        """The trace of the same batch without the edit."""
        return self if self.make_clean is None else self.make_clean()

    @property
    def lines(self) -> slice:
        """Which lines of the whole input this batch is."""
        return self.frame.lines

    @property
    def real(self) -> Mask:
        """Which of the computed tokens are not pads."""
        return self.frame.real[:, self.frame.window]

    @property
    def edited(self) -> list[Point]:
        """The points at which something changed the states."""
        return [point for point, states in self.leaving.items() if self.arriving[point] is not states]

    def states(
        self, slice: int, arriving: bool = False, *, point: str | None = None
    ) -> Float[Tensor, "line column ..."]:
        """The states at one depth: `[line, column, width]`, or at `"z"` `[line, column, head, d_head]`.

        Args:
            slice: The slice, or with `point` the layer.
            arriving: Whether to give them from before any edit there.
            point: A point inside the block.
        """
        return self.per_token(self.stored(self.adapter.point(point_name(point), slice), arriving))

    def state(
        self, slice: int, position: Selection | None = None, *, point: str | None = None
    ) -> Float[Tensor, "line ..."]:
        """One token's state in each line.

        Args:
            slice: The slice, or with `point` the layer.
            position: The token.
            point: A point inside the block.
        """
        stored, chosen = self.stored(self.adapter.point(point_name(point), slice)), self._chosen(position)
        if self.packing is not None:
            return self.packing.take(stored, self.packing.rows[chosen])
        return states_of(stored, chosen).to(self.real.device)

    def logits(self, position: Selection | None = None) -> Float[Tensor, "line d_vocab"]:
        """The logits at one token in each line. Only those are unembedded.

        Args:
            position: The token.
        """
        if self.stacked_logits is not None:
            return self.stacked_logits(self.column(position))
        return self.logits_of(self._chosen(position))

    def log_probs(self, position: Selection | None = None) -> Float[Tensor, "line d_vocab"]:
        """The log-probabilities of what follows one token in each line.

        Args:
            position: The token.
        """
        key = self.column(position).cpu().numpy().tobytes()
        if key not in self._log_probs:
            self._log_probs[key] = self.logits(position).log_softmax(-1)
        return self._log_probs[key]

    def log_probs_in_parts(self, where: Mask) -> Iterator[tuple[Chosen, Float[Tensor, "chosen d_vocab"]]]:
        """The same at many tokens, line by line and a few at a time: all at once they could take gigabytes.

        Args:
            where: The tokens.
        """
        for part in where.nonzero().split(max(_LOGITS_AT_ONCE // self.adapter.tokenization.d_vocab, 1)):
            chosen = part[:, 0], part[:, 1]
            yield chosen, self.logits_of(chosen).log_softmax(-1)

    def writes(self, point: str | None = None) -> Float[Tensor, "line column ..."]:
        """The angle between the arriving and the leaving states, by token and then by slice, or by layer and head.

        Args:
            point: A point inside the blocks.
        """
        if (name := point_name(point)) not in self._writes:
            self._writes[name] = self.per_site(lambda at: self._angle(self.stored(at, True), self.stored(at)), name)
        return self._writes[name]

    def is_finite(self) -> Bool[Tensor, " line"]:
        """Whether each line's states are free of NaN and infinities, which would have reached the last slice."""
        final = self.stored(Point(STREAM, self.depths()[-1]))
        return (self.per_token(widened(final).sum(-1).isfinite()).to(self.real.device) | ~self.real).all(1)

    def displacement(self, points: Sequence[Point]) -> Float[Tensor, "line column point"]:
        """The angle between these states and the clean ones.

        Args:
            points: Where to compare them.
        """
        clean = self.clean
        if clean.adapter.width != self.adapter.width:
            widths = f"{clean.adapter.width} and {self.adapter.width}"
            raise AnchorHooksError(f"The two streams have different widths, {widths}.")
        if (self.packing is None) == (clean.packing is None):
            angles = [self._angle(clean.stored(at), self.stored(at)).to(self.real.device) for at in points]
            return self.per_token(torch.stack(angles, dim=-1))
        pairs = ((clean.per_token(clean.stored(at)), self.per_token(self.stored(at))) for at in points)
        return torch.stack([angle(*pair) for pair in pairs], dim=-1)

    def column(self, position: Selection | None = None) -> Int[Tensor, " line"]:
        """The column of one token in each line.

        Args:
            position: The token.
        """
        positions = answer_position(self.frame.tokenization, position)
        if positions not in self.columns:
            self.columns[positions] = positions.column(self.frame)
        first, last = map(int, self.columns[positions].aminmax())
        if first < (self.packing.first_read if self.packing else 0) or last >= self.frame.shape[1]:
            raise AnchorHooksError(f"A metric looks at position {positions}, but its `reads` names another.")
        return self.columns[positions]

    def depths(self, name: str = STREAM) -> list[int]:
        """The slices, or the layers at a point, that this trace holds.

        Args:
            name: The point's name.
        """
        depths = sorted(point.depth for point in self.leaving if point.name == name)
        if not depths:
            raise self._lacks(name, name)
        return depths

    def stored(self, point: Point, arriving: bool = False) -> Tensor:
        """A point's states as they were computed, with shared ones once. `per_token` spreads what follows from them.

        Args:
            point: The point, with or without a head.
            arriving: Whether to give them from before any edit there.
        """
        if point.whole not in self.leaving:
            raise self._lacks(point.name, str(point.whole))
        states = (self.arriving if arriving else self.leaving)[point.whole]
        return states if point.head is None else states[:, :, point.head]

    def per_token(self, values: Tensor) -> Tensor:
        """Values for the stored states, as `[line, column, ...]`.

        Args:
            values: Laid out as `stored` is.
        """
        if self.packing is None:
            return values
        rows = self.packing.rows
        return values.contiguous()[0].index_select(0, rows.flatten()).unflatten(0, rows.shape)

    def per_site(self, measure: Callable[[Point], Tensor], name: str = STREAM) -> Float[Tensor, "line column ..."]:
        """A number for each token at each slice, or at each layer and head.

        Args:
            measure: Gives the numbers for the stored states of one point.
            name: The points' name.
        """
        values = [measure(Point(name, depth)).to(self.real.device) for depth in self.depths(name)]
        return self.per_token(torch.stack(values, dim=2))

    def part(self, lines: slice) -> Trace:
        """The trace of some lines.

        Args:
            lines: Which ones.
        """
        leaving = {point: states[lines] for point, states in self.leaving.items()}
        arriving = leaving | {point: self.arriving[point][lines] for point in self.edited}
        clean = None if self.make_clean is None else self.clean.part(lines)
        make_clean = None if clean is None else lambda: clean
        whole = replace(self, frame=self.frame.batch(lines), columns={}, stacked_logits=None)
        return replace(whole, arriving=arriving, leaving=leaving, make_clean=make_clean)

    def logits_of(self, chosen: Chosen) -> Float[Tensor, "chosen d_vocab"]:
        """The logits at any tokens.

        Args:
            chosen: The line and the column of each.
        """
        final = self.stored(self.adapter.stream[-1])
        if self.check_readout is not None:
            self.check_readout()
        if self.packing is not None:
            return widened(self.packing.unembed(self.packing.take(final, self.packing.rows[chosen])))
        if (logits := self.adapter.unembed(final, chosen)) is None:
            logits = unembed(self.adapter, self.frame, final, chosen)
        return widened(logits).to(self.real.device)

    def _angle(self, a: Tensor, b: Tensor) -> Tensor:
        if a is b:
            return widened(a.new_zeros(a.shape[:-1]))
        # No hook runs in a packed pass, so nothing has taken its states off the sphere.
        return angle_on_sphere(a, b) if self.packing and self.adapter.on_sphere else angle(a, b)

    def _chosen(self, position: Selection | None) -> Chosen:
        column = self.column(position)
        return torch.arange(len(column), device=column.device), column

    def _lacks(self, name: str, wanted: str) -> AnchorHooksError:
        if name == STREAM:
            held = sorted(point.depth for point in self.leaving if point.name == STREAM)
            return AnchorHooksError(f"The cache lacks {wanted}. It has the slices {held}; widen names_filter.")
        return AnchorHooksError(
            f"This pass didn't keep {wanted}. Give point={name!r} to ah.cache_stream, ah.record, ah.Metric or ah.Term."
        )


def answer_position(tokenization: Tokenization, position: Selection | None) -> Positions:
    """The position at which an answer is read, unless the caller has named one."""
    if position is not None:
        return Positions.of(position)
    if tokenization.layout is not None:
        return _EQUALS
    return _LAST if tokenization.answer_token is None else Positions(Token(tokenization.answer_token))


def readout_check(adapter: Adapter) -> Callable[[], None]:
    """A function that raises once the weights outside the blocks are no longer what they are now."""
    weights, switches = _readout_sample(adapter)

    def check() -> None:
        weights_now, switches_now = _readout_sample(adapter)
        is_alike = switches_now == switches and len(weights_now) == len(weights)
        if not is_alike or not all(a.cpu().equal(b.cpu()) for a, b in zip(weights, weights_now, strict=True)):
            raise stale_logits()

    return check


def stale_logits() -> AnchorHooksError:
    """The error for a cache that has outlived its model's weights."""
    return AnchorHooksError(
        "The model's weights have changed since this cache was made, or other adapters are on, so its logits can't be "
        "recovered. Make it again."
    )


def _readout_sample(adapter: Adapter) -> tuple[list[Tensor], list[str]]:
    """Small weights whole, and of large ones a row and a column; and which of PEFT's adapters are on."""
    blocks, modules = set(adapter.blocks), [adapter.model]
    sample: list[Tensor] = []
    switches = []
    while modules:
        module = modules.pop()
        if "_disable_adapters" in vars(module):
            switches.append(f"{module._disable_adapters} {module.active_adapters}")
        modules += [child for child in module.children() if child not in blocks]
        for weight in module._parameters.values():  # not `parameters`, which a bridge redirects
            if weight is not None and not weight.is_meta:
                is_large = weight.ndim == 2 and weight.numel() > 2**16
                sample += [weight[-1], weight[:, -1]] if is_large else [weight]
    return [part.detach().clone() for part in sample], switches
