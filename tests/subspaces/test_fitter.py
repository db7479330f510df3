import copy
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.decomposition import PCA
from sklearn.linear_model import Ridge

import anchor_hooks as ah
from anchor_hooks.subspaces import scatter
from helpers import close, randn, refused

# concept-erasure decorates a function with `torch.jit.script`, which PyTorch no longer has.
with mock.patch("torch.jit.script", lambda function: function, create=True):
    from concept_erasure import LeaceEraser

seeds = st.integers(0, 10**6)


def data(seed, count=200, width=12, columns=1):
    z = randn(count, columns, seed=seed).double()
    mixing = torch.eye(width) + 0.15 * randn(width, width, seed=seed + 1)
    return (randn(count, width, seed=seed + 2) @ mixing + 3).double() + z @ randn(
        columns, width, seed=seed + 3
    ).double(), z


def erase(subspace, x):
    return x - subspace.coefficients(x) @ subspace.basis


def covariance(x, z):
    return (x - x.mean(0)).T @ (z - z.mean(0)) / len(x)


@given(seeds, st.integers(1, 3))
def test_leace_leaves_no_covariance_and_agrees_with_concept_erasure(seed, columns):
    x, z = data(seed, columns=columns)
    erased = erase(ah.Subspace.leace(x, z), x)
    assert covariance(x, z).abs().max() > 0.1
    close(covariance(erased, z), torch.zeros(12, columns), 1e-10)
    theirs = LeaceEraser.fit(x, z, shrinkage=False, constrain_cov_trace=False, svd_tol=1e-9)
    close(erased, theirs(x), 1e-3)


def test_leace_on_classes_makes_their_means_coincide():
    x, z = data(0)
    labels = np.array(["a", "b", "c"])[np.digitize(z[:, 0], [-0.5, 0.5])]
    subspace = ah.Subspace.leace(x, labels)
    assert subspace.rank == 2
    for label in "abc":
        close(erase(subspace, x)[labels == label].mean(0), x.mean(0), 1e-10)


@pytest.mark.parametrize("count", [4, 40, 64])
def test_leace_is_stable_with_fewer_states_than_dimensions(count):
    x, z = data(1, 400, width=64)
    subspace = ah.Subspace.leace(x[:count], z[:count])
    close(covariance(erase(subspace, x[:count]), z[:count]), torch.zeros(64, 1), 1e-9)
    assert subspace.coefficients(x[count:]).square().mean() < (x - x.mean(0)).square().sum(1).mean()


def test_ridge_and_diff_in_means_follow_their_formulas():
    x, z = data(2)
    centered, high = x - x.mean(0), z[:, 0] > 0
    weights = torch.linalg.solve(centered.T @ centered + 1e-2 * torch.eye(12), centered.T @ z[:, 0])
    difference = x[high].mean(0) - x[~high].mean(0)
    close(ah.Subspace.ridge(x.numpy(), z[:, 0].numpy()).basis[0], weights / weights.norm(), 1e-8)
    for labels in (high, high.long(), high.float(), high.tolist()):
        close(ah.Subspace.diff_in_means(x, labels).basis[0], difference / difference.norm(), 1e-10)


@given(seeds, st.integers(1, 199))
def test_merged_parts_equal_one_fit_even_if_a_part_lacks_a_class(seed, cut):
    x, z = data(seed)
    labels = torch.bucketize(z[:, 0].sort().values, torch.tensor([-0.5, 0.5]))
    merged = ah.Fitter().update(x[cut:], labels[cut:]) + ah.Fitter().update(x[:cut], labels[:cut])
    close(erase(merged.leace(), x), erase(ah.Subspace.leace(x, labels), x), 1e-9)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("fit", [ah.Subspace.diff_in_means, ah.Subspace.ridge, ah.Subspace.leace])
def test_a_fit_in_half_precision_is_the_fit_of_those_values(dtype, fit):
    x, z = data(3)
    x, labels = (300 * x).to(dtype), z[:, 0] > 0
    assert torch.equal(fit(x, labels).dual, fit(x.double(), labels).dual)


@pytest.mark.parametrize("fit", [ah.Subspace.diff_in_means, ah.Subspace.ridge, ah.Subspace.leace])
def test_states_that_vary_only_by_rounding_give_an_empty_subspace(fit):
    assert fit(randn(12) * (1 + 1e-7 * randn(50, 12)), torch.arange(50) % 2).rank == 0


