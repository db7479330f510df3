"""The word-level tokenizer, forgiving of how people type a line."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

from jaxtyping import Int
from torch import Tensor

from anchor_adapters.chats import Chat
from anchor_adapters.errors import AnchorHooksError, brief, did_you_mean
from anchor_adapters.frame import Mask, trailing_run
from anchor_adapters.ngpt.notation import line_layout, spelling_hint, usual_spelling
from anchor_adapters.tokenization import Tokenization

_WORD = re.compile(r"#?\w+|\S")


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

    def encode(self, text: str) -> list[int]:
        """The ids of the words in `text`."""
        words: list[str] = []
        for chunk in re.findall(r"\n|\S+", re.sub(r"\r\n?", "\n", text.replace("\ufeff", ""))):
            words += [chunk] if chunk in self.ids else _WORD.findall(unicodedata.normalize("NFKC", chunk))
        return [self._id(word) for word in words]

    def decode(self, ids: Iterable[int]) -> str:
        """The text of `ids`, without pads."""
        return re.sub(r" ?\n ?", "\n", " ".join(filter(None, map(self.word, ids))))

    def word(self, index: int) -> str:
        """The word that has the id `index`."""
        return self.vocabulary[index] if index < len(self) else f"<unused {index}>"

    def _id(self, word: str) -> int:
        spelling = word if word in self.ids else usual_spelling(word)
        if spelling in self.ids:
            return self.ids[spelling]
        hint = spelling_hint(self.ids) or did_you_mean(spelling, self.vocabulary)
        raise AnchorHooksError(f"Unknown token {brief(word)}.{hint}")


class WordTokenization(Tokenization):
    """How the nGPT reads text and bare ids."""

    def __init__(self, tokenizer: Tokenizer, d_vocab: int) -> None:
        super().__init__(d_vocab, tokenizer.pad_token_id)
        self.tokenizer = tokenizer
        self.layout = line_layout(tokenizer.ids)
        self.answer_token = tokenizer.ids.get("=")

    def encode_part(self, text: str) -> list[int]:
        return self.tokenizer.encode(text)

    def encode_chat(self, chat: Chat) -> list[int]:
        raise AnchorHooksError("The nGPT takes text or ids, and no chats.")

    def decode(self, ids: Sequence[int]) -> str:
        text = self.tokenizer.decode(ids)
        return text if text.endswith("\n") else f"{text} "

    def assistant_turns(self, ids: Sequence[int]) -> list[range]:
        return []

    def real_tokens(self, tokens: Int[Tensor, "line column"]) -> Mask:
        """Pads come at a line's end. The model attends to those before it, as it did in training, so they are real."""
        trailing = trailing_run(tokens == self.tokenizer.pad_token_id)
        return ~trailing | trailing.all(1, keepdim=True)
