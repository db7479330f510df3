"""The one definition of the nGPT's layers.

States here are features-first, `[d_model, *tokens]`: heads are only a few numbers wide, so the long token
axes go last, where they vectorize. How the tokens are arranged is up to the `Context`.
"""

import math
from typing import Protocol

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from transformer_lens import FactoredMatrix
from transformer_lens.hook_points import HookPoint

from anchor_adapters.ngpt.architecture import Architecture

States = Float[Tensor, "d_model ..."]  # a last block may answer for fewer tokens than it is given
Heads = Float[Tensor, "head d_head ..."]
Columns = Float[Tensor, "columns *tokens"]
Rows = Float[Tensor, "rows *tokens"]


def unit(x: Tensor, dim: int = 0, out: Tensor | None = None) -> Tensor:
    """`x` with unit length along `dim`."""
    wide = x.float() if x.element_size() < 4 else x  # squares overflow float16
    scaled = torch.mul(wide, (wide * wide).sum(dim, keepdim=True).clamp_min(1e-24).rsqrt(), out=out)
    return scaled if wide is x else scaled.to(x.dtype)


class Context(Protocol):
    """What a block leaves open: how the tokens of a pass are laid out and see one another."""

    rotation: Float[Tensor, "2 2 half_head *tokens"]

    def linear(self, weight: Float[Tensor, "rows columns"], x: Columns) -> Rows:
        return (weight @ x.flatten(1)).unflatten(1, x.shape[1:])

    def linear_then_gelu(self, weight: Float[Tensor, "rows columns"], x: Columns, between: HookPoint) -> Rows:
        return F.gelu(self.tap(between, self.linear(weight, x)))

    def attend(self, attention: Attention, q: Heads, k: Heads, v: Heads) -> Heads: ...

    def distinct(self, h: States) -> States:
        """The tokens whose queries, keys and values `attend` is given, and which `rotation` is for."""
        return h

    def continuing(self, h: States) -> States:
        """The tokens that `attend` answers for, which are the ones that go on through the block."""
        return h

    def through(self, block: Block, h: States) -> States:
        return block.sublayers(h, self)

    def through_heads(self, attention: Attention, h: States) -> Heads:
        return attention.heads_output(h, self)

    def spare(self, x: Tensor) -> Tensor | None:
        """The `out` of the last operation that needs `x`: `x` itself, if nothing else holds on to it."""
        return None

    def shows(self, point: HookPoint) -> bool:
        """Whether the hooks on a point are to run."""
        return False

    def tap(self, point: HookPoint, x: Tensor) -> Tensor:
        """Pass `x` through a hook point, as a copy in TransformerLens's `[batch, pos, ...]` layout."""
        return x


def rotation_at(position: Tensor, d_head: int, dtype: torch.dtype) -> Float[Tensor, "2 2 half_head *tokens"]:
    """The rotary encoding's matrix for each pair of head dimensions, column by column."""
    pairs = torch.arange(0, d_head, 2, device=position.device, dtype=torch.promote_types(dtype, torch.float32))
    angle = (10_000 ** (-pairs / d_head)).view(-1, *[1] * position.ndim) * position
    cos, sin = angle.cos().to(dtype), angle.sin().to(dtype)
    return torch.stack([cos, sin, -sin, cos]).unflatten(0, (2, 2))


def line_numbers(ends: Bool[Tensor, "row column"]) -> Int[Tensor, "row column"]:
    """Which of its row's lines each token is in, given the tokens that end one."""
    return ends.cumsum(1) - ends.int()


def _rotated_unit(x: Heads, rotation: Tensor, context: Context) -> Heads:
    (low, high), (from_low, from_high) = x.unflatten(1, (2, 1, -1)).unbind(1), rotation.unbind(0)
    first_half = low * from_low
    rotated = torch.addcmul(first_half, high, from_high, out=context.spare(first_half)).flatten(1, 2)
    return unit(rotated, 1, context.spare(rotated))


