import numpy as np
import pytest
import scipy.stats
import xarray as xr

from anchor_hooks.colors.studies import decodability, gates
from anchor_hooks.colors.studies.published import CONDITIONS
from anchor_hooks.colors.studies.statistics import noise_floor, ratio_interval, seed_agreement
from anchor_hooks.colors.studies.suppression.fairness import Pick


@pytest.mark.parametrize(
    ("accuracy", "verdict"), [(0.5, "holds"), (0.51, "partial"), (0.8, "partial"), (0.81, "fails")]
)
def test_bites(accuracy, verdict):
    assert gates.bites(accuracy).verdict == verdict


@pytest.mark.parametrize(
    ("edited", "verdict"), [(0.98, "holds"), (0.979, "partial"), (0.95, "partial"), (0.949, "fails")]
)
def test_selective(edited, verdict):
    assert gates.selective(1.0, edited).verdict == verdict


@pytest.mark.parametrize(
    ("bins", "verdict"),
    [
        ([0.1, 0.08, 0.1, 0.3, 0.6], "holds"),
        ([0.1, 0.07, 0.1, 0.3, 0.9], "partial"),
        ([0.1, 0.07, 0.1, 0.07, 0.9], "fails"),
        ([0.5, 0.0, 0.1, 0.2, 0.4], "fails"),
        ([0.0, 0.1, 0.2, 0.3, 0.49], "fails"),
    ],
)
def test_grades(bins, verdict):
    assert gates.grades(np.array(bins)).verdict == verdict


@pytest.mark.parametrize(
    ("ratios", "verdict"), [([1.25, 1], "holds"), ([2, 1], "partial"), ([2.1, 1], "fails"), ([1.3, 1.3], "fails")]
)
def test_bounded_ignores_the_embedding(ratios, verdict):
    found = gates.bounded(0.1 * np.array([[9, 9], ratios]), np.full((2, 2), 0.1))
    assert (found.verdict, found.figure) == (verdict, pytest.approx(max(ratios)))


@pytest.mark.parametrize(
    ("red", "nonred", "verdict"), [(0.1, 1, "holds"), (0.6, 1, "partial"), (0.1, 0.96, "partial"), (0.6, 0.96, "fails")]
)
def test_permanent(red, nonred, verdict):
    assert gates.permanent(gates.bites(red), gates.selective(1, nonred)).verdict == verdict


@pytest.mark.parametrize(("r2", "verdict"), [(0.119, "holds"), (0.12, "fails")])
def test_under_ceiling(r2, verdict):
    assert gates.under_ceiling(r2).verdict == verdict


@pytest.mark.parametrize(
    ("gaps", "band", "verdict"),
    [
        ([0.1, -0.9, 0], 0.01, "holds"),
        ([0.4, 0.4, 0], 0.5, "not resolved"),
        ([0.2, 0, 0], 0.15, "partial"),
        ([0.2, 0.12, 0], 0.15, "partial"),
        ([0.21, 0, 0], 0.15, "fails"),
        ([0.16, 0.16, 0], 0.15, "fails"),
    ],
)
def test_decodable(gaps, band, verdict):
    assert gates.decodable(np.array([gaps]), [band]).verdict == verdict


def made_up_maps(seeds=3):
    coords = {
        "seed": range(seeds),
        "slice": range(5),
        "position": range(6),
        "target": ["op1", "op2", "ans"],
        "channel": list("RGB"),
    }
    return {name: xr.DataArray(np.zeros((seeds, 5, 6, 3, 3)), coords) for name in CONDITIONS}


def test_the_selection_seed_picks_the_earliest_best_site_and_is_not_scored():
    maps = made_up_maps()
    assert decodability.verdicts(maps)["H2"].verdict == "unscored"
    maps["lam0"][0, [1, 3], 4, 0] = 0.9
    maps["lam0"][1:, 3, 4, 0] = 0.9
    assert decodability.verdicts(maps)["H2"].verdict == "holds"
    maps["lam0"][1:, 1, 4, 0] = 0.9
    assert decodability.verdicts(maps)["H2"].verdict == "fails"


def test_a_missing_condition_or_too_few_seeds_is_unscored_with_the_reason():
    maps = made_up_maps(seeds=2)
    del maps["lam0.1"]
    verdicts = decodability.verdicts(maps)
    assert [each.verdict for each in verdicts.values()] == ["unscored"] * 2
    assert "lam0.1" in verdicts["H1"].reason
    assert "3 seeds of lam0" in verdicts["H2"].reason


def test_the_noise_floor_pools_sample_variances():
    a, b = xr.DataArray([0.0, 2], dims="seed"), xr.DataArray([0.0, 4, 8], dims="seed")
    assert noise_floor(a, b) == pytest.approx(2 * np.sqrt((2 + 16) / 2))
    assert np.isnan(noise_floor(a[:1], b))


@pytest.mark.parametrize(("alike", "share"), [(5, 1), (4, 0)])
def test_seeds_agree_when_five_of_nine_do(alike, share):
    answers = np.maximum(np.arange(9), alike - 1)[:, None].repeat(5832, axis=1)
    assert seed_agreement(xr.DataArray(answers, dims=("seed", "line"))) == share


def test_a_ratios_interval_ends_where_a_t_test_rejects_it_and_is_unresolved_over_noise():
    top, bottom = (xr.DataArray(each, dims="seed") for each in ([0.9, 0.8, 0.7, 0.85], [0.2, 0.25, 0.15, 0.22]))
    low, high = ratio_interval(top, bottom)
    assert low < top.mean() / bottom.mean() < high
    for end in (low, high):
        assert scipy.stats.ttest_1samp((top - end * bottom).values, 0).pvalue == pytest.approx(0.05)
    assert ratio_interval(top, bottom - 0.19) is None
    assert ratio_interval(top[:1], bottom[:1]) is None


def test_a_tuned_edit_is_chosen_on_one_half_and_scored_on_the_other():
    coords = {"seed": [0], "candidate": ["lucky", "sound"], "half": ["choosing", "scoring"]}
    accuracy = xr.DataArray(np.ones((1, 2, 2, 3)), coords | {"band": ["red", "nonred", "between"]})
    accuracy[0, :, :, 0] = [[0.0, 0.9], [0.1, 0.1]]
    pick = Pick.among(accuracy, xr.ones_like(accuracy.isel(candidate=0, drop=True)))
    assert (pick.edit.item(), pick.errors.item()) == ("lucky", 0.9)
