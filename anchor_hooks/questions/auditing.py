"""Whether an edit has removed a concept, and at what cost."""

import itertools
from dataclasses import replace
from typing import cast

import numpy as np
import torch
import xarray as xr
from tqdm.auto import tqdm

from anchor_adapters.adapting import adapt
from anchor_adapters.base import Adapter, Model
from anchor_adapters.errors import AnchorHooksError, brief, whole_number
from anchor_adapters.frame import Frame
from anchor_adapters.inputs import Array, Lines, as_python
from anchor_adapters.points import STREAM
from anchor_adapters.positions import Selection
from anchor_adapters.trace import Trace
from anchor_hooks.analysis import metrics
from anchor_hooks.analysis.arms import Arm, made_for, plan_of
from anchor_hooks.analysis.sweeps import sweep
from anchor_hooks.edits.edit import Chain, Edit
from anchor_hooks.edits.operators import SubspaceOperator
from anchor_hooks.edits.placement import Indices, Placed, Subspaces, parse_subspaces
from anchor_hooks.questions.audit_report import Audit
from anchor_hooks.questions.groups import line_groups
from anchor_hooks.questions.measuring import value_by_line
from anchor_hooks.subspaces.labels import parse_labels
from anchor_hooks.subspaces.subspace import Feature, Subspace
lazy from anchor_hooks.questions import fresh_probes  # scikit-learn is slow to import

MAX_LINES = 20_000
_DRAWS = 4000
_USUAL_SLICES = 4


def audit(
    model: Model,
    edit: Arm,
    lines: Lines,
    labels: Array,
    text: Lines,
    *,
    groups: Array | None = None,
    position: Selection | None = None,
    slices: Indices | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    progress: bool = True,
) -> Audit:
    """Train fresh linear and MLP probes for a concept, before and after an edit, and score them on held-out lines.

    Beside them are two controls: the edited states with shuffled labels, and the same edit along random directions.

    Args:
        model: Any model.
        edit: An edit, another model such as an ablated one, or a function from the model to one of those.
        lines: Up to 20,000, as text, chats, ids or a tokenizer's output. Give others than the edit was fitted on.
        labels: Each line's class. Lines labelled -100, NaN or None are left out.
        text: Ordinary lines, on which the KL from the clean model is measured.
        groups: A label for each line, such as its template or its pair. A group stays in one fold, as repeats do.
        position: The token whose state is probed. By default the last, or on the nGPT the `=`.
        slices: Where to probe. By default, four from the first that the edit reaches to the last.
        seed: Decides the folds, the controls and the intervals.
        batch_size: As for `ah.sweep`.
        progress: Whether to show a progress bar.
    """
    adapter, seed = adapt(model), whole_number("seed", seed, 0, 2**32 - 1)
    frame, ordinary = adapter.frame(lines), adapter.frame(text)
    if (count := max(len(frame.real), len(ordinary.real))) > MAX_LINES:
        raise AnchorHooksError(f"An audit takes up to {MAX_LINES:,} lines, and these are {count:,}. Give a sample.")
    is_labelled, classes = _classes(labels, len(frame.real))
    group = line_groups(frame, groups)[is_labelled]
    folds = fresh_probes.grouped_folds(classes, group, seed)
    edit = made_for(model, edit)
    depths = _slices(adapter, edit, slices)
    arms = {"before": None, "after": edit} | _random_control(edit, seed)

    states = _states(adapter, frame, arms, depths, position, batch_size).isel(line=is_labelled)
    edits = {name: arm for name, arm in arms.items() if name != "before"}
    kl = value_by_line(adapter, ordinary, edits, metrics.kl(), batch_size)

    rng = np.random.default_rng(seed)
    tasks = {name: (name, classes) for name in arms} | {"shuffled labels": ("after", rng.permutation(classes))}
    accuracies = []
    for (arm, wanted), depth in tqdm([*itertools.product(tasks.values(), depths)], "Probing", disable=not progress):
        is_right = fresh_probes.read_rightly(states.sel(edit=arm).values[:, depths.index(depth)], wanted, folds, seed)
        weights = fresh_probes.resampled_weights(wanted, group, _DRAWS, np.random.default_rng(seed))
        accuracies.append(fresh_probes.widened_for_folds(is_right @ weights.T, len(folds)))
    accuracy = xr.DataArray(
        np.reshape(accuracies, (len(tasks), len(depths), len(fresh_probes.PROBES), -1)),
        {"arm": list(tasks), "slice": depths, "probe": list(fresh_probes.PROBES)},
        ("arm", "slice", "probe", "draw"),
    )
    each_line = np.arange(kl.sizes["line"])
    kl_weights = fresh_probes.resampled_weights(0 * each_line, line_groups(ordinary), _DRAWS, rng)
    mean_kl = xr.DataArray(kl.values @ kl_weights.T, {"arm": list(edits)}, ("arm", "draw"))
    name = repr(edit) if isinstance(edit, Edit) else f"another model, {adapt(edit).name}"  # type: ignore[arg-type]
    about = {"model": adapter.name, "edit": name, "lines": len(classes), "groups": len(np.unique(group))}
    return Audit.of(accuracy, mean_kl, about | {"chance": 1 / (classes.max() + 1)})


