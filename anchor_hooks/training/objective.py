"""A batch's losses, and the gradient of their weighted sum."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from anchor_adapters.adapting import adapt
from anchor_adapters.errors import AnchorHooksError, brief
from anchor_adapters.frame import Mask
from anchor_adapters.ngpt.contexts.training import Training
from anchor_adapters.ngpt.model import NGPT
from anchor_adapters.points import STREAM, Point, point_name
from anchor_hooks.edits.losses import StreamLoss
from anchor_hooks.training.batch import PAD, Batch, Tokens
from anchor_hooks.training.passes import ByPoint, Passes, by_token
from anchor_hooks.training.terms import Step, Term

Losses = Float[Tensor, " term"]
Gradients = Sequence[Tensor]


class Arrays(NamedTuple):
    """All that the task's loss and the stream losses need of a batch."""

    inputs: Tokens
    targets: Tokens
    groups: Tokens
    selected: Bool[Tensor, "line term column"]
    """The tokens that count, for the task's loss and for each stream loss."""


class _Shard(NamedTuple):
    """Some lines of a batch, after their forward pass."""

    states: ByPoint
    losses: Losses
    """Their part of the batch's task loss, and of each stream loss."""


class Objective:
    """The task's loss and some terms, on one model.

    On a CPU a batch is always split into two shards, each computed by one thread. The sums then come out the same
    whether a run has one core or many, and each shard stays in the processor's cache. The task's loss and the stream
    losses are means, so each shard computes its part. A function may do anything, so it sees the shards joined.
    """

    def __init__(self, model: NGPT, terms: Sequence[Term], products: torch.dtype) -> None:
        self.model, self.parameters = model, list(model.parameters())
        # Each by its place among the losses, where the task's is 0.
        self.stream_terms = {at: term for at, term in enumerate(terms, 1) if isinstance(term.loss, StreamLoss)}
        self.functions = {at: term for at, term in enumerate(terms, 1) if at not in self.stream_terms}
        self.stream_losses = [term.loss for term in terms if isinstance(term.loss, StreamLoss)]
        self.places = [loss.subspaces(loss.subspace, adapt(model)) for loss in self.stream_losses]
        inside = [point.name for place in self.places for point in place] + [point_name(term.point) for term in terms]
        self.passes = Passes(model, products, inside)
        self.shard_count = 2 if self.passes.device.type == "cpu" else 1
        self.map: Callable[..., Iterator[Any]] = map

    def __call__(self, batch: Batch, weights: Sequence[float], entropy: Sequence[int]) -> tuple[Losses, Gradients]:
        """Each loss, and each parameter's gradient. The functions' random numbers follow from `entropy`."""
        weight = torch.tensor(weights, device=self.passes.device)
        sharded = [0, *self.stream_terms]
        shards = self._shards(self.arrays(batch))
        losses = torch.zeros_like(weight)
        losses[sharded] = _summed([shard.losses.detach() for shard in shards])

        # The functions read copies of the states, so that their gradients can go back through each shard apart.
        joined = functools.cache(lambda: _joined([shard.states for shard in shards]))
        from_functions = weight.new_zeros(())
        for at, term in self.functions.items():
            loss = _value(term, Step(batch, np.random.default_rng([*entropy, at]), self.passes, joined))
            losses[at] = loss.detach()
            from_functions = from_functions + weight[at] * loss
        copies = joined() if joined.cache_info().currsize else {}
        if from_functions.requires_grad:
            from_functions.backward(inputs=[*self.parameters, *copies.values()])
        direct = [parameter.grad for parameter in self.parameters]
        self.model.zero_grad()
        arrived = {point: copy.grad.chunk(len(shards), -2) for point, copy in copies.items() if copy.grad is not None}

        def backward(number: int, shard: _Shard) -> Gradients:
            outputs = [shard.losses, *(shard.states[point] for point in arrived)]
            seeds = [weight[sharded], *(parts[number] for parts in arrived.values())]
            return torch.autograd.grad(outputs, self.parameters, seeds)

        parts = zip(*self.map(backward, range(len(shards)), shards), direct, strict=True)
        return losses, [_summed([part for part in each if part is not None]).contiguous() for each in parts]

    def arrays(self, batch: Batch) -> Arrays:
        """A batch, with each loss's tokens picked out."""
        masks = [batch.targets != PAD, *(self._selected(term, batch) for term in self.stream_terms.values())]
        return Arrays(batch.inputs, batch.targets, batch.groups, torch.stack(masks, dim=1))

    def forward(self, arrays: Arrays) -> _Shard:
        """The states of some lines, and the task's loss and the stream losses on them."""
        _, states = self.passes.states(arrays.inputs)
        means = self.passes.fastest(_means, arrays.inputs)
        return _Shard(states, means(self, self.passes.context(arrays.inputs), states, arrays))

    def _shards(self, arrays: Arrays) -> list[_Shard]:
        parts = list(map(Arrays, *(array.chunk(self.shard_count) for array in arrays), strict=True))
        counts = torch.stack([self._counts(part) for part in parts])
        shares = counts / counts.sum(0).clamp_min(1)
        shards = zip(self.map(self.forward, parts), shares, strict=True)
        return [_Shard(shard.states, shard.losses * share) for shard, share in shards]

    def _selected(self, term: Term, batch: Batch) -> Mask:
        assert isinstance(term.loss, StreamLoss)
        selected = batch.inputs != PAD if term.concept is None else batch.labelled(term.concept)
        if term.loss.positions is None:
            return selected
        return selected & term.loss.selected(self.passes.frame(batch.inputs))

    def _counts(self, arrays: Arrays) -> Losses:
        """How many things each loss is a mean over, which is the shard's weight in the batch's mean."""
        scored, *masks = arrays.selected.unbind(1)
        counts = [loss.count(mask, arrays.groups) for loss, mask in zip(self.stream_losses, masks, strict=True)]
        return torch.stack([scored.sum(), *counts]).float()


