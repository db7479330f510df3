"""The faster arithmetic that a block may use when neither hooks nor autograd look inside it."""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor
from transformer_lens.hook_points import HookPoint

from anchor_adapters import cpu
from anchor_adapters.ngpt.block import Columns, Context, Heads, Rows

_MOST_KEYS = 32


class Inference(Context):
    """Products through oneDNN, and results written over their inputs."""

    def linear(self, weight: Float[Tensor, "rows columns"], x: Columns) -> Rows:
        return cpu.onednn_product(weight, x, "none") if cpu.can_use_onednn(x) else super().linear(weight, x)

    def linear_then_gelu(self, weight: Float[Tensor, "rows columns"], x: Columns, between: HookPoint) -> Rows:
        return (
            cpu.onednn_product(weight, x, "gelu")
            if cpu.can_use_onednn(x)
            else super().linear_then_gelu(weight, x, between)
        )

    def spare(self, x: Tensor) -> Tensor:
        return x


def are_many_and_short(lines: int, columns: int) -> bool:
    """Whether `attend_by_key` beats a small matrix product for each line and head."""
    return columns <= min(_MOST_KEYS, lines)


def attend_by_key(q: Heads, keys: Sequence[Heads], values: Sequence[Heads], out: Heads) -> Heads:
    """Causal attention. All are `[head, d_head, column, line]`, and the queries are the last columns."""
    heads, _, queries, lines = q.shape
    firsts = [max(key - (len(keys) - queries), 0) for key in range(len(keys))]  # the first query that sees each key
    scores = q.new_full((len(keys), heads, 1, queries, lines), -torch.inf)
    for first, key, score in zip(firsts, keys, scores.unbind(), strict=True):
        torch.sum(_from(q, first) * key, 1, keepdim=True, out=_from(score, first))
    weights = scores.softmax(0).unbind()
    torch.mul(weights[0], values[0], out=out)
    for first, value, weight in zip(firsts[1:], values[1:], weights[1:], strict=True):
        _from(out, first).addcmul_(_from(weight, first), value)
    return out


def _from(x: Heads, column: int) -> Heads:
    return x[:, :, column:] if column else x
