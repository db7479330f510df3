"""The answers that a recipe can ask of a model whose concept has been removed."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from anchor_adapters.errors import AnchorHooksError, brief, did_you_mean
from anchor_hooks.colors.lines import Lines, probe_lines
from anchor_hooks.colors.palette import NAMES, TOKENS, VOCABULARY
from anchor_hooks.training.specification import digest

VISIBLE_OPERAND = "visible operand"


@dataclass(frozen=True, repr=False)
class AnswerTable:
    """What a function answers to each of the probe lines, so that a recipe can be compared, stored and sent."""

    words: tuple[str, ...]

    def __repr__(self) -> str:
        return f"a function ({digest(self.words)})"


Fallback = str | Callable[[str, str], str] | AnswerTable


def parsed_fallback(fallback: Fallback | None) -> str | AnswerTable | None:
    """A recipe's `fallback`, checked."""
    if fallback is None or isinstance(fallback, AnswerTable) or fallback == VISIBLE_OPERAND:
        return fallback
    if not callable(fallback):
        return _word(fallback)
    pairs = probe_lines()
    try:
        words = [fallback(NAMES[hidden], NAMES[visible]) for hidden, visible in zip(pairs.op1, pairs.op2, strict=True)]
    except TypeError as error:
        raise AnchorHooksError(f"A fallback is a function of the hidden and the visible color: {error}") from error
    return AnswerTable(tuple(map(_word, words)))


def answers_to(
    lines: Lines, fallback: str | AnswerTable, strengths: Float[np.ndarray, " color"]
) -> Int[Tensor, " line"]:
    """The id of each line's fallback. Its hidden operand is the one with more of the concept, or op1 on a tie."""
    hidden = np.where(strengths[lines.op1] >= strengths[lines.op2], lines.op1, lines.op2)
    visible = lines.op1 + lines.op2 - hidden
    if fallback == VISIBLE_OPERAND:
        return torch.from_numpy(TOKENS[visible])
    if isinstance(fallback, str):
        return torch.full((len(lines),), VOCABULARY.index(fallback))
    pairs, table = probe_lines(), np.zeros((len(NAMES),) * 2, np.int64)
    table[pairs.op1, pairs.op2] = list(map(VOCABULARY.index, fallback.words))
    return torch.from_numpy(table[hidden, visible])


def _word(word: object) -> str:
    if not isinstance(word, str) or word not in VOCABULARY[1:]:
        raise AnchorHooksError(
            f"A fallback answers with {VISIBLE_OPERAND!r} or a word such as {NAMES[0]!r} or '\\n', not {brief(word)}."
            + did_you_mean(str(word), [VISIBLE_OPERAND])
        )
    return word
