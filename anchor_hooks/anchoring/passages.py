"""Ordinary text, which shows what a model's states are like when no concept is asked for."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from anchor_adapters.base import Adapter
from anchor_adapters.decoding import decoded
from anchor_adapters.errors import AnchorHooksError
from anchor_adapters.inputs import Lines, as_python, frame_of
from anchor_adapters.scope import Scope
from anchor_hooks.anchoring.lines import Line, batched, framed, shuffled, without_pads

PASSAGE_COUNT = 384
_PASSAGE_TOKENS = 32
_CHATS_IN = 12  # one passage in so many becomes a chat
_TOP_K = 50
_FEWEST_LINES, _FEWEST_TOKENS = 8, 256
_MOST_TOKENS = 2**15
_LONGEST_PIECE = 256


class Passages(NamedTuple):
    """Three separate parts of the ordinary text."""

    to_fit: list[Line]
    to_tune: list[Line]
    to_check: list[Line]

    @staticmethod
    def of(lines: Sequence[Line], generator: torch.Generator) -> Passages:
        """An eighth of the `lines` to tune on, an eighth to check on, and the rest to fit on."""
        lines, eighth = shuffled(lines, generator), max(len(lines) // 8, 1)
        return Passages(lines[2 * eighth :], lines[:eighth], lines[eighth : 2 * eighth])


def read_text(adapter: Adapter, text: Lines, generator: torch.Generator) -> list[Line]:
    """The user's own ordinary text, without blank or repeated lines, and with long ones cut up. Of much, a sample."""
    pieces: dict[tuple[int, ...], Line] = {}
    tokens = 0
    for line in _lines_in_random_order(adapter, text, generator):
        for piece in shuffled(line.split(min(_LONGEST_PIECE, adapter.n_ctx)), generator):
            if len(piece) > 1 and (key := tuple(piece.tolist())) not in pieces:
                pieces[key] = piece
                tokens += len(piece)
            if tokens >= _MOST_TOKENS:
                return list(pieces.values())
    if len(pieces) < _FEWEST_LINES or tokens < _FEWEST_TOKENS:
        raise AnchorHooksError(
            f"text has {len(pieces)} different lines of more than one token, with {tokens} tokens in all. It needs "
            f"{_FEWEST_LINES} and {_FEWEST_TOKENS}, and does better with thousands of tokens. Or leave it out."
        )
    return list(pieces.values())


def write_text(adapter: Adapter, generator: torch.Generator, batch_size: int | None) -> list[Line]:
    """Passages that the model writes itself, each after a random token, so that they range over its subjects."""
    tokenization = adapter.tokenization
    length = min(_PASSAGE_TOKENS, adapter.n_ctx)
    starts = list(torch.randint(tokenization.d_vocab, (PASSAGE_COUNT, 1), generator=generator))
    if tokenization.bos is not None and tokenization.bos < tokenization.d_vocab:
        # A model may be run with or without it.
        starts[::2] = [F.pad(start, (1, 0), value=tokenization.bos) for start in starts[::2]]
    passages = _continued(adapter, starts, length - 2, generator, batch_size)
    if tokenization.has_chats:
        messages = [tokenization.decode(passage[2 : length // 2].tolist()) for passage in passages[::_CHATS_IN]]
        chats = [tokenization.encode_chat([{"role": "user", "content": each}]) for each in messages]
        prompts = [torch.tensor(chat[: adapter.n_ctx]) for chat in chats]
        passages[::_CHATS_IN] = _continued(adapter, prompts, length, generator, batch_size)
    return passages


def continuations(
    adapter: Adapter, prompts: Sequence[Line], length: int, generator: torch.Generator, batch_size: int | None
) -> list[Line]:
    """The `length` tokens that the model samples after each prompt, or as many as its context has room for."""
    length = min(length, adapter.n_ctx - max(map(len, prompts)))
    batches = batched(prompts, batch_size, tokens_to_come=length)
    return [written for batch in batches for written in _sample(adapter, batch, length, generator)]


def _lines_in_random_order(adapter: Adapter, text: Lines, generator: torch.Generator) -> Iterator[Line]:
    """Strings are tokenized one by one, since only some of a large corpus are needed."""
    given = as_python(text)
    parts: Sequence[Lines] = [text]
    if isinstance(given, list | tuple) and any(isinstance(line, str) for line in given):
        parts = [line for line in shuffled(given, generator) if not isinstance(line, str) or line.strip()]
    for part in parts:
        frame = frame_of(part, adapter.tokenization)
        frame.check_readable()
        yield from shuffled(without_pads(frame, frame.ids), generator)


def _continued(
    adapter: Adapter, prompts: Sequence[Line], length: int, generator: torch.Generator, batch_size: int | None
) -> list[Line]:
    written = continuations(adapter, prompts, length, generator, batch_size)
    return [torch.cat(parts) for parts in zip(prompts, written, strict=True)]


@torch.no_grad()
def _sample(adapter: Adapter, prompts: Sequence[Line], length: int, generator: torch.Generator) -> list[Line]:
    frame, eos = framed(adapter, prompts, padding_side="left"), adapter.tokenization.eos

    def choose(logits: Tensor) -> Tensor:
        if eos is not None and eos < logits.shape[1]:
            logits[:, eos] = -torch.inf
        best = logits.topk(min(_TOP_K, logits.shape[1]))
        drawn = torch.multinomial(best.values.softmax(1).cpu(), 1, generator=generator)
        return best.indices.gather(1, drawn.to(logits.device))[:, 0]

    return list(Scope(adapter).run(frame, lambda: decoded(adapter.decoder(), frame, length, choose)).cpu())
