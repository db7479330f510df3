"""Choosing tokens: by index, role, range, token, mask, turn of a chat, or stage of generation."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from anchor_adapters.errors import AnchorHooksError, brief, did_you_mean, is_whole, whole_number
from anchor_adapters.frame import Frame, Mask
from anchor_adapters.inputs import as_tensor, token_ids
from anchor_adapters.io.values import Storable

MAX_POSITION = 2**24
MAX_TERMS = 2**16
_REPLIES = ("generated", "response", "assistant")
_STAGES = ("prompt", *_REPLIES)


class Selector(Storable, ABC):
    """A rule that picks tokens. `~selector` picks the rest.

    To add your own, subclass this as a frozen dataclass, and pass an instance as `positions=`:

        @dataclass(frozen=True)
        class EveryOther(ah.Selector):
            def select(self, frame):
                return frame.position % 2 == 0

    A selector of your own is refused under beam search.
    """

    @abstractmethod
    def select(self, frame: Frame) -> Mask:
        """Which tokens this picks, shaped like `frame.real`. Pads are dropped afterwards.

        Args:
            frame: The batch. While generating, it holds all the tokens so far.
        """

    def check(self, frame: Frame) -> None:
        """Raise if the rule makes no sense for a prompt. By default, it may select nothing.

        Args:
            frame: The batch, before any token has been generated.
        """

    def __invert__(self) -> Selector:
        return Not(Positions.of(self))


Term = int | slice | str | Selector | Tensor
Selection = Term | np.ndarray | Iterable[object]
"""What `positions=` takes: an index, a slice, a name, a `Selector`, a boolean mask, or a list of those."""


@dataclass(frozen=True)
class Token(Selector):
    """Selects every occurrence of a token.

    It may select nothing, except that `Token("said")` is refused where the input has only `" said"`.

    Args:
        token: Its id, or its text with any leading space.
    """

    token: str | int

    def __post_init__(self) -> None:
        if not isinstance(self.token, str):
            given = self.token.item() if isinstance(self.token, Tensor) and self.token.numel() == 1 else self.token
            object.__setattr__(self, "token", whole_number("A token id", given, 0))

    def select(self, frame: Frame) -> Mask:
        if frame.tokens is None:
            raise AnchorHooksError(f"{self} needs the token ids, which this pass doesn't show. Pass tokens=.")
        ids = frame.tokenization.encode_part(self.token) if isinstance(self.token, str) else [self.token]
        if len(ids) != 1:
            raise AnchorHooksError(f"{brief(self.token)} is {len(ids)} tokens for this model, not one.")
        return frame.tokens == int(token_ids("Token", ids[0], frame.tokenization.d_vocab))

    def __repr__(self) -> str:
        return f"Token({self.token!r})"


@dataclass(frozen=True, eq=False, init=False)
class Positions(Selector):
    """The tokens that any of some selections picks, as a value that `~` can turn around: `~Positions("assistant")`.

    A position is an index among a line's real tokens. Pads don't count, a BOS token does, and the count goes on under a
    KV cache.

    | `positions=` | selects |
    | --- | --- |
    | `2`, `range(2, 5)` | those positions; each must exist in every line, or be in reach of the running `generate` |
    | `-1` | counting from the end of the *prompt*, also during generation |
    | `slice(1, None)` | as Python would, in each line; short lines may have none |
    | `"op1"`, `"+"`, `"op2"`, `"="`, `"ans"`, `"newline"` | that role in every line of the prompt, on the nGPT |
    | `"prompt"` | the prompt's tokens |
    | `"generated"` | the last prompt token, whose state picks the first new one, and all after it |
    | `"assistant"` | the assistant's turns, in a given chat or while generating |
    | `"response"` | `"assistant"` in a given chat that has its reply, and otherwise `"generated"` |
    | `ah.Token(" the")` | every occurrence of a token |
    | a boolean mask `[line, column]` | by column, pads included; either size may be 1. It follows its line into beams |
    | a list of these | any of them |
    | `~ah.Token(" the")`, `~ah.Positions(0, -1)`, `"~assistant"` | the other real tokens |

    An assistant's turn runs from the last token of its header through its end-of-turn token, so a finished chat is
    edited as it was while being generated. A fit or a loss on a reply is refused where a line has none.

    An index or a role that doesn't exist is an error, and so is an array that repeats an index. A mask may select
    nothing.

    Args:
        *selections: Whatever `positions=` takes. Pads are never selected and never counted.
    """

    terms: tuple[Term, ...]

    def __init__(self, *selections: Selection) -> None:
        object.__setattr__(self, "terms", tuple(term for each in selections for term in _terms(each)))
        if not self.terms:
            raise AnchorHooksError("positions is empty, so it would select nothing. Leave it out to mean everywhere.")

    @staticmethod
    def of(selection: Selection) -> Positions:
        """`selection` as Positions, which it may already be."""
        return selection if isinstance(selection, Positions) else Positions(selection)

    @classmethod
    def from_stored(cls, stored: dict[str, object]) -> Positions:
        return cls(*stored["terms"])  # type: ignore[misc]

    @property
    def has_mask(self) -> bool:
        """Whether it selects by column somewhere, so that moving the pads would change what it means."""
        is_by_column = (isinstance(term, Tensor) and term.shape[1] > 1 for term in self.terms)
        return any(is_by_column) or any(term.positions.has_mask for term in self.terms if isinstance(term, Not))

    def select(self, frame: Frame) -> Mask:
        selected = torch.zeros_like(frame.real)
        for term in self.terms:
            selected = selected | select_term(term, frame)
        return selected

    def check(self, frame: Frame) -> None:
        """Refuse what selects nothing in a prompt, unless generation may still get there."""
        for term in self.terms:
            found = select_term(term, frame).any(1)
            if isinstance(term, Selector):
                term.check(frame)
            if found.all():
                continue
            if isinstance(term, Token) and not found.any():
                self._check_spacing(term, frame)
            elif isinstance(term, slice) and not found.any():
                _check_slice_is_reached(term, frame)
            elif isinstance(term, str) and term == "assistant" and not frame.to_come:
                raise _no_reply(term, frame, ~found)
            elif isinstance(term, int | str) and term not in _STAGES:
                _check_index_is_reached(term, frame, found)

    def check_readable(self, frame: Frame) -> None:
        """`check`, for a fit or a loss: a reply's first state comes before the reply, and alone says nothing of it."""
        self.check(frame)
        for term in self.terms:
            if isinstance(term, str) and term in _REPLIES and not frame.has_generated:
                has_none = select_term(term, frame).sum(1) < 2
                if has_none.any():
                    raise _no_reply(term, frame, has_none)

    def column(self, frame: Frame) -> Int[Tensor, " line"]:
        """The one column that this selects in each line."""
        mask = self.select(frame)
        if (wrong := mask.sum(1) != 1).any():
            self.check(frame)
            count = int(mask[wrong][0].sum())
            raise AnchorHooksError(f"position={self} must pick one token in each line, but picks {count} in one.")
        return mask.int().argmax(1)

    def _check_spacing(self, absent: Token, frame: Frame) -> None:
        """A token may simply not occur. But if its word does, behind a space, that is the one that was meant."""
        if not isinstance(absent.token, str) or not absent.token.isalnum():
            return
        spaced = frame.tokenization.encode_part(f" {absent.token}")
        if len(spaced) == 1 and (select_term(Token(spaced[0]), frame) & ~self.select(frame)).any():
            raise AnchorHooksError(
                f"{absent} is not in the input, but {Token(f' {absent.token}')} is. "
                "Add the space, or give the token's id if you mean the one without it."
            )

    def __repr__(self) -> str:
        shown = [f"<mask {list(term.shape)}>" if isinstance(term, Tensor) else repr(term) for term in self.terms]
        return shown[0] if len(shown) == 1 else f"[{', '.join(shown)}]"


