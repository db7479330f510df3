"""Where a behavior lives: the effect of taking each site from another input."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from anchor_adapters.adapting import adapt
from anchor_adapters.base import Adapter, Model
from anchor_adapters.errors import AnchorHooksError, brief
from anchor_adapters.frame import Frame, Mask
from anchor_adapters.geometry import States, widened
from anchor_adapters.inputs import Array, Lines
from anchor_adapters.points import STREAM, Point, point_name
from anchor_adapters.positions import Positions, Selection
from anchor_adapters.running import run_to
from anchor_adapters.trace import Trace
from anchor_hooks.analysis.batching import Batch, Job, in_batches
from anchor_hooks.analysis.caching import cache_stream
from anchor_hooks.analysis.labelling import coordinates
from anchor_hooks.analysis.metrics import Metric
from anchor_hooks.analysis.sweeps import sweep
from anchor_hooks.edits.attaching import points_to_keep
from anchor_hooks.edits.patch import Patch
from anchor_hooks.edits.placement import Placed
from anchor_hooks.edits.plan import Site
from anchor_hooks.questions.measuring import LineMetric, value_by_line


def patch_map(
    model: Model,
    source: Lines,
    target: Lines,
    metric: LineMetric,
    point: str | None = None,
    *,
    positions: Selection | None = None,
    method: Literal["patch", "gradient"] = "patch",
    attention_masks: tuple[Array | None, Array | None] = (None, None),
    batch_size: int | None = None,
    progress: bool = False,
) -> xr.DataArray:
    """The metric on `target`, with one site at a time taken from `source`.

        ah.patch_map(model, clean, corrupted, ah.metrics.logit_diff(right, wrong), point="z").mean("line")

    Args:
        model: Any model.
        source: The lines to take states from: one for each target, as long as it, or one for all.
        target: The lines to run.
        metric: One of `ah.metrics`, or a function of a `Trace`, that gives a number for each line.
        point: A point inside the blocks, such as "mlp_out". At "z" a site is one head, and otherwise one token.
        positions: At "z", the tokens at which a head is patched. By default, the whole prompt.
        method: "gradient" estimates every site from one backward pass (attribution patching). It is right to first
            order, so it can be far off where the two states differ much, as at the early slices.
        attention_masks: Which of the source's ids are real, and which of the target's.
        batch_size: As for `ah.sweep`.
        progress: Whether to show a progress bar.

    Returns:
        The metric by (slice, position, line); inside the blocks by (layer, position, line), or at "z" by (layer, head,
        line). It is NaN past a line's end. The coordinate `unpatched` has each line's metric without any patch.
    """
    adapter, name = adapt(model), point_name(point)
    if method not in ("patch", "gradient"):
        raise AnchorHooksError(f"method must be 'patch' or 'gradient', not {brief(method)}.")
    if positions is not None and name != "z":
        raise AnchorHooksError("positions= is for point='z'. Elsewhere the map has every position, so use .sel on it.")
    sources, targets = (adapter.frame(*each) for each in zip((source, target), attention_masks, strict=True))
    _check_lined_up(sources, targets)
    unpatched = value_by_line(adapter, targets, None, metric, batch_size).values
    cache = cache_stream(adapter, sources, point=name, batch_size=batch_size)
    patch = Patch(cache, point=name, positions=Positions(_selected(targets, positions)))

    if method == "patch":
        values = _patched(adapter, targets, patch, metric, batch_size, progress)
    else:
        with torch.inference_mode(False):
            values = unpatched + _slopes(adapter, targets, patch, metric, batch_size)
    dims = ("slice" if name == STREAM else "layer", "head" if name == "z" else "position", "line")
    coords = {key: each for key, each in coordinates(adapter, targets).items() if each[0] in dims}
    result = xr.DataArray(values, dims=dims, name="metric").assign_coords(coords | {"unpatched": ("line", unpatched)})
    if name == "z":
        return result
    return result.where(result.position < xr.DataArray(targets.lengths.cpu().numpy(), dims="line"))


def _check_lined_up(sources: Frame, targets: Frame) -> None:
    if len(sources.real) not in (1, len(targets.real)):
        counts = f"{len(sources.real)} lines, and target {len(targets.real)}"
        raise AnchorHooksError(f"source has {counts}. Give one source for each target, or one for all.")
    lengths = sources.lengths.expand_as(targets.lengths)
    for line in (lengths != targets.lengths).nonzero()[:1, 0].tolist():
        raise AnchorHooksError(
            f"In line {line} the source has {int(lengths[line])} tokens and the target {int(targets.lengths[line])}, "
            "so their positions don't line up. Swap words for others of as many tokens."
        )


def _selected(frame: Frame, positions: Selection | None) -> Mask:
    """As a mask, which never reaches into the tokens of an answer."""
    if positions is None:
        return frame.real
    Positions.of(positions).check(frame)
    return Positions.of(positions).select(frame)


def _patched(
    adapter: Adapter, frame: Frame, patch: Patch, metric: LineMetric, batch_size: int | None, progress: bool
) -> np.ndarray:
    """The metric by depth, position or head, and line."""
    is_on_stream = patch.point == STREAM
    depths = adapter.slices if is_on_stream else range(len(adapter.blocks))
    by_depth = [patch.at(slices=depth) if is_on_stream else patch.at(layers=depth) for depth in depths]
    if patch.point == "z":
        patches = [each.at(heads=head) for each in by_depth for head in range(adapter.n_heads)]
    else:
        masks = [frame.real & (frame.position == index) for index in range(int(frame.lengths.max()))]
        patches = [each.at(positions=mask) for each in by_depth for mask in masks]
    edits = {str(number): each for number, each in enumerate(patches)}
    swept = sweep(adapter, frame, edits, {"metric": metric}, batch_size=batch_size, progress=progress)
    return swept.metric.values.reshape(len(depths), -1, len(frame.real))


@dataclass(frozen=True, eq=False, repr=False)
class _PartialPatch(Patch):
    """Goes a share of the way to the cache's state, which differs by line and position at each point."""

    shares: dict[Point, Tensor] = field(kw_only=True)

    def move(self, states: States, site: Site) -> States:
        shares, frame = site.frame.for_each_line(self.shares[site.point]), site.frame
        share = shares.gather(1, frame.position[:, frame.window].cpu().clamp(0, shares.shape[1] - 1))
        return widened(states).lerp(widened(super().move(states, site)), share.to(widened(states))[..., None])