def _classes(labels: object, lines: int) -> tuple[np.ndarray, np.ndarray]:
    """Which lines have a label, and the number of each one's class."""
    values, is_given = parse_labels(as_python(labels))
    if values.shape != (lines,):
        raise AnchorHooksError(f"labels has shape {list(values.shape)}. Give one class for each of the {lines} lines.")
    names, numbers = np.unique(values[is_given], return_inverse=True)
    if len(names) < 2:
        raise AnchorHooksError(f"The labels have only {brief(names.tolist())}. An audit needs two classes or more.")
    return is_given, numbers


def _slices(adapter: Adapter, edit: Arm, slices: Indices | None) -> list[int]:
    if edit is None:
        raise AnchorHooksError("Give the edit to audit. To probe the clean model, use ah.probe_map.")
    points = plan_of(adapter, adapter, edit).points
    if slices is not None:
        return [point.depth for point in Placed(slices=slices).points(adapter)]
    first = min((point.depth + (point.name != STREAM) for point in points), default=0)
    return np.unique(np.linspace(first, len(adapter.blocks), _USUAL_SLICES).round().astype(int)).tolist()


def _random_control(edit: Arm, seed: int) -> dict[str, Arm]:
    """The same edit along random directions, if all its operators have a subspace."""
    steps = edit.steps if isinstance(edit, Edit) else ()
    operators = [step for step in steps if isinstance(step, SubspaceOperator)]
    if not operators or len(operators) < len(steps):
        return {}
    # Not `seed` itself, from which the edit's own directions may have been drawn.
    seeds = np.random.default_rng(seed).integers(2**31, size=len(operators)).tolist()
    drawn = [
        replace(each, subspace=_random_like(each.subspace, own)) for each, own in zip(operators, seeds, strict=True)
    ]
    return {"random edit": Chain(tuple(drawn))}


def _random_like(given: Subspaces, seed: int) -> Subspaces:
    if not isinstance(parsed := parse_subspaces(given), Subspace):
        return {key: cast(Subspace, _random_like(each, seed)) for key, each in parsed.items}
    if not parsed.rank:
        return parsed
    random = replace(Subspace.random(parsed.d_model, parsed.rank, seed), point=parsed.point, gap=parsed.gap)
    return random if isinstance(parsed, Feature) else replace(random, mean=parsed.mean.detach())


def _states(
    adapter: Adapter,
    frame: Frame,
    arms: dict[str, Arm],
    depths: list[int],
    position: Selection | None,
    batch_size: int | None,
) -> xr.DataArray:
    """One token's states, by edit, line, depth and feature."""

    def read(trace: Trace) -> torch.Tensor:
        return torch.stack([trace.state(depth, position).cpu().float() for depth in depths], dim=1)

    metric = metrics.Metric(read, ("depth", "feature"), reads=position)
    states = sweep(adapter, frame, arms, {"states": metric}, batch_size=batch_size).states
    if not np.isfinite(states).all():
        raise AnchorHooksError("Under this edit the states are NaN or infinite, so no probe can be trained.")
    return states
