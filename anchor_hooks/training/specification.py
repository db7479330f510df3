"""What to train: a task, a model, and the terms of its loss."""

import hashlib
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, asdict, dataclass, replace
from typing import Any, Self

import numpy as np

from anchor_adapters.errors import AnchorHooksError, brief, real_number, whole_number
from anchor_adapters.inputs import as_numpy
from anchor_adapters.io.container import Document
from anchor_adapters.ngpt.architecture import Architecture
from anchor_adapters.ngpt.model import NGPT
from anchor_adapters.ngpt.tokenizer import Tokenizer
from anchor_hooks.edits.losses import StreamLoss
from anchor_hooks.training import schedules
from anchor_hooks.training.batch import Batch
from anchor_hooks.training.schedules import Schedule
from anchor_hooks.training.terms import Term

MAX_EPOCHS = 10_000
MAX_STEPS_PER_EPOCH = 1_000_000
STEPS_PER_EPOCH = 33


@dataclass(frozen=True)
class Training:
    """What `ah.train` trains. The loss is the task's next-token cross-entropy, plus the `terms`.

    An untied readout starts as a copy of the embedding. A saved run knows its task and terms by what they give in its
    first steps, so code that differs only later needs a new name.

    Args:
        name: Runs are saved as `<name>-s<seed>.safetensors`.
        task: A function from a NumPy random generator to an `ah.Batch`. Batches of one shape run compiled.
        vocabulary: The words in the order of their ids, which is `sorted({"", *words})`. The empty one is the pad.
        terms: What else to minimize.
        architecture: The model's sizes. By default, the studies' with this vocabulary.
        epochs: How long to train. After each epoch the run is measured and saved.
        steps_per_epoch: How many batches make an epoch.
        learning_rate: The peak of `ah.schedules.learning_rate`, or a schedule of your own.
        measure: A function from the model to a dict of numbers, for the history.
    """

    name: str
    task: Callable[[np.random.Generator], Batch]
    vocabulary: Sequence[str]
    terms: Sequence[Term] = ()
    _: KW_ONLY
    architecture: Architecture | None = None
    epochs: int = 100
    steps_per_epoch: int = STEPS_PER_EPOCH
    learning_rate: float | Schedule = 1e-2
    measure: Callable[[NGPT], Mapping[str, float]] | None = None

    def __post_init__(self) -> None:
        check_name(self.name)
        if not callable(self.task) or not (self.measure is None or callable(self.measure)):
            raise AnchorHooksError("task must be a function of a random generator, and measure one of the model.")
        vocabulary = Tokenizer(self.vocabulary).vocabulary
        if tuple(self.vocabulary) != vocabulary:
            raise AnchorHooksError(
                'Ids follow the sorted words, after the pad. Give sorted({"", *words}) as vocabulary.'
            )
        if not isinstance(self.terms, list | tuple) or not all(isinstance(term, Term) for term in self.terms):
            raise AnchorHooksError(f"terms must be a list of ah.Term(name, loss, weight), not {brief(self.terms)}.")
        if not isinstance(self.architecture, Architecture | None):
            raise AnchorHooksError(f"architecture must be an ah.Architecture, not {brief(self.architecture)}.")
        vars(self).update(
            vocabulary=vocabulary,
            terms=tuple(self.terms),
            epochs=whole_number("epochs", self.epochs, 1, MAX_EPOCHS),
            steps_per_epoch=whole_number("steps_per_epoch", self.steps_per_epoch, 1, MAX_STEPS_PER_EPOCH),
        )
        if len(set(self.loss_names)) < len(self.loss_names):
            raise AnchorHooksError(f"Each term needs a name of its own, other than 'task'. They are {self.loss_names}.")
        self.learning_rate_at(0)

    def replace(self, **changes: Any) -> Self:
        """A copy with some settings changed.

        Args:
            **changes: The new values, by name.
        """
        return replace(self, **changes)

    @property
    def steps(self) -> int:
        """How many optimizer steps a run takes."""
        return self.epochs * self.steps_per_epoch

    @property
    def loss_names(self) -> list[str]:
        """The task's loss, and then each term."""
        return ["task", *(term.name for term in self.terms)]

    def untrained(self, seed: int) -> NGPT:
        """The model that a run starts from.

        Args:
            seed: The run's seed.
        """
        model = NGPT.untrained(self.architecture or Architecture(len(self.vocabulary)), self.vocabulary, seed)
        model.cfg.model_name = f"{self.name}-s{seed}"
        return model

    def learning_rate_at(self, step: int) -> float:
        """The learning rate.

        Args:
            step: The optimizer step, from 0.
        """
        given = self.learning_rate
        schedule = given if callable(given) else schedules.learning_rate(real_number("learning_rate", given, 1e-12))
        return real_number("learning_rate", schedule(step / self.steps), 0)

    def weights_at(self, step: int) -> list[float]:
        """The weight of the task's loss, and of each term.

        Args:
            step: The optimizer step, from 0.
        """
        return [1.0, *(term.weight_at(step / self.steps) for term in self.terms)]

    def record(self, model: NGPT, losses: Mapping[str, float]) -> Document:
        """What the history keeps of an epoch.

        Args:
            model: The model at the epoch's end.
            losses: The mean of each of `loss_names`.
        """
        record = {f"{name}_loss": value for name, value in losses.items()}
        measured = self.measure(model) if self.measure else {}
        if not isinstance(measured, Mapping) or not all(isinstance(name, str) for name in measured):
            raise AnchorHooksError(f"measure must return a dict of numbers by name, not {brief(measured)}.")
        if taken := measured.keys() & {*record, "epoch"}:
            raise AnchorHooksError(f"measure gives {min(taken)!r}, which the history has already. Rename it.")
        return record | {name: real_number(name, as_numpy(name, value).tolist()) for name, value in measured.items()}

    def describe(self, fingerprint: Callable[[], Document]) -> Document:
        """What tells this from another training of its name, as stored in a run's provenance.

        Args:
            fingerprint: Gives what the task and the terms do at a run's start, as their code can't be stored.
        """
        some_steps = range(0, self.steps, max(self.steps // 100, 1))
        scheduled = [[self.learning_rate_at(step), *self.weights_at(step)] for step in some_steps]
        return {
            "name": self.name,
            "architecture": asdict(self.untrained(0).architecture),
            "vocabulary": digest(self.vocabulary),
            "terms": [[term.name, term.concept, _named(term.loss)] for term in self.terms],
            "epochs": self.epochs,
            "steps_per_epoch": self.steps_per_epoch,
            "schedules": digest([[f"{value:.6g}" for value in values] for values in scheduled]),
        } | fingerprint()

    def authors_settings(self) -> Document:
        """What the authors' loader expects in an .eqx header. It takes only the color task."""
        return {}


def check_name(name: object) -> None:
    """Refuse a name that can't start a file's."""
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.+=-]{0,99}", name):
        raise AnchorHooksError(f"The name {brief(name)} must suit a file: letters, digits and . + = - _")


def digest(value: object) -> str:
    """A short stand-in for plain data."""
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def _named(loss: object) -> str:
    return repr(loss) if isinstance(loss, StreamLoss) else "a function"
