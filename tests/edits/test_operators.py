import dataclasses

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import anchor_hooks as ah
from helpers import WIDTH, close, direction, randn, random_tokens, refused, shared

seeds = st.integers(0, 10**6)
streams = st.sampled_from(["ngpt", "gpt2"])
AXIS = ah.Subspace.axis(0, WIDTH)
TOKENS = random_tokens(3, 6)


def through(edit, states, name="ngpt"):
    """What the edit's first hook makes of some states."""
    return edit.fwd_hooks(shared(name))[0][1](states[None], hook=None)[0]


def with_alignments(alignments, subspace=AXIS):
    alignments, axis = torch.as_tensor(alignments, dtype=torch.float64)[:, None], subspace.basis[0].double()
    rest = randn(len(alignments), WIDTH, seed=10**7).double()  # not a seed that any direction has
    rest = torch.nn.functional.normalize(rest - (rest @ axis)[:, None] * axis, dim=1)
    return (alignments * axis + (1 - alignments**2).sqrt() * rest).float()


def turn(a, b):
    a, b = (torch.nn.functional.normalize(each.double(), dim=-1) for each in (a, b))
    return 2 * torch.atan2((a - b).norm(dim=-1), (a + b).norm(dim=-1))


@given(seeds, st.floats(0, 2), streams)
def test_a_projections_write_has_its_closed_form(seed, strength, name):
    alpha, subspace = np.linspace(-0.99, 0.99, 21), direction(seed)
    states, across = with_alignments(alpha, subspace), np.sqrt(1 - alpha**2)
    expected = np.arctan2(abs(alpha), across) - np.arctan2((1 - strength) * abs(alpha), across)
    close(turn(states, through(ah.Project(subspace, strength), states, name)), expected)


@given(seeds, st.integers(1, 5), streams)
def test_projection_is_idempotent_and_reflection_undoes_itself(seed, rank, name):
    subspace, states = direction(seed, rank), with_alignments(np.linspace(-0.9, 0.9, 9))
    once = through(ah.Project(subspace), states, name)
    close(subspace.alignment(once), torch.zeros(9))
    close(through(ah.Project(subspace), once, name), once)
    close(through(ah.Project(subspace, 2) >> ah.Project(subspace, 2), states, name), states)


@given(seeds)
def test_nothing_survives_on_the_axis_and_the_write_is_a_right_angle(seed):
    subspace = direction(seed)
    edit = ah.Apply(lambda states: subspace.basis[0].expand_as(states)).at(1)
    with edit.applied(shared("ngpt")):
        logits, cache = ah.run_with_cache(shared("ngpt"), TOKENS, ah.Project(subspace).at(1))
    assert logits.isfinite().all()
    close(ah.writes(cache).sel(slice=1), torch.full((3, 6), torch.pi / 2))


def test_only_the_sphere_or_keep_norm_restores_length():
    states = with_alignments([0.6])
    close(through(ah.Project(AXIS), states).norm(), 1)
    close(through(ah.Project(AXIS), 5 * states, "gpt2").norm(), 4)
    close(through(ah.Project(AXIS, keep_norm=True), 5 * states, "gpt2").norm(), 5)


def test_projection_about_a_mean_is_mean_ablation():
    subspace = ah.Subspace.from_vectors(AXIS.basis, mean=torch.full((WIDTH,), 0.25))
    close(through(ah.Project(subspace), randn(4, WIDTH), "gpt2")[:, 0], [0.25] * 4)


@given(st.floats(0, 0.9), st.floats(0, 1), st.floats(0.5, 3), st.floats(0.1, 50))
def test_a_lobe_removes_its_fraction_by_cosine_and_leaves_the_rest_bit_identical(threshold, strength, power, scale):
    alpha = torch.linspace(-0.987, 0.987, 20).double()
    states = scale * with_alignments(alpha)
    edited = through(ah.Lobe(AXIS, threshold, strength, power), states, "gpt2")
    fraction = strength * ((alpha - threshold).clamp_min(0) / (1 - threshold)) ** power
    close(edited[:, 0] / scale, alpha * (1 - fraction), 1e-4)
    assert torch.equal(edited[alpha < threshold], states[alpha < threshold])


@given(seeds, st.floats(0.1, 0.8), st.floats(0, 0.8), st.booleans(), streams)
def test_repulsion_lands_on_its_curve_within_the_same_plane(seed, a, b, smooth, name):
    t, d, subspace = np.linspace(0.01, 0.97, 9), (1 - a) / 3, direction(seed)
    weights = np.stack([(1 - t) ** 3, 3 * t * (1 - t) ** 2, 3 * t**2 * (1 - t), t**3], axis=1)
    alpha, landing = (weights @ [[a, a], [a + d, a + d], [1 - d, b], [1, b]]).T
    landing, states = landing if smooth else np.full(9, b), with_alignments(alpha, subspace)
    edited = through(ah.Repel(subspace, a, b, smooth), states, name)
    close(subspace.alignment(edited), landing)
    close(turn(states, edited), abs(np.arcsin(alpha) - np.arcsin(landing)))
    close(edited.norm(dim=1), np.ones(9))


