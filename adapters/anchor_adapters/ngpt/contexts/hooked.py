"""The context of the model's own forward pass."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import torch
from einops import rearrange
from jaxtyping import Bool, Float
from torch import Tensor, nn
from torch.autograd import forward_ad
from transformer_lens.cache.key_value_cache_entry import TransformerLensKeyValueCacheEntry
from transformer_lens.hook_points import HookPoint

from anchor_adapters import cpu
from anchor_adapters.frame import Frame
from anchor_adapters.ngpt.architecture import Architecture
from anchor_adapters.ngpt.block import (
    Attention,
    Block,
    Columns,
    Context,
    Heads,
    Rows,
    States,
    line_numbers,
    rotation_at,
)
from anchor_adapters.ngpt.contexts.inference import Inference, are_many_and_short, attend_by_key


@dataclass
class Hooked(Context):
    """Tokens as `[column, line]`, with every hook point live, padding and a KV cache."""

    rotation: Float[Tensor, "2 2 half_head column #line"]
    hidden: Bool[Tensor, "#line 1 query key"]
    is_causal: bool
    """Whether all lines are alike in hiding later tokens and nothing else."""
    past: TransformerLensKeyValueCacheEntry | None = None

    @staticmethod
    def of(architecture: Architecture, frame: Frame, dtype: torch.dtype) -> Hooked:
        is_causal = architecture.line_mask_token is None and bool(frame.real.all())
        position = frame.position[: 1 if is_causal else None, frame.start :].T.contiguous()
        visible = _visible_keys(frame, architecture.line_mask_token)
        return Hooked(rotation_at(position, architecture.n_head_dim, dtype), ~visible[:, None], is_causal)

    def shows(self, point: HookPoint) -> bool:
        return _any_hooked([point])

    def tap(self, point: HookPoint, x: Tensor) -> Tensor:
        if not self.shows(point):
            return x
        by_token = _copy(rearrange(x, "... column line -> line column ..."))
        return _copy(rearrange(point(by_token), "line column ... -> ... column line"))

    def through(self, block: Block, h: States) -> States:
        # A hook on a whole sublayer may keep its output, which the faster arithmetic writes over.
        if len(cpu.cache_sized(h, -1)) == 1 or _is_transformed() or _any_hooked([block.attn, block.mlp]):
            return block.sublayers(h, self)
        large = _Large(self.rotation, self.hidden, self.is_causal, self.past)
        inside = set(block.modules()) - {block, block.hook_resid_pre, block.hook_resid_post}
        return large.in_parts(block.sublayers, h, unless_hooked=inside)

    def attend(self, attention: Attention, q: Heads, k: Heads, v: Heads) -> Heads:
        q, k, v = (rearrange(x, "head d column line -> line head column d") for x in (q, *self._after_past(k, v)))
        scores = attention.hook_attn_scores((q @ k.mT).masked_fill(self.hidden, -torch.inf))
        pattern = scores.softmax(-1)
        if self.shows(attention.hook_pattern):
            pattern = attention.hook_pattern(pattern.clone())  # autograd needs the softmax's own output unedited
        return rearrange(pattern @ v, "line head column d -> head d column line").contiguous()

    def _after_past(self, k: Heads, v: Heads) -> tuple[Heads, Heads]:
        if self.past is None:
            return k, v
        joined = self.past.append(*(rearrange(x, "head d column line -> line column head d") for x in (k, v)))
        k, v = (rearrange(x, "line column head d -> head d column line") for x in joined)
        return k, v


class _Large(Inference, Hooked):
    """A pass that outgrows the processor's cache, and that no autograd follows."""

    def in_parts(
        self, compute: Callable[[States, Context], Tensor], h: States, unless_hooked: Iterable[nn.Module]
    ) -> Tensor:
        """`compute` a few lines at a time. A hook has to see them all at once."""
        runs = cpu.cache_sized(h, -1)
        if len(runs) == 1 or _any_hooked(unless_hooked):
            return compute(h, self)
        parts = [self._part(lines) for lines in runs]
        results = [compute(h[..., lines].contiguous(), part) for lines, part in zip(runs, parts, strict=True)]
        if self.past is not None and not self.past.frozen:
            pasts = [part.past for part in parts if part.past is not None]
            self.past.past_keys = torch.cat([past.past_keys for past in pasts])
            self.past.past_values = torch.cat([past.past_values for past in pasts])
        return torch.cat(results, -1, out=cpu.fresh(results[0], *results[0].shape[:-1], h.shape[-1]))

    def through_heads(self, attention: Attention, h: States) -> Heads:
        return self.in_parts(attention.heads_output, h, unless_hooked=set(attention.children()) - {attention.hook_z})

    def linear_then_gelu(self, weight: Float[Tensor, "rows columns"], x: Columns, between: HookPoint) -> Rows:
        context = Context if self.shows(between) else Inference
        return context.linear_then_gelu(self, weight, x, between)

    def attend(self, attention: Attention, q: Heads, k: Heads, v: Heads) -> Heads:
        needs_scores = not self.is_causal or _any_hooked([attention.hook_attn_scores, attention.hook_pattern])
        if needs_scores or not are_many_and_short(q.shape[-1], self.hidden.shape[-1]):
            return super().attend(attention, q, k, v)
        keys, values = (x.contiguous().split(1, 2) for x in self._after_past(k, v))
        return attend_by_key(q, keys, values, torch.empty_like(q))

    def _part(self, lines: slice) -> _Large:
        past = self.past
        return _Large(
            self.rotation if self.is_causal else self.rotation[..., lines],
            self.hidden if self.is_causal else self.hidden[lines],
            self.is_causal,
            past and replace(past, past_keys=past.past_keys[lines], past_values=past.past_values[lines]),
        )


def _copy(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format) if _is_transformed() else cpu.fresh(x, *x.shape).copy_(x)


def _any_hooked(modules: Iterable[nn.Module]) -> bool:
    return any(module._forward_hooks or module._forward_pre_hooks or module._backward_hooks for module in modules)


def _is_transformed() -> bool:
    """Whether autograd, in either mode, or a transform such as `vmap` is following the operations."""
    return torch.is_grad_enabled() or forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def _visible_keys(frame: Frame, line_end: int | None) -> Bool[Tensor, "#line query key"]:
    key = torch.arange(frame.real.shape[1], device=frame.real.device)
    query = key[frame.start :, None]
    visible = (key <= query)[None]
    if not frame.real.all():
        visible = visible & (frame.real[:, None] | (key == query))  # a pad sees itself, so its softmax is finite
    if line_end is not None:
        line = line_numbers((frame.tokens == line_end) & frame.real)
        visible = visible & (line[:, frame.start :, None] == line[:, None])
    return visible