@pytest.mark.parametrize(
    ("fit", "labels", "message"),
    [
        (ah.Subspace.leace, torch.ones(200), "same label"),
        (ah.Subspace.leace, torch.full((200,), 0.1), "same label"),
        (ah.Subspace.ridge, torch.ones(7), r"shape \[7\]"),
        (ah.Subspace.ridge, torch.full((200,), torch.nan), "NaN"),
        (ah.Subspace.diff_in_means, torch.linspace(0, 1, 200), "needs classes"),
    ],
)
def test_bad_labels_are_refused(fit, labels, message):
    with refused(message):
        fit(data(0)[0], labels)


@pytest.mark.parametrize("size", [1, 5, 50])
def test_moments_that_wait_on_disk_give_the_same_fit_and_can_be_copied(size, monkeypatch):
    monkeypatch.setattr(scatter, "_WIDEST_IN_MEMORY", 1)
    (x, z), fitter = data(4), ah.Fitter()
    for part in zip(x.split(size), z.split(size), strict=True):
        earlier = copy.deepcopy(fitter)
        fitter.update(*part)
    close(fitter.xx.matrix(), len(x) * covariance(x, x), 1e-9)
    close(earlier.xx.matrix(), (len(x) - size) * covariance(x[:-size], x[:-size]), 1e-9)


@pytest.mark.parametrize("scale", [7e-4, 1e-8, 1e4])
@pytest.mark.parametrize("offset", [0, 1])
def test_leace_is_the_same_eraser_at_any_scale(scale, offset):
    x, z = data(5)
    offset = offset * 100 * scale
    close(
        (erase(ah.Subspace.leace(scale * x + offset, z), scale * x + offset) - offset) / scale,
        erase(ah.Subspace.leace(x, z), x),
        1e-8,
    )


class OnAGpu(torch.Tensor):
    """As far as NumPy can tell."""

    def __array__(self, *args, **kwargs):
        raise TypeError("can't convert cuda:0 device type tensor to numpy")

    def cpu(self):
        return self.as_subclass(torch.Tensor)


@pytest.mark.parametrize(
    "with_gaps",
    [
        lambda labels, gap: np.where(gap, -100, labels),
        lambda labels, gap: np.where(gap, -100.0, labels),
        lambda labels, gap: np.where(gap, np.nan, labels),
        lambda labels, gap: np.stack([labels, np.where(gap, -100, labels)], axis=1),
        lambda labels, gap: np.stack([np.where(gap, np.nan, labels), labels], axis=1),
        lambda labels, gap: [None if skip else int(label) for label, skip in zip(labels, gap, strict=True)],
        lambda labels, gap: [np.nan if skip else "ab"[label] for label, skip in zip(labels, gap, strict=True)],
        lambda labels, gap: pd.Series(np.array(["a", "b"])[labels]).mask(gap),
        lambda labels, gap: pd.Series(labels, dtype="Int64").mask(gap),
        lambda labels, gap: pd.Series(labels == 1, dtype="boolean").mask(gap),
        lambda labels, gap: [each.as_subclass(OnAGpu) for each in torch.tensor(np.where(gap, -100, labels))],
    ],
)
def test_a_label_of_minus_100_nan_or_none_is_left_out_in_every_form(with_gaps):
    (x, z), gap = data(6), np.arange(200) % 3 == 0
    labels = (z[:, 0] > 0).long().numpy()
    close(
        ah.Subspace.diff_in_means(x, with_gaps(labels, gap)).basis,
        ah.Subspace.diff_in_means(x[~gap], labels[~gap]).basis,
    )


def test_pca_and_inlp_are_what_scikit_learn_gives():
    x = (randn(200, 10) @ randn(10, 10, seed=1)).double()
    labels = (x[:, 0] + x[:, 3] > 0).numpy()
    fitter = ah.Fitter().update(x, labels)
    close(abs(fitter.pca(3).basis.numpy() @ PCA(3).fit(x.numpy()).components_.T), torch.eye(3))
    assert fitter.pca().coefficients(x)[labels].mean() > fitter.pca().coefficients(x)[~labels].mean()
    left = x.numpy()
    for found in fitter.inlp(4, penalty=1.0).basis:
        weights = Ridge(1.0).fit(left, labels).coef_
        close(found, weights := weights / np.linalg.norm(weights))
        left = left - np.outer(left @ weights, weights)
