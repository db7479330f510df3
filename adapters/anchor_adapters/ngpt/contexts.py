"""Three arrangements of tokens for the same block: for hooks, for training, and for many short lines."""

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from transformer_lens.cache.key_value_cache_entry import TransformerLensKeyValueCacheEntry
from transformer_lens.hook_points import HookPoint

from anchor_adapters.frame import Frame
from anchor_adapters.ngpt.architecture import Architecture
from anchor_adapters.ngpt.block import Attention, Context, Heads, States, is_hooked, rotary_angles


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
        self.cos, self.sin = rotary_angles(frame.position[:, frame.start :], architecture.n_head_dim, dtype)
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
        self.cos, self.sin = rotary_angles(column[None], architecture.n_head_dim, torch.float32)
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
        self.cos, self.sin = rotary_angles(self.owners % columns, architecture.n_head_dim, dtype)

    def linear(self, weight: Float[Tensor, "rows columns"], x: States) -> States:
        if x.is_cpu and x.dtype == torch.float32 and torch.backends.mkldnn.is_available():
            # The same float32 product. oneDNN uses AVX-512 on AMD processors too, where MKL runs at half the speed.
            return torch.ops.mkldnn._linear_pointwise(weight, x.T, None, "none", [], "")
        return super().linear(weight, x)

    def attend(self, attention: Attention, q: Heads, k: Heads, v: Heads) -> Heads:
        (q_prefix, q_rest), (k_prefix, k_rest), (v_prefix, v_rest) = map(self._split, (q, k, v))
        z = torch.empty_like(q)
        z_prefix, z_rest = self._split(z)
        _attend_by_column(q_prefix, k_prefix, v_prefix, z_prefix)
        _attend_by_column(q_rest, self._joined(k_prefix, k_rest), self._joined(v_prefix, v_rest), z_rest)
        return z

    def _split(self, x: Heads) -> tuple[Heads, Heads]:
        cut = self.shared * self.prefixes
        rest = (x.shape[-1] - cut) // self.lines
        return x[..., :cut].unflatten(-1, (self.shared, self.prefixes)), x[..., cut:].unflatten(-1, (rest, self.lines))

    def _joined(self, prefixes: Heads, rest: Heads) -> Heads:
        return torch.cat([prefixes.gather(-1, self.prefix.expand(*prefixes.shape[:-1], -1)), rest], dim=2)


def _attend_by_column(q: Heads, k: Heads, v: Heads, out: Heads) -> None:
    """Causal attention on `[head, d_head, column, line]`, where the queries are the keys' last columns."""
    past = k.shape[2] - q.shape[2]
    for column in range(q.shape[2]):
        seen = past + column + 1
        pattern = (q[:, :, column, None] * k[:, :, :seen]).sum(1).softmax(1)
        torch.sum(pattern[:, None] * v[:, :, :seen], dim=2, out=out[:, :, column])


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