@dataclass(frozen=True)
class Not(Selector):
    """The real tokens that `positions` leaves out."""

    positions: Positions

    def __post_init__(self) -> None:
        object.__setattr__(self, "positions", Positions.of(self.positions))

    def select(self, frame: Frame) -> Mask:
        return ~self.positions.select(frame)

    def check(self, frame: Frame) -> None:
        self.positions.check(frame)

    def __repr__(self) -> str:
        return f"~{self.positions!r}"


def select_term(term: Term, frame: Frame) -> Mask:
    """The real tokens that one term picks."""
    frame.check_readable()
    match term:
        case int():
            selected = frame.position == _from_start(term, frame)
        case slice():
            selected = _select_slice(term, frame)
        case str():
            selected = _select_named(term, frame)
        case Tensor():
            selected = _select_mask(term, frame)
        case _:
            if frame.is_beam_search and not isinstance(term, Token | Not):
                raise AnchorHooksError(f"Beam search reorders its lines, so {term} would not be shown their tokens.")
            selected = term.select(frame)
            if not isinstance(selected, Tensor) or selected.dtype != torch.bool or selected.shape != frame.real.shape:
                raise AnchorHooksError(f"{term} must select with a boolean tensor of shape {list(frame.real.shape)}.")
    return selected & frame.real


