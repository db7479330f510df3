import numpy as np
import pytest
import torch

import anchor_hooks as ah
from anchor_hooks.colors.training.batches import corpus, sample_batch
from anchor_hooks.colors.training.task import color_training
from helpers import refused


def sampled(recipe, seed, steps):
    """The inputs, targets and pulled tokens of some batches."""
    batches = [sample_batch(recipe, np.random.default_rng([seed, step])) for step in range(steps)]
    return map(torch.cat, zip(*((each.inputs, each.targets, each.labelled("axis 0")) for each in batches), strict=True))


def test_the_probe_set_has_the_published_counts():
    lines = ah.colors.probe_lines()
    assert np.bincount(lines.dose_bin).tolist() == [1689, 1981, 1338, 459, 365]
    assert (lines.nonred.sum(), lines.red.sum(), len(set(lines.red_operand[lines.red]))) == (1689, 365, 7)


def test_the_corpus_has_every_pair_but_the_held_out_ones():
    seen, held_out = (set(zip(each.op1, each.op2, strict=True)) for each in (corpus(), ah.colors.held_out_lines()))
    assert (len(seen), len(held_out), seen & held_out) == (5832 - 1124, 1124, set())


def test_one_crop_in_ten_starts_with_pads_and_its_targets_with_one_fewer():
    inputs, targets, pulled = sampled(ah.Recipe(), 0, 100)
    pads = (inputs == 0).sum(1)
    assert torch.equal(inputs[:, 1:], targets[:, :-1])
    assert (pads > 0).float().mean() == pytest.approx(0.1, abs=0.015)
    assert pads.max() == 20
    assert not pulled[(inputs <= 1) | (targets == 1)].any()  # never a pad, a newline or an answer


@pytest.mark.parametrize(("labels", "rate"), [("op1", 0.08), ("either", 1 - 0.96**2)])
def test_lines_are_labelled_whole_and_at_the_published_rate(labels, rate):
    recipe = ah.Recipe(concepts=[ah.Concept(lambda r, g, b: 1)], labels=labels)
    inputs, _, pulled = sampled(recipe, 1, 50)
    at_plus = (inputs == 2)[:, :-2]
    assert pulled[:, :-2][at_plus].float().mean() == pytest.approx(rate, abs=0.005)
    assert torch.equal(pulled[:, :-2][at_plus], pulled[:, 2:][at_plus])


def test_schedules_scale_with_the_epochs():
    long, short = color_training(ah.Recipe()), color_training(ah.Recipe(epochs=10))
    for step in range(short.steps):
        assert short.learning_rate_at(step) == pytest.approx(long.learning_rate_at(10 * step))
        assert short.weights_at(step) == pytest.approx(long.weights_at(10 * step))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ah.Recipe(epochs=0), "epochs"),
        (lambda: ah.Recipe(name="../up"), "suit a file"),
        (lambda: ah.Recipe(temperature=0), "temperature"),
        (lambda: ah.Recipe(concepts=[ah.colors.redness]), "ah.Concept"),
        (lambda: ah.Recipe(concepts=[ah.Concept(ah.colors.redness)] * 2), "axis of its own"),
        (lambda: ah.Recipe(concepts=[ah.Concept(ah.colors.redness, 64)]), "0 to 63"),
        (lambda: ah.Concept(lambda r, g, b: r - g), "of c030"),
        (lambda: ah.Concept(lambda rgb: 1), r"function of \(r, g, b\)"),
        (lambda: ah.Recipe.published("lam1"), "Did you mean"),
    ],
)
def test_a_bad_recipe_is_named(make, message):
    with refused(message):
        make()
