"""The context of a sweep over many short lines."""

import copy

import torch
from jaxtyping import Int
from torch import Tensor

from anchor_adapters.ngpt.architecture import Architecture
from anchor_adapters.ngpt.block import Attention, Heads, States, rotation_at
from anchor_adapters.ngpt.contexts.inference import Inference, attend_by_key


class SharedPrefixes(Inference):
    """Tokens as one flat axis, on which lines that start alike hold their common prefix once.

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

    def from_column(self, column: int) -> "SharedPrefixes":
        """For a last block whose earlier columns nobody reads. Its output is then the end of the flat axis."""
        narrowed = copy.copy(self)
        narrowed.first_query = column if column >= self.shared else 0
        return narrowed

    def continuing(self, h: States) -> States:
        return h[..., -(self.columns - self.first_query) * self.lines :] if self.first_query else h

    def attend(self, attention: Attention, q: Heads, k: Heads, v: Heads) -> Heads:
        (k_prefix, k_rest), (v_prefix, v_rest), z = self._split(k), self._split(v), torch.empty_like(q)
        if self.first_query:
            q_rest, z_rest = (x.unflatten(-1, (-1, self.lines)) for x in (q, z))
        else:
            (q_prefix, q_rest), (z_prefix, z_rest) = self._split(q), self._split(z)
            if self.shared:
                attend_by_key(q_prefix, k_prefix.chunk(self.shared, 2), v_prefix.chunk(self.shared, 2), z_prefix)
        if self.shared < self.columns:
            attend_by_key(q_rest, self._by_line(k_prefix, k_rest), self._by_line(v_prefix, v_rest), z_rest)
        return z

    def _split(self, x: Heads) -> tuple[Heads, Heads]:
        heads, rest = x.shape[:2], self.columns - self.shared
        first, second = x.tensor_split([self.shared * self.prefixes], -1)
        return first.view(*heads, self.shared, self.prefixes), second.view(*heads, rest, self.lines)

    def _by_line(self, prefixes: Heads, rest: Heads) -> tuple[Heads, ...]:
        """Every line's heads, a column at a time."""
        spread = prefixes.gather(-1, self.prefix.expand(*prefixes.shape[:-1], -1))
        return tuple(column for part in (spread, rest) if part.numel() for column in part.chunk(part.shape[2], 2))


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
