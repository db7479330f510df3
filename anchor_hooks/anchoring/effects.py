"""What a concept does to a model's predictions, measured without being told which tokens to look at.

Follow "The man" and "The woman" by the same words, "said that", and the predictions differ: in *he* and *she*, in *his*
and *her*, and in much else. That difference, found on some examples, is a read-out with which to score others.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import einops
import torch
from jaxtyping import Float, Int
from torch import Tensor

from anchor_adapters.base import Adapter
from anchor_adapters.frame import Frame
from anchor_adapters.packing import EditStates
from anchor_adapters.running import Chosen, Collector, run_whole
from anchor_adapters.scope import Editor, Observer
from anchor_hooks.anchoring.concepts import Concept
from anchor_hooks.anchoring.lines import Line, framed
from anchor_hooks.anchoring.passages import continuations

CONTRAST_COUNT = 24
_CONTINUATION_TOKENS = 8
_PAIRS_PER_CONTRAST = 4
_TOKENS_READ = 64
_LEAST_STANDARD_ERRORS = 2
GroupLogits = Float[Tensor, "side pair step d_vocab"]


@dataclass(frozen=True)
class Contrast:
    """A batch of positive prompts and as many negative ones, which all go on in the same words."""

    frame: Frame
    continuation: Line

    @staticmethod
    def of(
        adapter: Adapter, concept: Concept, continuation: Line, generator: torch.Generator, batch_size: int | None
    ) -> Contrast:
        """Some of a concept's examples, each followed by `continuation`."""
        count = _PAIRS_PER_CONTRAST if batch_size is None else min(max(batch_size // 2, 1), _PAIRS_PER_CONTRAST)
        positive, negative = zip(*concept.draw_pairs(count, generator), strict=True)
        prompts = [example.prompt(adapter.n_ctx - len(continuation), generator) for example in (*positive, *negative)]
        return Contrast(framed(adapter, [torch.cat([prompt, continuation]) for prompt in prompts]), continuation)

    @property
    def chosen(self) -> Chosen:
        """Each line's last labelled token and all that follow it."""
        steps = torch.arange(-len(self.continuation) - 1, 0)
        columns = self.frame.lengths.cpu()[:, None] + steps  # an index on the processor serves any device
        lines = torch.arange(len(columns)).repeat_interleave(len(steps))
        return lines, columns.flatten()

    def at_chosen(self, values: Float[Tensor, "line column width"]) -> Float[Tensor, "side pair step width"]:
        """The `values` of the chosen tokens."""
        return self._grouped(values[self.chosen])

    def _grouped(self, values: Float[Tensor, "chosen width"]) -> Float[Tensor, "side pair step width"]:
        steps = len(self.continuation) + 1
        return einops.rearrange(values, "(side pair step) width -> side pair step width", side=2, step=steps)

    def logits(self, adapter: Adapter, editors: Sequence[Editor] = (), observer: Observer | None = None) -> GroupLogits:
        """The logits at the chosen tokens."""
        return self._grouped(run_whole(adapter, self.frame, editors, observer, self.chosen).float())


class Readout(NamedTuple):
    """A weighted sum of the likeliest tokens' logits, along which the two sides of a contrast differ."""

    tokens: Int[Tensor, "step token"]
    weights: Float[Tensor, "step token"]

    @staticmethod
    def of(logits: GroupLogits) -> Readout:
        """The read-out whose score on these `logits` is about the symmetric KL between their sides."""
        likeliest = logits.softmax(-1).mean((0, 1)).topk(min(_TOKENS_READ, logits.shape[-1]))
        probabilities = likeliest.values / likeliest.values.sum(1, keepdim=True)
        shifts = side_difference(logits).gather(1, likeliest.indices)
        shifts = shifts - (probabilities * shifts).sum(1, keepdim=True)  # a shift of every logit changes nothing
        return Readout(likeliest.indices, probabilities * shifts)

    def score(self, logits: GroupLogits) -> Float[Tensor, ""]:
        """How far the positive side lies beyond the negative one."""
        return (side_difference(logits).gather(1, self.tokens) * self.weights).sum(1).mean()


@dataclass(frozen=True)
class EffectMeter:
    """Measures a concept's effect on held-out examples, by read-outs from the original model on the fitted ones.

    Attributes:
        contrasts: Of the held-out examples, with continuations that no fit sees.
        readouts: One for each of those.
        original_effect: The original model's mean score, in nats a token.
    """

    contrasts: list[Contrast]
    readouts: list[Readout]
    original_effect: float

    @staticmethod
    @torch.no_grad()
    def of(original: Adapter, fitted: Concept, held_out: Concept, seed: int, batch_size: int | None) -> EffectMeter:
        """The meter of a concept. One that has no clear effect in the `original` is refused."""
        generator = torch.Generator().manual_seed(seed)
        on_fitted = draw_contrasts(original, fitted, generator, batch_size)
        readouts = [Readout.of(contrast.logits(original)) for contrast in on_fitted]
        contrasts = [Contrast.of(original, held_out, each.continuation, generator, batch_size) for each in on_fitted]
        scores = _scores(contrasts, readouts, original)
        effect, error = float(scores.mean()), float(scores.std()) / len(scores) ** 0.5
        if not effect > _LEAST_STANDARD_ERRORS * error:
            raise fitted.too_little_signal(
                f"the held-out ones don't change the model's predictions as the others do ({effect:.2g} ± {error:.2g} "
                "nats), so a result couldn't be checked"
            )
        return EffectMeter(contrasts, readouts, effect)

    def share(self, adapter: Adapter, editors: Sequence[Editor] = ()) -> float:
        """The effect in a model under some edits, as a share of the original's."""
        return float(_scores(self.contrasts, self.readouts, adapter, editors).mean()) / self.original_effect


def draw_contrasts(
    adapter: Adapter, concept: Concept, generator: torch.Generator, batch_size: int | None
) -> list[Contrast]:
    """Contrasts whose continuations the model wrote, after positive and negative examples in turn."""
    pairs = [concept.draw_pairs(1, generator)[0] for _ in range(CONTRAST_COUNT)]
    length = min(_CONTINUATION_TOKENS, adapter.n_ctx // 2)
    prompts = [pair[number % 2].prompt(adapter.n_ctx - length, generator) for number, pair in enumerate(pairs)]
    written = continuations(adapter, prompts, length, generator, batch_size)
    return [Contrast.of(adapter, concept, each, generator, batch_size) for each in written]


def effect_gradients(adapter: Adapter, contrasts: Sequence[Contrast]) -> Float[Tensor, "slice d_model"]:
    """At each slice, the direction in which a state moves the concept's read-outs most: what the model itself reads."""
    total = torch.zeros(len(adapter.stream), adapter.width, dtype=torch.float64)
    for contrast in contrasts:
        with torch.enable_grad():
            seen = Collector(adapter.stream)
            logits = contrast.logits(adapter, [_StartsGraph(adapter)], seen)
            readout = Readout.of(logits.detach())
            both_sides = logits.sum((0, 1)).gather(1, readout.tokens)
            states = [seen.leaving[point] for point in adapter.stream]
            gradients = torch.autograd.grad((both_sides * readout.weights).sum(), states)
        total += torch.stack([contrast.at_chosen(each).float().sum((0, 1, 2)).cpu() for each in gradients])
    return total


def side_difference(values: Float[Tensor, "side pair step width"]) -> Float[Tensor, "step width"]:
    """The positive side's mean less the negative side's."""
    return values[0].mean(0) - values[1].mean(0)


@torch.no_grad()
def _scores(
    contrasts: Sequence[Contrast], readouts: Sequence[Readout], adapter: Adapter, editors: Sequence[Editor] = ()
) -> Float[Tensor, " contrast"]:
    pairs = zip(contrasts, readouts, strict=True)
    return torch.stack([readout.score(contrast.logits(adapter, editors)) for contrast, readout in pairs])


class _StartsGraph(Editor):
    """Lets gradients reach the states of a model whose weights are frozen."""

    def __init__(self, adapter: Adapter) -> None:
        self.points = adapter.stream[:1]

    def for_pass(self, frame: Frame) -> EditStates:
        return lambda point, states: states.detach().requires_grad_()
