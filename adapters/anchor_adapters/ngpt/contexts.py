"""Three arrangements of tokens for the same block: for hooks, for training, and for many short lines."""

import copy
from collections.abc import Sequence

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from transformer_lens.cache.key_value_cache_entry import TransformerLensKeyValueCacheEntry
from transformer_lens.hook_points import HookPoint

from anchor_adapters.frame import Frame
from anchor_adapters.ngpt.architecture import Architecture
from anchor_adapters.ngpt.block import Attention, Context, Heads, States, is_hooked, rotation_at


def visible_keys(frame: Frame, line_end: int | None) -> Bool[Tensor, "line query key"]:
    key = torch.arange(frame.real.shape[1], device=frame.real.device)
    query = key[frame.start :, None]
    visible = (key <= query)[None]
    if not frame.real.all():
        visible = visible & (frame.real[:, None] | (key == query))  # a pad sees itself, so its softmax is finite
    if line_end is not None:
        ends = (frame.tokens == line_end) & frame.real
        line = ends.cumsum(1) - ends.int()
        visible = visible & (line[:, frame.start :, None] == line[:, None])
    return visible


class Hooked(Context):
    """Tokens as `[line, column]`, with every hook point live, padding and a KV cache."""

    def __init__(self, architecture: Architecture, frame: Frame, dtype: torch.dtype) -> None:
        self.rotation = rotation_at(frame.position[:, frame.start :], architecture.n_head_dim, dtype)
        self.hidden = ~visible_keys(frame, architecture.line_mask_token)[:, None]
        self.past: TransformerLensKeyValueCacheEntry | None = None

    def shows(self, point: HookPoint) -> bool:
        return is_hooked(point)

    def attend(self, attention: Attention, q: Heads, k: Heads, v: Heads) -> Heads:
        q, k, v = (x.permute(2, 0, 3, 1) for x in (q, k, v))
        if self.past is not None:
            k, v = (x.transpose(1, 2) for x in self.past.append(k.transpose(1, 2), v.transpose(1, 2)))
        scores = attention.hook_attn_scores((q @ k.mT).masked_fill(self.hidden, -torch.inf))
        pattern = scores.softmax(-1)
        if self.shows(attention.hook_pattern):
            pattern = attention.hook_pattern(pattern.clone())  # autograd needs the softmax's own output unedited
        return (pattern @ v).permute(1, 3, 0, 2).contiguous()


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

    def linear(self, weight: Float[Tensor, "rows columns"], x: States) -> States:
        return super().linear(weight.to(self.products), x.to(self.products)).float()

    def attend(self, attention: Attention, q: Heads, k: Heads, v: Heads) -> Heads:
        # Scores stay float32: their gain grows to about 50, where bfloat16 steps by a quarter.
        qs, ks, vs = (x.transpose(1, 2).flatten(0, 1).split(self.BAND, -1) for x in (q, k, v.to(self.products)))
        bands = []
        for index, bias in enumerate(self.biases):
            scores = torch.cat(ks[: index + 1], -1).mT @ qs[index] + bias
            bands.append(torch.cat(vs[: index + 1], -1) @ scores.softmax(1).to(self.products))
        return torch.cat(bands, -1).unflatten(0, (len(q), -1)).transpose(1, 2)