def _from_start(index: int, frame: Frame) -> Tensor:
    """A negative index counts from the end of each line's prompt."""
    return frame.prompt_lengths[:, None] + index if index < 0 else torch.tensor(index)


def _select_slice(span: slice, frame: Frame) -> Tensor:
    offset = frame.position - _from_start(span.start or 0, frame).clamp_min(0)
    selected = (offset >= 0) & (offset % (span.step or 1) == 0)
    return selected if span.stop is None else selected & (frame.position < _from_start(span.stop, frame))


def _select_named(name: str, frame: Frame) -> Tensor:
    if name not in _STAGES:
        role = _role(name, frame)
        return frame.roles == role
    if name == "prompt":
        return frame.position <= _from_start(-1, frame)
    generated = frame.position >= _from_start(-1, frame)  # the last prompt token's state picks the first new token
    if name == "generated":
        return generated
    return _select_assistant(frame, generated) if name == "assistant" else _select_response(frame, generated)


def _select_assistant(frame: Frame, generated: Mask) -> Mask:
    """In a line that is not a chat, whatever the model writes."""
    if not frame.has_generated and not frame.to_come:
        return frame.assistant
    return torch.where(_is_chat(frame), frame.assistant, generated)


def _select_response(frame: Frame, generated: Mask) -> Mask:
    """What the model writes, unless the line is a chat that comes with its reply."""
    if frame.is_generated or frame.tokens is None or not frame.tokenization.has_chats:
        return generated
    before_last, last = ((frame.assistant & (frame.position == _from_start(index, frame))).any(1) for index in (-2, -1))
    awaits_reply = (last & ~before_last)[:, None]
    return torch.where(_is_chat(frame) & ~awaits_reply, frame.assistant, generated)


def _is_chat(frame: Frame) -> Tensor:
    return (frame.assistant & _select_named("prompt", frame)).any(1, keepdim=True)


def _select_mask(mask: Tensor, frame: Frame) -> Tensor:
    shape = frame.total_lines, frame.prompt_columns or frame.real.shape[1]
    if any(size not in (1, wanted) for size, wanted in zip(mask.shape, shape, strict=True)):
        raise AnchorHooksError(f"The position mask has shape {list(mask.shape)}, but the tokens have {list(shape)}.")
    rows = frame.for_each_line(mask).to(frame.real.device)
    if mask.shape[1] == 1:
        return rows
    return torch.nn.functional.pad(rows, (0, frame.real.shape[1] - shape[1])) & _select_named("prompt", frame)


def _role(name: str, frame: Frame) -> int:
    layout = frame.tokenization.layout
    roles = layout.roles if layout else ()
    role = layout.synonyms.get(name, name) if layout else name
    if role not in roles:
        names = (*roles, *_STAGES)
        raise AnchorHooksError(
            f"This model has no position named {brief(name)}. Its names are {', '.join(names)}; "
            f"indices are integers, and ah.Token selects by token.{did_you_mean(name, names)}"
        )
    return roles.index(role)


