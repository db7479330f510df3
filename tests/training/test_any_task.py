"""The trainer on a task and terms from outside the package."""

import contextlib
import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import anchor_hooks as ah
import shapes
from anchor_hooks.training.stepper import Stepper
from echo_task import AXIS, STREAM_TERMS, task, training
from helpers import close, refused

EDITS = [
    ah.Project(AXIS),
    ah.Lobe(AXIS, 0.1).at(1, [0, -1]) >> ah.Project(AXIS).at(point="attn_out", layers=1),
    ah.Steer(ah.Subspace.axis(1, 4), 0.5).at(point="z", layers=0, heads=1),
]


def train(*terms, out=None, **options):
    return ah.train(training(*terms, **options), 0, out, progress=False)


def across_lines(trace):
    """No mean of parts of the batch gives this."""
    return trace.states(1).var(0).sum() + trace.states(0, point="mlp_out").mean().square()


def check_gradients(terms, expected_of, compile=False, **architecture):
    """Against the hooked model, under `ah.record`."""
    setup = training(*terms, architecture=architecture)
    stepper = Stepper(model := setup.untrained(0), setup, 0, torch.float32)
    with shapes.unchecked() if compile else contextlib.nullcontext(), stepper.running(compile):
        losses, gradients = stepper.gradients(0)
    batch = stepper.batch(0)
    with ah.record(model, ["attn_out", "mlp_out", "z", "post"]) as recording:
        task_loss = F.cross_entropy(model(batch.inputs).mT, batch.targets, ignore_index=0)
    expected = torch.stack([task_loss, *expected_of(model, batch, recording.trace)])
    close(losses, expected)
    total = expected @ torch.tensor(setup.weights_at(0))
    for found, wanted in zip(gradients, torch.autograd.grad(total, list(model.parameters())), strict=True):
        close(found, wanted)


@pytest.mark.parametrize(
    ("architecture", "compile"),
    [
        ({}, False),
        ({"line_mask_token": 3, "learnable_alpha": True, "tie_embeddings": True}, False),
        pytest.param({}, True, marks=[pytest.mark.slow, pytest.mark.thorough]),
    ],
)
def test_terms_of_every_kind_give_the_gradients_of_the_hooked_model(architecture, compile):
    def expected(model, batch, trace):
        anchors = [each.loss(trace, batch.labelled(each.concept), batch.groups) for each in STREAM_TERMS[:2]]
        return [*anchors, *(each.loss(trace) for each in STREAM_TERMS[2:]), across_lines(trace)]

    own = ah.Term("own", lambda step: across_lines(step.trace), 0.7, point="mlp_out")
    check_gradients([*STREAM_TERMS, own], expected, compile, **architecture)


@pytest.mark.parametrize("edit", EDITS, ids=repr)
def test_a_term_can_run_the_model_through_an_edit(edit):
    def through(step):
        edited = step.run(step.batch.inputs[:3, :6], edit)
        return (edited.logits() - edited.clean.logits()).square().sum()

    def expected(model, batch, trace):
        with edit.applied(model):
            edited = model(batch.inputs[:3, :6])
        return [(edited - model(batch.inputs[:3, :6]))[:, -1].square().sum()]

    check_gradients([ah.Term("through", through)], expected)


def test_an_untied_readout_starts_as_a_copy_of_the_embedding():
    start, end = training().untrained(0), train()
    assert start.unembed.readout.equal(start.W_E)
    assert not end.unembed.readout.equal(end.W_E)


def test_a_task_is_learned_and_its_concept_anchored_with_a_history():
    def measure(model):
        return {"a on the axis": AXIS.alignment(model.W_E[1])}

    pull = ah.Term("pull", ah.Anchor(AXIS).at(0), ah.schedules.anchor(0.5), concept="a")
    history = ah.history(train(pull, measure=measure, steps_per_epoch=30, learning_rate=0.03))
    assert list(history) == ["task_loss", "pull_loss", "a on the axis"]
    assert history.task_loss[-1] < 0.9 * history.task_loss[0]
    assert history["a on the axis"][-1] > 0.95


