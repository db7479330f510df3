"""The two terms that anchor a concept during training. They read cosines, so any stream will do."""

from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from anchor_adapters.errors import AnchorHooksError, real_number
from anchor_adapters.inputs import as_tensor
from anchor_hooks.hooks.placement import Placed, parse_subspaces, subspace_by_slice
from anchor_hooks.hooks.positions import Mask, Positions
from anchor_hooks.hooks.recording import Recording

Alignments = Float[Tensor, "slice line column"]


@dataclass(frozen=True, eq=False, repr=False)
class StreamLoss(Placed):
    subspace: Any

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(subspace=parse_subspaces(self.subspace))

    def _read(self, recording: Recording, where: Any) -> tuple[Alignments, Mask]:
        """The alignments in the recorded pass, and which of its tokens count."""
        if not isinstance(recording, Recording):
            raise AnchorHooksError(
                f"A loss reads what `with ah.record(model)` gives, not a {type(recording).__name__}."
            )
        stream, frame = recording.stream, recording.frame
        alignments = []
        for index, subspace in subspace_by_slice(self.subspace, self.slices, stream).items():
            subspace.check_against(stream)
            alignments.append(subspace.alignment(recording.states(index)).to(frame.real.device))
        selected = frame.real
        for positions in (self.positions, None if where is None else Positions.of(where)):
            if positions is not None:
                positions.check(stream, frame)
                selected = selected & positions.mask(stream, frame)
        return torch.stack(alignments), selected


@dataclass(frozen=True, eq=False, repr=False)
class Anchor(StreamLoss):
    """Pulls labelled states onto a subspace: the mean of `1 - alignment`, and 0 if nothing is labelled.

    With a `temperature` τ the mean within each labelled group becomes a soft minimum, so that one aligned token
    satisfies the group.
    """

    temperature: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.temperature is not None:
            self._set(temperature=real_number("temperature", self.temperature, 1e-6))

    def __call__(self, recording: Recording, labelled: Any = None, groups: Any = None) -> Float[Tensor, ""]:
        """`labelled` selects as `positions` does, usually with a mask. `groups` numbers the groups within each row."""
        alignments, pulled = self._read(recording, labelled)
        if groups is None:
            return self.value(alignments, pulled, torch.zeros_like(pulled, dtype=torch.long))
        numbers = as_tensor("groups", groups).to(pulled.device).contiguous()
        if numbers.shape != pulled.shape:
            raise AnchorHooksError(f"groups has shape {list(numbers.shape)}, but the tokens have {list(pulled.shape)}.")
        return self.value(alignments, pulled, torch.searchsorted(numbers.long().sort().values, numbers.long()))

    def value(self, alignments: Alignments, pulled: Mask, groups: Int[Tensor, "line column"]) -> Float[Tensor, ""]:
        """The loss from alignments. Group numbers are below the number of columns."""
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
    """Pushes states off a subspace: the mean squared alignment over real tokens."""

    def __call__(self, recording: Recording, where: Any = None) -> Float[Tensor, ""]:
        return self.value(*self._read(recording, where))

    def value(self, alignments: Alignments, selected: Mask) -> Float[Tensor, ""]:
        return _mean_where(alignments.square(), selected)


def _mean_where(values: Alignments, selected: Bool[Tensor, "line column"]) -> Float[Tensor, ""]:
    return torch.where(selected, values, 0.0).sum() / (selected.sum() * len(values)).clamp_min(1)