def _slopes(adapter: Adapter, frame: Frame, patch: Patch, metric: LineMetric, batch_size: int | None) -> np.ndarray:
    """How the metric changes as each site sets out toward the source, by depth, position or head, and line."""
    points = Placed(point=patch.point).points(adapter)
    shares = torch.zeros(len(points), len(frame.real), int(frame.lengths.max()), requires_grad=True)
    metric = metric if isinstance(metric, Metric) else Metric(metric)
    job = Job.of(adapter, frame, points_to_keep(adapter, metric.point))

    @torch.enable_grad()
    def work(batch: Batch) -> Tensor:
        by_point = dict(zip(points, shares, strict=True))
        edit = _PartialPatch(patch.cache, point=patch.point, positions=patch.positions, shares=by_point)
        editors = [*job.enclosing, edit.plan(adapter)]
        states = run_to(adapter, batch.frame, job.points, editors, keeps_graph=True)
        return _gradient(metric.measure, Trace(adapter, batch.frame, *states, editors, make_clean=batch.clean), shares)

    slopes = torch.zeros_like(shares)
    in_batches(job, frame, work, slopes.add_, batch_size)  # type: ignore[arg-type]
    if patch.point == "z":
        return slopes.sum(2).unflatten(0, (-1, adapter.n_heads)).numpy()
    return slopes.transpose(1, 2).numpy()


def _gradient(measure: Callable[[Trace], Array], trace: Trace, shares: Tensor) -> Tensor:
    values = measure(trace)
    if not isinstance(values, Tensor) or not values.requires_grad:
        raise AnchorHooksError("This metric has no gradient. Use one such as logit_diff, or method='patch'.")
    return torch.autograd.grad(values.sum(), shares)[0]
