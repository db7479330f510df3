import numpy as np
import pytest
import torch
import xarray as xr
from sklearn.linear_model import RidgeClassifier
from sklearn.metrics import balanced_accuracy_score
from sklearn.model_selection import PredefinedSplit, cross_val_predict

import anchor_hooks as ah
from anchor_adapters.cache_reading import trace_of
from helpers import close, randn, random_tokens, refused, shared

TOKENS = random_tokens(90, 3)
LEVELS = (random_tokens(90, 4, seed=1) % 5).view(90, 2, 2).numpy() / 4


def ridge(x, y, fit):
    x = x.double().numpy()
    centered = x[fit] - x[fit].mean(0)
    weights = np.linalg.solve(centered.T @ centered + 1e-2 * np.eye(x.shape[1]), centered.T @ y[fit])
    return (x - x[fit].mean(0)) @ weights + y[fit].mean(0)


def test_strict_folds_drop_a_level_in_every_role(model):
    cache = ah.cache_stream(model, TOKENS)
    probed, expected = ah.probe_map(cache, {"a": LEVELS[:, 0], "b": LEVELS[:, 1]}), np.empty_like(LEVELS)
    for channel in range(2):
        for level in np.unique(LEVELS):
            has = LEVELS[:, :, channel] == level
            expected[:, :, channel][has] = ridge(cache["resid_post", 1][:, 2], LEVELS[:, :, channel], ~has.any(1))[has]
    close(probed.prediction.sel(slice=2, position=2), expected, 1e-8)
    close(probed.r2.sel(slice=2, position=2), 1 - ((expected - LEVELS) ** 2).mean(0) / LEVELS.var(0), 1e-8)
    assert probed.r2.target.values.tolist() == ["a", "b"]


def test_labelled_targets_are_read_by_name(ngpt):
    cache, targets = ah.cache_stream(ngpt, TOKENS), xr.DataArray(LEVELS, {"slice": 0}, ("line", "target", "channel"))
    close(ah.probe_map(cache, targets.T).r2, ah.probe_map(cache, LEVELS).r2)


def test_your_own_folds_on_ragged_lines(model):
    mask, folds, y = torch.ones_like(TOKENS), np.array(list("abc") * 30), randn(90).numpy()
    mask[:20, 2] = 0
    cache = ah.cache_stream(model, TOKENS, attention_mask=mask)
    found = ah.probe_map(cache, y, folds).prediction.sel(slice=1, position=2).values
    expected = ridge(cache["resid_post", 0][20:, 2], y[20:].astype(float), folds[20:] != "b")
    close(found[20:][folds[20:] == "b"], expected[folds[20:] == "b"], 1e-8)
    assert np.isnan(found[:20]).all()


def test_a_constant_site_scores_the_folds_own_floor(anchored):
    lines = ah.colors.probe_lines()
    r2 = ah.probe_map(ah.cache_stream(anchored, lines.tokens[:, :2]), lines.rgb).r2
    close(r2.sel(slice=0, position=1)[1], [-0.5594] * 3, 1e-4)


@pytest.mark.parametrize(
    ("targets", "folds", "message"),
    [
        (LEVELS[:5], "strict", r"shape \[5, 2, 2\]"),
        (np.arange(90) % 2, "strict", "folds=5"),
        (np.full(90, np.nan), 3, "NaN"),
        (LEVELS, "loose", "folds must be"),
        (LEVELS, 1, "folds must be"),
    ],
)
def test_bad_targets_and_folds_are_named(ngpt, targets, folds, message):
    with refused(message):
        ah.probe_map(ah.cache_stream(ngpt, TOKENS), targets, folds)


@pytest.mark.parametrize("gap", [np.nan, -100])
def test_a_line_whose_target_is_missing_is_left_out(ngpt, gap):
    tokens = random_tokens(30, 2)
    targets, folds, kept = tokens[:, 0].numpy() / 100, np.arange(30) % 3, np.arange(30) % 4 > 0
    with_gaps = ah.probe_map(ah.cache_stream(ngpt, tokens), np.where(kept, targets, gap), folds)
    close(with_gaps.r2, ah.probe_map(ah.cache_stream(ngpt, tokens[kept]), targets[kept], folds[kept]).r2, 1e-4)
    assert with_gaps.prediction.isel(line=~kept).isnull().all()


def test_classes_at_one_position_are_scored_as_a_ridge_classifier_is():
    lines = [row[: 3 + number % 3] for number, row in enumerate(random_tokens(60, 5).tolist())]
    cache = ah.cache_stream(shared("llama-plain"), lines)
    states = trace_of(cache).state(2, -1).double().numpy()
    names = np.array(["cat", "dog", "eel"])[states[:, :3].argmax(1)]
    for labels in (names, names == "cat"):
        fold = np.array([(labels[: line + 1] == labels[line]).sum() % 5 for line in range(60)])
        predicted = cross_val_predict(RidgeClassifier(0.01), states, labels, cv=PredefinedSplit(fold))
        found = ah.probe_map(cache, labels.tolist(), position=-1).accuracy
        assert found.dims == ("slice",)
        close(found[2], balanced_accuracy_score(labels, predicted))
    assert ah.probe_map(cache, [None, *names[1:]]).accuracy.dims == ("slice", "position")
    with refused("needs 2 to"):
        ah.probe_map(cache, ["cat"] * 60)
