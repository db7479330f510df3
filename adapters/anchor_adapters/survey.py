"""Which points inside a model's blocks mean what their names say, found by trying them."""

import weakref
from collections.abc import Collection
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from anchor_adapters.base import Adapter
from anchor_adapters.errors import AnchorHooksError
from anchor_adapters.frame import Frame
from anchor_adapters.packing import ByPoint, EditStates
from anchor_adapters.points import EMBEDDINGS, INSIDE_A_BLOCK, STREAM, Point
from anchor_adapters.running import Collector, run_whole
from anchor_adapters.scope import Editor, is_hooked

_surveys: weakref.WeakKeyDictionary[nn.Module, dict[Point, int]] = weakref.WeakKeyDictionary()


def width_at(adapter: Adapter, point: Point) -> int:
    """How wide the states at a point are. A point that this model lacks, or can't edit rightly, is refused."""
    return widths_at(adapter, [point])[0]


def widths_at(adapter: Adapter, points: Collection[Point]) -> list[int]:
    """`width_at` several points, from one trial at most."""
    widths = sound_points(adapter) if any(point.name != STREAM for point in points) else {}
    return [_width_among(widths, adapter, point) for point in points]


def _width_among(widths: dict[Point, int], adapter: Adapter, point: Point) -> int:
    if point.name == STREAM:
        return adapter.width
    if point.whole in widths:
        return widths[point.whole]
    if adapter.tap(point.whole) is None:
        reason = "its block has no such single place, as with parallel sublayers, experts or a recurrent layer"
    else:
        reason = "in a trial its block did not add up that way, as when it scales or normalizes what it adds"
    others = [name for name in INSIDE_A_BLOCK if Point(name, point.depth) in widths]
    mend = f"That layer has {', '.join(others)}, and slices" if others else "Slices"
    raise AnchorHooksError(f"{adapter.name} has no {point.whole}: {reason}. {mend} work on every model.")


def sound_points(adapter: Adapter) -> dict[Point, int]:
    """The points off the stream that can be read and edited, each with its width."""
    if widths := _surveys.get(adapter.core):
        return widths
    widths = _survey(adapter)
    if not adapter.has_others_hooks():  # which could have upset the sums
        _surveys[adapter.core] = widths
    return widths


def sample_frame(adapter: Adapter) -> Frame:
    """A small, fixed input for trials."""
    shape = 2, min(12, adapter.n_ctx)
    tokens = torch.randint(len(adapter.W_E), shape, generator=torch.Generator().manual_seed(0))
    return adapter.frame(tokens, torch.ones_like(tokens))


def agree(found: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    """Whether two results differ by no more than rounding in `dtype` explains."""
    allowed = max(1e-4, *(8 * rounding(dtype, device) for device in {found.device, expected.device}))
    found, expected = found.detach().cpu().float(), expected.detach().cpu().float()
    return bool((found - expected).norm() <= allowed * expected.norm())


def check_holds_only_weights(adapter: Adapter, verb: str) -> None:
    """Refuse to make a new model of one that has hooks on it, or whose weights are not all in memory."""
    if is_hooked(adapter):
        raise AnchorHooksError(f"{verb} a model without hooks or edits on it: the result holds only weights.")
    if any(weight.is_meta for module in adapter.modules() for weight in module.parameters(recurse=False)):
        raise AnchorHooksError(
            f"Some of {adapter.name}'s weights are offloaded (on the meta device), and this needs them all. "
            'Load it with device_map="cpu", or with one that fits your GPUs.'
        )


def rounding(dtype: torch.dtype, device: torch.device) -> float:
    """The relative error of a product. Under autocast or TF32 it is more than the `dtype` says."""
    numbers = torch.linspace(1, 2, 64 * 64, device=device).view(64, 64)
    error = float((numbers @ torch.eye(64, device=device) - numbers).abs().max())
    return max(torch.finfo(dtype).eps, 2 * error)


@dataclass
class _Halving(Editor):
    """Changes states, so that the sums show whether the model goes on with the change."""

    points: list[Point] = field(default_factory=list)

    def for_pass(self, frame: Frame) -> EditStates:
        return lambda point, states: states / 2


@torch.no_grad()
def _survey(adapter: Adapter) -> dict[Point, int]:
    layers = range(len(adapter.blocks))
    candidates = [Point(name, 0) for name in EMBEDDINGS] + [Point(name, k) for k in layers for name in INSIDE_A_BLOCK]
    tapped = [point for point in candidates if adapter.tap(point) is not None]
    # On a sphere a halved state is scaled back, inside the change that the sums count.
    changed = [point for point in tapped if point.name in ("attn_out", "resid_mid", "mlp_out")]
    frame, seen = sample_frame(adapter), Collector([*adapter.stream, *tapped])
    run_whole(adapter, frame, [_Halving(changed)], seen)

    sound = [point for point in tapped if point.name in ("z", "post")]
    if _adds_up(seen.arriving, Point(STREAM, 0), seen.leaving, *(Point(name, 0) for name in EMBEDDINGS)):
        sound += [Point(name, 0) for name in EMBEDDINGS]
    sums = [_sound_sums(seen, layer) for layer in layers]
    # A small output can hide in the rounding of a large stream, so one layer's failure counts against all.
    failed = {point.name for point in changed if point not in sums[point.depth]}
    sound += [point for point in changed if point.name not in failed]
    return {point: seen.leaving[point].shape[-1] for point in sound if point in seen.leaving}


def _sound_sums(seen: Collector, layer: int) -> list[Point]:
    before, after = Point(STREAM, layer), Point(STREAM, layer + 1)
    attention, middle, mlp = (Point(name, layer) for name in ("attn_out", "resid_mid", "mlp_out"))
    if middle not in seen.leaving:
        return [attention, mlp] if _adds_up(seen.arriving, after, seen.leaving, before, attention, mlp) else []
    first_half = _adds_up(seen.arriving, middle, seen.leaving, before, attention)
    second_half = _adds_up(seen.arriving, after, seen.leaving, middle, mlp)
    return [attention] * first_half + [middle, mlp] * second_half


def _adds_up(arriving: ByPoint, total: Point, leaving: ByPoint, *parts: Point) -> bool:
    terms = [leaving[part].cpu().float() for part in parts if part in leaving]
    if total not in arriving or not terms or any(term.shape[-1] != arriving[total].shape[-1] for term in terms):
        return False
    # Without the first token, whose huge state would hide any error.
    return agree(sum(terms[1:], terms[0])[:, 1:], arriving[total][:, 1:], arriving[total].dtype)
