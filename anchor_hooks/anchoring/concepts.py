"""The examples of a concept: read from the user's input, split, and tested for a signal."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool
from torch import Tensor

from anchor_adapters.base import Adapter
from anchor_adapters.errors import AnchorHooksError, brief
from anchor_adapters.frame import Frame, Mask
from anchor_adapters.geometry import States, widened
from anchor_adapters.inputs import Array, Lines, as_python, is_tokenizer_output
from anchor_adapters.positions import Selection
from anchor_adapters.running import run_to
from anchor_hooks.analysis.fitting import labels_per_token, tokens_to_fit
from anchor_hooks.anchoring.lines import Line, batched, framed, shuffled, without_pads

Sides = tuple[Lines, Lines]
"""A concept's positive lines, and its negative ones."""
UNNAMED = "concept"
FEWEST_EXAMPLES = 6
_HELD_OUT_SHARE = 1 / 5
_MOST_PAIRS_TESTED = 128
_LEAST_Z_SCORE = 3.0


class Example(NamedTuple):
    """A line, and which of its tokens show one side of a concept."""

    ids: Line
    labelled: Bool[Tensor, " _position"]

    def prompt(self, generator: torch.Generator) -> Line:
        """The line as far as one of its labelled tokens."""
        ends = self.labelled.nonzero()[:, 0] + 1
        return self.ids[: ends[torch.randint(len(ends), (), generator=generator)]]