def _means(objective: Objective, context: Training, states: ByPoint, arrays: Arrays) -> Losses:
    """The task's loss and the stream losses, over one shard."""
    model = objective.model
    scored, *masks = arrays.selected.unbind(1)
    logits = context.linear(model.unembed.W_U.T, states[Point(STREAM, len(model.blocks))])
    is_target = torch.arange(len(logits), device=logits.device)[:, None, None] == arrays.targets
    surprise = logits.logsumexp(0) - (logits * is_target).sum(0)
    means = []
    alignments = {}  # an anchor and an anti-subspace term often read the same
    for loss, place, mask in zip(objective.stream_losses, objective.places, masks, strict=True):
        for point, subspace in place.items():
            if (point, id(subspace)) not in alignments:
                read = states[point] if point.head is None else states[point.whole][point.head]
                alignments[point, id(subspace)] = subspace.alignment(by_token(read))
        by_point = torch.stack([alignments[point, id(each)] for point, each in place.items()])
        means.append(loss.value(by_point, mask, arrays.groups))
    return torch.stack([(surprise * scored).sum() / scored.sum().clamp_min(1), *means])


def _value(term: Term, step: Step) -> Tensor:
    value = term.loss(step)  # type: ignore[operator]
    if not isinstance(value, Tensor) or value.ndim:
        found = f"shape {list(value.shape)}" if isinstance(value, Tensor) else brief(value)
        raise AnchorHooksError(f"The term {term.name!r} must return a tensor of one number, not {found}.")
    return value


def _joined(shards: list[ByPoint]) -> ByPoint:
    return {point: torch.cat([states[point].detach() for states in shards], -2).requires_grad_() for point in shards[0]}


def _summed(parts: list[Tensor]) -> Tensor:
    return sum(parts[1:], parts[0])
