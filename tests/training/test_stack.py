"""Seeds that train as one model. That is for GPUs, but all except the CUDA graph runs anywhere."""

import itertools

import pytest
import torch
from torch._inductor.exc import GPUTooOldForTriton, TritonMissing

import anchor_hooks as ah
from anchor_hooks import trainer
from anchor_hooks.training import loop, stepper
from anchor_hooks.training.compiling import compiles
from echo_task import STREAM_TERMS, task, training
from helpers import close, needs_a_gpu


def ragged(rng):
    return task(rng, lines=int(rng.integers(3, 6)), columns=int(rng.integers(31, 41)))


def train_seeds(setup, seeds=(0, 1, 2), out=None, **options):
    return list(ah.train_many([(setup, seed) for seed in seeds], out, progress=False, **options).values())


def weights(models):
    return torch.stack([torch.nn.utils.parameters_to_vector(model.parameters()) for model in models])


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_a_gpu)])
def device(request, monkeypatch):
    """A device on which seeds are stacked, in twos, with float32 products."""
    monkeypatch.setattr(stepper, "product_dtype", lambda device: torch.float32)
    monkeypatch.setattr(trainer, "is_gpu", lambda device: True)
    monkeypatch.setattr(loop, "stack_size", lambda stepper: 2)
    return request.param


@pytest.mark.parametrize(
    "options", [{}, {"task": ragged, "architecture": {"line_mask_token": 3, "tie_embeddings": True}}]
)
def test_stacked_seeds_train_as_each_does_alone(device, monkeypatch, options):
    setup = training(*STREAM_TERMS, learning_rate=1e-3, **options)
    stacked = train_seeds(setup, device=device)
    monkeypatch.setattr(loop, "stack_size", lambda stepper: 0)
    alone = train_seeds(setup, device="cpu")
    close(weights(stacked), weights(alone), 1e-4)
    close(ah.history(stacked[1]).pooled_loss, ah.history(alone[1]).pooled_loss)


@pytest.mark.parametrize("interrupted_at", [2, 3])
def test_a_stack_resumes_though_its_seeds_were_saved_at_different_epochs(device, tmp_path, interrupted_at):
    measured = itertools.count()

    def interrupt(model):
        if next(measured) == interrupted_at:
            raise KeyboardInterrupt
        return {}

    setup = training(*STREAM_TERMS, measure=interrupt, learning_rate=1e-3)
    with pytest.raises(KeyboardInterrupt):
        train_seeds(setup, [0, 1], tmp_path, device=device)
    resumed = train_seeds(setup, [0, 1], tmp_path, device=device)
    assert next(measured) == 7  # three epochs of two seeds, and the one that was lost
    close(weights(resumed), weights(train_seeds(setup, [0, 1], device=device)))


@needs_a_gpu
@pytest.mark.parametrize("condition", ["either-t100", "fallback"])
def test_a_gpu_repeats_a_call_exactly(condition):
    recipe = ah.Recipe.published(condition).replace(epochs=2)
    assert weights(train_seeds(recipe)).equal(weights(train_seeds(recipe)))


@pytest.mark.parametrize(
    "error", [TritonMissing(None), GPUTooOldForTriton(type("Card", (), {"name": "P100", "major": 6, "minor": 0}), None)]
)
def test_a_gpu_that_cannot_compile_goes_on_without(error):
    def first_use():
        raise error

    with pytest.warns(UserWarning, match="slower without a working compiler.*riton"):
        assert not compiles(first_use)


@pytest.mark.parametrize(
    ("free_gb", "is_own_task", "processes"), [(80, False, 3), (13, False, 2), (2, False, 1), (80, True, 1)]
)
def test_a_gpu_gets_a_process_for_each_color_recipe_that_fits(monkeypatch, free_gb, is_own_task, processes):
    class Planned(Exception):
        pass

    def report(function, arguments, jobs, *_):
        raise Planned(jobs, [len(runs) for runs, *_ in arguments])

    monkeypatch.setattr("anchor_hooks.trainer.run_jobs", report)
    monkeypatch.setattr("joblib.effective_n_jobs", lambda jobs: 16)
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.mem_get_info", lambda device: (free_gb << 30, 80 << 30))
    third = training() if is_own_task else "either-t100"
    with pytest.raises(Planned) as planned:
        ah.train_many([("lam0", 0), ("lam0.1", 0), ("lam0", 1), (third, 0)])
    assert planned.value.args == (processes, [2, 1, 1])
