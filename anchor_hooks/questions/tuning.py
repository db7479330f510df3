"""Choosing the best edit within a KL budget, and reporting it on lines that had no say."""

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
import xarray as xr

from anchor_adapters.adapting import adapt
from anchor_adapters.base import Model
from anchor_adapters.errors import AnchorHooksError, real_number, whole_number
from anchor_adapters.frame import Frame
from anchor_adapters.inputs import Array, Lines
from anchor_hooks.analysis import metrics
from anchor_hooks.analysis.arms import Arm, Arms, Axes, check_distinct, listed_arms
from anchor_hooks.questions.groups import line_groups
from anchor_hooks.questions.measuring import LineMetric, value_by_line

_PARTS = ["tuning", "held out"]


@dataclass(frozen=True, repr=False)
class Tuned:
    """What `ah.tune` gives.

    Args:
        edit: The edit that was chosen.
        settings: Its label along each of the grid's dimensions.
        results: The mean `metric` and `kl` of every edit, and the `unedited` metric, for each `part`: "tuning" and
            "held out". An edit that is over the budget has a metric of NaN.
    """

    edit: Arm
    settings: dict[str, Hashable]
    results: xr.Dataset

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={label!r}" for name, label in self.settings.items())
        table = self.results.sel(self.settings, drop=True).to_dataframe()
        return f"Tuned({settings})\n{table.to_string(float_format='{:.4f}'.format)}"


def tune(
    model: Model,
    grid: Arms,
    lines: Lines,
    metric: LineMetric,
    text: Lines,
    max_kl: float = 0.1,
    *,
    groups: Array | None = None,
    held_out: float = 0.5,
    seed: int = 0,
    batch_size: int | None = None,
    progress: bool = True,
) -> Tuned:
    """The edit with the highest metric, among those that keep within a KL budget.

    It is chosen on a part of the lines and of the text. Report the other part: the best of many is flattered by the
    lines that chose it.

    Args:
        model: Any model.
        grid: The edits to try: an `ah.Grid`, a dict or a list.
        lines: What the metric is measured on: text, chats, ids or a tokenizer's output.
        metric: One of `ah.metrics`, or a function of a `Trace`, that gives a number for each line. Higher is better.
        text: Ordinary lines, on which the edit should change little.
        max_kl: The budget: the mean KL from the clean model on `text`, in nats a token.
        groups: A label for each line, such as its template or its pair. A group stays on one side, as repeats do.
        held_out: The share of the groups, and of the text's lines, to report on.
        seed: Decides the split.
        batch_size: As for `ah.sweep`.
        progress: Whether to show progress bars.
    """
    adapter, axes = adapt(model), Axes()
    arms = {str(number): arm for number, arm in enumerate(listed_arms(grid, axes))}
    if not axes:
        raise AnchorHooksError("tune needs several edits to choose among: an ah.Grid, a dict or a list.")
    check_distinct([*axes, "part", "metric", "kl", "unedited"], "results")
    max_kl, share = real_number("max_kl", max_kl, 0), real_number("held_out", held_out, 0.01, 0.99)
    rng = np.random.default_rng(whole_number("seed", seed, 0))
    frame, ordinary = adapter.frame(lines), adapter.frame(text)
    is_held, is_held_text = _split("lines", frame, groups, share, rng), _split("text", ordinary, None, share, rng)
    unedited = _by_part(value_by_line(model, frame, None, metric, batch_size), is_held)

    kl = _by_part(value_by_line(model, ordinary, arms, metrics.kl(), batch_size, progress), is_held_text)
    cost = kl.sel(part="tuning")
    affordable = {label: arms[label] for label in cost.edit.values[cost.values <= max_kl]}
    if not affordable:
        raise AnchorHooksError(
            f"No edit keeps within max_kl={max_kl:g}. The cheapest costs {float(cost.min()):.3g}, so raise the budget "
            "or add weaker edits."
        )
    scores = _by_part(value_by_line(model, frame, affordable, metric, batch_size, progress), is_held).reindex_like(kl)
    tuning = scores.sel(part="tuning").values
    if np.isnan(tuning).all():
        raise AnchorHooksError("Under every edit within the budget, the metric is NaN for some line.")
    best = int(np.lexsort([cost.values, -tuning])[0])  # of equals, the cheapest; NaN sorts last

    shape = [*map(len, axes.values()), len(_PARTS)]
    variables = {
        name: ((*axes, "part"), each.values.reshape(shape)) for name, each in {"metric": scores, "kl": kl}.items()
    }
    results = xr.Dataset(variables, axes | {"part": _PARTS}).assign(unedited=unedited)
    indices = np.unravel_index(best, shape[:-1])
    settings = {name: labels[index] for (name, labels), index in zip(axes.items(), indices, strict=True)}
    return Tuned(arms[str(best)], settings, results)


def _split(name: str, frame: Frame, groups: Array | None, share: float, rng: np.random.Generator) -> np.ndarray:
    """Which lines are held out."""
    numbers = line_groups(frame, groups)
    if (count := numbers.max() + 1) < 2:
        raise AnchorHooksError(f"{name} needs two or more different lines or groups, to choose on and to report on.")
    return rng.permutation(count)[numbers] < np.clip(round(share * count), 1, count - 1)


def _by_part(values: xr.DataArray, is_held_out: np.ndarray) -> xr.DataArray:
    means = [values.isel(line=lines).mean("line", skipna=False) for lines in (~is_held_out, is_held_out)]
    return xr.concat(means, "part").assign_coords(part=_PARTS).transpose(..., "part")
