"""Choosing tokens, so that a text depends on its seed and never on what shares its batch."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from anchor_adapters.decoding import Choose, NextLogits
from anchor_adapters.errors import AnchorHooksError, real_number, whole_number


@dataclass(frozen=True)
class Sampler:
    """Greedy at a `temperature` of 0."""

    temperature: float
    top_p: float
    seed: int

    @staticmethod
    def checked(temperature: float, top_p: float, seed: int, samples: int | None) -> Sampler:
        """The sampler with these settings, unless they make no sense together."""
        temperature, top_p = real_number("temperature", temperature, 0), real_number("top_p", top_p, 1e-9, 1)
        if not temperature and (top_p < 1 or samples not in (None, 1)):
            raise AnchorHooksError("top_p and samples are for sampling, so give a temperature above 0 too.")
        return Sampler(temperature, top_p, whole_number("seed", seed, 0))

    def chooser(self, rows: Sequence[tuple[int, int]]) -> Choose:
        """For one batch, in which each row is some (line, sample)."""
        streams = [np.random.default_rng([self.seed, *row]) for row in rows] if self.temperature else []

        def choose(logits: NextLogits) -> Int[Tensor, " line"]:
            best = logits.max(1)
            if not best.values.isfinite().all():
                raise AnchorHooksError("Under one of the edits the logits are NaN or infinite. Make it weaker.")
            if not self.temperature:
                return best.indices
            weights = ((logits - best.values[:, None]) / self.temperature).exp()
            running_sum = self._nucleus(weights).cpu().double().cumsum(1)
            draws = torch.tensor([[1 - stream.random()] for stream in streams], dtype=torch.float64)
            return torch.searchsorted(running_sum, draws * running_sum[:, -1:])[:, 0]

        return choose

    def _nucleus(self, weights: NextLogits) -> NextLogits:
        """The weights of the fewest tokens that make up `top_p`, and 0 for the rest."""
        if self.top_p == 1:
            return weights
        falling = weights.sort(1, descending=True).values
        is_needed = falling.cumsum(1) - falling < self.top_p * weights.sum(1, keepdim=True)
        least = falling.gather(1, is_needed.sum(1, keepdim=True) - 1)
        return weights.where(weights >= least, 0.0)
