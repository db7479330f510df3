"""The library's one exception, and the checks that most arguments share."""

import difflib
import math
import numbers
import reprlib
from collections.abc import Iterable
from typing import TypeGuard


class AnchorHooksError(ValueError):
    """An argument or a file that can't be used. The message names the cause and the mend."""


def brief(value: object) -> str:
    """A value's repr, short enough for a message however large the value is."""
    shortener = reprlib.Repr()
    shortener.maxstring = shortener.maxother = 80
    return shortener.repr(value)


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the closest of `choices`, or nothing if none is close."""
    close = difflib.get_close_matches(word[:80], list(choices), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def is_whole(value: object) -> TypeGuard[int]:
    """Whether a value is an integer of Python's or NumPy's, and not a boolean."""
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def whole_number(name: str, value: object, low: int, high: float = math.inf) -> int:
    """`value` as an integer from `low` to `high`. `name` is what an error calls it."""
    if not is_whole(value) or not low <= value <= high:
        span = f"of at least {low}" if high == math.inf else f"from {low} to {high:,}"
        raise AnchorHooksError(f"{name} must be a whole number {span}, not {brief(value)}.")
    return int(value)


def real_number(name: str, value: object, low: float = -1e30, high: float = 1e30) -> float:
    """`value` as a float from `low` to `high`. `name` is what an error calls it."""
    if getattr(value, "ndim", None) == 0 and hasattr(value, "item"):
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not low <= value <= high:  # type: ignore[operator]
        span = f" from {low:g} to {high:g}" if high < 1e30 else f" of at least {low:g}" * (low > -1e30)
        raise AnchorHooksError(f"{name} must be a finite number{span}, not {brief(value)}.")
    return float(value)


def check_encodable(text: str) -> str:
    """`text`, unless it holds half of a character, as text that was cut or decoded wrongly can."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise AnchorHooksError(
            f"The text holds a lone surrogate, {text[error.start]!a}, at index {error.start}. "
            "Read it again in its real encoding."
        ) from None
    return text
