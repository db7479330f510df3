"""Training through the edit, so that a model without a concept gives an answer that was chosen for it."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from anchor_adapters.trace import Trace
from anchor_hooks.colors.lines import training_lines
from anchor_hooks.colors.training.answers import AnswerTable, answers_to
from anchor_hooks.colors.training.batches import label_chance
from anchor_hooks.colors.training.recipe import Recipe
from anchor_hooks.edits.operators import Project
from anchor_hooks.subspaces.subspace import Subspace
from anchor_hooks.training.terms import Step

LABELLED_LINES, OTHER_LINES = 8, 24
WEIGHTS = {"fallback": 0.2, "clean": 0.2, "keep": 1.0, "write": 1.0, "overshoot": 0.05}
UNTOUCHED_BELOW = 0.3
"""A line is free of the concept if both its operands' embeddings are aligned less than this."""
SHARE_OF_THE_BOUND = 0.6
_OPERANDS = [0, 2]
_NEGLIGIBLE = 1e-3


@dataclass(frozen=True)
class FallbackLoss:
    """With the `axis` projected out, labelled lines should give the fallback, and lines without the concept stay right.

    Attributes:
        axis: The concept's.
        tokens: The lines that training may see.
        chance: Each one's share of the labels.
        answers: The fallback for each.
    """

    axis: Subspace
    tokens: Int[Tensor, "line 6"]
    chance: Float[np.ndarray, " line"]
    answers: Int[Tensor, " line"]

    @staticmethod
    def of(recipe: Recipe, number: int) -> FallbackLoss:
        """For the recipe's concept of this `number`."""
        concept, lines = recipe.concepts[number], training_lines()
        chance = label_chance(recipe, lines)[number]
        axis = Subspace.axis(concept.axis, recipe.architecture.n_embd)
        assert isinstance(recipe.fallback, str | AnswerTable)
        answers = answers_to(lines, recipe.fallback, np.array(concept.strengths))
        return FallbackLoss(axis, lines.tokens, chance / chance.sum(), answers)

    def __call__(self, step: Step) -> Tensor:
        labelled = torch.from_numpy(step.rng.choice(len(self.tokens), LABELLED_LINES, p=self.chance))
        at_random = torch.from_numpy(step.rng.integers(len(self.tokens), size=OTHER_LINES))
        tokens = self.tokens[torch.cat([labelled, at_random])]
        edited = step.run(tokens, Project(self.axis))
        logits, others = edited.logits(), slice(LABELLED_LINES, None)
        right = tokens[:, 4].to(logits.device)

        # Most lines with the concept carry no label. To keep those right too would teach the model to do without it.
        is_free = self.axis.alignment(edited.states(0, arriving=True)[others, _OPERANDS]).amax(1) < UNTOUCHED_BELOW
        written, clean = (self._alignments(trace)[others].square() for trace in (edited, edited.clean))
        largest, bound = ((each * is_free[:, None, None]).amax(0) + _NEGLIGIBLE**2 for each in (written, clean))
        losses = {
            "fallback": F.cross_entropy(logits[:LABELLED_LINES], self.answers[labelled].to(logits.device)),
            # Otherwise the fallback leaks into the unedited model.
            "clean": F.cross_entropy(edited.clean.logits()[:LABELLED_LINES], right[:LABELLED_LINES]),
            "keep": _mean(F.cross_entropy(logits[others], right[others], reduction="none"), is_free),
            # What the blocks put back on the axis is what the edit has to write.
            "write": _mean(written.mean((1, 2)), is_free),
            # The write bound holds for each site and nearly every line, and at the newline it is tiny.
            "overshoot": (largest / (SHARE_OF_THE_BOUND**2 * bound)).log().relu().mean(),
        }
        return torch.stack([WEIGHTS[name] * loss for name, loss in losses.items()]).sum()

    def _alignments(self, trace: Trace) -> Float[Tensor, "line position slice"]:
        """Of the states that each block hands on."""
        return torch.stack([self.axis.alignment(trace.states(k, arriving=True)) for k in trace.depths()[1:]], dim=2)


def _mean(values: Float[Tensor, " line"], counted: Bool[Tensor, " line"]) -> Tensor:
    return values[counted].sum() / counted.sum().clamp_min(1)
