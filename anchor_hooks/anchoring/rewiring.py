"""Putting a route into a model's weights: writers send the concepts to their axes, and readers take them back."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from anchor_adapters.base import Adapter, Reader
from anchor_adapters.errors import AnchorHooksError
from anchor_adapters.frame import Frame
from anchor_adapters.geometry import States, widened
from anchor_adapters.points import Point
from anchor_adapters.running import run_to, run_whole
from anchor_adapters.survey import agree, sample_frame
from anchor_hooks.anchoring.effects import Contrast, side_difference
from anchor_hooks.anchoring.route import Encoding, Route, Vectors

_CONTRAST_WEIGHT = 3.0


class Norm(NamedTuple):
    """What a LayerNorm or an RMSNorm does: it may center a state, scales it, and then applies a gain and a shift."""

    is_centering: bool
    gain: Float[Tensor, " d_model"]
    shift: Float[Tensor, " d_model"]

    @staticmethod
    def of(norm: nn.Module, adapter: Adapter) -> "Norm":
        """Found by trying the module, since architectures keep these under many names, and some as `1 + weight`."""
        signs = torch.ones(adapter.width)
        signs[::2] = -1
        signs = signs - signs.mean()
        trials = 64 * torch.stack([torch.zeros_like(signs), torch.ones_like(signs), signs])
        of_zeros, of_ones, of_signs = norm(trials[None].to(adapter.W_E))[0].cpu().double()
        gain = (of_signs - of_zeros) / _normalized(signs.double(), is_centering=False)
        return Norm(bool((of_ones - of_zeros).norm() < 0.1 * gain.norm()), gain, of_zeros)


@torch.no_grad()
def check_can_rewire(adapter: Adapter) -> bool:
    """Refuse a model whose writers and readers we don't know in full. Returns whether its norms center the stream.

    Reflecting the stream changes no length, so a copy that is rewired that way must give the very same logits.
    """
    if adapter.on_sphere:
        raise AnchorHooksError("ah.anchor is for pretrained language models. An nGPT is anchored by ah.train.")
    try:
        list(adapter.writers())
        norms = {reader.norm for reader in adapter.readers()}
    except AnchorHooksError as error:
        raise AnchorHooksError(f"{adapter.name} can't be anchored. {error}") from error
    if adapter.W_E.shape[1] != adapter.width:
        raise AnchorHooksError(f"{adapter.name} can't be anchored: its embedding is projected into the stream.")
    is_centering = all(Norm.of(norm, adapter).is_centering for norm in norms)

    direction = torch.randn(1, adapter.width, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    direction = F.normalize(direction - direction.mean(), dim=1)
    reflection = Route(Encoding(direction, direction), Encoding(0 * direction, 0 * direction), axes=-direction)
    frame = sample_frame(adapter)
    reflected = rewired(adapter, reflection, [frame], [], is_centering)
    if not agree(run_whole(reflected, frame), run_whole(adapter, frame), adapter.W_E.dtype):
        raise AnchorHooksError(
            f"{adapter.name} can't be anchored: in a trial, something else than its embeddings, attention, MLPs and "
            "head read or changed the stream. Use ah.Project with a LEACE fit instead."
        )
    return is_centering


@torch.no_grad()
def rewired(
    adapter: Adapter, route: Route, text: Iterable[Frame], contrasts: Sequence[Contrast], is_centering: bool
) -> Adapter:
    """A copy of the model in which the concepts travel on the route's axes."""
    returns = _returns(adapter, route, text, contrasts, is_centering)
    twin = adapter.copy()
    norms: dict[nn.Module, Norm] = {}
    for weight, axis, is_embedding in twin.writers():
        written = weight.movedim(axis, -1)
        written.copy_(route.routed(widened(written), is_embedding))
    for reader in twin.readers():
        norm = norms.get(reader.norm) or norms.setdefault(reader.norm, Norm.of(reader.norm, twin))
        _read_from_axes(reader, norm, route.axes, returns[reader.point])
    return twin


def _returns(
    adapter: Adapter, route: Route, text: Iterable[Frame], contrasts: Sequence[Contrast], is_centering: bool
) -> dict[Point, Vectors]:
    """For each point that is read, what to add to a normalized state for each unit on an axis, to undo the route.

    That would be exactly `old - axis`, but for the embeddings' own encoding and a slight change in length, so it is
    regressed. The differences between a contrast's sides count for more, as the concepts' effects rest on those.
    """
    points = list(dict.fromkeys(reader.point for reader in adapter.readers()))
    count = len(route.axes)

    def rows_by_point(frame: Frame) -> Iterator[Float[Tensor, "line column both"]]:
        """What a routed state has on the axes, and then what it lacks of the original."""
        states = run_to(adapter, frame, points)[1]
        for point in points:
            original = widened(states[point])
            routed = route.routed_stream(original, widened(states[adapter.stream[0]]).to(original))
            original, routed = _normalized(original, is_centering), _normalized(routed, is_centering)
            yield torch.cat([routed @ route.axes.T.to(routed), original - routed], dim=-1)

    def products(rows: Float[Tensor, "row both"]) -> Float[Tensor, "concept both"]:
        return (rows[:, :count].T @ rows).cpu().double() / len(rows)

    def of_text(frame: Frame) -> Float[Tensor, "point concept both"]:
        return torch.stack([products(rows[frame.real.to(rows.device)]) for rows in rows_by_point(frame)])

    def of_contrast(contrast: Contrast) -> Float[Tensor, "point concept both"]:
        differences = (side_difference(contrast.at_chosen(rows)) for rows in rows_by_point(contrast.frame))
        return torch.stack([products(rows) for rows in differences])

    sums = torch.stack([of_text(frame) for frame in text]).mean(0)
    for contrast in contrasts:
        sums += _CONTRAST_WEIGHT / len(contrasts) * of_contrast(contrast)
    return dict(zip(points, torch.linalg.solve(sums[..., :count], sums[..., count:]), strict=True))


def _read_from_axes(reader: Reader, norm: Norm, axes: Vectors, returns: Vectors) -> None:
    """Make a reader act as if `returns` had been added to the normalized state, for each unit on the axes."""
    per_gain = torch.where(norm.gain != 0, 1 / norm.gain, 0.0)
    reads = axes * per_gain  # what is on the axes, from the norm's output
    offsets = reads @ norm.shift
    if reader.bias is None and norm.is_centering and norm.shift.any():
        # No bias can cancel the shift. But a centered state sums to 0, so reading that sum as well gives a constant.
        reads = reads - (offsets / (per_gain @ norm.shift))[:, None] * per_gain
    weight = reader.weight.movedim(reader.axis, -1)
    wide = widened(weight)
    responses = wide @ (returns * norm.gain).T.to(wide)
    weight.copy_(wide + responses @ reads.to(wide))
    if reader.bias is not None:
        reader.bias.copy_(widened(reader.bias) - responses @ offsets.to(wide))


def _normalized(states: States, is_centering: bool) -> States:
    states = states - states.mean(-1, keepdim=True) if is_centering else states
    return F.normalize(states, dim=-1) * states.shape[-1] ** 0.5
