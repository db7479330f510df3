"""One run, from its first epoch or a saved one to its last."""

import math
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import torch
from tqdm.auto import trange

from anchor_adapters.errors import AnchorHooksError, brief
from anchor_adapters.io.container import Document
from anchor_adapters.ngpt.model import NGPT
from anchor_hooks.training.run_files import RunFiles
from anchor_hooks.training.specification import Training
from anchor_hooks.training.stepper import Stepper

STEPS_THAT_REPAY_COMPILING = 1650


@dataclass(frozen=True)
class Run:
    """A training and a seed, checked, with its files if it is saved."""

    training: Training
    seed: int
    identity: Document
    files: RunFiles | None

    def train(self, device: str | torch.device | None, compile: bool | None, progress: bool) -> NGPT:
        """Train, resume or load it."""
        training, files, device = self.training, self.files, _usable(device)
        with files.locked() if files else nullcontext(), torch.inference_mode(False):
            if files and (finished := files.finished()):
                return finished.to(device)
            model = training.untrained(self.seed).to(device)
            stepper = Stepper(model, training, self.seed)
            epochs = files.resume(stepper) if files else []
            with stepper.running(training.steps >= STEPS_THAT_REPAY_COMPILING if compile is None else compile):
                done, total = len(epochs), training.epochs
                bar = trange(done, total, initial=done, total=total, desc=model.cfg.model_name, disable=not progress)
                for epoch in bar:
                    epochs.append(_train_epoch(stepper, epoch))
                    bar.set_postfix(loss=epochs[-1]["task_loss"], refresh=False)
                    if files:
                        files.save_progress(stepper, epochs)
            names = dict.fromkeys(name for epoch in epochs for name in epoch)
            model.provenance = {
                "recipe": {name: value for name, value in self.identity.items() if name != "seed"},
                "seed": self.seed,
                "product_dtype": str(stepper.products).removeprefix("torch."),
                "history": {name: [epoch.get(name) for epoch in epochs] for name in names},
            } | training.authors_settings()
            if files:
                files.finish(model)
        return model


def _train_epoch(stepper: Stepper, epoch: int) -> Document:
    training, model = stepper.training, stepper.model
    steps = range(epoch * training.steps_per_epoch, (epoch + 1) * training.steps_per_epoch)
    means = torch.stack([stepper.step(step) for step in steps]).mean(0).tolist()
    losses = dict(zip(training.loss_names, means, strict=True))
    # Weights stay on the sphere, so a runaway gain shows as a loss far worse than guessing, not only as NaN.
    is_sound = all(map(math.isfinite, means)) and all(parameter.isfinite().all() for parameter in model.parameters())
    if not is_sound or losses["task"] > 3 * math.log(model.cfg.d_vocab):
        shown = ", ".join(f"{name} {value:.3g}" for name, value in losses.items())
        raise AnchorHooksError(
            f"Training diverged in epoch {epoch + 1}: the losses are {shown}. Lower the learning rate or a weight."
        )
    with torch.no_grad():
        return {name: np.round(value, 6).tolist() for name, value in training.record(model, losses).items()}


def _usable(device: str | torch.device | None) -> torch.device:
    try:
        return torch.empty(0, device=device or ("cuda" if torch.cuda.is_available() else "cpu")).device
    except (RuntimeError, AssertionError) as error:
        raise AnchorHooksError(f"Can't train on the device {brief(device)}: {error}") from error