@pytest.mark.parametrize("edit", [ah.Repel(AXIS, 0.5, 0.2), ah.Repel(AXIS, 0.5, 0.2, smooth=True)])
def test_repulsion_leaves_states_below_its_threshold_or_on_the_axis(edit):
    states = with_alignments([-1, -0.7, 0.49, 1])
    assert torch.equal(through(edit, states), states)


def test_steering_adds_the_unit_direction():
    states = randn(4, WIDTH)
    close(through(ah.Steer(ah.Subspace.from_vectors(9 * AXIS.basis), -2), states, "gpt2"), states - 2 * AXIS.basis)


@pytest.mark.parametrize(
    "edit",
    [
        ah.Project(AXIS, 0),
        ah.Steer(AXIS, 0),
        ah.Lobe(AXIS, 0.99),
        ah.Apply(lambda states: states),
        ah.Project(ah.Subspace.leace(torch.ones(4, WIDTH), [0, 1, 0, 1])),
    ],
    ids=repr,
)
def test_an_edit_that_moves_nothing_changes_no_bit(model, edit):
    plain = model(TOKENS)
    with edit.applied(model):
        assert torch.equal(model(TOKENS), plain)


@pytest.mark.parametrize(
    "make",
    [
        lambda subspace, x: ah.Project(subspace, x),
        lambda subspace, x: ah.Steer(subspace, x - 0.3),
        lambda subspace, x: ah.Lobe(subspace, x, power=0.5),
        lambda subspace, x: ah.Repel(subspace, 0.1, x),
        lambda subspace, x: ah.Repel(subspace, x, 0.1, smooth=True),
    ],
)
@pytest.mark.parametrize("name", ["ngpt", "gpt2"])
def test_gradients_reach_the_direction_and_the_setting(make, name):
    states = with_alignments([-0.5, 0.2, 0.7, 0.9]).double()
    vector, setting = (AXIS.basis[0] + 0.01 * randn(WIDTH)).double(), torch.tensor(0.3, dtype=torch.float64)
    assert torch.autograd.gradcheck(
        lambda vector, setting: through(make(ah.Subspace.from_vectors(vector), setting), states, name),
        (vector.requires_grad_(), setting.requires_grad_()),
        eps=1e-4,
        atol=1e-2,
    )


def test_order_matters_and_each_slice_can_have_its_own_subspace(model):
    steer, project = ah.Steer(AXIS, 1.0), ah.Project({1: AXIS, -1: direction()})
    _, cache = ah.run_with_cache(model, TOKENS, steer >> project)
    close(ah.alignment(cache, {1: AXIS, 3: direction()}).sel(slice=[1, 3]), torch.zeros(2, 3, 6))
    _, cache = ah.run_with_cache(model, TOKENS, project >> steer)
    assert ah.alignment(cache, AXIS).sel(slice=1).min() > 0.01


def test_edits_are_immutable_and_read_as_they_were_written():
    edit = ah.Project(AXIS).at([0, 1], ["op1", -1]) >> ah.Lobe(AXIS, 0.5, power=2).at(slices=4)
    assert repr(edit) == (
        "Project(Subspace(axis 0, rank 1 of 32)).at(slices=[0, 1], positions=['op1', -1])"
        " >> Lobe(Subspace(axis 0, rank 1 of 32), threshold=0.5, power=2.0).at(slices=[4])"
    )
    with pytest.raises(dataclasses.FrozenInstanceError):
        edit.steps[0].strength = 2


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ah.Lobe(direction(rank=2), 0.5), "one orthogonal direction"),
        (lambda: ah.Steer(ah.Subspace.leace(randn(99, WIDTH), randn(99)), 1), "oblique"),
        (lambda: ah.Repel(AXIS, 0.5, 2), "ceiling"),
        (lambda: ah.Lobe(AXIS, 1), "threshold"),
        (lambda: ah.Project(AXIS, float("nan")), "strength"),
        (lambda: ah.Project(randn(WIDTH)), "from_vectors"),
        (lambda: ah.Project({0: AXIS}).at(1).applied(shared("ngpt")), "no subspace for slice 1"),
        (lambda: through(ah.Apply(lambda states: None), randn(2, WIDTH)), "must return states"),
    ],
)
def test_bad_settings_are_refused(make, message):
    with refused(message):
        make()
