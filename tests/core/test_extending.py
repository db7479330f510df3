"""An operator and a selector from outside the package. Its adapter goes through test_every_adapter.py."""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

import anchor_hooks as ah
import outside
from helpers import close, direction, moved, random_tokens, refused, shared

TOKENS, SUBSPACE = random_tokens(3, 6), direction()
EDIT = outside.Cap(SUBSPACE, -0.5).at([1, 2], ~outside.Every(3))


def test_they_work_as_ours_do():
    model = shared("llama-plain")
    cache = ah.cache_stream(model, TOKENS, EDIT)
    before, after = (SUBSPACE.coefficients(cache[f"blocks.0.hook_resid_post{end}"]) for end in ("_arriving", ""))
    close(after[:, [1, 2, 4, 5]], before[:, [1, 2, 4, 5]].clamp_max(-0.5))
    assert not moved(cache)[..., [0, 3]].any()
    close(ah.sweep(model, TOKENS, EDIT, {"write": ah.metrics.writes()}, batch_size=2).write, ah.writes(cache))


def test_a_saved_one_loads_once_its_class_is_imported(ngpt, tmp_path):
    EDIT.save(tmp_path / "edit")
    assert torch.equal(*(ah.run_with_cache(ngpt, TOKENS, each)[0] for each in (EDIT, ah.load_edit(tmp_path / "edit"))))
    program = """
import anchor_hooks as ah
try:
    ah.load_edit("edit")
except ah.AnchorHooksError as error:
    print(error)
import outside
print(ah.load_edit("edit").limit)
"""
    path = os.pathsep.join([os.environ.get("PYTHONPATH", ""), str(Path(outside.__file__).parent)])
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": path}, "capture_output": True, "text": True}
    refusal, limit = subprocess.run([sys.executable, "-c", program], check=True, **options).stdout.splitlines()
    assert "'outside.Cap', and no such class is defined. Import its module first" in refusal
    assert limit == "-0.5"


def test_a_class_of_the_users_never_stands_in_for_ours(tmp_path):
    @dataclass(frozen=True)
    class Project(ah.Operator):
        def move(self, states, site):
            return states

    (ah.Project(SUBSPACE) >> Project()).save(tmp_path / "edit")
    assert [type(step) for step in ah.load_edit(tmp_path / "edit").steps] == [ah.Project, Project]


def test_a_setting_that_a_file_would_lose_is_refused(tmp_path):
    class Scale(ah.Operator):
        def __init__(self, factor):
            super().__init__()
            self.factor = factor

        def move(self, states, site):
            return self.factor * states

    with refused("factor is not one of its fields"):
        Scale(2.0).save(tmp_path / "edit")


@pytest.mark.parametrize("select", [lambda frame: frame.position, lambda frame: frame.real[0], lambda frame: None])
def test_a_selector_that_gives_no_mask_is_named(ngpt, select):
    class Wrong(ah.Selector):
        def select(self, frame):
            return select(frame)

    with refused(r"boolean tensor of shape \[3, 6\]"):
        ah.cache_stream(ngpt, TOKENS, ah.Project(SUBSPACE).at(positions=Wrong()))
