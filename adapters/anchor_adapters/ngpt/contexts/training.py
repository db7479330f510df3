"""The context that training compiles."""

import torch
from jaxtyping import Float
from torch import Tensor

from anchor_adapters.ngpt.architecture import Architecture
from anchor_adapters.ngpt.block import Attention, Columns, Context, Heads, Rows, rotation_at


class Training(Context):
    """Tokens as `[line, column]`, unpadded. Queries go in bands, which skips most of the masked scores."""

    BAND = 32

    def __init__(self, architecture: Architecture, device: torch.device, products: torch.dtype) -> None:
        column = torch.arange(architecture.block_size, device=device)
        self.rotation = rotation_at(column[None], architecture.n_head_dim, torch.float32)
        self.products = products
        self.biases = [
            torch.where(column[: int(band[-1]) + 1, None] <= band, 0.0, -torch.inf) for band in column.split(self.BAND)
        ]

    def linear(self, weight: Float[Tensor, "rows columns"], x: Columns) -> Rows:
        return super().linear(weight.to(self.products), x.to(self.products)).float()

    def attend(self, attention: Attention, q: Heads, k: Heads, v: Heads) -> Heads:
        # Scores stay float32: their gain grows to about 50, where bfloat16 steps by a quarter.
        qs, ks, vs = (x.transpose(1, 2).flatten(0, 1).split(self.BAND, -1) for x in (q, k, v.to(self.products)))
        bands = []
        for index, bias in enumerate(self.biases):
            scores = torch.cat(ks[: index + 1], -1).mT @ qs[index] + bias
            bands.append(torch.cat(vs[: index + 1], -1) @ scores.softmax(1).to(self.products))
        return torch.cat(bands, -1).unflatten(0, (len(q), -1)).transpose(1, 2)
