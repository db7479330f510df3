"""Scoring the answers to prompts: of one token or of several, as ids or as text."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from anchor_adapters.errors import AnchorHooksError, brief
from anchor_adapters.frame import Frame, states_of
from anchor_adapters.inputs import Array, as_python, is_ragged, token_ids
from anchor_adapters.positions import Positions
from anchor_adapters.running import run_to
from anchor_adapters.survey import agree
from anchor_adapters.tokenization import CONTEXT_OF_AN_ANSWER
from anchor_adapters.trace import Trace

Answers = str | Array | Iterable[str]
"""Text, a token id or a list of ids: one for each line, or one for all. A flat list of ids has one for each line."""
_PAST_THE_END = -1


class Score(NamedTuple):
    """How a model takes each line's answer."""

    log_prob: Float[Tensor, " line"]
    is_greedy: Bool[Tensor, " line"] | None
    """Whether each of its tokens is the likeliest, if that was asked."""


class AnswerKey:
    """The answers to the lines of an input, each of which follows the token at `position`."""

    def __init__(self, name: str, answers: Answers, position: Positions | None) -> None:
        self.name, self.position = name, position
        given = as_python(answers)
        self.given = [given] if isinstance(given, str) else given
        self._ids_for = cache(self._given_ids)

    def score(self, trace: Trace, checks_greedy: bool = False) -> Score:
        """The whole answers' log-probabilities. Tokens after the first need one more pass, under the same edits."""
        ids = self._ids(trace).to(trace.real.device)
        first = trace.log_probs(self.position)
        log_prob = first.gather(1, ids[:, :1])[:, 0]
        is_greedy = first.argmax(1) == ids[:, 0] if checks_greedy else None
        if (ids[:, 1:] == _PAST_THE_END).all():
            return Score(log_prob, is_greedy)
        longer, following = _continued(trace, self.position, ids)
        for (lines, columns), log_probs in longer.log_probs_in_parts(following != _PAST_THE_END):
            wanted = following[lines, columns]
            log_prob = log_prob.index_add(0, lines, log_probs.gather(1, wanted[:, None])[:, 0])
            if is_greedy is not None:
                is_greedy[lines[log_probs.argmax(1) != wanted]] = False
        return Score(log_prob, is_greedy)

    def _ids(self, trace: Trace) -> Int[Tensor, "line token"]:
        frame = trace.frame
        is_text = isinstance(self.given, list | tuple) and any(isinstance(each, str) for each in self.given[:1])
        given = self.given if is_text else self._ids_for(frame.tokenization.d_vocab)
        assert isinstance(given, list | tuple | Tensor)
        if len(given) not in (1, frame.total_lines):
            counts = f"{len(given)} answers, but there are {frame.total_lines} lines"
            raise AnchorHooksError(f"{self.name} has {counts}. Give one each; an answer of several ids is a list.")
        if isinstance(given, Tensor):
            return frame.for_each_line(given)
        texts = [given[line] for line in frame.for_each_line(torch.arange(len(given))).tolist()]
        prompt_ends = _prompt_ends(frame, trace.column(self.position))
        return _padded([self._encoded(frame, end, text) for end, text in zip(prompt_ends, texts, strict=True)])

    def _given_ids(self, d_vocab: int) -> Int[Tensor, "line token"]:
        if is_ragged(self.given):
            return _padded([token_ids(self.name, row, d_vocab).tolist() for row in self.given])
        ids = token_ids(self.name, self.given, d_vocab)
        if ids.ndim > 2:
            raise AnchorHooksError(
                f"{self.name} has shape {list(ids.shape)}. Give an id or a row of ids for each line."
            )
        return ids if ids.ndim == 2 else ids.reshape(-1, 1)

    def _encoded(self, frame: Frame, prompt_end: tuple[int, ...], answer: object) -> list[int]:
        ids = frame.tokenization.encode_answer(prompt_end, answer) if isinstance(answer, str) else []
        if not ids:
            raise AnchorHooksError(f"{self.name} holds {brief(answer)}, and each answer must be some text.")
        return ids


def _padded(rows: list[list[int]]) -> Int[Tensor, "line token"]:
    if len({len(row) for row in rows}) == 1:
        return torch.tensor(rows)
    return pad_sequence(list(map(torch.tensor, rows)), batch_first=True, padding_value=_PAST_THE_END)


def _prompt_ends(frame: Frame, column: Int[Tensor, " line"]) -> list[tuple[int, ...]]:
    """The last few ids of each line, up to and including `column`."""
    if frame.tokens is None:
        return [()] * len(column)
    columns = column[:, None] + torch.arange(1 - CONTEXT_OF_AN_ANSWER, 1, device=column.device)
    is_there = (columns >= 0) & frame.real.gather(1, columns.clamp_min(0))
    ids = frame.tokens.gather(1, columns.clamp_min(0)).where(is_there, _PAST_THE_END)
    return [tuple(token for token in row if token != _PAST_THE_END) for row in ids.tolist()]


def _continued(trace: Trace, position: Positions | None, ids: Int[Tensor, "line token"]) -> tuple[Trace, Tensor]:
    """The pass in which each answer follows its prompt, and for each token of it the answer's next one, if any.

    To the edits, an answer's tokens are generated ones.
    """
    frame, adapter, column = trace.frame, trace.adapter, trace.column(position)
    line, step = (ids[:, 1:] != _PAST_THE_END).nonzero().unbind(1)
    fed_at = column[line] + 1 + step
    extra = max(int(fed_at.max()) + 1 - frame.real.shape[1], 0)
    tokens, real = F.pad(frame.ids, (0, extra)), F.pad(frame.real, (0, extra))
    following = torch.full_like(tokens, _PAST_THE_END)
    tokens[line, fed_at], real[line, fed_at], following[line, fed_at] = ids[line, step], True, ids[line, step + 1]
    prompt_columns = frame.prompt_columns or frame.real.shape[1]
    longer = replace(
        frame, real=real, tokens=tokens, stop=None, prompt_columns=prompt_columns, prompt_ends=frame.prompt_lengths
    )
    if (longest := int(longer.lengths.max())) > adapter.n_ctx:
        raise AnchorHooksError(f"With its answer a line has {longest} tokens, and this model takes {adapter.n_ctx}.")

    final = adapter.stream[-1]
    keeps_graph = torch.is_grad_enabled() and trace.stored(final).requires_grad
    continued = Trace(adapter, longer, *run_to(adapter, longer, [final], trace.editors, keeps_graph=keeps_graph))
    again = states_of(continued.stored(final), (torch.arange(len(column)), column))
    if again.isfinite().all() and not agree(again, trace.state(-1, position), again.dtype):
        raise AnchorHooksError(
            "An answer of several tokens needs one more pass, and in it the prompt's own states came out otherwise. "
            "The weights or hooks have changed, the edit is random, or the model looks ahead. Score single tokens."
        )
    return continued, following
