"""A recipe, as a task and loss terms for the trainer."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from anchor_adapters.io.container import Document
from anchor_adapters.ngpt.model import NGPT
from anchor_hooks.colors.palette import VOCABULARY
from anchor_hooks.colors.placement import margin, op1_states
from anchor_hooks.colors.training.batches import CROPS, PADDED_SHARE, TRAIN_SHARE, label_of, sample_batch
from anchor_hooks.colors.training.fallback import FallbackLoss
from anchor_hooks.colors.training.recipe import Recipe
from anchor_hooks.edits.losses import Anchor, AntiSubspace
from anchor_hooks.subspaces.subspace import Subspace
from anchor_hooks.training import schedules
from anchor_hooks.training.specification import Training
from anchor_hooks.training.terms import Term


def color_training(recipe: Recipe) -> Training:
    """An anchor and any fallback for each of the recipe's concepts, and one anti-subspace term for all their axes."""
    width = recipe.architecture.n_embd
    axes = {label_of(concept): Subspace.axis(concept.axis, width) for concept in recipe.concepts}
    pull = schedules.anchor(recipe.anchor_weight)
    terms = [
        Term(f"anchor {label}", Anchor(axis, recipe.temperature), pull, concept=label) for label, axis in axes.items()
    ]

    span = Subspace.axis([concept.axis for concept in recipe.concepts], width)
    if len(axes) == 1:  # the same object, so that both terms read one alignment
        (span,) = axes.values()
    push = schedules.anti_subspace(recipe.anchor_weight * recipe.anti_subspace_ratio)
    terms.append(Term("anti_subspace", AntiSubspace(span), push))
    if recipe.fallback is not None:
        terms += [Term(f"fallback {label}", FallbackLoss.of(recipe, n), pull) for n, label in enumerate(axes)]
    return _ColorTraining(
        recipe.name,
        partial(sample_batch, recipe),
        VOCABULARY,
        terms,
        architecture=recipe.architecture,
        epochs=recipe.epochs,
        learning_rate=recipe.learning_rate,
        recipe=recipe,
    )


@dataclass(frozen=True, kw_only=True)
class _ColorTraining(Training):
    """Its recipe says all about it, and its history is by concept."""

    recipe: Recipe

    def describe(self, fingerprint: Callable[[], Document]) -> Document:
        return self.recipe.describe()

    def record(self, model: NGPT, losses: Mapping[str, float]) -> Document:
        concepts = self.recipe.concepts
        states = op1_states(model).mean(0)
        record: Document = {}
        for name, value in losses.items():
            kind, _, label = name.partition(" ")
            record[f"{kind}_loss"] = [*record.get(f"{kind}_loss", []), value] if label else value
        return record | {
            "margin": [margin(states[:, concept.axis], np.array(concept.strengths)) for concept in concepts],
            "mean_alignment": [states[:, concept.axis].mean() for concept in concepts],
        }

    def authors_settings(self) -> Document:
        return {
            "data": {
                "batch_size": CROPS,
                "oversample": 16.0,
                "train_split": TRAIN_SHARE,
                "padding_chance": PADDED_SHARE,
            },
            "optimizer": {"weight_decay": 0.0, "learning_rate": self.learning_rate, "betas": [0.9, 0.95]},
            "scheduler": {"epochs": self.epochs, "warmup_epochs": self.epochs / 10, "min_lr_factor": 0.01},
            "metrics": None,
        }