class Attention(nn.Module):
    """Causal attention, with unit queries and keys, a rotary encoding and a learned sharpness."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        width, self.heads = architecture.n_embd, (architecture.n_head, architecture.n_head_dim)
        self.qkv = nn.Parameter(torch.empty(3 * math.prod(self.heads), width))
        self.out = nn.Parameter(torch.empty(width, math.prod(self.heads)))
        self.s_qk = nn.Parameter(torch.full((1,), width**-0.5))
        self.gain = math.sqrt(architecture.n_head_dim * width)
        self.hook_q, self.hook_k, self.hook_v = HookPoint(), HookPoint(), HookPoint()
        self.hook_rot_q, self.hook_rot_k = HookPoint(), HookPoint()
        self.hook_attn_scores, self.hook_pattern, self.hook_z = HookPoint(), HookPoint(), HookPoint()

    def forward(self, h: States, context: Context) -> States:
        z = context.tap(self.hook_z, context.through_heads(self, h))
        return context.linear(self.out, z.flatten(0, 1))

    def heads_output(self, h: States, context: Context) -> Heads:
        q, k, v = context.linear(self.qkv, context.distinct(h)).unflatten(0, (3, *self.heads)).unbind(0)
        q, k, v = context.tap(self.hook_q, q), context.tap(self.hook_k, k), context.tap(self.hook_v, v)
        q = _rotated_unit(context.continuing(q), context.continuing(context.rotation), context)
        k = _rotated_unit(k, context.rotation, context)
        q, k = context.tap(self.hook_rot_q, q), context.tap(self.hook_rot_k, k)
        q = torch.mul(q, self.s_qk * self.gain, out=context.spare(q))
        return context.attend(self, q, k, v)

    def _per_head(self, part: int) -> Float[Tensor, "head d_model d_head"]:
        return self.qkv.unflatten(0, (3, *self.heads))[part].mT

    W_Q = property(lambda self: self._per_head(0))
    W_K = property(lambda self: self._per_head(1))
    W_V = property(lambda self: self._per_head(2))
    W_O = property(lambda self: self.out.T.unflatten(0, self.heads))
    QK = property(lambda self: FactoredMatrix(self.W_Q, self.W_K.mT))
    OV = property(lambda self: FactoredMatrix(self.W_V, self.W_O))
    b_Q = b_K = b_V = property(lambda self: self.out.new_zeros(self.heads))
    b_O = property(lambda self: self.out.new_zeros(len(self.out)))


class MLP(nn.Module):
    """Two layers with a GELU between, and a learned gain before it."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.up = nn.Parameter(torch.empty(architecture.n_ff, architecture.n_embd))
        self.down = nn.Parameter(torch.empty(architecture.n_embd, architecture.n_ff))
        self.s_u = nn.Parameter(torch.ones(1))
        self.gain = math.sqrt(architecture.n_embd)
        self.hook_pre, self.hook_post = HookPoint(), HookPoint()

    def forward(self, h: States, context: Context) -> States:
        post = context.linear_then_gelu(self.W_in.T, h, between=self.hook_pre)
        return context.linear(self.down, context.tap(self.hook_post, post))

    W_in = property(lambda self: (self.up * (self.s_u * self.gain)).T)
    W_out = property(lambda self: self.down.T)
    b_in = property(lambda self: self.up.new_zeros(len(self.up)))
    b_out = property(lambda self: self.down.new_zeros(len(self.down)))


class Block(nn.Module):
    """Attention and then the MLP, each of which moves the state part of the way toward its output."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.step_size = architecture.step_size
        self.attn_step, self.mlp_step = (
            nn.Parameter(torch.ones(1)) if architecture.learnable_alpha else None for _ in range(2)
        )
        self.hook_resid_pre = HookPoint()
        self.attn = Attention(architecture)
        self.hook_attn_raw, self.hook_attn_out, self.hook_resid_mid = HookPoint(), HookPoint(), HookPoint()
        self.mlp = MLP(architecture)
        self.hook_mlp_raw, self.hook_mlp_out, self.hook_resid_post = HookPoint(), HookPoint(), HookPoint()

    def forward(self, h: States, context: Context) -> States:
        h = context.tap(self.hook_resid_pre, h)
        return context.tap(self.hook_resid_post, context.through(self, h))

    def sublayers(self, h: States, context: Context) -> States:
        raw = context.tap(self.hook_attn_raw, self.attn(h, context))
        h = self._step(context.continuing(h), raw, self.attn_step, self.hook_attn_out, context)
        h = context.tap(self.hook_resid_mid, h)
        raw = context.tap(self.hook_mlp_raw, self.mlp(h, context))
        return self._step(h, raw, self.mlp_step, self.hook_mlp_out, context)

    def _step(self, h: States, raw: States, learned: Tensor | None, out: HookPoint, context: Context) -> States:
        raw = raw if raw.dtype == h.dtype else raw.to(h.dtype)  # autocast narrows the products
        size, spare = self.step_size if learned is None else learned * self.step_size, context.spare(raw)
        new = unit(torch.lerp(h, unit(raw, 0, spare), size, out=spare), 0, spare)
        if not context.shows(out):
            return new
        # The hook sees the real change, so decompositions add up. Written this way, watching changes no bit.
        change = new - h
        return new + (context.tap(out, change) - change)


class Embed(nn.Module):
    """A unit vector for each token."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.W_E = nn.Parameter(torch.empty(architecture.vocab_size, architecture.n_embd))

    def forward(self, tokens: Tensor) -> Float[Tensor, "*tokens d_model"]:
        return F.embedding(tokens, unit(self.W_E, dim=1))


class Unembed(nn.Module):
    """Logits from the readout, which may be the embedding, and a learned gain."""

    def __init__(self, architecture: Architecture, embed: Embed) -> None:
        super().__init__()
        self.readout = embed.W_E if architecture.tie_embeddings else nn.Parameter(torch.empty_like(embed.W_E))
        self.s_z = nn.Parameter(torch.full((1,), architecture.n_embd**-0.5))
        self.gain = math.sqrt(architecture.n_embd)

    def forward(self, h: Float[Tensor, "*tokens d_model"]) -> Float[Tensor, "*tokens d_vocab"]:
        return h @ self.W_U

    W_U = property(lambda self: (self.readout * (self.s_z * self.gain)).T)
    b_U = property(lambda self: self.readout.new_zeros(len(self.readout)))
