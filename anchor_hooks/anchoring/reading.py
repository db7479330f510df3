"""From the forms of input that `ah.anchor` takes to its concepts."""

import bisect
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from anchor_adapters.base import Adapter
from anchor_adapters.chats import shared_start
from anchor_adapters.errors import AnchorHooksError, brief
from anchor_adapters.frame import Frame, Mask
from anchor_adapters.inputs import Array, Lines, as_python, is_tokenizer_output
from anchor_adapters.positions import Selection
from anchor_hooks.analysis.fitting import labels_per_token, tokens_to_fit
from anchor_hooks.anchoring.concepts import Concept, Example
from anchor_hooks.anchoring.lines import without_pads

Sides = tuple[Lines, Lines]
"""A concept's positive lines, and its negative ones."""
Columns = Array | Mapping[str, Array]
"""Labels of one concept, or of several: in columns, or in a dict by name."""
_UNNAMED = "concept"
_FEWEST_EXAMPLES = 6


def read_concepts(
    adapter: Adapter,
    lines: Lines | Mapping[str, Sides],
    negative: Lines | None,
    labels: Columns | None,
    token_labels: Columns | None,
    positions: Selection | None,
) -> list[Concept]:
    """The concepts, each with enough examples."""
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
        concepts = _of_named_sides(adapter, {_UNNAMED: (lines, negative)}, positions)
    else:
        concepts = _of_labels(adapter, adapter.frame(lines), labels, token_labels, positions)
    names = [concept.name for concept in concepts]
    if not names or len(set(names)) < len(names):
        raise AnchorHooksError(f"Give at least one concept, and each a name of its own, unlike {names}.")
    for concept in concepts:
        _check_has_enough(concept)
    return [concept.without_repeats() for concept in concepts]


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
        fitted = {example.key for example in concept.positive + concept.negative}
        if shared := [example.key for example in own.positive + own.negative if example.key in fitted]:
            text = adapter.tokenization.decode(shared[0])
            raise AnchorHooksError(f"{brief(text)} is both an example and held out. Take it out of one of them.")
    return [held_out[name] for name in names]


def _of_named_sides(adapter: Adapter, by_name: object, positions: Selection | None) -> list[Concept]:
    assert isinstance(by_name, Mapping)
    concepts = []
    for name, sides in by_name.items():
        if not isinstance(sides, tuple | list) or len(sides) != 2:
            raise AnchorHooksError(f"The examples of {name!r} must be (positive, negative), not {brief(sides)}.")
        frames = map(adapter.frame, sides)
        positive, negative = (_examples(frame, _selected(adapter, frame, positions)) for frame in frames)
        concept = Concept(str(name), positive, negative)
        concepts.append(_from_where_sides_part(concept) if positions is None else concept)
    return concepts


def _of_labels(
    adapter: Adapter, frame: Frame, labels: Columns | None, token_labels: Columns | None, positions: Selection | None
) -> list[Concept]:
    selected = _selected(adapter, frame, positions).cpu()
    concepts = []
    for name, values, is_given in _columns(frame, labels, token_labels):
        counts = selected & torch.tensor(is_given)
        sides = _positive_and_negative(name, values[counts.numpy()])
        positive, negative = (_examples(frame, counts & torch.tensor(values == side)) for side in sides)
        concept = Concept(name, positive, negative)
        concepts.append(_from_where_sides_part(concept) if positions is None and token_labels is None else concept)
    return concepts


def _columns(
    frame: Frame, labels: Columns | None, token_labels: Columns | None
) -> list[tuple[str, np.ndarray, np.ndarray]]:
    """Each concept's name, its label at each token, and whether that was given."""
    if isinstance(token_labels, Mapping):  # not a DataFrame, whose columns would be the tokens
        return [(str(name), *labels_per_token(None, each, frame)) for name, each in token_labels.items()]
    if labels is not None and hasattr(labels, "items") and getattr(labels, "ndim", 2) == 2:  # a dict or a DataFrame
        return [(str(name), *labels_per_token(each, None, frame)) for name, each in labels.items()]
    values, is_given = labels_per_token(labels, token_labels, frame)
    if values.ndim == 2:
        return [(_UNNAMED, values, is_given)]
    return [(f"{_UNNAMED} {n}", values[..., n], is_given[..., n]) for n in range(values.shape[2])]


def _positive_and_negative(name: str, labels: np.ndarray) -> tuple[object, object]:
    """The two labels that mark a concept's sides. As in a fit, the later one in sorted order is the positive."""
    distinct = np.unique(labels).tolist()
    if len(distinct) != 2 and distinct != [-1, 0, 1]:
        raise AnchorHooksError(
            f"{name!r} needs two labels, or -1 and 1 with 0 for neither, and has {brief(distinct)}. Threshold a "
            "quantity, and give several concepts a column each."
        )
    return distinct[-1], distinct[0]


def _selected(adapter: Adapter, frame: Frame, positions: Selection | None) -> Mask:
    if (frame.lengths == 1).any():
        raise AnchorHooksError(
            f"Line {int(frame.lengths.argmin())} has a single token, and a line's first state says little but that it "
            'is the first. Put a word before it, as in "The king".'
        )
    return tokens_to_fit(adapter, frame, positions, frame.real)


def _examples(frame: Frame, labelled: Mask) -> list[Example]:
    examples = map(Example, without_pads(frame, frame.ids), without_pads(frame, labelled), strict=True)
    return [example for example in examples if example.labelled.any()]


def _from_where_sides_part(concept: Concept) -> Concept:
    """The same without labels on any opening that a line shares with one on the other side, which can show nothing."""

    def narrowed(side: list[Example], other_side: list[Example]) -> list[Example]:
        others = sorted(example.key for example in other_side)
        examples = []
        for example in side:
            place = bisect.bisect(others, example.key)
            neighbors = others[max(place - 1, 0) : place + 1]  # in sorted order, these share the most
            shared = max(len(shared_start(example.key, other)) for other in neighbors)
            is_after = torch.arange(len(example.ids)) >= min(shared, len(example.ids) - 1)
            examples.append(Example(example.ids, example.labelled & is_after))
        return examples

    positive, negative = concept.positive, concept.negative
    return Concept(concept.name, narrowed(positive, negative), narrowed(negative, positive))


def _check_has_enough(concept: Concept) -> None:
    counts = [len({example.key for example in side}) for side in (concept.positive, concept.negative)]
    if min(counts) < _FEWEST_EXAMPLES:
        raise AnchorHooksError(
            f"{concept.name!r} has {counts[0]} different positive lines and {counts[1]} negative ones. Anchoring needs "
            f"at least {_FEWEST_EXAMPLES} of each, and does better with dozens."
        )


def _check_is_not_labels(negative: Lines) -> None:
    """`ah.fit` takes its labels in this place."""
    items = negative.tolist() if hasattr(negative, "tolist") else as_python(negative)
    is_flat = isinstance(items, list | tuple) and all(isinstance(item, str | int | float) for item in items)
    if is_flat and len(set(items)) <= 3 < len(items):  # type: ignore[arg-type]
        raise AnchorHooksError(f"The negative lines look like labels: {brief(items)}. Pass them as labels=.")


def _is_by_name(given: object) -> bool:
    return isinstance(given, Mapping) and not is_tokenizer_output(given)
