"""What a task gives for each step."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from jaxtyping import Int
from torch import Tensor

from anchor_adapters.errors import AnchorHooksError, brief
from anchor_adapters.frame import Mask
from anchor_adapters.inputs import Array, as_tensor, token_ids
from anchor_adapters.ngpt.architecture import Architecture
from anchor_hooks.edits.losses import numbered_groups

PAD = 0
Tokens = Int[Tensor, "line column"]


@dataclass(frozen=True, init=False, eq=False)
class Batch:
    """Lines of token ids to train on. The id 0 is the pad, which the model attends to and no loss counts.

    Args:
        inputs: The ids, `[line, column]`.
        targets: What should follow each, or 0 where nothing is asked.
        labels: By concept, a boolean for each token or for each line. Other arrays by line can go here too, for
            terms of your own.
        groups: The number of each token's group within its line, for a pooled anchor. By default, a line is a group.
    """

    inputs: Tokens
    targets: Tokens
    labels: Mapping[str, Tensor]
    groups: Tokens

    def __init__(
        self, inputs: Array, targets: Array, labels: Mapping[str, Array] | None = None, groups: Array | None = None
    ) -> None:
        inputs, targets = as_tensor("inputs", inputs), as_tensor("targets", targets)
        if inputs.ndim != 2 or not inputs.numel() or targets.shape != inputs.shape:
            shapes = f"{list(inputs.shape)} and {list(targets.shape)}"
            raise AnchorHooksError(f"A batch's inputs and targets must both be [line, column], not {shapes}.")
        if not isinstance(labels, Mapping | None):
            raise AnchorHooksError(f"A batch's labels must be a dict by concept, not {brief(labels)}.")
        arrays = {name: as_tensor(f"The label {name!r}", each) for name, each in (labels or {}).items()}
        for name, each in arrays.items():
            if each.shape[:1] != inputs.shape[:1]:
                raise AnchorHooksError(f"The label {name!r} has shape {list(each.shape)}, for {len(inputs)} lines.")
        vars(self).update(inputs=inputs, targets=targets, labels=arrays, groups=numbered_groups(groups, inputs))

    def to(self, device: str | torch.device) -> Batch:
        """A copy.

        Args:
            device: Where its tensors are.
        """
        moved = copy.copy(self)
        vars(moved).update({name: getattr(self, name).to(device) for name in ("inputs", "targets", "groups")})
        vars(moved).update(labels={name: each.to(device) for name, each in self.labels.items()})
        return moved

    def labelled(self, concept: str) -> Mask:
        """The tokens that have a concept's label. A line's label goes to all its tokens, but never to a pad.

        Args:
            concept: Its name in `labels`.
        """
        if concept not in self.labels:
            raise AnchorHooksError(f"The batch has no label {concept!r}. It has {list(self.labels)}.")
        mask = self.labels[concept]
        if mask.dtype != torch.bool or mask.shape not in (self.inputs.shape, self.inputs.shape[:1]):
            raise AnchorHooksError(
                f"The label {concept!r} must be a boolean for each token or each line of {list(self.inputs.shape)}, "
                f"not {str(mask.dtype).removeprefix('torch.')} {list(mask.shape)}."
            )
        return mask.reshape(len(mask), -1) & (self.inputs != PAD)


def checked_tokens(name: str, tokens: Array, architecture: Architecture) -> Tokens:
    """Lines of ids that a model of this `architecture` takes."""
    ids = token_ids(name, tokens, architecture.vocab_size)
    if ids.ndim != 2 or ids.shape[1] > architecture.block_size:
        raise AnchorHooksError(
            f"{name} must be [line, column], with up to block_size={architecture.block_size} columns, "
            f"not {list(ids.shape)}."
        )
    return ids


def checked_batch(batch: object, architecture: Architecture) -> Batch:
    """What a task gave, checked against the model, on the CPU."""
    if not isinstance(batch, Batch):
        raise AnchorHooksError(f"A task must return an ah.Batch, not {brief(batch)}.")
    checked = batch.to("cpu")
    vars(checked).update(
        inputs=checked_tokens("The batch's inputs", checked.inputs, architecture),
        targets=checked_tokens("The batch's targets", checked.targets, architecture),
    )
    return checked
