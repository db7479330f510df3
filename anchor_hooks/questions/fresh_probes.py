"""Classifiers that are trained anew on some states, and scored on lines that they never saw."""

import warnings

import numpy as np
from jaxtyping import Bool, Float, Int
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedGroupKFold
from sklearn.neural_network import MLPClassifier

from anchor_adapters.errors import AnchorHooksError

PROBES = ("linear", "MLP")
Classes = Int[np.ndarray, " line"]
Folds = list[tuple[np.ndarray, np.ndarray]]
"""The lines to train on and the lines to score, for each fold."""
Matrix = Float[np.ndarray, "_line _feature"]

_MOST_FOLDS = 5
_FEWEST_GROUPS = 4
# Less than this share of the states' size is rounding, which an edit leaves in the direction that it removed.
_ROUNDING = 1e-3


def grouped_folds(classes: Classes, groups: Classes, seed: int) -> Folds:
    """Folds that keep each group whole, and the classes as even as that allows."""
    fewest = min(len(np.unique(groups[classes == each])) for each in np.unique(classes))
    if fewest < _FEWEST_GROUPS:
        raise AnchorHooksError(
            f"A class is in only {fewest} different lines or groups. An audit needs {_FEWEST_GROUPS}, and dozens to "
            "show that a concept is gone."
        )
    splitter = StratifiedGroupKFold(min(fewest, _MOST_FOLDS), shuffle=True, random_state=seed)
    return [(train, test) for train, test in splitter.split(classes, classes, groups) if len(test)]


def read_rightly(states: Matrix, classes: Classes, folds: Folds, seed: int) -> Bool[np.ndarray, "probe line"]:
    """Whether each probe, trained on the other folds, gives each line its class."""
    is_right = np.zeros((len(PROBES), len(classes)), bool)
    for train, test in folds:
        seen, unseen = _standardized(states[train], states[test])
        # Each class counts alike, or a probe could pass over a rare one.
        even = _evened(classes[train])
        linear = LogisticRegression(class_weight="balanced", max_iter=200)
        mlp = MLPClassifier((64,), solver="lbfgs", alpha=1.0, max_iter=200, tol=1e-3, random_state=seed)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            linear.fit(seen, classes[train])
            mlp.fit(seen[even], classes[train][even])
        is_right[:, test] = [probe.predict(unseen) == classes[test] for probe in (linear, mlp)]
    return is_right


def resampled_weights(
    classes: Classes, groups: Classes, draws: int, rng: np.random.Generator
) -> Float[np.ndarray, "draw line"]:
    """Weights whose product with `is_right` is a balanced accuracy: first the plain one, then bootstraps of the groups.

    It is the Bayesian bootstrap, in which no draw can lose a class.
    """
    by_group = rng.standard_exponential((1 + draws, groups.max() + 1), dtype=np.float32)
    by_group[0] = 1
    weights, is_of_class = by_group[:, groups], classes[:, None] == np.unique(classes)
    totals = weights @ is_of_class
    return weights / (totals @ is_of_class.T) / is_of_class.shape[1]


def widened_for_folds(accuracy: Float[np.ndarray, "probe draw"], folds: int) -> Float[np.ndarray, "probe draw"]:
    """Folds share training lines, so their errors go together, which resampling can't see (Nadeau and Bengio, 2003)."""
    plain = accuracy[:, :1]
    return (plain + (accuracy - plain) * np.sqrt(1 + folds / (folds - 1))).clip(0, 1)


def _standardized(seen: Matrix, unseen: Matrix) -> tuple[Matrix, Matrix]:
    """With each feature scaled by the lines that are `seen`, and turned into their span, where it is smaller."""
    mean, least = seen.mean(0), _ROUNDING * np.sqrt(np.square(seen).mean())
    scale = np.maximum(seen.std(0), max(least, np.finfo(seen.dtype).tiny))
    seen, unseen = (seen - mean) / scale, (unseen - mean) / scale
    if len(seen) >= seen.shape[1]:
        return seen, unseen
    span = np.linalg.qr(seen.T)[0]
    return seen @ span, unseen @ span


def _evened(classes: Classes) -> Int[np.ndarray, " drawn"]:
    """Lines, with those of smaller classes repeated until all are as large."""
    kinds, counts = np.unique(classes, return_counts=True)
    return np.concatenate([np.resize(np.flatnonzero(classes == each), counts.max()) for each in kinds])
