"""Lines as lists of ids, which are easier to cut, join and draw from than a padded batch."""

from collections.abc import Iterator, Sequence

import torch
from jaxtyping import Int, Shaped
from torch import Tensor

from anchor_adapters.base import Adapter
from anchor_adapters.frame import Frame

Line = Int[Tensor, " _position"]
"""A line's real tokens, on the processor."""
_TOKENS_PER_BATCH = 4096


def without_pads(frame: Frame, values: Shaped[Tensor, "line column ..."]) -> list[Tensor]:
    """Each line's `values` at its real tokens."""
    return [row[real] for row, real in zip(values.cpu(), frame.real.cpu(), strict=True)]


def framed(adapter: Adapter, lines: Sequence[Line], padding_side: str = "right") -> Frame:
    """Some lines as one batch."""
    return adapter.frame(list(lines), [torch.ones_like(line) for line in lines], padding_side)


def batched(lines: Sequence[Line], batch_size: int | None, tokens_to_come: int = 0) -> Iterator[Sequence[Line]]:
    """The lines in order, `batch_size` at a time, or by default as many as make about 4,000 tokens."""
    size = batch_size or max(_TOKENS_PER_BATCH // (max(map(len, lines)) + tokens_to_come), 1)
    return (lines[start : start + size] for start in range(0, len(lines), size))


def shuffled[Item](items: Sequence[Item], generator: torch.Generator) -> list[Item]:
    """The items in a random order."""
    return [items[index] for index in torch.randperm(len(items), generator=generator).tolist()]
