"""The two terms that anchor a concept during training. They read cosines, so any stream will do."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field

import einops
import torch
from jaxtyping import Float, Int, Shaped
from torch import Tensor

from anchor_adapters.errors import AnchorHooksError, real_number
from anchor_adapters.frame import Frame, Mask
from anchor_adapters.inputs import Array, as_tensor
from anchor_adapters.positions import Positions, Selection
from anchor_adapters.recording import Recording
from anchor_adapters.trace import Trace
from anchor_hooks.edits.placement import Placed, Subspaces, parse_subspaces

Alignments = Float[Tensor, "point line column"]
Groups = Int[Tensor, "line column"]
"""The number of each token's group within its line, which is below the number of columns."""


@dataclass(frozen=True, eq=False, repr=False)
class StreamLoss(Placed, ABC):
    """A loss on the alignments with a subspace in some place."""

    subspace: Subspaces
    weights: Sequence[float] | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(subspace=parse_subspaces(self.subspace))
        if self.weights is not None:
            listed = as_tensor("weights", self.weights).reshape(-1).tolist()
            self._set(weights=tuple(real_number("Each of weights", weight, 0) for weight in listed))

    @abstractmethod
    def value(self, alignments: Alignments, selected: Mask, groups: Groups) -> Float[Tensor, ""]:
        """The loss from the `alignments` of the `selected` tokens."""

    def count(self, selected: Mask, groups: Groups) -> Int[Tensor, ""]:
        """How many things `value` is a mean over."""
        return selected.sum()

    def selected(self, frame: Frame, where: Selection | None = None) -> Mask:
        """The tokens of a pass that are in this loss's place, and also `where`."""
        selected = frame.real
        for positions in (Positions.of(each) for each in (self.positions, where) if each is not None):
            positions.check_readable(frame)
            selected = selected & positions.select(frame)
        return selected[:, frame.window]

    def _of(self, recording: Recording | Trace, where: Selection | None, groups: Array | None = None) -> Tensor:
        trace = recording.trace if isinstance(recording, Recording) else recording
        if not isinstance(trace, Trace):
            raise AnchorHooksError(f"A loss reads what `with ah.record(model)` gives, not a {type(trace).__name__}.")
        selected = self.selected(trace.frame, where)
        subspaces = self.subspaces(self.subspace, trace.adapter).items()
        alignments = [
            trace.per_token(each.alignment(trace.stored(point))).to(selected.device) for point, each in subspaces
        ]
        return self.value(torch.stack(alignments), selected, numbered_groups(groups, selected))

    def _mean_where(self, values: Alignments, selected: Mask) -> Float[Tensor, ""]:
        if self.weights is not None:
            if len(self.weights) != len(values):
                raise AnchorHooksError(f"{self} has {len(self.weights)} weights, and acts at {len(values)} points.")
            values = torch.stack([weight * each for weight, each in zip(self.weights, values, strict=True)])
        return torch.where(selected, values, 0.0).sum() / (selected.sum() * len(values)).clamp_min(1)


