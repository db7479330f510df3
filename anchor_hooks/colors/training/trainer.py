"""Training runs from start to finish, one or many."""

import math
from collections.abc import Iterable
from contextlib import nullcontext
from typing import TypedDict

import numpy as np
import torch
import xarray as xr
from tqdm.auto import trange

from anchor_adapters.errors import AnchorHooksError, brief, whole_number
from anchor_adapters.io.container import Document
from anchor_adapters.io.files import PathLike
from anchor_adapters.ngpt.formats import Checkpoint
from anchor_adapters.ngpt.model import NGPT
from anchor_hooks.colors.palette import VOCABULARY
from anchor_hooks.colors.placement import margin, op1_states
from anchor_hooks.colors.training.batches import CROPS, PADDED_SHARE, TRAIN_SHARE
from anchor_hooks.colors.training.recipe import STEPS_PER_EPOCH, Recipe
from anchor_hooks.colors.training.run_files import History, RunFiles
from anchor_hooks.colors.training.stepper import Stepper
from anchor_hooks.parallel import backend_named, job_count, run_jobs

EPOCHS_THAT_REPAY_COMPILING = 50
MAX_SEED = 2**63 - 1


class _Options(TypedDict):
    """What `train_many` passes on to `train`."""

    out: PathLike | None
    device: str | torch.device | None
    compile: bool | None
    progress: bool


def train(
    recipe: Recipe | str = "either-t100",
    seed: int = 0,
    out: PathLike | None = None,
    *,
    device: str | torch.device | None = None,
    compile: bool | None = None,
    progress: bool = True,
) -> NGPT:
    """Train one run.

    Args:
        recipe: A recipe, or the name of a published condition.
        seed: Decides the initial weights and the batches.
        out: A folder to save the run in after every epoch. Calling again resumes it, or loads it if it is finished.
        device: By default a GPU, if there is one.
        compile: Whether to use `torch.compile`. By default, only for runs long enough to gain from it.
        progress: Whether to show a progress bar.
    """
    recipe = _as_recipe(recipe)
    seed = whole_number("seed", seed, 0, MAX_SEED)
    device = _usable(device)
    if compile is None:
        compile = recipe.epochs >= EPOCHS_THAT_REPAY_COMPILING
    files = None if out is None else RunFiles(out, recipe, seed)
    with files.locked() if files else nullcontext(), torch.inference_mode(False):
        if files and (finished := files.finished()):
            return finished.to(device)
        model = NGPT.untrained(recipe.architecture, VOCABULARY, seed).to(device)
        model.cfg.model_name = name = f"{recipe.name}-s{seed}"
        stepper = Stepper(model, recipe, seed)
        epochs = files.resume(stepper) if files else []
        with stepper.running(compile):
            done = len(epochs)
            bar = trange(done, recipe.epochs, initial=done, total=recipe.epochs, desc=name, disable=not progress)
            for epoch in bar:
                epochs.append(_train_epoch(stepper, epoch))
                bar.set_postfix(loss=epochs[-1]["task_loss"], margin=epochs[-1]["margin"][0], refresh=False)
                if files:
                    files.save_progress(stepper, epochs)
        model.zero_grad()
        model.provenance = _provenance(recipe, seed, epochs, stepper.context.products)
        if files:
            files.finish(model)
    return model


def train_many(
    runs: Iterable[tuple[Recipe | str, int]],
    out: PathLike | None = None,
    *,
    jobs: int | None = None,
    backend: str | None = None,
    device: str | torch.device | None = None,
    compile: bool | None = None,
    progress: bool = True,
) -> dict[str, NGPT]:
    """Train several runs through joblib, and return the models by `<name>-s<seed>`.

    Each gives the weights that `train` would.

    Args:
        runs: `(recipe, seed)` pairs.
        out: A folder to save the runs in, and to resume them from. On a cluster, the workers must share it.
        jobs: How many runs at a time. By default, one for each core.
        backend: A joblib backend, such as "loky" or "dask". By default, the active one.
        device: By default a GPU, if there is one.
        compile: Whether to use `torch.compile`. By default, only for runs long enough to gain from it.
        progress: Whether to show a progress bar.
    """
    runs = list(runs)
    if not all(isinstance(run, tuple | list) and len(run) == 2 for run in runs):
        raise AnchorHooksError(f"runs must be (recipe, seed) pairs, as in [('lam0', 0)], not {brief(runs)}.")
    pairs = [(_as_recipe(recipe), whole_number("seed", seed, 0, MAX_SEED)) for recipe, seed in runs]
    names = [f"{recipe.name}-s{seed}" for recipe, seed in pairs]
    if not names or len(set(names)) < len(names):
        raise AnchorHooksError(f"Give one or more runs, each with its own recipe name or seed, not {brief(names)}.")
    if out is not None:
        checked = [RunFiles(out, *pair) for pair in pairs]
        out = checked[0].checkpoint.parent  # absolute, as workers may start elsewhere
        for files in checked:
            files.finished()  # refuses a clash now, before any run has started
    with backend_named(backend):
        workers = job_count(jobs, len(pairs))
        options = _Options(out=out, device=device, compile=compile, progress=progress and workers == 1)
        arguments = [(*pair, options) for pair in pairs]
        checkpoints = list(run_jobs(_train_job, arguments, workers, "Training", progress and workers > 1))
    models = dict(zip(names, map(NGPT, checkpoints), strict=True))
    for name, model in models.items():
        model.cfg.model_name = name
    return models


