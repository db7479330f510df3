"""The word-level tokenizer, forgiving of how people type a line."""

import re
import unicodedata
from collections.abc import Iterable

from anchor_adapters.errors import AnchorHooksError, brief, did_you_mean
from anchor_adapters.frame import LineLayout

_WORD = re.compile(r"#?\w+|\S")
_HEX_COLOR = re.compile(r"#(?:([0-9a-f])\1([0-9a-f])\2([0-9a-f])\3|([0-9a-f]{3}))")
_LINE = {"op1": None, "+": "+", "op2": None, "=": "=", "ans": None, "newline": "\n"}


class Tokenizer:
    """Ids follow the sorted vocabulary, after the empty pad token at 0."""

    pad_token_id = 0
    bos_token_id = None
    eos_token_id = None

    def __init__(self, vocabulary: Iterable[str]) -> None:
        words = list(vocabulary)
        if isinstance(vocabulary, str | dict) or not all(isinstance(word, str) for word in words):
            raise AnchorHooksError(f"the vocabulary must be a list of strings, not {brief(vocabulary)}.")
        self.vocabulary = tuple(sorted({""} | set(words)))
        self.ids = {word: index for index, word in enumerate(self.vocabulary)}
        self.padding_side = "right"

    def __len__(self) -> int:
        return len(self.vocabulary)

    @property
    def layout(self) -> LineLayout | None:
        """The roles in a line, if this vocabulary can spell `op1 + op2 = ans`."""
        if not all(word in self.ids for word in _LINE.values() if word):
            return None
        return LineLayout(tuple(_LINE), {self.ids[word]: role for role, word in enumerate(_LINE.values()) if word})

    def encode(self, text: str) -> list[int]:
        words: list[str] = []
        for chunk in re.findall(r"\n|\S+", re.sub(r"\r\n?", "\n", text.replace("\ufeff", ""))):
            words += [chunk] if chunk in self.ids else _WORD.findall(unicodedata.normalize("NFKC", chunk))
        return [self._id(word) for word in words]

    def decode(self, ids: Iterable[int]) -> str:
        return re.sub(r" ?\n ?", "\n", " ".join(filter(None, map(self.word, ids))))

    def word(self, index: int) -> str:
        return self.vocabulary[index] if index < len(self) else f"<unused {index}>"

    def _id(self, word: str) -> int:
        spelling = word if word in self.ids else word.lower()
        if spelling not in self.ids and (color := _HEX_COLOR.fullmatch(spelling)):
            spelling = "c" + "".join(filter(None, color.groups()))
        if spelling in self.ids:
            return self.ids[spelling]
        if "cf00" in self.ids:
            hint = " A color is `c` and three of the digits 0, 3, 6, 9, c and f, as in 'cf00'."
        else:
            hint = did_you_mean(spelling, self.vocabulary)
        raise AnchorHooksError(f"Unknown token {brief(word)}.{hint}")