@dataclass(frozen=True, eq=False, repr=False)
class Anchor(StreamLoss):
    """Pulls labelled states onto a subspace: the mean of `1 - alignment`, and 0 if nothing is labelled.

    With a `temperature` τ the mean within each labelled group becomes a soft minimum, so that one aligned token
    satisfies the group: `−τ · log mean exp(−(1 − α) / τ)`. It reads a recorded pass, so it fits any training loop:

        with ah.record(model) as stream:
            loss = model(tokens, return_type="loss")
        loss = loss + 0.1 * ah.Anchor(red)(stream, is_red) + 0.05 * ah.AntiSubspace(red)(stream)

    Args:
        subspace: One subspace, or a dict of them. `.at` places the loss as it does an edit.
        temperature: τ, or None for the plain mean.
        pool_slices: Whether the soft minimum is over the slices too, so that one aligned state satisfies the group.
        weights: A factor for each of its slices, layers or heads, from the shallowest on.
    """

    temperature: float | None = None
    pool_slices: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.temperature is not None:
            self._set(temperature=real_number("temperature", self.temperature, 1e-6))
        if self.pool_slices and (self.temperature is None or self.weights is not None):
            raise AnchorHooksError("pool_slices needs a temperature, and leaves no slices for weights to weigh.")

    def __call__(
        self, recording: Recording | Trace, labelled: Selection | None = None, groups: Array | None = None
    ) -> Float[Tensor, ""]:
        """The loss.

        Args:
            recording: What `ah.record` gave.
            labelled: The tokens to pull, selected as `positions` does, usually with a mask.
            groups: The number of each token's group within its row. By default, each row is a group.
        """
        return self._of(recording, labelled, groups)

    def value(self, alignments: Alignments, selected: Mask, groups: Groups) -> Float[Tensor, ""]:
        if self.temperature is None:
            return self._mean_where(1 - alignments, selected)
        if self.pool_slices:  # as one slice of much longer lines
            selected, groups = selected.repeat(1, len(alignments)), groups.repeat(1, len(alignments))
            alignments = einops.rearrange(alignments, "point line column -> 1 line (point column)")
        scores = ((alignments - 1) / self.temperature).masked_fill(~selected, -2 / self.temperature)
        index = groups.expand_as(scores)
        peaks = torch.full_like(scores, -2 / self.temperature).scatter_reduce(2, index, scores.detach(), "amax")
        sums = _group_sums((scores - peaks.gather(2, index)).exp() * selected, index)
        sizes = _group_sizes(selected.to(scores.dtype), groups)
        log_means = peaks + torch.where(sizes > 0, sums / sizes.clamp_min(1), 1.0).log()
        return self._mean_where(-self.temperature * log_means, sizes > 0)

    def count(self, selected: Mask, groups: Groups) -> Int[Tensor, ""]:
        return selected.sum() if self.temperature is None else _group_sizes(selected.long(), groups).count_nonzero()


@dataclass(frozen=True, eq=False, repr=False)
class AntiSubspace(StreamLoss):
    """Pushes states off a subspace: the mean squared alignment over real tokens.

    Args:
        subspace: One subspace, or a dict of them. `.at` places the loss as it does an edit.
        weights: A factor for each of its slices, layers or heads, from the shallowest on.
    """

    def __call__(self, recording: Recording | Trace, where: Selection | None = None) -> Float[Tensor, ""]:
        """The loss.

        Args:
            recording: What `ah.record` gave.
            where: The tokens to push. By default, all.
        """
        return self._of(recording, where)

    def value(self, alignments: Alignments, selected: Mask, groups: Groups) -> Float[Tensor, ""]:
        return self._mean_where(alignments.square(), selected)


def numbered_groups(groups: Array | None, tokens: Shaped[Tensor, "line column"]) -> Groups:
    """Any numbers for the groups of some `tokens`, as `Groups`. By default, each line is a group."""
    if groups is None:
        return torch.zeros_like(tokens, dtype=torch.long)
    numbers = as_tensor("groups", groups).to(tokens.device).long().contiguous()
    if numbers.shape != tokens.shape:
        raise AnchorHooksError(f"groups has shape {list(numbers.shape)}, but the tokens have {list(tokens.shape)}.")
    return torch.searchsorted(numbers.sort().values, numbers)


def _group_sizes(selected: Shaped[Tensor, "line column"], groups: Groups) -> Shaped[Tensor, "line column"]:
    return torch.zeros_like(selected).scatter_add(1, groups, selected)


def _group_sums(shares: Alignments, index: Int[Tensor, "point line column"]) -> Alignments:
    """The sum in each group of some numbers from 0 to 1."""
    # A GPU adds in no fixed order. Rounded to multiples of 2^-36, they add up exactly in float64, in any order.
    terms = (shares.double() + 2**16) - 2**16 if shares.is_cuda else shares
    return torch.zeros_like(terms).scatter_add(2, index, terms).to(shares.dtype)
