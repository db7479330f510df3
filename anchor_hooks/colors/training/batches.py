"""The training corpus, and the labelled crops of it that make each step's batch."""

import functools

import numpy as np
from jaxtyping import Float

from anchor_hooks.colors.lines import Lines, training_lines
from anchor_hooks.colors.placement import SHARPNESS
from anchor_hooks.colors.training.recipe import Concept, Recipe
from anchor_hooks.training.batch import PAD, Batch

CORPUS_LINES, TRAIN_SHARE = 100_000, 0.9
CROPS, CROP_TOKENS = 64, 64
PADDED_SHARE, MOST_PADS = 0.1, 20
LINE_TOKENS, PROMPT_TOKENS = 6, 4
LABEL_RATE = 0.08


@functools.cache
def corpus() -> Lines:
    """The lines that every run trains on, in order."""
    lines = training_lines()
    return lines[np.random.default_rng(0).integers(len(lines), size=CORPUS_LINES)]


def label_of(concept: Concept) -> str:
    """The name of a concept's label in a batch. Two concepts may share a name, but never an axis."""
    return f"axis {concept.axis}"


def label_chance(recipe: Recipe, lines: Lines) -> Float[np.ndarray, "concept line"]:
    """How likely each line is to get each concept's label, on one visit."""
    chance = LABEL_RATE * np.array([concept.strengths for concept in recipe.concepts]) ** SHARPNESS
    first, second = chance[:, lines.op1], chance[:, lines.op2]
    return first if recipe.labels == "op1" else 1 - (1 - first / 2) * (1 - second / 2)


def sample_batch(recipe: Recipe, rng: np.random.Generator) -> Batch:
    """Crops of the corpus, with the tokens that each concept's anchor pulls on. Each of their lines is a group."""
    lines = corpus()
    last_start = int(TRAIN_SHARE * CORPUS_LINES * LINE_TOKENS) - CROP_TOKENS - 1
    offsets = rng.integers(last_start + 1, size=(CROPS, 1)) + np.arange(CROP_TOKENS + 1)
    pads = rng.integers(1, MOST_PADS + 1, size=(CROPS, 1)) * (rng.random((CROPS, 1)) < PADDED_SHARE)
    tokens = np.where(np.arange(CROP_TOKENS + 1) < pads, PAD, lines.tokens.numpy().ravel()[offsets])

    numbers, role = np.divmod(offsets[:, :-1], LINE_TOKENS)
    line = numbers - numbers[:, :1]
    chance = label_chance(recipe, lines[numbers.ravel()]).reshape(-1, *numbers.shape)
    draws = np.take_along_axis(rng.random(chance.shape), line[None], axis=2)  # one draw for each line
    pulled = (draws < chance) & (role < PROMPT_TOKENS)
    return Batch(tokens[:, :-1], tokens[:, 1:], dict(zip(map(label_of, recipe.concepts), pulled, strict=True)), line)
