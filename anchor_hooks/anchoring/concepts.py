"""A concept's examples: drawing from them, holding some out, and testing that they show anything."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Bool
from torch import Tensor

from anchor_adapters.base import Adapter
from anchor_adapters.errors import AnchorHooksError
from anchor_adapters.geometry import States, widened
from anchor_adapters.running import run_to
from anchor_hooks.anchoring.lines import Line, batched, framed, shuffled, without_pads

_HELD_OUT_SHARE = 1 / 5
_MOST_PAIRS_TESTED = 128
_LEAST_Z_SCORE = 3.0


class Example(NamedTuple):
    """A line, and which of its tokens show one side of a concept."""

    ids: Line
    labelled: Bool[Tensor, " _position"]

    @property
    def key(self) -> tuple[int, ...]:
        """What equal lines have in common."""
        return tuple(self.ids.tolist())

    def prompt(self, most_tokens: int, generator: torch.Generator) -> Line:
        """The line as far as one of its labelled tokens."""
        ends = self.labelled.nonzero()[:, 0] + 1
        end = ends[torch.randint(len(ends), (), generator=generator)]
        return self.ids[:end][-most_tokens:]


@dataclass(frozen=True)
class Concept:
    """The examples on the two sides of one concept. Those at the same index count as a pair, minimal or not."""

    name: str
    positive: list[Example]
    negative: list[Example]

    def without_repeats(self) -> Concept:
        """Each pair once, or each line if the sides differ in length. Repeats would pass for evidence."""
        if len(self.positive) == len(self.negative):
            pairs = {(pair[0].key, pair[1].key): pair for pair in self._pairs()}.values()
            return Concept(self.name, [pair[0] for pair in pairs], [pair[1] for pair in pairs])
        positive, negative = ({each.key: each for each in side}.values() for side in (self.positive, self.negative))
        return Concept(self.name, list(positive), list(negative))

    def draw_pairs(self, count: int, generator: torch.Generator) -> list[tuple[Example, Example]]:
        """Up to `count` pairs."""
        return shuffled(self._pairs(), generator)[:count]

    def draw_lines(self, count: int, generator: torch.Generator) -> list[Line]:
        """The lines of up to `count` pairs."""
        return [example.ids for pair in self.draw_pairs(count, generator) for example in pair]

    def split(self, seed: int) -> tuple[Concept, Concept]:
        """The pairs to fit, and those to hold out."""
        pair_count = min(len(self.positive), len(self.negative))
        drawn = shuffled(range(pair_count), torch.Generator().manual_seed(seed))
        held_out = set(drawn[: round(_HELD_OUT_SHARE * pair_count)])

        def part(side: list[Example], is_held_out: bool) -> list[Example]:
            return [example for index, example in enumerate(side) if (index in held_out) == is_held_out]

        return (
            Concept(self.name, part(self.positive, False), part(self.negative, False)),
            Concept(self.name, part(self.positive, True), part(self.negative, True)),
        )

    def too_little_signal(self, reason: str) -> AnchorHooksError:
        """The error for examples that don't show the concept clearly enough."""
        return AnchorHooksError(
            f"The examples of {self.name!r} have too little signal: {reason}. Check the labels and `positions`, give "
            "more examples, or give two lists of the same length, in which each pair differs only in the concept."
        )

    def _pairs(self) -> list[tuple[Example, Example]]:
        """Every example with its partner. The shorter side starts over."""
        count = max(len(self.positive), len(self.negative))
        return [(self.positive[n % len(self.positive)], self.negative[n % len(self.negative)]) for n in range(count)]


def check_signal(adapter: Adapter, concept: Concept, generator: torch.Generator, batch_size: int | None) -> None:
    """Refuse a concept whose pairs of examples don't differ in a common direction, halfway through the model.

    Without a concept, either member of a pair could be the positive one, which gives the z-score its scale.
    """
    count = min(len(concept.positive), len(concept.negative))
    matched = Concept(concept.name, concept.positive[:count], concept.negative[:count])
    sides = zip(*matched.draw_pairs(_MOST_PAIRS_TESTED, generator), strict=True)
    positive, negative = (_middle_states(adapter, side, batch_size) for side in sides)
    differences = F.normalize(positive - negative, dim=1)
    agreements = (differences @ differences.T).triu(1)
    z_score = float((agreements.sum() / agreements.norm()).nan_to_num())
    if z_score < _LEAST_Z_SCORE:
        raise concept.too_little_signal(
            f"the two sides differ in no common direction (a z-score of {z_score:.1f}, of {_LEAST_Z_SCORE:g} needed)"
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
