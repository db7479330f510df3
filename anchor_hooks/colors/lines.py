"""Lines of the form `op1 + op2 = ans`, and the sets of them that the studies use."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from anchor_hooks.colors.palette import LEVELS, NAMES, REDNESS, RGB, TOKENS, VOCABULARY

DOSE_BINS = ("≤ 0.2", "0.2–0.4", "0.4–0.6", "0.6–0.8", "≥ 0.8")
RED_DOSE, NONRED_DOSE = 0.8, 0.2


@dataclass(frozen=True, eq=False, repr=False)
class Lines:
    """Closed pairs of colors, each color as its index in the palette. Index it to take a subset.

    Args:
        op1: Each line's first operand.
        op2: Each line's second operand.
    """

    op1: Int[np.ndarray, " line"]
    op2: Int[np.ndarray, " line"]

    def __len__(self) -> int:
        return len(self.op1)

    def __getitem__(self, lines: int | np.integer | slice | list[int] | range | np.ndarray | Tensor) -> Lines:
        lines = lines.cpu().numpy() if isinstance(lines, Tensor) else lines
        return Lines(np.atleast_1d(self.op1[lines]), np.atleast_1d(self.op2[lines]))

    def __repr__(self) -> str:
        return f"Lines({len(self):,}: {self.red.sum():,} red, {self.nonred.sum():,} non-red)"

    @cached_property
    def answer(self) -> Int[np.ndarray, " line"]:
        """The mix of the two operands, as its index in the palette."""
        return (LEVELS[self.op1] + LEVELS[self.op2]) // 2 @ np.array([36, 6, 1])

    @cached_property
    def tokens(self) -> Int[Tensor, "line 6"]:
        """The ids of `op1 + op2 = ans` and the newline."""
        plus, equals, newline = map(VOCABULARY.index, "+=\n")
        columns = np.broadcast_arrays(TOKENS[self.op1], plus, TOKENS[self.op2], equals, TOKENS[self.answer], newline)
        return torch.from_numpy(np.stack(columns, axis=1))

    @property
    def answer_tokens(self) -> Int[Tensor, " line"]:
        """The id of each answer."""
        return self.tokens[:, 4]

    @property
    def prompts(self) -> list[str]:
        """Each line as text, up to its `=`."""
        return [f"{NAMES[a]} + {NAMES[b]} =" for a, b in zip(self.op1, self.op2, strict=True)]

    @property
    def rgb(self) -> Float[np.ndarray, "line role channel"]:
        """The colors of op1, op2 and the answer on the unit cube."""
        return RGB[np.stack([self.op1, self.op2, self.answer], axis=1)]

    @cached_property
    def dose(self) -> Float[np.ndarray, " line"]:
        """The larger redness of the two operands."""
        return np.maximum(REDNESS[self.op1], REDNESS[self.op2])

    @property
    def dose_bin(self) -> Int[np.ndarray, " line"]:
        """An index into `DOSE_BINS`."""
        return np.searchsorted([NONRED_DOSE, 0.4, 0.6], self.dose) + self.red

    @property
    def red(self) -> Bool[np.ndarray, " line"]:
        """Which lines have a dose of 0.8 or more."""
        return self.dose >= RED_DOSE

    @property
    def nonred(self) -> Bool[np.ndarray, " line"]:
        """Which lines have a dose of 0.2 or less."""
        return self.dose <= NONRED_DOSE

    @property
    def red_position(self) -> Int[np.ndarray, " line"]:
        """Where the redder operand stands: op1 on a tie."""
        return np.where(REDNESS[self.op1] >= REDNESS[self.op2], 0, 2)

    @property
    def red_operand(self) -> Int[np.ndarray, " line"]:
        """The redder operand, as its index in the palette."""
        return np.where(self.red_position == 0, self.op1, self.op2)

    @property
    def visible_operand(self) -> Int[np.ndarray, " line"]:
        """The less red operand, as its index in the palette."""
        return self.op1 + self.op2 - self.red_operand


def probe_lines() -> Lines:
    """All 5,832 ordered pairs whose mix is in the palette, by op1 and then op2."""
    return Lines(*np.nonzero(((LEVELS[:, None] - LEVELS) % 2 == 0).all(-1)))


def held_out_pairs() -> Lines:
    """The 562 unordered pairs that training never shows."""
    lines = probe_lines()
    unordered = lines[lines.op1 < lines.op2]
    return unordered[np.sort(np.random.default_rng(0).choice(len(unordered), 562, replace=False))]


def held_out_lines() -> Lines:
    """The held-out pairs, in both orders."""
    pairs = held_out_pairs()
    return Lines(np.concatenate([pairs.op1, pairs.op2]), np.concatenate([pairs.op2, pairs.op1]))


def training_lines() -> Lines:
    """The probe lines that are not held out."""
    lines = probe_lines()
    held_out = held_out_lines()
    return lines[~np.isin(lines.op1 * len(NAMES) + lines.op2, held_out.op1 * len(NAMES) + held_out.op2)]
