"""The library's one exception, and the checks that most arguments share."""

import difflib
import math
import numbers
import reprlib
from collections.abc import Iterable
from typing import Any


class AnchorHooksError(ValueError):
    """An argument or a file that can't be used. The message names the cause and the mend."""


def brief(value: object) -> str:
    """A value's repr, short enough for a message however large the value is."""
    shortener = reprlib.Repr()
    shortener.maxstring = shortener.maxother = 80
    return shortener.repr(value)


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    close = difflib.get_close_matches(word[:80], list(choices), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def is_whole(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def whole_number(name: str, value: Any, low: int, high: float = math.inf) -> int:
    if not is_whole(value) or not low <= value <= high:
        span = f"of at least {low}" if high == math.inf else f"from {low} to {high:,}"
        raise AnchorHooksError(f"{name} must be a whole number {span}, not {brief(value)}.")
    return int(value)


def real_number(name: str, value: Any, low: float = -1e30, high: float = 1e30) -> float:
    value = value.item() if getattr(value, "ndim", None) == 0 else value
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not low <= value <= high:  # type: ignore[operator]
        span = f" from {low:g} to {high:g}" if high < 1e30 else f" of at least {low:g}" * (low > -1e30)
        raise AnchorHooksError(f"{name} must be a finite number{span}, not {brief(value)}.")
    return float(value)
