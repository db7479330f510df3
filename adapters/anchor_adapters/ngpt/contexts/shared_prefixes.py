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
        self.owners = _a_member_of_each(self.rows.flatten(), int(self.rows.max()) + 1)
        """For each place on the flat axis, a token that has it, as an index into the flattened batch."""
        self.rotation = rotation_at(self.owners % columns, architecture.n_head_dim, dtype)

    def from_column(self, column: int) -> SharedPrefixes:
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
        spread = _gathered(prefixes, self.prefix)
        return tuple(column for part in (spread, rest) if part.numel() for column in part.chunk(part.shape[2], 2))


class FirstBlock(Inference):
    """A word in one column has one query, key and value in the first block, so those are computed once."""

    def __init__(self, context: SharedPrefixes, tokens: Int[Tensor, "line column"]) -> None:
        self.context = context
        words = tokens.flatten()[context.owners] * context.columns + context.owners % context.columns
        kinds, self.kind = words.unique(return_inverse=True)
        self.examples = _a_member_of_each(self.kind, len(kinds))
        self.rotation = context.rotation[..., self.examples]

    def suits(self, h: States) -> bool:
        """Whether that holds for these states. An edit may have told a word's lines apart."""
        return 2 * len(self.examples) < len(self.kind) and _gathered(self.distinct(h), self.kind).equal(h)

    def distinct(self, h: States) -> States:
        return _gathered(h, self.examples)

    def attend(self, attention: Attention, q: Heads, k: Heads, v: Heads) -> Heads:
        return self.context.attend(attention, *(_gathered(x, self.kind) for x in (q, k, v)))


def _gathered(x: Tensor, places: Int[Tensor, " chosen"]) -> Tensor:
    """`x[..., places]`, several times faster."""
    return x.gather(-1, places.expand(*x.shape[:-1], -1))


def _a_member_of_each(group: Int[Tensor, " member"], groups: int) -> Int[Tensor, " group"]:
    """The last one. MPS has no such reduction for 64-bit integers."""
    members = torch.arange(len(group), device=group.device, dtype=torch.int32)
    return members.new_zeros(groups).scatter_reduce(0, group, members, "amax").long()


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
