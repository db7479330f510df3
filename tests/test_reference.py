"""Agreement with values from the SCA authors' own JAX code."""

import json

import numpy as np
import pytest
import torch
from click.testing import CliRunner

import anchor_hooks as ah
from anchor_hooks.cli import main
from anchor_hooks.colors.studies.arms import anchored_arms
from anchor_hooks.colors.training.task import color_training
from anchor_hooks.training.objective import Objective
from helpers import close

RED = ah.Subspace.axis(0, 64)
RUNS = ["either-t100-s0", "lam0-s0"]


def stream(recording, arriving=False):
    return torch.stack([recording.states(index, arriving) for index in recording.adapter.slices])


@pytest.mark.parametrize("name", ["untied", "learned-step", "line-mask"])
def test_each_option_of_the_format(reference, name):
    model, expected = ah.load(reference / f"variants/{name}.eqx"), np.load(reference / f"variants/{name}.npz")
    with ah.record(model) as recording:
        close(model(expected["tokens"]), expected["logits"])
    close(stream(recording), expected["stream"])


@pytest.mark.parametrize("run", RUNS)
def test_streams_and_logits_under_every_arm(reference, run):
    model, expected = ah.load(reference / f"{run}.eqx"), np.load(reference / f"{run}.npz")
    with ah.record(model) as recording:
        close(model(expected["tokens"]), expected["clean/logits"], 1e-3)
    close(stream(recording), expected["clean/stream"])
    lines, arms = ah.colors.probe_lines(), {k: v for k, v in anchored_arms(RED).items() if f"{k}/logits" in expected}
    assert {"clean", *arms} == {name.split("/")[0] for name in expected if name.endswith("/logits")}
    swept = ah.sweep(model, lines.tokens, arms, {"response": ah.metrics.response(lines.answer_tokens)})
    for name, arm in arms.items():
        target, hooks = (model, arm.fwd_hooks(model)) if isinstance(arm, ah.Edit) else (arm(model), [])
        with ah.record(target) as recording:
            close(target.run_with_hooks(expected["tokens"], fwd_hooks=hooks)[:, 3], expected[f"{name}/logits"], 1e-3)
        close(stream(recording, arriving=True), expected[f"{name}/arriving"])
        close(stream(recording), expected[f"{name}/edited"])
        close(swept.response.sel(edit=name), expected[f"{name}/response"], 1e-3)


@pytest.mark.parametrize(("run", "flags"), [(RUNS[0], []), (RUNS[1], ["--posthoc"])])
def test_score_reproduces_every_figure(reference, run, flags):
    found = json.loads(
        CliRunner().invoke(main, ["score", str(reference / f"{run}.eqx"), "--json", "--probes", *flags]).stdout
    )
    for arm, statistics in json.loads((reference / f"{run}.json").read_text()).items():
        assert found[arm].keys() == statistics.keys()
        for name, value in statistics.items():
            if isinstance(value, dict):
                assert found[arm][name] == pytest.approx(value, abs=1e-3), (arm, name)
            else:
                close(found[arm][name], value, 1e-3)
    close(found["strict_r2"], np.load(reference / f"{run}.npz")["strict_r2"], 1e-3)


def test_the_table_shows_the_headline_from_the_store(reference):
    row = CliRunner().invoke(main, ["score", str(reference / "store")]).stdout.splitlines()[1]
    assert row.split()[:7] == ["primary", "1.000", "→", "0.022", "0.999", "→", "0.995"]


def test_loss_hooks_and_the_trainer_match_the_terms_and_gradient(reference):
    model, expected = ah.load(reference / "either-t100-s0.eqx"), np.load(reference / "training.npz")
    inputs, targets, line = (torch.tensor(expected[name]).long() for name in ("inputs", "targets", "line"))
    pull = torch.tensor(expected["pull"])
    with ah.record(model) as recording:
        task = torch.nn.functional.cross_entropy(model(inputs).flatten(0, 1), targets.flatten(), ignore_index=0)
    hooked = torch.stack(
        [task, ah.Anchor(RED, 0.1)(recording, pull, line), ah.AntiSubspace(RED)(recording, inputs != 0)]
    )
    close(ah.Anchor(RED)(recording, pull), expected["flat_anchor_loss"])
    hooked_gradient = torch.autograd.grad(hooked @ torch.tensor([1, 0.1, 0.05]), model.W_E)
    objective = Objective(model, color_training(ah.Recipe()).terms, torch.float32)
    fast = objective(ah.Batch(inputs, targets, {"axis 0": pull}, line), [1, 0.1, 0.05], [0])
    for terms, gradients in ((hooked, hooked_gradient), fast):
        close(terms, [expected[f"{name}_loss"].item() for name in ("task", "pooled_anchor", "anti_subspace")])
        close(gradients[0], expected["embedding_gradient"])


def test_schedules_and_line_sets(reference):
    expected, training = np.load(reference / "training.npz"), color_training(ah.Recipe.published("either-t100"))
    scheduled = np.array([[training.learning_rate_at(s), *training.weights_at(s)[1:]] for s in range(training.steps)])
    for name, ours in zip(("learning_rate", "anchor_weight", "anti_subspace_weight"), scheduled.T, strict=True):
        close(ours, expected[name], 1e-7)
    assert np.array_equal(ah.colors.held_out_pairs().tokens[:, [0, 2]], expected["held_out_pairs"])
    assert np.array_equal(ah.colors.probe_lines().tokens, expected["probe_tokens"])


def test_our_loss_curve_has_the_authors_shape(reference, anchored):
    ours, theirs = ah.history(anchored).task_loss.values, np.load(reference / "training.npz")["epoch_task_loss"]
    close(ours[20:], theirs[20:], 0.05)
