"""From line-by-line scores to the suppression study's statistics."""

import numpy as np
import scipy.stats
import xarray as xr

import anchor_hooks as ah
from anchor_adapters.inputs import Array
from anchor_hooks.colors.studies.scoring import GROUPS, LINES, by_group, mean_over

KINDS = ("true", "red_operand", "visible_operand", "neighbor", "other")
GROUP_MEANS = ("accuracy", "response", "damage", "off_vocabulary_mass", "displacement", "prompt_write_sum")


def with_outcomes(scores: xr.Dataset) -> xr.Dataset:
    """Add each line's accuracy and damage."""
    is_right = scores.prediction == xr.DataArray(LINES.answer_tokens.numpy(), dims="line")
    damage = scores.response.sel(edit="clean", drop=True) - scores.response
    return scores.assign(accuracy=is_right.astype(float), damage=damage.transpose(*scores.response.dims))


def summarize(scores: xr.Dataset) -> xr.Dataset:
    """Means by group of lines and by dose, and what red lines decode to. Any dimension of seeds is kept."""
    scores = with_outcomes(scores)
    bins = {label: LINES.dose_bin == number for number, label in enumerate(ah.colors.DOSE_BINS)}
    summary = scores.drop_dims("line").assign({name: by_group(scores[name]) for name in GROUP_MEANS})
    return summary.assign({"damage_by_bin": mean_over(scores.damage, "dose_bin", bins)} | _red_answers(scores))


def seed_agreement(prediction: xr.DataArray) -> float:
    """The share of red lines on which most seeds decode one same answer."""
    answers = prediction.isel(line=LINES.red).transpose("seed", "line").values
    votes = (answers[:, None] == answers).sum(0).max(0)
    return float((2 * votes > len(answers)).mean()) if len(answers) > 1 else np.nan


def seed_variance(values: xr.DataArray) -> xr.DataArray:
    """With one degree of freedom spent on the mean, so NaN for a single seed."""
    count = values.sizes["seed"]
    return values.var("seed") * (count / (count - 1) if count > 1 else np.nan)


def noise_floor(a: xr.DataArray, b: xr.DataArray) -> float:
    """Twice the pooled between-seed standard deviation, with variances averaged over any other dimension."""
    return float(2 * np.sqrt((seed_variance(a).mean() + seed_variance(b).mean()) / 2))


def ratio_interval(top: xr.DataArray, bottom: xr.DataArray) -> tuple[float, float] | None:
    """Fieller's 95% interval for a ratio of two seed means. None if the seeds can't tell the bottom from 0."""
    count = top.sizes["seed"]
    if count < 2:
        return None
    means = np.array([top.mean(), bottom.mean()])
    # The ratios r for which `top - r * bottom` could have a mean of 0 are those between a quadratic's roots.
    terms = np.outer(means, means) - scipy.stats.t.ppf(0.975, count - 1) ** 2 * np.cov(top, bottom) / count
    if terms[1, 1] <= 0:
        return None
    low, high = sorted(np.roots([terms[1, 1], -2 * terms[0, 1], terms[0, 0]]).real)
    return float(low), float(high)


def plain(values: Array | None) -> object:
    """Numbers for JSON, which has no NaN."""
    array = np.asarray(values)
    if array.dtype.kind == "f":
        array = np.where(np.isfinite(array), array.astype(float).round(6) + 0.0, np.array(None))
    return array.tolist()


def _red_answers(scores: xr.Dataset) -> dict[str, xr.DataArray]:
    decoded = scores.prediction.isel(line=GROUPS["red"]).transpose(..., "line")
    red = LINES[GROUPS["red"]]
    is_color = np.isin(decoded.values, ah.colors.TOKENS)
    color = np.where(is_color, np.searchsorted(ah.colors.TOKENS, decoded.values), -1)
    is_neighbor = is_color & (abs(ah.colors.LEVELS[color] - ah.colors.LEVELS[red.answer]).max(-1) <= 1)
    matches = [color == red.answer, color == red.red_operand, color == red.visible_operand, is_neighbor]
    kind = decoded.copy(data=np.select(matches, KINDS[:-1], KINDS[-1]))

    def distance_to(colors: np.ndarray) -> xr.DataArray:
        distance = np.linalg.norm(ah.colors.RGB[color] - ah.colors.RGB[colors], axis=-1)
        return decoded.copy(data=np.where(is_color, distance, np.nan)).mean("line")

    return {
        "red_answers": (kind == xr.DataArray(list(KINDS), {"kind": list(KINDS)})).sum("line"),
        "red_answer_distance": distance_to(red.answer),
        "red_answer_distance_to_visible": distance_to(red.visible_operand),
    }
