"""The two terms that anchor a concept during training. They read cosines, so any stream will do."""

from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor

from anchor_adapters.errors import AnchorHooksError, real_number
from anchor_adapters.frame import Mask
from anchor_adapters.inputs import Array, as_tensor
from anchor_adapters.positions import Positions, Selection
from anchor_adapters.recording import Recording
from anchor_adapters.trace import Trace
from anchor_hooks.edits.placement import Placed, Subspaces, parse_subspaces

Alignments = Float[Tensor, "point line column"]


@dataclass(frozen=True, eq=False, repr=False)
class StreamLoss(Placed):
    """A loss on the alignments with a subspace in some place."""

    subspace: Subspaces

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(subspace=parse_subspaces(self.subspace))

    def _read(self, recording: Recording | Trace, where: Selection | None) -> tuple[Alignments, Mask]:
        """The alignments in the recorded pass, and which of its tokens count."""
        trace = recording.trace if isinstance(recording, Recording) else recording
        if not isinstance(trace, Trace):
            raise AnchorHooksError(f"A loss reads what `with ah.record(model)` gives, not a {type(trace).__name__}.")
        frame = trace.frame
        selected = frame.real
        for positions in (Positions.of(each) for each in (self.positions, where) if each is not None):
            positions.check_readable(frame)
            selected = selected & positions.select(frame)
        subspaces = self.subspaces(self.subspace, trace.adapter).items()
        alignments = [
            trace.per_token(each.alignment(trace.stored(point))).to(selected.device) for point, each in subspaces
        ]
        return torch.stack(alignments), selected[:, frame.window]


@dataclass(frozen=True, eq=False, repr=False)
class Anchor(StreamLoss):
    """Pulls labelled states onto a subspace: the mean of `1 - alignment`, and 0 if nothing is labelled.

    With a `temperature` τ the mean within each labelled group becomes a soft minimum, so that one aligned token
    satisfies the group.

    Args:
        subspace: One subspace, or a dict of them. `.at` places the loss as it does an edit.
        temperature: τ, or None for the plain mean.
    """

    temperature: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.temperature is not None:
            self._set(temperature=real_number("temperature", self.temperature, 1e-6))

    def __call__(
        self, recording: Recording | Trace, labelled: Selection | None = None, groups: Array | None = None
    ) -> Float[Tensor, ""]:
        """The loss.

        Args:
            recording: What `ah.record` gave.
            labelled: The tokens to pull, selected as `positions` does, usually with a mask.
            groups: The number of each token's group within its row. By default, each row is a group.
        """
        alignments, pulled = self._read(recording, labelled)
        if groups is None:
            return self.value(alignments, pulled, torch.zeros_like(pulled, dtype=torch.long))
        numbers = as_tensor("groups", groups).to(pulled.device).contiguous()
        if numbers.shape != pulled.shape:
            raise AnchorHooksError(f"groups has shape {list(numbers.shape)}, but the tokens have {list(pulled.shape)}.")
        return self.value(alignments, pulled, torch.searchsorted(numbers.long().sort().values, numbers.long()))

    def value(self, alignments: Alignments, pulled: Mask, groups: Int[Tensor, "line column"]) -> Float[Tensor, ""]:
        """The loss from `alignments`, where some tokens are `pulled`. `groups` are numbered like columns."""
        if self.temperature is None:
            return _mean_where(1 - alignments, pulled)
        scores = ((alignments - 1) / self.temperature).masked_fill(~pulled, -2 / self.temperature)
        index = groups.expand_as(scores)
        peaks = torch.full_like(scores, -2 / self.temperature).scatter_reduce(2, index, scores.detach(), "amax")
        sums = torch.zeros_like(scores).scatter_add(2, index, (scores - peaks.gather(2, index)).exp() * pulled)
        sizes = torch.zeros_like(scores[0]).scatter_add(1, groups, pulled.to(scores.dtype))
        log_means = peaks + torch.where(sizes > 0, sums / sizes.clamp_min(1), 1.0).log()
        return _mean_where(-self.temperature * log_means, sizes > 0)


@dataclass(frozen=True, eq=False, repr=False)
class AntiSubspace(StreamLoss):
    """Pushes states off a subspace: the mean squared alignment over real tokens.

    Args:
        subspace: One subspace, or a dict of them. `.at` places the loss as it does an edit.
    """

    def __call__(self, recording: Recording | Trace, where: Selection | None = None) -> Float[Tensor, ""]:
        """The loss.

        Args:
            recording: What `ah.record` gave.
            where: The tokens to push. By default, all.
        """
        return self.value(*self._read(recording, where))

    def value(self, alignments: Alignments, selected: Mask) -> Float[Tensor, ""]:
        """The loss from `alignments`, over the `selected` tokens."""
        return _mean_where(alignments.square(), selected)


def _mean_where(values: Alignments, selected: Mask) -> Float[Tensor, ""]:
    return torch.where(selected, values, 0.0).sum() / (selected.sum() * len(values)).clamp_min(1)
