"""Putting a route into a model's weights: writers send the concepts to their axes, and readers take them back."""

from collections.abc import Iterable, Iterator, Sequence

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from anchor_adapters.base import Adapter, Reader
from anchor_adapters.errors import AnchorHooksError
from anchor_adapters.frame import Frame
from anchor_adapters.geometry import widened
from anchor_adapters.points import Point
from anchor_adapters.running import run_to, run_whole
from anchor_adapters.survey import agree, sample_frame
from anchor_hooks.anchoring.effects import Contrast, side_difference
from anchor_hooks.anchoring.norms import Norm, centers_its_stream, normalized
from anchor_hooks.anchoring.route import Encoding, Route, Vectors

_CONTRAST_WEIGHT = 3.0
_ROWS_AT_ONCE = 4096


@torch.no_grad()
def check_can_rewire(adapter: Adapter) -> None:
    """Refuse a model whose writers and readers we don't know in full.

    Reflecting the stream changes no length, so a copy that is rewired that way must give the very same logits.
    """
    if adapter.on_sphere:
        raise AnchorHooksError("ah.anchor is for pretrained language models. An nGPT is anchored by ah.train.")
    try:
        list(adapter.writers())
        list(adapter.readers())
    except AnchorHooksError as error:
        raise AnchorHooksError(f"{adapter.name} can't be anchored. {error}") from error
    if adapter.W_E.shape[1] != adapter.width:
        raise AnchorHooksError(f"{adapter.name} can't be anchored: its embedding is projected into the stream.")
    frame = sample_frame(adapter)
    expected = run_whole(adapter, frame)
    if expected.isnan().any():
        raise AnchorHooksError(f"{adapter.name} can't be anchored: its logits are NaN. Check its weights and dtype.")

    direction = torch.randn(1, adapter.width, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    direction = F.normalize(direction - direction.mean(), dim=1)
    reflection = Route(Encoding(direction, direction), Encoding(0 * direction, 0 * direction), axes=-direction)
    reflected = rewired(adapter, reflection, [frame], [])
    if not agree(run_whole(reflected, frame), expected, adapter.W_E.dtype):
        raise AnchorHooksError(
            f"{adapter.name} can't be anchored: in a trial, something else than its embeddings, attention, MLPs and "
            "head read or changed the stream. Use ah.Project with a LEACE fit instead."
        )


@torch.no_grad()
def rewired(adapter: Adapter, route: Route, text: Iterable[Frame], contrasts: Sequence[Contrast]) -> Adapter:
    """A copy of the model in which the concepts travel on the route's axes."""
    returns = _returns(adapter, route, text, contrasts)
    twin = adapter.copy()
    for weight, axis, is_embedding in twin.writers():
        for written in _in_parts(weight.movedim(axis, -1)):
            written.copy_(route.routed(widened(written), is_embedding))
    for reader in twin.readers():
        _read_from_axes(reader, Norm.of(reader.norm, twin), route.axes, returns[reader.point])
    return twin


def _returns(
    adapter: Adapter, route: Route, text: Iterable[Frame], contrasts: Sequence[Contrast]
) -> dict[Point, Vectors]:
    """For each point that is read, what to add to a normalized state for each unit on an axis, to undo the route.

    That would be exactly `old - axis`, but for the embeddings' own encoding and a slight change in length, so it is
    regressed. The differences between a contrast's sides count for more, as the concepts' effects rest on those.
    """
    points = list(dict.fromkeys(reader.point for reader in adapter.readers()))
    count, is_centering = len(route.axes), centers_its_stream(adapter)

    def rows_by_point(frame: Frame) -> Iterator[Float[Tensor, "line column both"]]:
        """What a routed state has on the axes, and then what it lacks of the original."""
        states = run_to(adapter, frame, points)[1]
        for point in points:
            original = widened(states[point])
            routed = route.routed_stream(original, widened(states[adapter.stream[0]]).to(original))
            original, routed = normalized(original, is_centering), normalized(routed, is_centering)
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
    responses = []
    for rows in _in_parts(weight):
        wide = widened(rows)
        responses.append(wide @ (returns * norm.gain).T.to(wide))
        rows.copy_(wide + responses[-1] @ reads.to(wide))
    if reader.bias is not None:
        reader.bias.copy_(widened(reader.bias) - torch.cat(responses) @ offsets.to(responses[0]))


def _in_parts(weight: Tensor) -> tuple[Tensor, ...]:
    """Views of a weight whose last axis faces the stream. A whole embedding in float32 could fill a GPU."""
    return torch.atleast_2d(weight).split(_ROWS_AT_ONCE)
