import contextlib
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch

import anchor_hooks as ah
import shapes
from anchor_hooks.colors.training.task import color_training
from anchor_hooks.training.run_files import RunFiles
from anchor_hooks.training.stepper import Stepper
from helpers import close, refused, using_threads

RECIPE = ah.Recipe.published("either-t100").replace(epochs=2)
COMMAND = [sys.executable, "-c", "from anchor_hooks.cli import main; main()", "train", "--epochs", "2", "--out"]
TWO_CONCEPTS = ah.Recipe(concepts=[ah.Concept(lambda r, g, b: r, 3), ah.Concept(lambda r, g, b: g, 5)], tied=False)


def same_weights(a, b):
    return all(torch.equal(x.cpu(), y.cpu()) for x, y in zip(a.parameters(), b.parameters(), strict=True))


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    out = tmp_path_factory.mktemp("runs")
    return ah.train(RECIPE, 0, out, progress=False), out


@pytest.mark.parametrize(
    ("temperature", "compile"), [(None, False), (0.1, False), pytest.param(0.1, True, marks=pytest.mark.slow)]
)
def test_the_fast_step_has_the_gradients_of_the_hooked_model_and_the_loss_hooks(temperature, compile):
    training = color_training(TWO_CONCEPTS.replace(temperature=temperature))
    stepper = Stepper(model := training.untrained(0), training, 0, torch.float32)
    with shapes.unchecked() if compile else contextlib.nullcontext(), stepper.running(compile):
        terms, fast = stepper.objective(batch := stepper.batch(0), [1, 0.3, 0.3, 0.2], [0])
    with ah.record(model) as recording:
        task = torch.nn.functional.cross_entropy(model(batch.inputs).mT, batch.targets, ignore_index=0)
    anchors = [
        ah.Anchor(ah.Subspace.axis(a, 64), temperature)(recording, batch.labelled(f"axis {a}"), batch.groups)
        for a in (3, 5)
    ]
    anti = ah.AntiSubspace(ah.Subspace.axis([3, 5], 64))(recording, batch.inputs != 0)
    close(terms, torch.stack([task, *anchors, anti]))
    for found, expected in zip(
        fast, torch.autograd.grad(task + 0.3 * sum(anchors) + 0.2 * anti, list(model.parameters())), strict=True
    ):
        close(found, expected)


def test_a_run_learns_keeps_its_constraint_and_leaves_one_file(finished):
    model, out = finished
    history = ah.history(ah.load(out))
    assert history.task_loss[1] < history.task_loss[0]
    assert history.margin.dims == ("epoch", "concept")
    close(model.W_in.new_ones(256), model.blocks[0].mlp.down.norm(dim=0))
    assert [path.name for path in out.iterdir()] == ["either-t100-s0.safetensors"]


def test_a_finished_run_is_loaded_and_never_overwritten(finished, monkeypatch):
    model, out = finished
    monkeypatch.delattr("anchor_hooks.training.loop._Underway")
    assert same_weights(ah.train(RECIPE, 0, out), model)
    with refused("differs in anchor_weight"):
        ah.train(RECIPE.replace(anchor_weight=0.2), 0, out)
    assert same_weights(ah.load(out), model)


def test_two_processes_cannot_train_one_run(tmp_path):
    with RunFiles(tmp_path, {"name": RECIPE.name, "seed": 0}).locked(), refused("Another process"):
        ah.train(RECIPE, 0, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(("how", "threads"), [(signal.SIGKILL, "2"), (signal.SIGINT, "1")])
def test_an_interrupted_run_resumes_to_the_same_weights_on_any_number_of_threads(finished, tmp_path, how, threads):
    with subprocess.Popen(
        [*COMMAND, tmp_path],
        env=os.environ | {"OMP_NUM_THREADS": threads},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits an ignored one
    ) as process:
        while process.poll() is None and not list(tmp_path.glob("*.partial")):
            time.sleep(0.02)
        process.send_signal(how)
    assert [path.suffix for path in tmp_path.glob("[!.]*")] == [".partial"]
    with refused("differs in epochs"):
        ah.train(RECIPE.replace(epochs=3), 0, tmp_path)
    resumed = ah.train(RECIPE, 0, tmp_path)
    assert same_weights(resumed, finished[0])
    assert resumed.provenance == finished[0].provenance


@pytest.mark.slow
def test_the_workers_of_a_killed_command_end_with_it(tmp_path):
    command = [*COMMAND, tmp_path, "--epochs", "40", "--seed", "0", "--seed", "1", "--jobs", "2"]
    with psutil.Popen(command) as process:
        while process.poll() is None and len(list(tmp_path.glob(".*.lock"))) < 2:
            time.sleep(0.02)
        workers = process.children(recursive=True)
        process.kill()
    _, alive = psutil.wait_procs(workers, timeout=5)
    running = [worker for worker in alive if worker.status() != psutil.STATUS_ZOMBIE]
    for worker in running:
        worker.kill()
    assert len(workers) >= 2
    assert running == []
    with RunFiles(tmp_path, {"name": RECIPE.name, "seed": 0}).locked():
        pass


@pytest.mark.slow
@pytest.mark.thorough
def test_a_dask_cluster_gives_the_same_weights(finished):
    distributed = pytest.importorskip("dask.distributed")
    with distributed.Client(n_workers=2, threads_per_worker=1, dashboard_address=None) as client:
        models = ah.train_many([(RECIPE, 0), (RECIPE, 1)], backend="dask")
        assert all(client.run(lambda: "anchor_hooks.trainer" in sys.modules).values())
    assert same_weights(models["either-t100-s0"], finished[0])
    assert not same_weights(*models.values())


@pytest.mark.slow
@pytest.mark.thorough
def test_without_a_compiler_it_trains_and_says_that_it_is_slower(finished, tmp_path):
    environment = os.environ | {"CXX": "no-such-compiler", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    result = subprocess.run(
        [*COMMAND, tmp_path, "--compile"], env=environment, capture_output=True, text=True, check=True
    )
    assert "slower without a working compiler" in result.stderr
    assert same_weights(ah.load(tmp_path), finished[0])


def test_divergence_stops_the_run_and_restores_the_thread_count(tmp_path):
    with using_threads(2):
        with refused("diverged in epoch 1"):
            ah.train(RECIPE.replace(learning_rate=1e4), 0, tmp_path)
        assert torch.get_num_threads() == 2
    assert not list(tmp_path.glob("*.safetensors"))


def test_the_bundled_recipe_is_near_the_published_figures():
    placed = [ah.colors.placement(ah.load("either-t100", seed)) for seed in range(9)]
    mean = sum(placed) / 9
    assert mean.held_out_accuracy >= 0.985
    assert mean.margin >= 0.68
    assert mean.mean_alignment <= 0.1
    assert mean.grading_r2 >= 0.75
