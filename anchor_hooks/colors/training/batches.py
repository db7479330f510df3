"""The training corpus, and the labelled crops of it that make each step's batch."""

import functools
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from anchor_hooks.colors.lines import Lines, training_lines
from anchor_hooks.colors.placement import SHARPNESS
from anchor_hooks.colors.training.recipe import Recipe

CORPUS_LINES, TRAIN_SHARE = 100_000, 0.9
CROPS, CROP_TOKENS = 64, 64
PADDED_SHARE, MOST_PADS = 0.1, 20
LINE_TOKENS, PROMPT_TOKENS = 6, 4
LABEL_RATE = 0.08
PAD = 0


class Batch(NamedTuple):
    """Crops of the corpus, with the tokens that each concept's anchor pulls on."""

    inputs: Int[Tensor, "crop column"]
    targets: Int[Tensor, "crop column"]
    line: Int[Tensor, "crop column"]
    """Which of its crop's lines each token is in."""
    pulled: Bool[Tensor, "crop concept column"]


@functools.cache
def corpus() -> Lines:
    """The lines that every run trains on, in order."""
    lines = training_lines()
    return lines[np.random.default_rng(0).integers(len(lines), size=CORPUS_LINES)]


def sample_batch(recipe: Recipe, seed: int, step: int) -> Batch:
    """A function of its arguments alone, so a resumed run sees what an unbroken one would."""
    rng = np.random.default_rng([seed, step])
    lines = corpus()
    last_start = int(TRAIN_SHARE * CORPUS_LINES * LINE_TOKENS) - CROP_TOKENS - 1
    offsets = rng.integers(last_start + 1, size=(CROPS, 1)) + np.arange(CROP_TOKENS + 1)
    pads = rng.integers(1, MOST_PADS + 1, size=(CROPS, 1)) * (rng.random((CROPS, 1)) < PADDED_SHARE)
    tokens = np.where(np.arange(CROP_TOKENS + 1) < pads, PAD, lines.tokens.numpy().ravel()[offsets])

    numbers, role = np.divmod(offsets[:, :-1], LINE_TOKENS)
    line = numbers - numbers[:, :1]
    chance = LABEL_RATE * np.array([concept.strengths for concept in recipe.concepts]) ** SHARPNESS
    first, second = chance[:, lines.op1[numbers]], chance[:, lines.op2[numbers]]
    chance = first if recipe.labels == "op1" else 1 - (1 - first / 2) * (1 - second / 2)
    draws = np.take_along_axis(rng.random(chance.shape), line[None], axis=2)  # one draw for each line
    pulled = (draws < chance) & (role < PROMPT_TOKENS) & (tokens[:, :-1] != PAD)
    arrays = tokens[:, :-1], tokens[:, 1:], line, pulled.swapaxes(0, 1)
    return Batch(*(torch.from_numpy(np.ascontiguousarray(array)) for array in arrays))
