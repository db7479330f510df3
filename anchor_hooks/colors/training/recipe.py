"""What to train: concepts, loss weights and their schedules."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

from anchor_adapters.errors import AnchorHooksError, brief, did_you_mean, real_number, whole_number
from anchor_adapters.io.container import Document
from anchor_adapters.ngpt.architecture import Architecture
from anchor_hooks.colors.palette import NAMES, RGB, redness
from anchor_hooks.colors.training.answers import VISIBLE_OPERAND, Fallback, parsed_fallback
from anchor_hooks.training.specification import MAX_EPOCHS, check_name


@dataclass(frozen=True, init=False, repr=False)
class Concept:
    """A property of colors, and the axis to anchor it on.

    Only the function's values are kept, so a recipe can be compared, stored and sent to a cluster.

    Args:
        function: From a color's `(r, g, b)` on the unit cube to 0..1.
        axis: Which coordinate of the residual stream it goes on.
        name: By default, the function's.
    """

    name: str
    axis: int
    strengths: tuple[float, ...]

    def __init__(self, function: Callable[[float, float, float], float], axis: int = 0, name: str = "") -> None:
        name = name or getattr(function, "__name__", "concept")
        try:
            values = [round(float(function(*color)), 12) for color in RGB.tolist()]
        except TypeError as error:
            raise AnchorHooksError(f"A concept is a function of (r, g, b) that returns a number: {error}") from error
        strengths = [real_number(f"{name} of {color}", v, 0, 1) for color, v in zip(NAMES, values, strict=True)]
        if not any(strengths):
            raise AnchorHooksError(f"{name} is 0 for every color, so no line would ever be labelled.")
        vars(self).update(name=name, axis=whole_number("axis", axis, 0), strengths=tuple(strengths))

    def __repr__(self) -> str:
        return f"Concept({self.name}, axis={self.axis})"


@dataclass(frozen=True)
class Recipe:
    """What to train. The defaults are the published recipe, `either-t100`.

    Args:
        name: Runs are saved as `<name>-s<seed>.safetensors`.
        concepts: What to anchor, each on an axis of its own.
        anchor_weight: The anchor term's peak weight. At 0 the model is un-anchored.
        anti_subspace_ratio: The anti-subspace term's weight, relative to the published schedule for this
            `anchor_weight`.
        labels: Which operand can earn a line its label: "either", or only "op1".
        temperature: The pooled anchor's τ, or None for the flat anchor.
        tied: Whether the embedding and the unembedding share their weights.
        epochs: How long to train. The schedules scale with this.
        learning_rate: The peak learning rate.
        fallback: What a line should be answered with once its concept is removed: "visible operand", a word, or a
            function from the names of the hidden and the visible operand to a word. Untie the readout with it.
    """

    name: str = "custom"
    concepts: tuple[Concept, ...] = (Concept(redness),)
    anchor_weight: float = 0.1
    anti_subspace_ratio: float = 1.0
    labels: Literal["either", "op1"] = "either"
    temperature: float | None = 0.1
    tied: bool = True
    epochs: int = 100
    learning_rate: float = 1e-2
    fallback: Fallback | None = None

    def __post_init__(self) -> None:
        check_name(self.name)
        concepts = self.concepts if isinstance(self.concepts, list | tuple) else [self.concepts]
        if not concepts or not all(isinstance(concept, Concept) for concept in concepts):
            raise AnchorHooksError(f"concepts must be one or more ah.Concept(function, axis), not {brief(concepts)}.")
        axes = [whole_number("axis", concept.axis, 0, Architecture().n_embd - 1) for concept in concepts]
        if len(set(axes)) < len(axes):
            raise AnchorHooksError(f"Each concept needs an axis of its own, but the axes are {axes}.")
        if self.labels not in ("either", "op1"):
            raise AnchorHooksError(f"labels must be 'either' or 'op1', not {brief(self.labels)}.")
        vars(self).update(
            concepts=tuple(concepts),
            anchor_weight=real_number("anchor_weight", self.anchor_weight, 0),
            anti_subspace_ratio=real_number("anti_subspace_ratio", self.anti_subspace_ratio, 0),
            temperature=None if self.temperature is None else real_number("temperature", self.temperature, 1e-6),
            tied=self.architecture.tie_embeddings,
            epochs=whole_number("epochs", self.epochs, 1, MAX_EPOCHS),
            learning_rate=real_number("learning_rate", self.learning_rate, 1e-12),
            fallback=parsed_fallback(self.fallback),
        )
        if self.fallback is not None and not self.anchor_weight:
            raise AnchorHooksError("A fallback is trained through the concept's axis, so it needs an anchor_weight.")

    @staticmethod
    def published(condition: str) -> Recipe:
        """The recipe of a published condition.

        Args:
            condition: "lam0", "lam0.1", "end90-hold30" or "either-t100"; or "fallback", which is our own extension.
        """
        if condition not in _PUBLISHED:
            raise AnchorHooksError(
                f"There is no condition {brief(condition)}. The published ones are {', '.join(_PUBLISHED)}."
                + did_you_mean(str(condition), _PUBLISHED)
            )
        return _PUBLISHED[condition]

    def replace(self, **changes: Any) -> Recipe:
        """A copy with some settings changed.

        Args:
            **changes: The new values, by name.
        """
        return replace(self, **changes)

    def describe(self) -> Document:
        """As stored in a run's provenance."""
        concepts = [asdict(concept) | {"strengths": list(concept.strengths)} for concept in self.concepts]
        described = vars(self) | {"concepts": concepts}
        fallback = described.pop("fallback")
        return described if fallback is None else described | {"fallback": str(fallback)}

    @property
    def architecture(self) -> Architecture:
        """The shape of the model that this trains."""
        return Architecture(tie_embeddings=self.tied)


_PUBLISHED = {
    recipe.name: recipe
    for recipe in (
        Recipe("lam0", anchor_weight=0.0),
        Recipe("lam0.1", labels="op1", temperature=None, anti_subspace_ratio=0.0),
        Recipe("end90-hold30", labels="op1", temperature=None),
        Recipe("either-t100"),
        Recipe("fallback", tied=False, fallback=VISIBLE_OPERAND),
    )
}
