"""Files that users keep: old ones open, bad ones are refused, and a failed save loses nothing."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
import safetensors.torch
import torch
import xarray as xr
from click.testing import CliRunner
from fsspec.implementations.memory import MemoryFileSystem

import anchor_hooks as ah
from anchor_hooks.cli import main
from anchor_hooks.colors.training.task import color_training
from anchor_hooks.edits.edit import EDIT_FORMAT
from anchor_hooks.training.fingerprint import identity
from anchor_hooks.training.run_files import RunFiles
from anchor_hooks.training.stepper import Stepper
from helpers import close, direction, refused, shared, tiny_ngpt

DATA = Path(__file__).parent / "data"
EXPECTED = json.loads((DATA / "expected.json").read_text())


def test_a_version_1_model_and_edit_give_what_they_did_when_they_were_saved():
    model, edit = ah.load(DATA / "model-v1.safetensors"), ah.load_edit(DATA / "edit-v1.safetensors")
    close(model(EXPECTED["tokens"]), EXPECTED["logits"])
    close(ah.run_with_cache(model, EXPECTED["tokens"], edit)[0], EXPECTED["edited_logits"])


def test_a_version_2_edit_gives_what_it_did_when_it_was_saved():
    model, edit = ah.load(DATA / "model-v1.safetensors"), ah.load_edit(DATA / "edit-v2.safetensors")
    close(ah.run_with_cache(model, EXPECTED["tokens"], edit)[0], json.loads((DATA / "edit-v2-logits.json").read_text()))


def test_a_version_1_subspace_and_a_conditional_edit_give_what_they_did_when_they_were_saved():
    model, expected = ah.load(DATA / "model-v1.safetensors"), json.loads((DATA / "subspace-v1-logits.json").read_text())
    edits = (
        ah.Clamp(ah.Subspace.open(DATA / "subspace-v1.safetensors"), 2),
        ah.load_edit(DATA / "edit-v2-when.safetensors"),
    )
    for edit, logits in zip(edits, expected, strict=True):
        close(ah.run_with_cache(model, EXPECTED["tokens"], edit)[0], logits)


def test_a_version_2_study_opens_with_its_tables():
    saved = json.loads((DATA / "study-v2/results.json").read_text())
    assert ah.Study.open(DATA / "study-v2").tables["fallback_by_seed"] == saved["tables"]["fallback_by_seed"]


def test_a_version_1_training_state_resumes():
    training = color_training(ah.Recipe("training-v1"))
    model, files = ah.load(DATA / "model-v1.safetensors"), RunFiles(DATA, identity(training, 0))
    stepper = Stepper(model, training.replace(terms=[]), 0)
    assert files.resume(stepper) == [{"task_loss": 1.5}]
    assert stepper.optimizer.state[model.W_E]["step"] == 1


def test_a_version_1_study_opens_with_its_tables():
    saved = json.loads((DATA / "study-v1/results.json").read_text())
    study = ah.Study.open(DATA / "study-v1")
    assert saved["tables"]["before_op2"]
    assert study.tables["before_op2"] == saved["tables"]["before_op2"]
    assert saved["verdicts"]["probes"]["H1"].items() <= study.verdicts["probes"]["H1"].items()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_study_that_an_editor_saved_again_opens_the_same(tmp_path, encoding):
    results = shutil.copytree(DATA / "study-v1", tmp_path / "study") / "results.json"
    results.write_text(f"\n{results.read_text()}\n\n", encoding, newline="\r\n")
    assert repr(ah.Study.open(results.parent)) == repr(ah.Study.open(DATA / "study-v1"))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"probes"\n', '"Probes"\n', "its studies are .'Probes'."),
        ('"probes-lam0"', '"../probes-lam0"', "its arrays are"),
        ('"quick": false,', "", "'quick'"),
        ('"format_version": 1', '"format_version": 99', "Upgrade"),
    ],
)
def test_a_study_with_altered_results_is_refused_and_not_opened_in_part(tmp_path, old, new, message):
    results = shutil.copytree(DATA / "study-v1", tmp_path / "study") / "results.json"
    results.write_text(results.read_text().replace(old, new))
    with refused(message):
        ah.Study.open(results.parent)


@pytest.mark.skipif(sys.platform != "linux", reason="the memory cap reads /proc")
def test_fuzzed_files_load_or_raise_our_own_error_under_a_memory_cap():
    result = subprocess.run(
        [sys.executable, Path(__file__).with_name("fuzzing.py"), "300"], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert min(json.loads(result.stdout)[outcome] for outcome in ("loaded", "refused")) > 50


@pytest.mark.parametrize("name", ["model.eqx", "model.safetensors", "edit.safetensors"])
@pytest.mark.parametrize("failure", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_failed_save_leaves_the_earlier_file_whole(ngpt, tmp_path, monkeypatch, name, failure):
    def fail(_):
        assert (tmp_path / name).read_bytes() == earlier  # so a kill at this point would be safe too
        raise failure

    (ah.Project(direction(1)) if name.startswith("edit") else tiny_ngpt(1)).save(tmp_path / name)
    earlier = (tmp_path / name).read_bytes()
    monkeypatch.setattr(os, "fsync", fail)
    with refused("No space left") if isinstance(failure, OSError) else pytest.raises(KeyboardInterrupt):
        (ah.Project(direction()) if name.startswith("edit") else ngpt).save(tmp_path / name)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [earlier]


def test_a_model_that_could_not_be_loaded_is_not_saved(ngpt, tmp_path):
    ngpt.W_E.data[0, 0] = torch.nan
    with refused("NaN"):
        ngpt.save(tmp_path / "model.eqx")


def test_a_model_and_an_edit_never_replace_one_another(ngpt, tmp_path):
    edit = ah.Project(direction())
    for first, second, name in [(ngpt, edit, "a.safetensors"), (ngpt, edit, "b.eqx"), (edit, ngpt, "c")]:
        first.save(tmp_path / name)
        first.save(tmp_path / name)
        before = (tmp_path / name).read_bytes()
        with refused("is left as it is"):
            second.save(tmp_path / name)
        assert (tmp_path / name).read_bytes() == before
    with refused("names a folder"):
        ngpt.save(f"{tmp_path}/new/")


@pytest.mark.parametrize("name", ["theirs.safetensors", "theirs.eqx", "theirs"])
@pytest.mark.parametrize(
    "contents", [safetensors.torch.save({"w": torch.ones(3)}, {"format": "pt"}), b"notes", b'{"config": {}}\n']
)
def test_another_programs_file_is_never_replaced(ngpt, tmp_path, name, contents):
    (path := tmp_path / name).write_bytes(contents)
    for ours in (ngpt, ah.Project(direction())):
        with refused("is not a saved .* and is left as it is"):
            ours.save(path)
    assert path.read_bytes() == contents


def test_an_empty_placeholder_is_replaced(ngpt, tmp_path):
    (tmp_path / "model").touch()
    ngpt.save(tmp_path / "model")
    assert torch.equal(ah.load(tmp_path / "model").W_E, ngpt.W_E)


def test_a_version_1_edit_may_repeat_a_position(tmp_path):
    ah.Project(direction()).at(positions=[1, 2]).save(path := tmp_path / "edit")
    document, tensors = EDIT_FORMAT.read(path)
    document["steps"][0]["positions"]["terms"] = [1, 0, 1]
    path.write_bytes(EDIT_FORMAT.pack(document, tensors))
    assert ah.load_edit(path).positions.terms == (1, 0, 1)


def test_a_study_whose_arrays_lack_something_is_refused(tmp_path):
    path = shutil.copytree(DATA / "study-v1", tmp_path / "study") / "arrays/probes-lam0.nc"
    xr.load_dataset(path).drop_vars("r2").to_netcdf(path, engine="scipy")
    with refused("arrays.*r2"):
        ah.Study.open(tmp_path / "study/results.json")


@pytest.mark.parametrize(
    ("failure", "message"),
    [
        (FileNotFoundError("buckets/nobody/nothing"), "no such file or folder.*logged in"),
        (OSError("401 Unauthorized"), "401 Unauthorized"),
        (RuntimeError("no route to host"), "Can't reach.*no route to host"),
    ],
)
def test_a_store_that_does_not_answer_is_no_run(monkeypatch, failure, message):
    monkeypatch.setattr(MemoryFileSystem, "info", Mock(side_effect=failure))
    with refused(message):
        ah.find_runs("memory://store")


@pytest.mark.parametrize("name", ["missing", "missing/lam0-s0.eqx"])
def test_a_wrong_path_is_no_run(tmp_path, name):
    with refused("no such file or folder"):
        ah.find_runs(tmp_path / name)


def test_an_export_fills_an_empty_folder_as_windows_allows(tmp_path, monkeypatch):
    def replace_as_windows_does(source, target):
        if os.path.isdir(target):
            raise PermissionError("Access is denied")
        os.rename(source, target)

    monkeypatch.setattr(os, "replace", replace_as_windows_does)
    ah.export(shared("llama-plain"), tmp_path)
    assert (tmp_path / "config.json").is_file()


def test_the_command_prints_to_a_stream_in_a_windows_code_page():
    result = CliRunner(charset="cp1252").invoke(main, ["score", "either-t100"], catch_exceptions=False)
    assert "→" in result.stdout_bytes.decode("utf-8")
