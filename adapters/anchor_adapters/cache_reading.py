"""The trace behind any `ActivationCache`: ours, or one that a TransformerLens model made by itself."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn
from transformer_lens import ActivationCache

from anchor_adapters.adapting import adapt
from anchor_adapters.base import Adapter
from anchor_adapters.cache import StreamCache, arriving_name
from anchor_adapters.errors import AnchorHooksError
from anchor_adapters.frame import Frame
from anchor_adapters.inputs import Array, real_tokens
from anchor_adapters.packing import ByPoint
from anchor_adapters.points import INSIDE_A_BLOCK, STREAM, Point
from anchor_adapters.survey import agree, sound_points, width_at
from anchor_adapters.trace import Trace, stale_logits

_AROUND_THE_HEAD = ("unembed.hook_in", "unembed.hook_out")


def trace_of(
    cache: ActivationCache,
    attention_mask: Array | None = None,
    point: str | None = STREAM,
    needs_arrivals: bool = False,
) -> Trace:
    """The stream in a cache, with its edited points and those named `point`, or with None all that are sound.

    A model's own cache lacks the states that arrived at an edit, so it is refused if the caller `needs_arrivals`.
    """
    if not isinstance(cache, ActivationCache):
        raise AnchorHooksError(
            f"Expected an ActivationCache, not a {type(cache).__name__}. run_with_cache returns (logits, cache)."
        )
    if needs_arrivals and not isinstance(cache, StreamCache):
        raise AnchorHooksError("This cache lacks the arriving states. Use ah.run_with_cache(model, tokens, edit).")
    adapter = cache.origin.adapter if isinstance(cache, StreamCache) else adapt(cast(nn.Module, cache.model))
    arriving, leaving = _states(cache, adapter, point)
    if not leaving:
        raise AnchorHooksError("This cache holds no residual stream. Let names_filter keep the hook_resid_* points.")
    frame = _frame(cache, adapter, next(iter(leaving.values())), attention_mask)
    if isinstance(cache, StreamCache):
        return replace(cache.origin, frame=frame, arriving=arriving, leaving=leaving, columns={})
    return Trace(adapter, frame, arriving, leaving, check_readout=partial(_check_head, cache, adapter))


def compared(
    cache: ActivationCache, clean: ActivationCache, attention_mask: Array | None = None, needs_arrivals: bool = False
) -> Trace:
    """The trace of `cache`, whose `clean` is that of the other. They must be of one input."""
    trace = trace_of(cache, attention_mask, needs_arrivals=needs_arrivals)
    shape = next(iter(trace.leaving.values())).shape
    shapes = (getattr(each, "shape", None) for each in getattr(clean, "cache_dict", {}).values())
    borrows_pads = not isinstance(clean, StreamCache) and shape in shapes
    unedited = trace_of(clean, trace.frame.real if borrows_pads else attention_mask)
    _check_same_input(trace, unedited)
    return replace(trace, make_clean=lambda: unedited)


def _entry(cache: ActivationCache, *names: str) -> Tensor | None:
    found = next((cache.cache_dict[name] for name in names if name in cache.cache_dict), None)
    return found if found is None or cache.has_batch_dim else found[None]


def _states(cache: ActivationCache, adapter: Adapter, name: str | None) -> tuple[ByPoint, ByPoint]:
    names = [each for each in INSIDE_A_BLOCK if name in (each, None)]
    asked = [Point(each, layer) for each in names for layer in range(len(adapter.blocks))]
    if name is None:
        asked = [point for point in asked if point.hook_name in cache.cache_dict and point in sound_points(adapter)]
    editors = cache.origin.editors if isinstance(cache, StreamCache) else ()
    edited = [point for editor in editors for point in editor.points if point.name in INSIDE_A_BLOCK]
    arriving, leaving = {}, {}
    for point in dict.fromkeys([*adapter.stream, *asked, *edited]):
        usual, *aliases = point.hook_names(len(adapter.blocks))
        if (states := _entry(cache, usual, adapter.hook_name(point) or "", *aliases)) is not None:
            width_at(adapter, point)  # a bridge caches something under each name, whether or not it is that point
            before = _entry(cache, arriving_name(point))
            leaving[point] = states = _by_head(states, point, adapter)
            arriving[point] = states if before is None else before
    return arriving, leaving


def _by_head(states: Tensor, point: Point, adapter: Adapter) -> Tensor:
    return states.unflatten(2, (adapter.n_heads, -1)) if point.name == "z" and states.ndim == 3 else states


def _frame(cache: ActivationCache, adapter: Adapter, states: Tensor, attention_mask: Array | None) -> Frame:
    frame = cache.frame if isinstance(cache, StreamCache) else _frame_of_own_cache(cache, adapter, states)
    frame = frame.to(states.device)  # the cache may have been moved
    if states.ndim < 3 or frame.real.shape != states.shape[:2]:
        raise AnchorHooksError(
            "This cache holds only some positions of its input. Make it without pos_slice or past_kv_cache; "
            "for generation, use ah.record."
        )
    if attention_mask is not None:
        return replace(frame, real=real_tokens(attention_mask, states.shape[:2]).to(states.device), blind_spot=None)
    frame.check_readable()
    return frame


def _frame_of_own_cache(cache: ActivationCache, adapter: Adapter, states: Tensor) -> Frame:
    name, as_tokens = adapter.tokens_hook() or ("", torch.clone)
    if (shown := _entry(cache, name)) is not None and shown.ndim > 1:
        return Frame.of_shown_ids(as_tokens(shown), adapter.tokenization)
    frame = Frame.unpadded(states, adapter.tokenization)
    if len(states) == 1 or adapter.tokenization.pad is None:
        return frame
    return replace(frame, blind_spot="names_filter dropped its embedding, which shows the pads. Pass attention_mask=")


@torch.no_grad()
def _check_head(cache: ActivationCache, adapter: Adapter) -> None:
    """A model's own cache shows what its final norm and head made of one token, which they must still make of it."""
    final, before, after = (_entry(cache, name) for name in (adapter.stream[-1].hook_name, *_AROUND_THE_HEAD))
    if final is None or before is None or after is None:
        raise AnchorHooksError(
            "This cache doesn't show whether the model's weights have changed since, so it can't give logits. "
            "Make it with ah.run_with_cache or ah.cache_stream."
        )
    norm: Callable[[Tensor], Tensor] = getattr(adapter.model, "ln_final", torch.clone)
    final, before, after = (each[:1, -1:] for each in (final, before, after))
    is_same_norm = final.shape != before.shape or agree(norm(final.to(adapter.W_E)), before, before.dtype)
    if not is_same_norm or not agree(adapter.head(before.to(adapter.W_E)), after, after.dtype):
        raise stale_logits()


def _check_same_input(trace: Trace, other: Trace) -> None:
    ours, theirs = trace.frame, other.frame
    if ours.real.shape != theirs.real.shape:
        shapes = f"{list(ours.real.shape)} and {list(theirs.real.shape)}"
        raise AnchorHooksError(f"The caches are of different inputs, shaped {shapes}. Run the same tokens for both.")
    if ours.tokens is not None and theirs.tokens is not None:
        is_same = torch.equal(ours.tokens[ours.real].cpu(), theirs.tokens[theirs.real].cpu())
    else:
        is_same = _embed_alike(trace, other)
    if not is_same or not torch.equal(ours.real.cpu(), theirs.real.cpu()):
        raise AnchorHooksError("The caches are of different inputs. Run the same tokens and mask for both.")


def _embed_alike(trace: Trace, other: Trace) -> bool:
    ours, theirs = (each.arriving.get(Point(STREAM, 0)) for each in (trace, other))
    if ours is None or theirs is None or trace.adapter.core is not other.adapter.core:
        raise AnchorHooksError("Can't tell whether these caches share an input. Make both with ah.run_with_cache.")
    return torch.allclose(ours[trace.frame.real], theirs.to(ours)[trace.frame.real], atol=1e-5)