def _check_slice_is_reached(span: slice, frame: Frame) -> None:
    longest = int(frame.lengths.max())
    if not frame.to_come or (span.start or 0) >= longest + frame.to_come:
        raise AnchorHooksError(f"The positions {span} select nothing in lines of up to {longest} tokens.")


def _check_index_is_reached(term: int | str, frame: Frame, found: Tensor) -> None:
    index = term if isinstance(term, int) else _role(term, frame)
    is_ahead = (frame.to_come > 0) & (index >= 0) & (index < frame.lengths + frame.to_come)
    if (missing := ~found & ~is_ahead).any():
        line = int(missing.int().argmax())
        mend = " An edit can skip short lines, if you select with a slice." if found.any() else ""
        raise AnchorHooksError(
            f"Position {term!r} is past the end of line {line + (frame.lines.start or 0)}, "
            f"which has {int(frame.lengths[line])} tokens.{mend}"
        )


def _no_reply(name: str, frame: Frame, lacking: Tensor) -> AnchorHooksError:
    line = int(lacking.int().argmax()) + (frame.lines.start or 0)
    return AnchorHooksError(
        f"positions={name!r} finds no reply in line {line}. Give chats that have the assistant's turn, and select "
        "'assistant'; or use -1 for a prompt's last token."
    )


def _terms(selection: object) -> Iterable[Term]:
    if isinstance(selection, Selector):
        return selection.terms if isinstance(selection, Positions) else [selection]
    if isinstance(selection, str):
        name = selection.replace("\ufeff", "").strip().lower() or selection.strip(" \r")
        return [~Positions(name[1:])] if name.startswith("~") else [name]
    if is_whole(selection):
        return [_index(selection)]
    if isinstance(selection, slice):
        start, stop = (None if bound is None else _index(bound) for bound in (selection.start, selection.stop))
        step = selection.step
        return [
            slice(start, stop, None if step is None else whole_number("The step of positions", step, 1, MAX_POSITION))
        ]
    if _is_mask(selection):
        return [_mask(selection)]
    if isinstance(selection, Tensor | np.ndarray) and selection.ndim <= 1:
        if selection.ndim and len(set(selection.tolist())) < len(selection):
            raise _repeats(selection.tolist())
        return _terms(selection.tolist())
    if isinstance(selection, list | tuple | set | range) and _is_flat(selection):
        if len(selection) > 2 and all(is_whole(item) and item in (0, 1) for item in selection):
            raise _repeats(selection)
        return [term for item in selection for term in _terms(item)]
    raise AnchorHooksError(
        f"Can't select positions with {brief(selection)}. Use an index, a name, a slice, ah.Token(...), "
        f"a boolean mask [line, position], or a list of up to {MAX_TERMS:,} of those."
    )


def _index(index: object) -> int:
    return whole_number("A position", index, -MAX_POSITION, MAX_POSITION)


def _is_flat(items: list[object] | tuple[object, ...] | set[object] | range) -> bool:
    return len(items) <= MAX_TERMS and not any(isinstance(item, list | tuple) for item in items)


def _is_mask(selection: object) -> bool:
    if isinstance(selection, list | tuple):
        return len(selection) > 0 and not hasattr(selection[0], "ndim") and _is_mask(selection[0])
    return isinstance(selection, bool) or str(getattr(selection, "dtype", "")).endswith("bool")


def _mask(selection: object) -> Tensor:
    mask = as_tensor("A position mask", selection)
    if mask.ndim != 2:
        raise AnchorHooksError(
            f"A position mask must be [line, position], not {list(mask.shape)}. "
            "Use mask[:, None] to select whole lines, or mask[None] for the same positions in each."
        )
    return mask.clone()


def _repeats(indices: object) -> AnchorHooksError:
    return AnchorHooksError(
        f"positions repeats an index, in {brief(indices)}. Indices select the same positions in every line. "
        "For a mask, or a position for each line, give booleans [line, position]."
    )


EVERYWHERE = Positions(slice(None))
