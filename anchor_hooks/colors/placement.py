"""How well a model has placed a concept on its axis, and what that cost on the task."""

import numpy as np
import torch
import xarray as xr
from jaxtyping import Float

from anchor_adapters.ngpt.model import NGPT
from anchor_hooks.colors.lines import held_out_lines
from anchor_hooks.colors.palette import NAMES, REDNESS, SIMILARITY, TOKENS, check_vocabulary
from anchor_hooks.edits.attaching import record

SHARPNESS = 8
"""Labels, and the margin's weights, go with this power of a color's redness."""
_PENALTIES = 10.0 ** np.arange(-4, 2)
_FOLDS = 5


@torch.no_grad()
def op1_states(model: NGPT) -> Float[np.ndarray, "slice color d_model"]:
    """Each color's state as the first token of a line.

    Args:
        model: A model of the color task.
    """
    check_vocabulary(model)
    with record(model) as recording:
        model(TOKENS[:, None], return_type=None)
    return torch.stack([recording.states(index)[:, 0] for index in recording.adapter.slices]).cpu().double().numpy()


def margin(alignment: Float[np.ndarray, " color"], concept: Float[np.ndarray, " color"]) -> float:
    """How much better aligned the concept's colors are than colors at large."""
    return float(np.average(alignment, weights=concept**SHARPNESS) - alignment.mean())


def placement(model: NGPT, axis: int = 0) -> xr.Dataset:
    """Held-out accuracy, and the margin, mean alignment, grading r² and leak R² of redness on `axis`.

    All but accuracy are on each color's op1 state, averaged over slices. The margin is the redness⁸-weighted mean
    alignment minus the plain mean. Grading r² compares alignment with similarity to red. Leak R² is how well redness
    reads without the axis; raw RGB scores 0.86.

    Args:
        model: A model of the color task.
        axis: The coordinate of the residual stream that redness was anchored on.
    """
    states = op1_states(model)
    held_out = held_out_lines()
    alignment = states[..., axis].mean(0)
    with torch.no_grad():
        decoded = model(held_out.tokens[:, :4])[:, -1].argmax(-1).cpu()
    statistics = {
        "held_out_accuracy": float((decoded == held_out.answer_tokens).double().mean()),
        "margin": margin(alignment, REDNESS),
        "mean_alignment": alignment.mean(),
        "grading_r2": np.corrcoef(alignment, SIMILARITY)[0, 1] ** 2,
        "leak_r2": ("slice", [nested_ridge_r2(np.delete(each, axis, axis=1), REDNESS) for each in states]),
        "alignment": (("slice", "color"), states[..., axis]),
    }
    return xr.Dataset(statistics, {"slice": np.arange(len(states)), "color": list(NAMES)})


def nested_ridge_r2(x: Float[np.ndarray, "color feature"], z: Float[np.ndarray, " color"]) -> float:
    """Held-out R² over interleaved folds, with the penalty chosen by the same scheme inside each."""
    predicted = np.empty_like(z)
    for test in _interleaved(len(z)):
        x_fit, z_fit = x[~test], z[~test]
        errors = sum(
            ((_ridge_paths(x_fit[~inner], z_fit[~inner], x_fit[inner]) - z_fit[inner]) ** 2).sum(1)
            for inner in _interleaved(len(z_fit))
        )
        predicted[test] = _ridge_paths(x_fit, z_fit, x[test])[np.argmin(errors)]
    return float(1 - ((predicted - z) ** 2).mean() / z.var())


def _interleaved(count: int) -> np.ndarray:
    return np.arange(count) % _FOLDS == np.arange(_FOLDS)[:, None]


def _ridge_paths(x: np.ndarray, z: np.ndarray, new: np.ndarray) -> Float[np.ndarray, "penalty new"]:
    centered = x - x.mean(0)
    values, vectors = np.linalg.eigh(centered.T @ centered)
    weights = (z @ centered @ vectors) / (values + _PENALTIES[:, None])
    return weights @ ((new - x.mean(0)) @ vectors).T + z.mean()
