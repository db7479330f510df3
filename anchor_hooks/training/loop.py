"""Runs of one training, from their first epoch or a saved one to their last."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np
import torch
from tqdm.auto import trange

from anchor_adapters.errors import AnchorHooksError, brief
from anchor_adapters.io.container import Document
from anchor_adapters.ngpt.model import NGPT
from anchor_hooks.training.run_files import RunFiles
from anchor_hooks.training.specification import Training
from anchor_hooks.training.stack import Stack, stack_size
from anchor_hooks.training.stepper import Stepper

STEPS_THAT_REPAY_COMPILING = 1650
Device = str | torch.device | None


@dataclass(frozen=True)
class Run:
    """A training and a seed, checked, with its files if it is saved."""

    training: Training
    seed: int
    identity: Document
    files: RunFiles | None


class _Underway:
    """A run that has begun, and the history of its epochs so far."""

    def __init__(self, run: Run, device: torch.device) -> None:
        self.run, self.model = run, run.training.untrained(run.seed).to(device)
        self.stepper = Stepper(self.model, run.training, run.seed)
        self.epochs = run.files.resume(self.stepper) if run.files else []

    def end_epoch(self, means: list[float]) -> None:
        """Check, measure and save the run, given the epoch's mean losses."""
        training, model = self.run.training, self.model
        losses = dict(zip(training.loss_names, means, strict=True))
        # Weights stay on the sphere, so a runaway gain shows as a loss far worse than guessing, not only as NaN.
        weights = torch.nn.utils.parameters_to_vector(model.parameters())
        is_finite = all(map(math.isfinite, means)) and weights.isfinite().all()
        if not is_finite or losses["task"] > 3 * math.log(model.cfg.d_vocab):
            shown = ", ".join(f"{name} {value:.3g}" for name, value in losses.items())
            raise AnchorHooksError(
                f"{model.cfg.model_name} diverged in epoch {len(self.epochs) + 1}: the losses are {shown}. "
                "Lower the learning rate or a weight."
            )
        with torch.no_grad():
            record = training.record(model, losses)
        self.epochs.append({name: np.round(value, 6).tolist() for name, value in record.items()})
        if self.run.files:
            self.run.files.save_progress(self.stepper, self.epochs)

    def finish(self) -> None:
        """Tell the model how it was trained, and save it."""
        names = dict.fromkeys(name for epoch in self.epochs for name in epoch)
        self.model.provenance = {
            "recipe": {name: value for name, value in self.run.identity.items() if name != "seed"},
            "seed": self.run.seed,
            "product_dtype": str(self.stepper.products).removeprefix("torch."),
            "history": {name: [epoch.get(name) for epoch in self.epochs] for name in names},
        } | self.run.training.authors_settings()
        if self.run.files:
            self.run.files.finish(self.model)


def train_runs(runs: Sequence[Run], device: Device, compile: bool | None, progress: bool) -> list[NGPT]:
    """Train, resume or load some seeds of one training. On a GPU they train together."""
    device, models, underway = _usable(device), [], []
    with ExitStack() as locks, torch.inference_mode(False):
        for run in runs:
            if run.files:
                locks.enter_context(run.files.locked())
            if run.files and (finished := run.files.finished()):
                models.append(finished.to(device))
            else:
                underway.append(_Underway(run, device))
                models.append(underway[-1].model)
        for together in _groups(underway):
            _train(together, compile, progress)
    return models


def _groups(runs: list[_Underway]) -> Iterator[list[_Underway]]:
    """Those that can take each step together. An interruption can leave some an epoch behind the others."""
    levels: dict[int, list[_Underway]] = {}
    for run in runs:
        levels.setdefault(len(run.epochs), []).append(run)
    for level in levels.values():
        size = max(stack_size(level[0].stepper), 1)
        yield from (level[first : first + size] for first in range(0, len(level), size))


def _train(runs: list[_Underway], compile: bool | None, progress: bool) -> None:
    first = runs[0]
    training, done = first.run.training, len(first.epochs)
    stepper = Stack([run.stepper for run in runs]) if stack_size(first.stepper) else first.stepper
    name = first.model.cfg.model_name if len(runs) == 1 else f"{training.name} × {len(runs)}"
    with stepper.running(training.steps >= STEPS_THAT_REPAY_COMPILING if compile is None else compile):
        bar = trange(done, training.epochs, initial=done, total=training.epochs, desc=name, disable=not progress)
        for epoch in bar:
            steps = range(epoch * training.steps_per_epoch, (epoch + 1) * training.steps_per_epoch)
            means = torch.stack([stepper.step(step) for step in steps]).mean(0).view(len(runs), -1)
            for run, own in zip(runs, means.tolist(), strict=True):
                run.end_epoch(own)
            bar.set_postfix(loss=first.epochs[-1]["task_loss"], refresh=False)
    for run in runs:
        run.finish()


def is_gpu(device: Device) -> bool:
    """Whether training on a `device` will use CUDA. It may be a cluster's workers that have it."""
    return torch.cuda.is_available() if device is None else str(device).startswith("cuda")


def _usable(device: Device) -> torch.device:
    try:
        return torch.empty(0, device=device or ("cuda" if is_gpu(None) else "cpu")).device
    except (RuntimeError, AssertionError) as error:
        raise AnchorHooksError(f"Can't train on the device {brief(device)}: {error}") from error
