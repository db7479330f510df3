"""Choosing tokens: by index, role, range, token, mask, or stage of generation."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from anchor_adapters.errors import AnchorHooksError, brief, did_you_mean, is_whole, whole_number
from anchor_adapters.frame import Frame
from anchor_adapters.inputs import as_tensor
from anchor_adapters.stream import Stream

Mask = Bool[Tensor, "line column"]
MAX_POSITION = 2**24
MAX_TERMS = 2**16
_STAGES = ("prompt", "generated")
_SYNONYMS = {"response": "generated", "answer": "ans", "\n": "newline", "\\n": "newline"}


@dataclass(frozen=True)
class Token:
    """Selects every occurrence of a token, given as its text or its id."""

    token: str | int

    def __post_init__(self) -> None:
        if not isinstance(self.token, str):
            given = self.token.item() if isinstance(self.token, Tensor) and self.token.numel() == 1 else self.token
            object.__setattr__(self, "token", whole_number("A token id", given, 0))

    def __repr__(self) -> str:
        return f"Token({self.token!r})"


Term = int | slice | str | Token | Tensor


@dataclass(frozen=True, eq=False)
class Positions:
    """The tokens that any of the terms selects. Pads are never selected and never counted."""

    terms: tuple[Term, ...]

    @staticmethod
    def of(selector: Any) -> "Positions":
        if isinstance(selector, Positions):
            return selector
        terms = tuple(_terms(selector))
        if not terms:
            raise AnchorHooksError("positions is empty, so it would select nothing. Leave it out to mean everywhere.")
        return Positions(terms)

    @property
    def counts_from_end(self) -> bool:
        bounds = [bound for term in self.terms for bound in _bounds(term)]
        names = [term for term in self.terms if isinstance(term, str)]
        return "generated" in names or any(bound is not None and bound < 0 for bound in bounds)

    def mask(self, stream: Stream, frame: Frame) -> Mask:
        selected = torch.zeros_like(frame.real)
        for term in self.terms:
            selected = selected | _select(term, stream, frame)
        return selected & frame.real

    def check(self, stream: Stream, frame: Frame) -> None:
        """Refuse what selects nothing in a prompt, unless generation may still get there."""
        reach = frame.lengths + frame.to_come
        for term in self.terms:
            found = (_select(term, stream, frame) & frame.real).any(1)
            if isinstance(term, slice) and not found.any() and not (frame.to_come and (term.start or 0) < reach.max()):
                longest = int(frame.lengths.max())
                raise AnchorHooksError(f"The positions {term} select nothing in lines of up to {longest} tokens.")
            if isinstance(term, Token) and not found.any():
                self._check_spacing(term, stream, frame)
            if isinstance(term, int | str) and term not in _STAGES:
                index = term if isinstance(term, int) else _role(term, stream)
                missing = ~found & ~((frame.to_come > 0) & (index >= 0) & (index < reach))
                if missing.any():
                    line = int(missing.int().argmax())
                    mend = " An edit can skip short lines, if you select with a slice." if found.any() else ""
                    raise AnchorHooksError(
                        f"Position {term!r} is past the end of line {line + (frame.lines.start or 0)}, "
                        f"which has {int(frame.lengths[line])} tokens.{mend}"
                    )

    def column(self, stream: Stream, frame: Frame) -> Int[Tensor, " line"]:
        """The one column that this selects in each line."""
        mask = self.mask(stream, frame)
        if (wrong := mask.sum(1) != 1).any():
            self.check(stream, frame)
            count = int(mask[wrong][0].sum())
            raise AnchorHooksError(f"position={self} must pick one token in each line, but picks {count} in one.")
        return mask.int().argmax(1)

    def _check_spacing(self, absent: Token, stream: Stream, frame: Frame) -> None:
        """A token may simply not occur. But if its word does, behind a space, that is the one that was meant."""
        if not isinstance(absent.token, str) or not absent.token.isalnum():
            return
        spaced = stream.encode(f" {absent.token}", prepend_bos=False)
        if (
            len(spaced) == 1
            and (_select(Token(spaced[0]), stream, frame) & frame.real & ~self.mask(stream, frame)).any()
        ):
            raise AnchorHooksError(
                f"{absent} is not in the input, but {Token(f' {absent.token}')} is. "
                "Add the space, or give the token's id if you mean the one without it."
            )

    def __repr__(self) -> str:
        shown = [f"<mask {list(term.shape)}>" if isinstance(term, Tensor) else repr(term) for term in self.terms]
        return shown[0] if len(shown) == 1 else f"[{', '.join(shown)}]"


def _terms(selector: Any) -> Iterable[Term]:
    if isinstance(selector, Positions):
        return selector.terms
    if isinstance(selector, Token):
        return [selector]
    if isinstance(selector, str):
        name = selector.replace("\ufeff", "").strip().lower() or selector.strip(" \r")
        return [_SYNONYMS.get(name, name)]
    if is_whole(selector):
        return [whole_number("A position", selector, -MAX_POSITION, MAX_POSITION)]
    if isinstance(selector, slice):
        start, stop = (
            None if bound is None else whole_number("A position", bound, -MAX_POSITION, MAX_POSITION)
            for bound in _bounds(selector)
        )
        step = None if selector.step is None else whole_number("The step of positions", selector.step, 1, MAX_POSITION)
        return [slice(start, stop, step)]
    if _is_mask(selector):
        mask = as_tensor("A position mask", selector)
        if mask.ndim != 2:
            raise AnchorHooksError(
                f"A position mask must be [line, position], not {list(mask.shape)}. "
                "Use mask[:, None] to select whole lines, or mask[None] for the same positions in each."
            )
        return [mask.clone()]
    if isinstance(selector, Tensor | np.ndarray) and selector.ndim <= 1:
        if selector.ndim and len(set(selector.tolist())) < len(selector):
            raise _repeats(selector.tolist())
        return _terms(selector.tolist())
    is_list = isinstance(selector, list | tuple | set | range) and len(selector) <= MAX_TERMS
    if is_list and not any(isinstance(item, list | tuple) for item in selector):
        if len(selector) > 2 and all(is_whole(item) and item in (0, 1) for item in selector):
            raise _repeats(selector)
        return [term for item in selector for term in _terms(item)]
    raise AnchorHooksError(
        f"Can't select positions with {brief(selector)}. Use an index, a name, a slice, ah.Token(...), "
        f"a boolean mask [line, position], or a list of up to {MAX_TERMS:,} of those."
    )


def _repeats(indices: Any) -> AnchorHooksError:
    return AnchorHooksError(
        f"positions repeats an index, in {brief(indices)}. Indices select the same positions in every line. "
        "For a mask, or a position for each line, give booleans [line, position]."
    )


def _is_mask(selector: Any) -> bool:
    if isinstance(selector, list | tuple):
        return len(selector) > 0 and not hasattr(selector[0], "ndim") and _is_mask(selector[0])
    return isinstance(selector, bool) or str(getattr(selector, "dtype", "")).endswith("bool")


def _bounds(term: Term) -> tuple[int | None, ...]:
    return (term.start, term.stop) if isinstance(term, slice) else (term,) if isinstance(term, int) else ()


def _role(name: str, stream: Stream) -> int:
    roles = stream.layout.roles if stream.layout else ()
    if name not in roles:
        names = (*roles, *_STAGES)
        raise AnchorHooksError(
            f"This model has no position named {brief(name)}. Its names are {', '.join(names)}; "
            f"indices are integers, and ah.Token selects by token.{did_you_mean(name, names)}"
        )
    return roles.index(name)


def _select(term: Term, stream: Stream, frame: Frame) -> Mask:
    if frame.blind_spot:
        raise AnchorHooksError(f"Can't place positions in this pass: {frame.blind_spot}. Edit every position instead.")

    def absolute(index: int) -> Any:
        return index if index >= 0 else frame.prompt_lengths[:, None] + index

    match term:
        case int():
            return frame.position == absolute(term)
        case slice():
            offset = frame.position - torch.as_tensor(absolute(term.start or 0)).clamp_min(0)
            selected = (offset >= 0) & (offset % (term.step or 1) == 0)
            return selected if term.stop is None else selected & (frame.position < absolute(term.stop))
        case "prompt":
            return frame.position <= absolute(-1)
        case "generated":  # the last prompt token's state is the one that picks the first new token
            return frame.position >= absolute(-1)
        case str():
            role = _role(term, stream)
            assert stream.layout is not None
            return stream.layout.role_numbers(frame) == role
        case Token():
            if frame.tokens is None:
                raise AnchorHooksError(f"{term} needs the token ids, which this pass doesn't show. Pass tokens=.")
            return frame.tokens == int(stream.token_ids("Token", term.token))
    shape = frame.total_lines, frame.prompt_columns or frame.real.shape[1]
    if any(size not in (1, wanted) for size, wanted in zip(term.shape, shape, strict=True)):
        raise AnchorHooksError(f"The position mask has shape {list(term.shape)}, but the tokens have {list(shape)}.")
    mask = term.expand(shape)[frame.lines].to(frame.real.device)
    return mask[:, :1] if term.shape[1] == 1 else torch.nn.functional.pad(mask, (0, frame.real.shape[1] - shape[1]))
