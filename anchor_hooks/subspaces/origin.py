"""Which model's stream a subspace was fitted in."""

from dataclasses import dataclass

import torch

from anchor_adapters.base import Adapter
from anchor_adapters.errors import AnchorHooksError, real_number
from anchor_adapters.io.values import Storable

# Casting, ablating or fine-tuning a model keeps its embedding far above this; another seed is near 0.
_SAME_EMBEDDING = 0.7
# As a share of what anchoring changed. Casting the original stays far below this, and ablating the copy far above.
_STILL_THE_ORIGINAL = 0.3


@dataclass(frozen=True)
class Origin(Storable):
    """Enough of a model to know it again."""

    name: str
    depth: int
    centered: bool
    """Whether the writing weights were centered, the one weight processing that changes the stream."""
    fingerprint: tuple[float, ...]
    """A sample of the embedding, unchanged by centering."""
    before_anchoring: tuple[float, ...] = ()
    """For an anchored model, its original's fingerprint, which is so alike that it would otherwise pass."""

    def __post_init__(self) -> None:
        for value in (*self.fingerprint, *self.before_anchoring):
            real_number("A fingerprint", value)

    @staticmethod
    def of(adapter: Adapter) -> Origin:
        """The origin of whatever is fitted on the model of `adapter`."""
        embedding = adapter.W_E.detach()
        rows = embedding[torch.linspace(0, len(embedding) - 1, 16).long()].cpu().double()
        means = rows.mean(1, keepdim=True)
        sample = torch.nn.functional.normalize(rows - means, dim=1)[:, :: max(rows.shape[1] // 16, 1)]
        centered = bool(means.norm() * rows.shape[1] < 0.02 * rows.norm())
        return Origin(adapter.name, len(adapter.blocks), centered, tuple(sample.flatten().tolist()))

    def check(self, here: Origin, centering_matters: bool) -> None:
        """Refuse the model `here` if it is another, or if its stream is centered otherwise and `centering_matters`."""
        if self == here:
            return
        mend = "Fit it again on this model, or use subspace.portable() if you mean to transfer it."
        ours, theirs = (torch.tensor(list(each.fingerprint), dtype=torch.float64) for each in (self, here))
        if (
            self.depth != here.depth
            or ours.shape != theirs.shape
            or torch.cosine_similarity(ours, theirs, 0) < _SAME_EMBEDDING
        ):
            raise AnchorHooksError(
                f"This subspace was fitted on {self.name}, and {here.name} is a model with other weights. {mend}"
            )
        if self.before_anchoring:
            original = torch.tensor(self.before_anchoring, dtype=torch.float64)
            if (theirs - original).norm() < _STILL_THE_ORIGINAL * (ours - original).norm():
                raise AnchorHooksError(
                    f"This subspace is an axis of the anchored copy of {self.name}, and this model is the original, "
                    "which has no such axis. Use `anchored.model`, or subspace.portable() for a control."
                )
        if centering_matters and self.centered != here.centered:
            was, now = ("centered (compatibility mode)" if o.centered else "not centered" for o in (self, here))
            raise AnchorHooksError(
                f"This subspace was fitted on a stream that was {was}, and this one is {now}, "
                f"so it would mean something else here. {mend}"
            )