class SharedPrefixes(Context):
    """Tokens as one flat axis, on which lines that start alike hold their common prefix once. For inference.

    The distinct prefixes come first, as `[column, prefix]`, and then the remainders as `[column, line]`.
    """

    def __init__(self, architecture: Architecture, tokens: Int[Tensor, "line column"], dtype: torch.dtype) -> None:
        lines, columns = tokens.shape
        self.shared, self.prefix = _best_prefix(tokens, architecture.vocab_size)
        self.columns, self.first_query = columns, 0
        self.prefixes, self.lines = int(self.prefix.max()) + 1, lines
        line, column = torch.arange(lines, device=tokens.device), torch.arange(columns, device=tokens.device)
        self.rows = torch.where(
            column < self.shared,
            column * self.prefixes + self.prefix[:, None],
            self.shared * self.prefixes + (column - self.shared) * lines + line[:, None],
        )
        """For each token, its place on the flat axis."""
        flat = torch.arange(tokens.numel(), device=tokens.device)
        self.owners = flat.new_zeros(int(self.rows.max()) + 1).scatter_reduce(0, self.rows.flatten(), flat, "amax")
        """For each place on the flat axis, a token that has it, as an index into the flattened batch."""
        self.rotation = rotation_at(self.owners % columns, architecture.n_head_dim, dtype)

    def linear(self, weight: Float[Tensor, "rows columns"], x: States) -> States:
        return _onednn(weight, x, "none") if _onednn_takes(x) else super().linear(weight, x)

    def linear_then_gelu(self, weight: Float[Tensor, "rows columns"], x: States, between: HookPoint) -> States:
        return _onednn(weight, x, "gelu") if _onednn_takes(x) else super().linear_then_gelu(weight, x, between)

    def from_column(self, column: int) -> "SharedPrefixes":
        """For a last block whose earlier columns nobody reads. Its output is then the end of the flat axis."""
        narrowed = copy.copy(self)
        narrowed.first_query = column if column >= self.shared else 0
        return narrowed

    def continuing(self, h: States) -> States:
        return h[..., -(self.columns - self.first_query) * self.lines :] if self.first_query else h

    def attend(self, attention: Attention, q: Heads, k: Heads, v: Heads) -> Heads:
        (k_prefix, k_rest), (v_prefix, v_rest), z = self._split(k), self._split(v), torch.zeros_like(self.continuing(q))
        if self.first_query:
            q_rest, z_rest = (x.unflatten(-1, (-1, self.lines)) for x in (self.continuing(q), z))
        else:
            (q_prefix, q_rest), (z_prefix, z_rest) = self._split(q), self._split(z)
            _attend_by_key(q_prefix, k_prefix.split(1, 2), v_prefix.split(1, 2), z_prefix)
        _attend_by_key(q_rest, self._by_line(k_prefix, k_rest), self._by_line(v_prefix, v_rest), z_rest)
        return z

    def _split(self, x: Heads) -> tuple[Heads, Heads]:
        shapes = (self.shared, self.prefixes), (self.columns - self.shared, self.lines)
        prefix, rest = x.split([columns * count for columns, count in shapes], -1)
        return prefix.unflatten(-1, shapes[0]), rest.unflatten(-1, shapes[1])

    def _by_line(self, prefixes: Heads, rest: Heads) -> tuple[Heads, ...]:
        """Every line's heads, a column at a time."""
        spread = prefixes.gather(-1, self.prefix.expand(*prefixes.shape[:-1], -1))
        return (*(spread.split(1, 2) if self.shared else ()), *rest.split(1, 2))


def _onednn_takes(x: States) -> bool:
    return x.is_cpu and x.dtype == torch.float32 and torch.backends.mkldnn.is_available()


def _onednn(weight: Float[Tensor, "rows columns"], x: States, then: str) -> States:
    """The same float32 product, with the exact GELU fused in. On AMD processors it runs at twice the speed of MKL's."""
    return torch.ops.mkldnn._linear_pointwise(weight, x.T, None, then, [], "none")


def _attend_by_key(q: Heads, keys: Sequence[Heads], values: Sequence[Heads], out: Heads) -> None:
    """Add causal attention to `out`. All are `[head, d_head, column, line]`, and the queries are the last columns."""
    heads, _, queries, lines = q.shape
    if not queries:
        return
    firsts = [max(key - (len(keys) - queries), 0) for key in range(len(keys))]  # the first query that sees each key
    scores = q.new_full((len(keys), heads, 1, queries, lines), -torch.inf)
    for first, key, score in zip(firsts, keys, scores, strict=True):
        torch.sum(_from(q, first) * key, 1, keepdim=True, out=_from(score, first))
    for first, value, weight in zip(firsts, values, scores.softmax(0), strict=True):
        _from(out, first).addcmul_(_from(weight, first), value)


def _from(x: Heads, column: int) -> Heads:
    return x[:, :, column:] if column else x


def _best_prefix(tokens: Int[Tensor, "line column"], vocab_size: int) -> tuple[int, Int[Tensor, " line"]]:
    """The prefix length that saves the most states, and the number of each line's prefix."""
    prefix = torch.zeros_like(tokens[:, 0])
    best, most_saved = (0, prefix), 0
    for length, column in enumerate(tokens.T, start=1):
        distinct, prefix = (prefix * vocab_size + column).unique(return_inverse=True)
        saved = length * (len(tokens) - len(distinct))
        if not saved:
            break
        if saved > most_saved:
            best, most_saved = (length, prefix), saved
    return best
