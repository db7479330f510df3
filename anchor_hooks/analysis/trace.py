"""One forward pass as a metric sees it, whether it comes from a cache or from a sweep."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from anchor_adapters.cache_reading import BySlice, CacheReader
from anchor_adapters.errors import AnchorHooksError
from anchor_adapters.frame import Frame
from anchor_adapters.runners import Runner, take_rows
from anchor_adapters.stream import Stream
from anchor_hooks.hooks.plan import Pass
from anchor_hooks.hooks.positions import Positions
from anchor_hooks.subspaces.geometry import angle, widened

AnswerColumns = dict[tuple[Positions, int], Int[Tensor, " line"]]
"""Where each selector falls in a batch's lines, by the first column that was computed. Its traces share one."""
_LOGITS_AT_ONCE = 2**24
_EQUALS, _LAST = Positions.of("="), Positions.of(-1)


class Trace:
    """The stream of one batch under one edit.

    `frame` has the batch's tokens and mask, `lines` says which lines of the whole input these are, and `clean` is the
    trace of the same batch without the edit. A `position` picks one token in each line: by default the `=` on a
    model with a line layout, and otherwise the last token.
    """

    def __init__(
        self,
        runner: Runner,
        arriving: BySlice,
        leaving: BySlice,
        clean: "Callable[[], Trace] | None" = None,
        edit: Pass | None = None,
        columns: AnswerColumns | None = None,
    ) -> None:
        self.runner, self.stream, self.frame, self.lines = runner, runner.stream, runner.frame, runner.frame.lines
        self.arriving, self.leaving, self.edit = arriving, leaving, edit
        self.slices = sorted(leaving)
        self._clean = clean
        self._columns = {} if columns is None else columns
        self._log_probs: dict[bytes, Tensor] = {}
        self._writes: Tensor | None = None

    @staticmethod
    def of(cache: Any, clean: Any = None, attention_mask: Any = None, needs_arrivals: bool = False) -> "Trace":
        reader = CacheReader(cache, attention_mask)
        if needs_arrivals and not reader.knows_arrivals:
            raise AnchorHooksError("This cache lacks the arriving states. Use ah.run_with_cache(model, tokens, edit).")
        if clean is None:
            return _cached(reader.stream, reader.frame, reader.arriving, reader.leaving)
        # A plain cache doesn't know its pads, so it borrows the edited one's.
        first = next(iter(reader.leaving.values()))
        borrows = not hasattr(clean, "frame") and any(
            getattr(each, "shape", None) == first.shape for each in getattr(clean, "cache_dict", {}).values()
        )
        other = CacheReader(clean, reader.frame.real if borrows else attention_mask)
        reader.check_same_input(other)
        unedited = _cached(other.stream, other.frame, other.arriving, other.leaving)
        return _cached(reader.stream, reader.frame, reader.arriving, reader.leaving, unedited)

    def part(self, lines: slice) -> "Trace":
        """Some lines of a cache's trace."""
        leaving = {index: states[lines] for index, states in self.leaving.items()}
        changed = {index: states[lines] for index, states in self.arriving.items() if states is not self.leaving[index]}
        clean = None if self._clean is None else self.clean.part(lines)
        return _cached(self.stream, self.frame.batch(lines), changed, leaving, clean)

    @property
    def clean(self) -> "Trace":
        return self if self._clean is None else self._clean()

    @property
    def real(self) -> Tensor:
        return self.frame.real[:, : self.runner.columns]

    def stored(self, slice: int, arriving: bool = False) -> Tensor:
        """A slice's states as they were computed, with shared ones once. `per_token` spreads what follows from them."""
        index = self.stream.slice_index(slice)
        if index not in self.leaving:
            raise AnchorHooksError(f"The cache lacks slice {index}. It has {self.slices}; widen names_filter.")
        return (self.arriving if arriving else self.leaving)[index]

    def per_token(self, values: Tensor) -> Tensor:
        rows = self.runner.rows
        return (
            values if rows is None else values.contiguous()[0].index_select(0, rows.flatten()).unflatten(0, rows.shape)
        )

    def per_site(self, measure: Callable[[int], Tensor], slices: Iterable[int] | None = None) -> Tensor:
        """`[line, column, slice]`, from a function that gives a number for each stored state of a slice."""
        values = [measure(index).to(self.real.device) for index in (self.slices if slices is None else slices)]
        return self.per_token(torch.stack(values, dim=-1))

    def column(self, position: Any = None) -> Int[Tensor, " line"]:
        positions = answer_position(self.stream, position)
        if (key := (positions, self.runner.first_read)) not in self._columns:
            column = positions.column(self.stream, self.frame)
            if column.min() < self.runner.first_read or column.max() >= self.runner.columns:
                raise AnchorHooksError(f"A metric looks at position {positions}, but its `reads` names another.")
            self._columns[key] = column
        return self._columns[key]

    def states(self, slice: int, arriving: bool = False) -> Float[Tensor, "line column d_model"]:
        return self.per_token(self.stored(slice, arriving))

    def state(self, slice: int, position: Any = None) -> Float[Tensor, "line d_model"]:
        stored, chosen = self.stored(slice), self._chosen(position)
        return stored[chosen] if self.runner.rows is None else take_rows(stored, self.runner.rows[chosen])

    def logits(self, position: Any = None) -> Float[Tensor, "line d_vocab"]:
        return widened(self.runner.logits(self.stored(-1), self._chosen(position)))

    def log_probs(self, position: Any = None) -> Float[Tensor, "line d_vocab"]:
        key = self.column(position).cpu().numpy().tobytes()
        if key not in self._log_probs:
            self._log_probs[key] = self.logits(position).log_softmax(-1)
        return self._log_probs[key]

    def log_probs_in_parts(self) -> Iterator[Float[Tensor, "some_tokens d_vocab"]]:
        """For every real token, line by line, a few at a time: all at once they could take gigabytes."""
        size = max(_LOGITS_AT_ONCE // self.stream.model.cfg.d_vocab, 1)
        for chosen in self.real.nonzero().split(size):
            yield widened(self.runner.logits(self.stored(-1), chosen.unbind(1))).log_softmax(-1)

    def writes(self) -> Float[Tensor, "line column slice"]:
        if self._writes is None:
            self._writes = self.per_site(lambda index: _angle(self.arriving[index], self.leaving[index]))
        return self._writes

    def displacement(self, slices: Iterable[int]) -> Float[Tensor, "line column slice"]:
        if type(self.runner) is type(self.clean.runner):
            return self.per_site(lambda index: _angle(self.clean.stored(index), self.stored(index)), slices)
        return torch.stack([angle(self.clean.states(index), self.states(index)) for index in slices], dim=-1)

    def _chosen(self, position: Any) -> tuple[Tensor, Tensor]:
        column = self.column(position)
        return torch.arange(len(column), device=column.device), column


def answer_position(stream: Stream, position: Any) -> Positions:
    return (_EQUALS if stream.layout else _LAST) if position is None else Positions.of(position)


def _cached(stream: Stream, frame: Frame, changed: BySlice, leaving: BySlice, clean: Trace | None = None) -> Trace:
    runner = Runner(stream, frame, frame.real.shape[1])
    return Trace(runner, leaving | changed, leaving, None if clean is None else lambda: clean)


def _angle(a: Tensor, b: Tensor) -> Tensor:
    if a.shape != b.shape:
        raise AnchorHooksError(f"The two streams have different widths, {a.shape[-1]} and {b.shape[-1]}.")
    return widened(a.new_zeros(a.shape[:-1])) if a is b else angle(a.to(b.device), b)
