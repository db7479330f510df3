"""One optimizer step, as fast as this machine allows."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from anchor_adapters import cpu
from anchor_adapters.ngpt.model import NGPT
from anchor_hooks.training.batch import Batch, checked_batch
from anchor_hooks.training.compiling import compiles
from anchor_hooks.training.objective import Gradients, Losses, Objective
from anchor_hooks.training.passes import product_dtype
from anchor_hooks.training.specification import Training

BETAS = (0.9, 0.95)
_ONE_RUN_AT_A_TIME = threading.RLock()


class Stepper:
    """The model, its optimizer and its loss."""

    def __init__(self, model: NGPT, training: Training, seed: int, products: torch.dtype | None = None) -> None:
        self.model, self.training, self.seed = model, training, seed
        self.device = model.W_E.device
        self.products = products or product_dtype(self.device)
        self.objective = Objective(model, training.terms, self.products)
        self.optimizer = torch.optim.Adam(model.parameters(), betas=BETAS, fused=True)

    @contextmanager
    def running(self, compile: bool) -> Iterator[None]:
        """Set up threads and kernels for `step`, and put the thread count back afterwards."""
        count = min(cpu.thread_count(), self.objective.shard_count)
        with _ONE_RUN_AT_A_TIME, torch.enable_grad(), cpu.workers(count, 1) as pool_map:
            self.objective.map = map
            if compile:
                self._compile()
            self.objective.map = pool_map
            yield

    def batch(self, step: int) -> Batch:
        """A function of the seed and the step alone, so a resumed run sees what an unbroken one would."""
        batch = self.training.task(np.random.default_rng([self.seed, step]))
        return checked_batch(batch, self.model.architecture)

    def gradients(self, step: int) -> tuple[Losses, Gradients]:
        """A step's losses, and each parameter's gradient of their weighted sum."""
        return self.objective(self.batch(step).to(self.device), self.training.weights_at(step), [self.seed, step])

    def step(self, step: int) -> Losses:
        """Update the weights, and return the task's loss and each term."""
        losses, gradients = self.gradients(step)
        for parameter, gradient in zip(self.model.parameters(), gradients, strict=True):
            parameter.grad = gradient
        self.optimizer.param_groups[0]["lr"] = self.training.learning_rate_at(step)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.model.constrain_weights()
        return losses

    def state(self) -> dict[str, Tensor]:
        """The weights and the optimizer's moments, by name."""
        return {
            f"{name}/{part}": tensor
            for name, parameter in self.model.named_parameters()
            for part, tensor in {"weight": parameter, **self.optimizer.state[parameter]}.items()
        }

    def restore(self, state: dict[str, Tensor]) -> None:
        """Take up the weights and moments that `state` gave."""
        for name, parameter in self.model.named_parameters():
            parameter.detach().copy_(state[f"{name}/weight"])
            moments = ("step", "exp_avg", "exp_avg_sq")
            self.optimizer.state[parameter] = {part: state[f"{name}/{part}"].to(self.device) for part in moments}

    def _compile(self) -> None:
        """For the shapes of the first step. Compiling each new shape would take longer than it saves."""
        passes = self.objective.passes
        self.gradients(0)  # this also fills the subspaces' caches, which would otherwise cause a second compile
        passes.compiled_shapes = set(passes.shapes)
        if not compiles(lambda: self.gradients(0)):
            passes.compiled_shapes = set()