def history(model: NGPT) -> xr.Dataset:
    """The losses and the placement of each concept after every epoch of a model's training.

    Args:
        model: A run from `ah.train`.
    """
    if not model.provenance.get("history"):
        raise AnchorHooksError(f"{model.cfg.model_name} has no training history. Only runs from ah.train do.")
    columns = {name: np.array(values) for name, values in model.provenance["history"].items()}
    concepts = [concept["name"] for concept in model.provenance["recipe"]["concepts"]]
    return xr.Dataset(
        {name: (("epoch", "concept")[: values.ndim], values) for name, values in columns.items()},
        {"epoch": np.arange(len(columns["task_loss"])) + 1, "concept": concepts},
    )


def _train_job(recipe: Recipe, seed: int, options: _Options) -> Checkpoint:
    return train(recipe, seed, **options).checkpoint()


def _as_recipe(recipe: Recipe | str) -> Recipe:
    return recipe if isinstance(recipe, Recipe) else Recipe.published(str(recipe))


def _usable(device: str | torch.device | None) -> torch.device:
    try:
        return torch.empty(0, device=device or ("cuda" if torch.cuda.is_available() else "cpu")).device
    except (RuntimeError, AssertionError) as error:
        raise AnchorHooksError(f"Can't train on the device {brief(device)}: {error}") from error


def _train_epoch(stepper: Stepper, epoch: int) -> Document:
    steps = range(epoch * STEPS_PER_EPOCH, (epoch + 1) * STEPS_PER_EPOCH)
    terms = torch.stack([stepper.step(step) for step in steps]).mean(0).tolist()
    task, *anchors, anti_subspace = terms
    # Weights stay on the sphere, so a runaway gain shows as a loss far worse than guessing, not only as NaN.
    is_sound = all(map(math.isfinite, terms)) and all(parameter.isfinite().all() for parameter in stepper.parameters)
    if not is_sound or task > 3 * math.log(stepper.model.cfg.d_vocab):
        raise AnchorHooksError(
            f"Training diverged in epoch {epoch + 1}: the loss is {task:.3g}. Lower learning_rate or anchor_weight."
        )
    states = op1_states(stepper.model).mean(0)
    placed = [(states[:, concept.axis], np.array(concept.strengths)) for concept in stepper.recipe.concepts]
    record = {
        "task_loss": task,
        "anchor_loss": anchors,
        "anti_subspace_loss": anti_subspace,
        "margin": [margin(alignment, strengths) for alignment, strengths in placed],
        "mean_alignment": [alignment.mean() for alignment, _ in placed],
    }
    return {name: np.round(value, 6).tolist() for name, value in record.items()}


def _provenance(recipe: Recipe, seed: int, epochs: History, products: torch.dtype) -> Document:
    """Ours, beside the settings that the authors' loader expects in an .eqx header."""
    return {
        "recipe": recipe.describe(),
        "seed": seed,
        "product_dtype": str(products).removeprefix("torch."),
        "history": {name: [epoch[name] for epoch in epochs] for name in epochs[0]},
        "data": {"batch_size": CROPS, "oversample": 16.0, "train_split": TRAIN_SHARE, "padding_chance": PADDED_SHARE},
        "optimizer": {"weight_decay": 0.0, "learning_rate": recipe.learning_rate, "betas": [0.9, 0.95]},
        "scheduler": {"epochs": recipe.epochs, "warmup_epochs": recipe.epochs / 10, "min_lr_factor": 0.01},
        "metrics": None,
    }
