"""How the published checkpoints' lines are written and typed, which their tokenizer has to know."""

import re
from collections.abc import Mapping

from anchor_adapters.tokenization import LineLayout

_HEX_COLOR = re.compile(r"#(?:([0-9a-f])\1([0-9a-f])\2([0-9a-f])\3|([0-9a-f]{3}))")
_LINE = {"op1": None, "+": "+", "op2": None, "=": "=", "ans": None, "newline": "\n"}
_SYNONYMS = {"answer": "ans", "\n": "newline", "\\n": "newline"}


def line_layout(ids: Mapping[str, int]) -> LineLayout | None:
    """The roles in a line, if a vocabulary with these `ids` can spell `op1 + op2 = ans`."""
    if not all(word in ids for word in _LINE.values() if word):
        return None
    return LineLayout(tuple(_LINE), {ids[word]: role for role, word in enumerate(_LINE.values()) if word}, _SYNONYMS)


def usual_spelling(word: str) -> str:
    """The token for a word that is not in the vocabulary as it was typed, such as `cf00` for `#FF0000`."""
    color = _HEX_COLOR.fullmatch(word.lower())
    return "c" + "".join(filter(None, color.groups())) if color else word.lower()


def spelling_hint(ids: Mapping[str, int]) -> str:
    """A sentence on how the words of a published vocabulary look, or nothing for another vocabulary."""
    return " A color is `c` and three of the digits 0, 3, 6, 9, c and f, as in 'cf00'." if "cf00" in ids else ""
