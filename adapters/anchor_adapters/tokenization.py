"""How a model's text becomes ids, and what its ids say about themselves."""

import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import torch
from jaxtyping import Bool, Int
from torch import Tensor
lazy from transformers import PreTrainedTokenizerBase

from anchor_adapters.chats import Chat, ChatTemplate
from anchor_adapters.errors import AnchorHooksError, brief, check_encodable

CONTEXT_OF_AN_ANSWER = 4
"""How many of a prompt's last tokens decide how its continuation is tokenized."""


@dataclass(frozen=True)
class LineLayout:
    """The roles in a fixed-length line, and the ids of the tokens that always play one of them."""

    roles: tuple[str, ...]
    landmarks: Mapping[int, int]
    synonyms: Mapping[str, str]


class Tokenization:
    """The tokenization of a model that takes ids only. Subclass it to give an `Adapter` text.

    Args:
        d_vocab: How many ids there are.
        pad: The id that fills out short lines, if the model has one.
        bos: The id that opens a text, if it has one.
        eos: The id that ends a text, if it has one.
    """

    layout: LineLayout | None = None
    has_chats = False
    answer_token: int | None = None
    """The token after which a line's answer comes, if that isn't simply the last."""

    def __init__(self, d_vocab: int, pad: int | None = None, bos: int | None = None, eos: int | None = None) -> None:
        self.d_vocab, self.pad, self.bos, self.eos = d_vocab, pad, bos, eos

    def encode(self, text: str) -> list[int]:
        """The ids of a whole line, with any special tokens that the model expects around one."""
        return self.encode_part(text)

    def encode_part(self, text: str) -> list[int]:
        """The ids of some text, with nothing added."""
        raise _no_tokenizer("text")

    def encode_chat(self, chat: Chat) -> list[int]:
        """The ids of a list of messages."""
        raise _no_tokenizer("chats")

    def encode_answer(self, prompt_end: tuple[int, ...], answer: str) -> list[int]:
        """The ids of `answer` as it continues a prompt that ends in `prompt_end`."""
        return self.encode_part(answer)

    def decode(self, ids: Sequence[int]) -> str:
        """The text of some ids, for people to read."""
        return "".join(f"{token} " for token in ids)

    def decode_reply(self, ids: Sequence[int]) -> str:
        """The text of some ids that the model wrote, without its special tokens."""
        return self.decode(ids)

    def assistant_turns(self, ids: Sequence[int]) -> list[range]:
        """The positions of each assistant's turn in a line. Text that is not a chat has none."""
        raise _no_tokenizer("the assistant's turns")

    def reads_alike(self, other: Tokenization, ids: Sequence[int]) -> bool:
        """Whether some `ids` of an `other` model mean the same here, as far as both can tell."""
        both_know_text = Tokenization not in (type(self), type(other))
        return max(ids) < self.d_vocab and (not both_know_text or self.decode(ids) == other.decode(ids))

    def real_tokens(self, tokens: Int[Tensor, "line column"]) -> Bool[Tensor, "line column"] | None:
        """Which ids are not pads, when no mask says. None if that can't be told.

        A `transformers` forward pass takes every id for real. But if a line starts or ends in the pad token, its
        mask may just as well have been forgotten.
        """
        if self.pad is not None:
            may_be_pad = (tokens == self.pad)[:, 1 if self.pad == self.bos else 0 :]
            if may_be_pad[:, :1].any() or may_be_pad[:, -1:].any():
                return None
        return torch.ones_like(tokens, dtype=torch.bool)


class PretrainedTokenization(Tokenization):
    """A `transformers` tokenizer, used as `tokenizer(text)` and `apply_chat_template` would use it."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, d_vocab: int) -> None:
        super().__init__(d_vocab, tokenizer.pad_token_id, tokenizer.bos_token_id, tokenizer.eos_token_id)
        self.tokenizer = tokenizer
        self.template = ChatTemplate(tokenizer) if tokenizer.chat_template else None
        self.has_chats = self.template is not None
        self._continuation = cache(self._encode_continuation)

    def encode(self, text: str) -> list[int]:
        bos = self.tokenizer.bos_token
        has_opening = (bos and text.startswith(bos)) or (self.template and self.template.wrote(text))
        return self.encode_part(text) if has_opening else self.encode_with_specials(check_encodable(text))

    def encode_with_specials(self, text: str) -> list[int]:
        """The ids of plain text, as this class of model tokenizes it."""
        return list(self.tokenizer.encode(text))

    def encode_part(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(check_encodable(text), add_special_tokens=False))

    def encode_chat(self, chat: Chat) -> list[int]:
        if self.template is None:
            raise AnchorHooksError("This model's tokenizer has no chat template, so give it text instead of a chat.")
        return self.template.encode(chat)

    def encode_answer(self, prompt_end: tuple[int, ...], answer: str) -> list[int]:
        return self._continuation(prompt_end, answer)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))

    def decode_reply(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(ids), skip_special_tokens=True))

    def assistant_turns(self, ids: Sequence[int]) -> list[range]:
        return [] if self.template is None else self.template.assistant_turns(ids)

    def _encode_continuation(self, prompt_end: tuple[int, ...], answer: str) -> list[int]:
        before = self.decode(prompt_end)
        if prompt_end and prompt_end[-1] not in self.tokenizer.added_tokens_decoder and _needs_space(before, answer):
            answer = f" {answer}"
        prompt, joined = self.encode_part(before), self.encode_part(before + answer)
        if joined[: len(prompt)] == prompt:
            return joined[len(prompt) :]
        if before.endswith(" "):
            raise AnchorHooksError(
                f"A prompt ends in a space, which this tokenizer makes part of the answer {brief(answer)}. "
                "Take the space off the prompt, or give the answer as ids."
            )
        return self.encode_part(answer)


def _needs_space(before: str, answer: str) -> bool:
    """Whether an answer starts a new word, and the prompt has not left room for one."""
    if not before or before[-1].isspace() or not answer[:1].isalnum():
        return False
    if any(unicodedata.east_asian_width(character) in "WF" for character in (before[-1], answer[0])):
        return False  # scripts that are written without spaces
    if before[-1].isalnum() or before[-1] in ".,:;!?)]}%”":
        return True
    is_spaced_sign = before[-2:-1].isspace() and before[-1] in "=+-–—>→"
    return is_spaced_sign or before.endswith((" ->", " =>"))


def _no_tokenizer(wanted: str) -> AnchorHooksError:
    return AnchorHooksError(
        f"This model has no tokenizer, which it needs for {wanted}. Give it token ids, or pair a transformers model "
        "with one: ah.adapt(model, tokenizer)."
    )