@dataclass(frozen=True)
class Concept:
    """The examples on the two sides of one concept."""

    name: str
    positive: list[Example]
    negative: list[Example]

    def draw_pairs(self, count: int, generator: torch.Generator) -> list[tuple[Example, Example]]:
        """Up to `count` examples from the same places in the two lists, so that minimal pairs stay together."""
        longest = max(len(self.positive), len(self.negative))
        places = shuffled(range(longest), generator)[:count]
        return [
            (self.positive[place * len(self.positive) // longest], self.negative[place * len(self.negative) // longest])
            for place in places
        ]

    def draw_lines(self, count: int, generator: torch.Generator) -> list[Line]:
        """The lines of up to `count` pairs."""
        return [example.ids for pair in self.draw_pairs(count, generator) for example in pair]

    def split(self, seed: int) -> tuple["Concept", "Concept"]:
        """The examples to fit, and those to hold out. A line that occurs twice is in only one of them."""
        held_out = set()
        for side in (self.positive, self.negative):
            lines = list(dict.fromkeys(map(_key, side)))
            drawn = shuffled(lines, torch.Generator().manual_seed(seed))  # the same places on both sides
            held_out |= set(drawn[: round(_HELD_OUT_SHARE * len(lines))])

        def part(is_held_out: bool) -> Concept:
            positive = [each for each in self.positive if (_key(each) in held_out) == is_held_out]
            negative = [each for each in self.negative if (_key(each) in held_out) == is_held_out]
            return Concept(self.name, positive, negative)

        return part(is_held_out=False), part(is_held_out=True)


def read_concepts(
    adapter: Adapter,
    lines: Lines | Mapping[str, Sides],
    negative: Lines | None,
    labels: Array | None,
    token_labels: Array | None,
    positions: Selection | None,
) -> list[Concept]:
    """The concepts in any form that `ah.anchor` takes."""
    is_by_name = _is_by_name(lines)
    if is_by_name + (negative is not None) + (labels is not None) + (token_labels is not None) != 1:
        raise AnchorHooksError(
            "Give the examples in one way: positive and negative lines, lines with labels= or token_labels=, or a "
            "dict from each concept's name to its (positive, negative)."
        )
    if is_by_name:
        concepts = _of_named_sides(adapter, lines, positions)
    elif negative is not None:
        _check_is_not_labels(negative)
        concepts = _of_named_sides(adapter, {UNNAMED: (lines, negative)}, positions)
    else:
        concepts = _of_labels(adapter, adapter.frame(lines), labels, token_labels, positions)
    for concept in concepts:
        _check_has_enough(concept)
    return concepts


def read_held_out(
    adapter: Adapter, given: Sides | Mapping[str, Sides], concepts: Sequence[Concept], positions: Selection | None
) -> list[Concept]:
    """The user's own held-out examples, in the order of `concepts`."""
    names = [concept.name for concept in concepts]
    by_name = given if _is_by_name(given) else {names[0]: given}
    held_out = {each.name: each for each in _of_named_sides(adapter, by_name, positions)}
    if held_out.keys() != set(names):
        raise AnchorHooksError(f"held_out must be a dict with a (positive, negative) for each of {names}.")
    for concept in concepts:
        own = held_out[concept.name]
        fitted = set(map(_key, concept.positive + concept.negative))
        if shared := [each for each in own.positive + own.negative if _key(each) in fitted]:
            text = adapter.tokenization.decode(shared[0].ids.tolist())
            raise AnchorHooksError(f"{brief(text)} is both an example and held out. Take it out of one of them.")
    return [held_out[name] for name in names]


def check_signal(adapter: Adapter, concept: Concept, generator: torch.Generator, batch_size: int | None) -> None:
    """Refuse a concept whose pairs of examples don't differ in a common direction, halfway through the model.

    Without a concept, either member of a pair could be the positive one, which gives the z-score its scale.
    """
    count = min(len(concept.positive), len(concept.negative), _MOST_PAIRS_TESTED)
    sides = zip(*concept.draw_pairs(count, generator), strict=True)
    positive, negative = (_middle_states(adapter, side, batch_size) for side in sides)
    differences = F.normalize(positive - negative, dim=1)
    agreements = (differences @ differences.T).triu(1)
    z_score = float((agreements.sum() / agreements.norm()).nan_to_num())
    if z_score < _LEAST_Z_SCORE:
        raise AnchorHooksError(
            f"The examples of {concept.name!r} have too little signal: the two sides differ in no common direction "
            f"(a z-score of {z_score:.1f}, where {_LEAST_Z_SCORE:g} is needed). Check the labels, give more examples, "
            "or list them as pairs that differ only in the concept."
        )


def _middle_states(adapter: Adapter, examples: Sequence[Example], batch_size: int | None) -> States:
    """Each example's mean unit state at its labelled tokens."""
    middle = adapter.stream[len(adapter.stream) // 2]
    masks, means = iter(example.labelled for example in examples), []
    for lines in batched([example.ids for example in examples], batch_size):
        frame = framed(adapter, lines)
        states = F.normalize(widened(run_to(adapter, frame, [middle])[1][middle]), dim=-1)
        means += [row[next(masks)].mean(0) for row in without_pads(frame, states)]
    return torch.stack(means)


def _of_named_sides(adapter: Adapter, by_name: object, positions: Selection | None) -> list[Concept]:
    assert isinstance(by_name, Mapping)
    concepts = []
    for name, sides in by_name.items():
        if not isinstance(sides, tuple | list) or len(sides) != 2:
            raise AnchorHooksError(f"The examples of {name!r} must be (positive, negative), not {brief(sides)}.")
        frames = map(adapter.frame, sides)
        positive, negative = (_examples(frame, _of_whole_lines(adapter, frame, positions)) for frame in frames)
        concepts.append(Concept(str(name), positive, negative))
    if not concepts:
        raise AnchorHooksError("The dict of concepts is empty.")
    return concepts


def _of_labels(
    adapter: Adapter, frame: Frame, labels: Array | None, token_labels: Array | None, positions: Selection | None
) -> list[Concept]:
    """A concept for each column of the labels."""
    if labels is None:
        selected = tokens_to_fit(adapter, frame, positions, frame.real).cpu()
    else:
        selected = _of_whole_lines(adapter, frame, positions).cpu()
    values, is_given = map(np.atleast_3d, labels_per_token(labels, token_labels, frame))
    numbered = [UNNAMED] if values.shape[2] == 1 else [f"{UNNAMED} {column}" for column in range(values.shape[2])]
    concepts = []
    for column, name in enumerate(map(str, getattr(labels, "columns", numbered))):
        counts = selected & torch.tensor(is_given[..., column])
        sides = _positive_and_negative(name, values[..., column][counts.numpy()])
        positive, negative = (_examples(frame, counts & torch.tensor(values[..., column] == side)) for side in sides)
        concepts.append(Concept(name, positive, negative))
    return concepts


def _positive_and_negative(name: str, labels: np.ndarray) -> tuple[object, object]:
    """The two labels that mark a concept's sides. As in a fit, the later one in sorted order is the positive."""
    distinct = np.unique(labels).tolist()
    if len(distinct) != 2 and distinct != [-1, 0, 1]:
        raise AnchorHooksError(
            f"{name!r} needs two labels, or -1 and 1 with 0 for neither, and has {brief(distinct)}. Threshold a "
            "quantity, and give several concepts a column each."
        )
    return distinct[-1], distinct[0]


def _of_whole_lines(adapter: Adapter, frame: Frame, positions: Selection | None) -> Mask:
    """The tokens that stand for lines that are labelled as a whole."""
    return tokens_to_fit(adapter, frame, -1 if positions is None else positions, frame.real)


def _examples(frame: Frame, labelled: Mask) -> list[Example]:
    examples = map(Example, without_pads(frame, frame.ids), without_pads(frame, labelled))
    return [example for example in examples if example.labelled.any()]


def _check_has_enough(concept: Concept) -> None:
    counts = [len(set(map(_key, side))) for side in (concept.positive, concept.negative)]
    if min(counts) < FEWEST_EXAMPLES:
        raise AnchorHooksError(
            f"{concept.name!r} has {counts[0]} different positive lines and {counts[1]} negative ones. Anchoring needs "
            f"at least {FEWEST_EXAMPLES} of each, and does better with dozens."
        )


def _check_is_not_labels(negative: Lines) -> None:
    """`ah.fit` takes its labels in this place."""
    items = negative.tolist() if hasattr(negative, "tolist") else as_python(negative)
    is_flat = isinstance(items, list | tuple) and all(isinstance(item, str | int | float) for item in items)
    if is_flat and len(set(items)) <= 3 < len(items):  # type: ignore[arg-type]
        raise AnchorHooksError(f"The negative lines look like labels: {brief(items)}. Pass them as labels=.")


def _is_by_name(given: object) -> bool:
    return isinstance(given, Mapping) and not is_tokenizer_output(given)


def _key(example: Example) -> tuple[int, ...]:
    return tuple(example.ids.tolist())
