"""The contexts that training compiles."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import reduce

import einops
import torch
from jaxtyping import Float, Int
from torch import Tensor
from transformer_lens.hook_points import HookPoint

from anchor_adapters.ngpt.architecture import Architecture
from anchor_adapters.ngpt.block import Attention, Block, Columns, Context, Heads, Rows, line_numbers, rotation_at
from anchor_adapters.points import INSIDE_A_BLOCK

BAND = 32


@dataclass
class Training(Context):
    """Tokens as `[line, column]`, unpadded. Queries go in bands, which skips most of the masked scores."""

    rotation: Float[Tensor, "2 2 half_head 1 column"]
    biases: list[Tensor]
    """What is added to each band's scores, `[key, query]` or `[head × line, key, query]`."""
    products: torch.dtype
    heads: int

    @staticmethod
    def of(architecture: Architecture, columns: int, device: torch.device, products: torch.dtype) -> Training:
        column = torch.arange(columns, device=device)
        biases = [
            torch.where(column[: int(band[-1]) + 1, None] <= band, 0.0, -torch.inf) for band in column.split(BAND)
        ]
        rotation = rotation_at(column[None], architecture.n_head_dim, torch.float32)
        return Training(rotation, biases, products, architecture.n_head)

    def within_lines(self, tokens: Int[Tensor, "line column"], line_end: int | None) -> Training:
        """The same, but that no token sees past the latest `line_end` before it."""
        if line_end is None:
            return self
        number = einops.repeat(line_numbers(tokens == line_end), "line column -> (head line) column", head=self.heads)
        biases = [
            torch.where(number[:, : len(bias), None] == queries[:, None], bias, -torch.inf)
            for bias, queries in zip(self.biases, number.split(BAND, 1), strict=True)
        ]
        return replace(self, biases=biases)

    def linear(self, weight: Float[Tensor, "rows columns"], x: Columns) -> Rows:
        return super().linear(weight.to(self.products), x.to(self.products)).float()

    def attend(self, attention: Attention, q: Heads, k: Heads, v: Heads) -> Heads:
        # Scores stay float32: their gain grows to about 50, where bfloat16 steps by a quarter.
        qs, ks, vs = (x.transpose(1, 2).flatten(0, 1).split(BAND, -1) for x in (q, k, v.to(self.products)))
        bands = []
        for index, bias in enumerate(self.biases):
            scores = torch.cat(ks[: index + 1], -1).mT @ qs[index] + bias
            bands.append(torch.cat(vs[: index + 1], -1) @ scores.softmax(1).to(self.products))
        return torch.cat(bands, -1).unflatten(0, (len(q), -1)).transpose(1, 2)


class Watched(Training):
    """A context for one block, whose states at some points go through `visit`. No hook on the model runs."""

    def __init__(
        self, context: Training, block: Block, names: Collection[str], visit: Callable[[str, Tensor], Tensor]
    ) -> None:
        super().__init__(context.rotation, context.biases, context.products, context.heads)
        self.points = [(name, reduce(getattr, INSIDE_A_BLOCK[name].split("."), block)) for name in names]
        self.visit = visit

    def shows(self, point: HookPoint) -> bool:
        return any(point is watched for _, watched in self.points)

    def tap(self, point: HookPoint, x: Tensor) -> Tensor:
        for name, watched in self.points:
            if point is watched:
                return self.visit(name, x.float())
        return x
