"""Concepts are planted in the embeddings of a model whose blocks do nothing, so that the truth is known."""

import functools

import numpy as np
import pytest
import torch

import anchor_hooks as ah
from helpers import randn, refused

COUNT, WIDTH = 600, 12
LINES, TEXT = torch.arange(COUNT)[:, None], torch.arange(8).view(2, 4)
LABELS = np.arange(COUNT) % 2 == 1
SIGNS = torch.tensor(2.0 * LABELS - 1)
AXIS = ah.Subspace.axis(0, WIDTH)


class Lookup(ah.Adapter):
    first_token_is_outlier = False

    def __init__(self, states):
        layers = (
            torch.nn.Embedding.from_pretrained(states),
            torch.nn.Identity(),
            torch.nn.Linear(states.shape[1], COUNT),
        )
        super().__init__(torch.nn.Sequential(*layers), embedding=layers[0], blocks=layers[1:2], head=layers[2])

    def forward(self, tokens, real):
        return self.model(tokens)


def planted(width=WIDTH, as_a_product=False):
    states = randn(COUNT, width)
    states[:, 0] += 3 * SIGNS
    if as_a_product:
        states[:, 1] = states[:, 1].abs() * states[:, 2].sign() * SIGNS
    return Lookup(states)


def audit(model, edit, lines=slice(None), **options):
    return ah.audit(model, edit, LINES[lines], LABELS[lines], TEXT, **{"slices": 1, "progress": False} | options)


@functools.cache
def of_a_true_removal():
    return audit(planted(), ah.Project(AXIS))


def test_a_true_removal_passes_and_its_controls_do_not():
    found = of_a_true_removal()
    results = found.results
    assert found.verdict == "gone"
    assert (results.accuracy.sel(arm=["before", "random edit"]) > 0.95).all()
    assert (abs(results.accuracy.sel(arm=["after", "shuffled labels"]) - 0.5) < 0.08).all()
    assert ((results.accuracy_low <= results.accuracy) & (results.accuracy <= results.accuracy_high)).all()
    widths = (results.accuracy_high - results.accuracy_low).sel(arm="after")
    assert ((widths > 0.02) & (widths < 0.25)).all()
    assert results.kl.sel(arm="after") > results.kl.sel(arm="random edit") > 0


def test_a_random_edit_is_exposed():
    assert audit(planted(), ah.Project(ah.Subspace.random(WIDTH))).verdict == "still there"


def test_steering_by_an_sae_feature_has_a_control_too():
    feature = ah.Subspace.sae(AXIS.basis[0], AXIS.basis[0], 0.0, center=torch.ones(WIDTH))
    assert "random edit" in audit(planted(), ah.Steer(feature, 1), slice(40)).results.arm


def test_a_concept_that_only_an_mlp_reads_is_exposed():
    assert audit(planted(as_a_product=True), ah.Project(AXIS)).verdict == "only hidden"


def test_a_fit_that_memorized_its_lines_is_exposed_on_those_and_on_others():
    model, fitted = planted(width=100), slice(60)
    edit = ah.Project(ah.fit(model, LINES[fitted], LABELS[fitted]).leace())
    assert audit(model, edit, fitted).verdict == "memorized"
    assert audit(model, edit, slice(60, 400)).verdict == "still there"


def test_too_few_lines_prove_nothing():
    assert audit(planted(), ah.Project(AXIS), slice(24)).verdict == "unresolved"


def test_groups_and_repeats_stay_in_one_fold():
    # Each group has a random label and one state, which a probe could only learn by heart.
    group = np.arange(200) // 5
    labels, model = group % 2 == 0, Lookup(randn(40, 60)[np.arange(COUNT) // 5 % 40])
    run = functools.partial(ah.audit, model, ah.Project(ah.Subspace.random(60)), text=TEXT, slices=1, progress=False)
    assert run(LINES[:200], labels).verdict == "still there"
    assert run(LINES[:200], labels, groups=group).verdict == "never readable"
    assert run(LINES[5 * group], labels).verdict == "never readable"


def test_the_page_stands_alone_and_keeps_text_as_text(tmp_path):
    found = of_a_true_removal()
    named = ah.Audit(found.verdict, found.results.assign_attrs(model="<img src=x>"))
    for _ in range(2):
        named.save(tmp_path / "audit.html")
    page = (tmp_path / "audit.html").read_text()
    assert "&lt;img src=x&gt;" in page and "<img" not in page and "http" not in page and "<script" not in page
    assert "random edit" in repr(found)
    (tmp_path / "notes.html").write_text("mine")
    with refused("left as it is"):
        named.save(tmp_path / "notes.html")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"labels": ["a"] * COUNT}, "two classes or more"),
        ({"labels": LABELS[:5]}, "one class for each"),
        ({"labels": np.arange(COUNT) < 2}, "only 2 different lines"),
        ({"edit": None}, "Give the edit"),
        ({"text": []}, "empty"),
    ],
)
def test_bad_input_is_refused(arguments, message):
    with refused(message):
        ah.audit(planted(), **{"edit": ah.Project(AXIS), "lines": LINES, "labels": LABELS, "text": TEXT} | arguments)
