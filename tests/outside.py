"""What a user might add in a file of their own, with public names only: an operator, a selector and a model family."""

from dataclasses import dataclass

import torch
from torch import nn

import anchor_hooks as ah


@dataclass(frozen=True)
class Cap(ah.SubspaceOperator):
    """Keep a subspace's coefficients below a limit."""

    limit: float

    def move(self, states, site):
        excess = (site.subspace.coefficients(states) - self.limit).relu()
        return site.subspace.add(states, -excess)


@dataclass(frozen=True)
class Every(ah.Selector):
    """Every nth token."""

    nth: int

    def select(self, frame):
        return frame.position % self.nth == 0


class ToyBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.mix = nn.Linear(width, width)

    def forward(self, states, real):
        mean_so_far = (states * real).cumsum(1) / real.cumsum(1).clamp_min(1)
        return states + self.mix(mean_so_far).tanh()


class Toy(nn.Module):
    """A language model of no known family."""

    def __init__(self, d_vocab, width, layers, seed):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            self.embed = nn.Embedding(d_vocab, width)
            self.layers = nn.ModuleList(ToyBlock(width) for _ in range(layers))
            self.head = nn.Linear(width, d_vocab)

    def forward(self, tokens, attention_mask=None):
        real = torch.ones_like(tokens) if attention_mask is None else attention_mask
        states = self.embed(tokens)
        for layer in self.layers:
            states = layer(states, real[..., None])
        return self.head(states)


class ToyAdapter(ah.Adapter):
    def __init__(self, model):
        super().__init__(model, embedding=model.embed, blocks=model.layers, head=model.head)

    def forward(self, tokens, real):
        return self.model(tokens, real)
