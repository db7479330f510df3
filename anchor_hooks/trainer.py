"""Training runs from start to finish, one or many."""

from collections.abc import Iterable
from itertools import chain

import numpy as np
import torch
import xarray as xr

from anchor_adapters.errors import AnchorHooksError, brief, whole_number
from anchor_adapters.io.files import PathLike
from anchor_adapters.ngpt.formats import Checkpoint
from anchor_adapters.ngpt.model import NGPT
from anchor_hooks.colors.training.recipe import Recipe
from anchor_hooks.colors.training.task import color_training
from anchor_hooks.parallel import backend_named, is_local, job_count, run_jobs
from anchor_hooks.training.fingerprint import identity
from anchor_hooks.training.loop import Device, Run, is_gpu, train_runs
from anchor_hooks.training.run_files import RunFiles
from anchor_hooks.training.specification import Training

MAX_SEED = 2**63 - 1
_GPU_BYTES_A_JOB = 6 << 30  # a full stack, and CUDA itself


def train(
    recipe: Training | Recipe | str = "either-t100",
    seed: int = 0,
    out: PathLike | None = None,
    *,
    device: str | torch.device | None = None,
    compile: bool | None = None,
    progress: bool = True,
) -> NGPT:
    """Train one run.

    On a CPU, a seed gives the same weights on the same machine and versions, on any number of cores. A different recipe
    never overwrites a saved run, and a diverging loss raises. Without a C++ compiler, a run that would be compiled
    warns and goes slower. Matrix products are bfloat16 where the hardware has them; attention scores stay float32.

    Args:
        recipe: An `ah.Training`. For the color task, an `ah.Recipe` or the name of a published condition.
        seed: Decides the initial weights and the batches.
        out: A folder to save the run in after every epoch. Calling again resumes it, or loads it if it is finished.
        device: By default a GPU, if there is one.
        compile: Whether to use `torch.compile`. By default, only for runs long enough to gain from it.
        progress: Whether to show a progress bar.
    """
    return train_runs([_checked_run(recipe, seed, out)], device, compile, progress)[0]


def train_many(
    runs: Iterable[tuple[Training | Recipe | str, int]],
    out: PathLike | None = None,
    *,
    jobs: int | None = None,
    backend: str | None = None,
    device: str | torch.device | None = None,
    compile: bool | None = None,
    progress: bool = True,
) -> dict[str, NGPT]:
    """Train several runs through joblib, and return the models by `<name>-s<seed>`.

    On a CPU each gives the very weights that `train` would. On a GPU the seeds of one recipe train stacked, which
    rounds differently: the same call gives the same weights again, and another choice of seeds need not.

    Args:
        runs: `(recipe, seed)` pairs.
        out: A folder to save the runs in, and to resume them from. On a cluster, the workers must share it.
        jobs: How many processes. By default, one for each core. On a GPU, one for each color recipe as far as its
            memory allows, and for other tasks just one.
        backend: A joblib backend, such as "loky" or "dask". By default, the active one.
        device: By default a GPU, if there is one.
        compile: Whether to use `torch.compile`. By default, only for runs long enough to gain from it.
        progress: Whether to show a progress bar.
    """
    runs = list(runs)
    if not all(isinstance(run, tuple | list) and len(run) == 2 for run in runs):
        raise AnchorHooksError(f"runs must be (recipe, seed) pairs, as in [('lam0', 0)], not {brief(runs)}.")
    checked = [_checked_run(recipe, seed, out) for recipe, seed in runs]
    names = [f"{run.training.name}-s{run.seed}" for run in checked]
    if not names or len(set(names)) < len(names):
        raise AnchorHooksError(f"Give one or more runs, each with its own recipe name or seed, not {brief(names)}.")
    for run in checked:
        if run.files:
            run.files.finished()  # refuses a clash now, before any run has started
    # A job is one run or, on a GPU, all those of one recipe.
    together: list[list[int]] = []
    for number, (recipe, _) in enumerate(runs):
        alike = [job for job in together if is_gpu(device) and runs[job[0]][0] == recipe]
        if alike:
            alike[0].append(number)
        else:
            together.append([number])
    with backend_named(backend):
        workers = job_count(jobs, len(together))
        if jobs is None and is_gpu(device) and is_local():
            workers = min(workers, _jobs_that_fit([recipe for recipe, _ in runs], device))
        arguments = [([checked[n] for n in job], device, compile, progress and workers == 1) for job in together]
        results = run_jobs(_train_job, arguments, workers, "Training", progress and workers > 1)
        checkpoints = dict(zip(chain(*together), chain.from_iterable(results), strict=True))
    models = {name: NGPT(checkpoints[number]) for number, name in enumerate(names)}
    for name, model in models.items():
        model.cfg.model_name = name
    return models


def history(model: NGPT) -> xr.Dataset:
    """The losses and measures after every epoch of a model's training.

    Args:
        model: A run from `ah.train`.
    """
    if not model.provenance.get("history"):
        raise AnchorHooksError(f"{model.cfg.model_name} has no training history. Only runs from ah.train do.")
    columns = {name: np.array(values, float) for name, values in model.provenance["history"].items()}
    labels = {"epoch": np.arange(len(columns["task_loss"])) + 1}
    if concepts := model.provenance["recipe"].get("concepts"):
        labels["concept"] = np.array([concept["name"] for concept in concepts])
    return xr.Dataset({name: (("epoch", "concept")[: values.ndim], values) for name, values in columns.items()}, labels)


def _checked_run(recipe: Training | Recipe | str, seed: int, out: PathLike | None) -> Run:
    recipe = recipe if isinstance(recipe, Training | Recipe) else Recipe.published(str(recipe))
    training = recipe if isinstance(recipe, Training) else color_training(recipe)
    seed = whole_number("seed", seed, 0, MAX_SEED)
    described = identity(training, seed)
    return Run(training, seed, described, None if out is None else RunFiles(out, described))


def _jobs_that_fit(recipes: list[Training | Recipe | str], device: Device) -> int:
    """How many processes a GPU has room for. Only for the color task is it known what each takes."""
    if any(isinstance(recipe, Training) for recipe in recipes) or not torch.cuda.is_available():
        return 1
    free_bytes, _ = torch.cuda.mem_get_info(device)
    return max(free_bytes // _GPU_BYTES_A_JOB, 1)


def _train_job(runs: list[Run], device: Device, compile: bool | None, progress: bool) -> list[Checkpoint]:
    return [model.checkpoint() for model in train_runs(runs, device, compile, progress)]
