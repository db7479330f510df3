"""Chats: putting one through a tokenizer's template, and finding the assistant's turns in any ids that came of it."""

import re
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from functools import cache, cached_property
from itertools import accumulate, takewhile
from typing import NamedTuple

import jinja2
lazy from transformers import PreTrainedTokenizerBase

from anchor_adapters.errors import AnchorHooksError, brief, check_encodable

Chat = Sequence[Mapping[str, object]]
_USUAL_ROLES = ("system", "user", "assistant", "tool")
# A chat whose three turns are easy to find again in what a template makes of it.
_QUESTION, _REPLY, _FOLLOW_UP = "Question1", "Reply2", "Question3"
_SAMPLE = [
    {"role": "user", "content": _QUESTION},
    {"role": "assistant", "content": _REPLY},
    {"role": "user", "content": _FOLLOW_UP},
]


class _Markers(NamedTuple):
    """What a template writes around an assistant's turn, without white space, which tokenizers join in many ways."""

    header: str
    blanks_after_header: int
    closer: str
    closer_ends_turn: bool
    """False where a turn has no end marker, and the closer is the next turn's header."""


class ChatTemplate:
    """A tokenizer's chat template."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer
        self._squeezed_token = cache(lambda token: self._squeezed([token]))

    def encode(self, chat: Chat) -> list[int]:
        """The template's ids, with nothing added. A chat that awaits the assistant gets the generation prompt."""
        for message in chat:
            self._check(message)
        return self._ids(self._render(chat, awaits_reply=chat[-1]["role"] != "assistant"))

    def wrote(self, text: str) -> bool:
        """Whether text opens with the template's own first special token, and so needs no other before it."""
        return bool(self._opening) and text.startswith(self._opening)

    def assistant_turns(self, ids: Sequence[int]) -> list[range]:
        """The positions of each assistant's turn: from the token whose state picks its first word, through its end."""
        markers, pieces = self._markers, list(map(self._squeezed_token, ids))
        ends = list(accumulate(map(len, pieces)))
        turn = f"({re.escape(markers.header)}).*?({re.escape(markers.closer)}|$)"
        turns = []
        for found in re.finditer(turn, "".join(pieces)):
            first = bisect_right(ends, found.end(1) - 1)
            for _ in range(markers.blanks_after_header):
                first += first + 1 < len(ids) and not pieces[first + 1]
            if not found[2]:
                stop = len(ids)
            elif markers.closer_ends_turn:
                stop = bisect_right(ends, found.end(2) - 1) + 1
            else:
                stop = bisect_right(ends, found.start(2))
            turns.append(range(first, stop))
        return turns

    @cached_property
    def _opening(self) -> str:
        first = self._ids(self._render(_SAMPLE[:1]))[0]
        token = self.tokenizer.added_tokens_decoder.get(first)
        return "" if token is None else token.content

    @cached_property
    def _markers(self) -> _Markers:
        def after(start: str, turns: int, until: str | None = None, awaits_reply: bool = False) -> list[int]:
            text = self._render(_SAMPLE[:turns], awaits_reply).partition(start)[2]
            return self._ids(text.partition(until)[0] if until else text)

        # A template may add more to its last turn only, such as a block for thoughts. What all turns share is the rest.
        before_reply = shared_start(after(_QUESTION, 1, awaits_reply=True), after(_QUESTION, 3, _REPLY))
        header = before_reply[len(shared_start(after(_QUESTION, 1), before_reply)) :]
        if not self._squeezed(header):  # as with Llama 2, where the end of the user's turn is all there is
            header = before_reply
        after_reply = after(_REPLY, 3, _FOLLOW_UP)
        closer = self._squeezed(shared_start(after(_REPLY, 2), after_reply))
        if not self._squeezed(header) or not self._squeezed(after_reply):
            raise AnchorHooksError("This chat template doesn't mark the assistant's turns. Select them with a mask.")
        blanks = next(count for count, token in enumerate(reversed(header)) if self._squeezed_token(token))
        return _Markers(self._squeezed(header), blanks, closer or self._squeezed(after_reply), bool(closer))

    def _check(self, message: Mapping[str, object]) -> None:
        role, content = message.get("role"), message.get("content")
        if not isinstance(role, str) or not (isinstance(content, str | list) or message.get("tool_calls")):
            raise AnchorHooksError(f"A chat message needs a 'role' and text as its 'content', unlike {brief(message)}.")
        # Most templates would write a misspelt role out as it is.
        if role not in _USUAL_ROLES and not re.search(
            f"['\"]{re.escape(role)}['\"]", str(self.tokenizer.chat_template)
        ):
            raise AnchorHooksError(f"This chat template has no role {brief(role)}. Use {', '.join(_USUAL_ROLES)}.")

    def _render(self, chat: Chat, awaits_reply: bool = False) -> str:
        messages = [dict(message) for message in chat]
        try:
            return str(self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=awaits_reply))  # type: ignore[arg-type]
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise AnchorHooksError(f"The model's chat template refuses this chat: {error}") from error

    def _ids(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(check_encodable(text), add_special_tokens=False))

    def _squeezed(self, ids: list[int]) -> str:
        return "".join(str(self.tokenizer.decode(ids)).split())


def shared_start(a: Sequence[int], b: Sequence[int]) -> list[int]:
    """The tokens with which two lines both begin."""
    return [token for token, _ in takewhile(lambda pair: pair[0] == pair[1], zip(a, b, strict=False))]
