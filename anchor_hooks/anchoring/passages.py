"""Ordinary text, which shows what a model's states are like when no concept is asked for."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F

from anchor_adapters.base import Adapter
from anchor_adapters.errors import AnchorHooksError
from anchor_adapters.inputs import Lines
from anchor_adapters.scope import Scope
from anchor_hooks.anchoring.lines import Line, batched, framed, shuffled, without_pads

PASSAGE_COUNT = 384
PASSAGE_TOKENS = 32
_CHATS_IN = 12  # one passage in so many becomes a chat
_TOP_K = 50
_FEWEST_LINES, _FEWEST_TOKENS = 8, 256
_MOST_TOKENS = 2**15


class Passages(NamedTuple):
    """Three separate parts of the ordinary text."""

    to_fit: list[Line]
    to_tune: list[Line]
    to_check: list[Line]

    @staticmethod
    def of(lines: Sequence[Line], generator: torch.Generator) -> "Passages":
        """An eighth of the `lines` to tune on, an eighth to check on, and the rest to fit on."""
        lines, eighth = shuffled(lines, generator), max(len(lines) // 8, 1)
        return Passages(lines[2 * eighth :], lines[:eighth], lines[eighth : 2 * eighth])


def read_text(adapter: Adapter, text: Lines, generator: torch.Generator) -> list[Line]:
    """The user's own ordinary text. Of a large one, lines drawn at random."""
    frame = adapter.frame(text)
    lines = shuffled([line for line in without_pads(frame, frame.ids) if len(line) > 1], generator)
    if len(lines) < _FEWEST_LINES or sum(map(len, lines)) < _FEWEST_TOKENS:
        raise AnchorHooksError(
            f"text has {len(lines)} lines of more than one token, with {sum(map(len, lines))} tokens in all. It needs "
            f"{_FEWEST_LINES} and {_FEWEST_TOKENS}, and does better with thousands of tokens. Or leave it out."
        )
    totals = torch.tensor([len(line) for line in lines]).cumsum(0)
    return lines[: max(int((totals <= _MOST_TOKENS).sum()), _FEWEST_LINES)]


def write_text(adapter: Adapter, generator: torch.Generator, batch_size: int | None) -> list[Line]:
    """Passages that the model writes itself, each after a random token, so that they range over its subjects."""
    tokenization = adapter.tokenization
    length = min(PASSAGE_TOKENS, adapter.n_ctx)
    starts = list(torch.randint(tokenization.d_vocab, (PASSAGE_COUNT, 1), generator=generator))
    if tokenization.bos is not None:  # a model may be run with or without one
        starts[::2] = [F.pad(start, (1, 0), value=tokenization.bos) for start in starts[::2]]
    passages = _continued(adapter, starts, length - 2, generator, batch_size)
    if tokenization.has_chats:
        messages = [tokenization.decode(passage[2 : length // 2].tolist()) for passage in passages[::_CHATS_IN]]
        chats = [torch.tensor(tokenization.encode_chat([{"role": "user", "content": each}])) for each in messages]
        passages[::_CHATS_IN] = _continued(adapter, chats, length, generator, batch_size)
    return passages


def continuations(
    adapter: Adapter, prompts: Sequence[Line], length: int, generator: torch.Generator, batch_size: int | None
) -> list[Line]:
    """The `length` tokens that the model samples after each prompt, or as many as its context has room for."""
    length = min(length, adapter.n_ctx - max(map(len, prompts)))
    batches = batched(prompts, batch_size, tokens_to_come=length)
    return [written for batch in batches for written in _sample(adapter, batch, length, generator)]


def _continued(
    adapter: Adapter, prompts: Sequence[Line], length: int, generator: torch.Generator, batch_size: int | None
) -> list[Line]:
    written = continuations(adapter, prompts, length, generator, batch_size)
    return [torch.cat(parts) for parts in zip(prompts, written, strict=True)]


@torch.no_grad()
def _sample(adapter: Adapter, prompts: Sequence[Line], length: int, generator: torch.Generator) -> list[Line]:
    frame, eos = framed(adapter, prompts, padding_side="left"), adapter.tokenization.eos

    def write() -> list[Line]:
        decode, tokens, real = adapter.decoder(), frame.ids, frame.real
        for _ in range(length):
            logits = decode(tokens, real).float()
            if eos is not None:
                logits[:, eos] = -torch.inf
            best = logits.topk(min(_TOP_K, logits.shape[1]))
            drawn = torch.multinomial(best.values.softmax(1).cpu(), 1, generator=generator)
            tokens = torch.cat([tokens, best.indices.gather(1, drawn.to(tokens.device))], dim=1)
            real = F.pad(real, (0, 1), value=True)
        return list(tokens[:, frame.shape[1] :].cpu())

    return Scope(adapter).run(frame, write)