def noisy(scale):
    return ah.Term("noisy", lambda step: scale * step.rng.random() * step.trace.states(1).mean().exp())


def test_a_run_resumes_to_the_same_weights(tmp_path):
    epochs = itertools.count()

    def interrupt_the_second_epoch(model):
        if next(epochs) == 1:
            raise KeyboardInterrupt
        return {}

    with pytest.raises(KeyboardInterrupt):
        train(noisy(1), out=tmp_path, measure=interrupt_the_second_epoch)
    resumed, unbroken = train(noisy(1), out=tmp_path, measure=interrupt_the_second_epoch), train(noisy(1))
    assert next(epochs) == 4
    assert all(map(torch.equal, resumed.parameters(), unbroken.parameters(), strict=True))


@pytest.mark.parametrize(
    ("changes", "term", "differing"),
    [
        ({}, noisy(2), "first_losses"),
        ({"task": lambda rng: task(rng, lines=8)}, noisy(1), "batches"),
        ({"learning_rate": lambda done: 0.01}, noisy(1), "schedules"),
        ({"architecture": {"n_ff": 16}}, noisy(1), "architecture"),
    ],
)
def test_a_saved_run_never_passes_for_one_of_other_code(tmp_path, changes, term, differing):
    saved = train(noisy(1), out=tmp_path)
    with refused(f"differs in .*{differing}"):
        train(term, out=tmp_path, **changes)
    assert train(noisy(1), out=tmp_path).provenance == saved.provenance


def batch_of(*arguments, **options):
    return lambda rng: ah.Batch(*arguments, **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: train(task=lambda rng: task(np.random.default_rng())), "The task gave two results"),
        (lambda: train(ah.Term("x", lambda step: torch.rand(()) * 1e3)), "A term gave two results"),
        (lambda: train(task=lambda rng: ([[1]], [[2]])), "must return an ah.Batch"),
        (lambda: train(task=batch_of([[1, 8]], [[1, 1]])), "token id 8"),
        (lambda: train(task=batch_of([[1, 2]], [[1, -100]])), "token id -100"),
        (lambda: train(task=batch_of([[1, 2]], [[1]])), r"\[1, 2\] and \[1, 1\]"),
        (lambda: train(task=lambda rng: task(rng, columns=65)), "block_size=64"),
        (lambda: train(ah.Term("x", ah.Anchor(AXIS), concept="b")), "no label 'b'"),
        (
            lambda: train(ah.Term("x", ah.Anchor(AXIS), concept="a"), task=batch_of([[1]], [[1]], {"a": [0.5]})),
            "boolean",
        ),
        (lambda: train(ah.Term("x", ah.AntiSubspace(AXIS, weights=[1, 2]))), "2 weights, and acts at 3"),
        (lambda: train(ah.Term("x", lambda step: step.trace.states(0))), "'x' must return a tensor of one number"),
        (lambda: train(ah.Term("x", lambda step: step.trace.states(0)[:0].mean())), "'x' is NaN"),
        (lambda: train(ah.Term("x", lambda step: across_lines(step.trace))), "point='mlp_out' to .*ah.Term"),
        (lambda: train(ah.Term("x", ah.AntiSubspace(AXIS), lambda done: -1)), "weight of 'x'"),
        (lambda: train(measure=lambda model: {"task_loss": 1}), "Rename"),
        (lambda: training(noisy(1), noisy(2)), "name of its own"),
        (lambda: ah.Term("x", ah.Anchor(AXIS)), "needs concept="),
        (lambda: ah.Anchor(AXIS, pool_slices=True), "needs a temperature"),
        (lambda: ah.Training("x", task, ["b", "a"]), "sorted"),
    ],
)
def test_bad_input_is_named(call, message):
    with refused(message):
        call()


def test_one_line_makes_a_batch():
    assert ah.history(train(noisy(1), task=lambda rng: task(rng, lines=1))).task_loss.size == 3
