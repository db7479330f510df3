"""One optimizer step, as fast as this machine allows."""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from jaxtyping import Float
from torch import Tensor

from anchor_adapters import cpu
from anchor_adapters.ngpt.block import Block, States
from anchor_adapters.ngpt.contexts.training import Training
from anchor_adapters.ngpt.model import NGPT
from anchor_hooks.colors.training.batches import PAD, Batch, sample_batch
from anchor_hooks.colors.training.recipe import Recipe
from anchor_hooks.edits.losses import Anchor, AntiSubspace
from anchor_hooks.subspaces.subspace import Subspace

# The C++ wrapper releases the GIL, which lets the shards' threads overlap.
_CPU_OPTIONS: dict[str, str | int | bool | Callable[..., object]] = {
    "cpp_wrapper": True,
    "cpp.enable_floating_point_contract_flag": "fast",
}
_ONE_RUN_AT_A_TIME = threading.RLock()


def product_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware multiplies it natively."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32


class Stepper:
    """The model, its optimizer and its loss.

    On a CPU a batch is always split into two shards, each computed by one thread. The sums then come out the same
    whether a run has one core or many, and each shard stays in the processor's cache.
    """

    def __init__(self, model: NGPT, recipe: Recipe, seed: int, products: torch.dtype | None = None) -> None:
        self.model = model
        self.recipe = recipe
        self.seed = seed
        self.device = model.W_E.device
        self.parameters = list(model.parameters())
        self.optimizer = torch.optim.Adam(self.parameters, betas=(0.9, 0.95), fused=True)
        self.context = Training(model.architecture, self.device, products or product_dtype(self.device))
        self.axes = [Subspace.axis(concept.axis, model.cfg.d_model) for concept in recipe.concepts]
        self.anchors = [Anchor(axis, recipe.temperature) for axis in self.axes]
        self.repellers = [AntiSubspace(axis) for axis in self.axes]
        self.shards = 2 if self.device.type == "cpu" else 1
        self._block: Callable[..., States] = Block.forward
        self._terms: Callable[..., Tensor] = Stepper._loss_terms
        self._map: Callable[..., Iterator[tuple[Tensor, ...]]] = map

    @contextmanager
    def running(self, compile: bool) -> Iterator[None]:
        """Set up threads and kernels for `step`, and put the thread count back afterwards."""
        count = min(cpu.thread_count(), self.shards)
        with _ONE_RUN_AT_A_TIME, torch.enable_grad(), cpu.workers(count, 1) as pool_map:
            self._map = map
            if compile:
                self._compile()
            self._map = pool_map
            yield

    def step(self, step: int) -> Float[Tensor, " term"]:
        """Update the weights, and return the task loss, each concept's anchor term and the anti-subspace term."""
        weights = self.recipe.anchor_weight_at(step), self.recipe.anti_subspace_weight_at(step)
        terms, gradients = self.gradients(sample_batch(self.recipe, self.seed, step), *weights)
        for parameter, gradient in zip(self.parameters, gradients, strict=True):
            parameter.grad = gradient
        self.optimizer.param_groups[0]["lr"] = self.recipe.learning_rate_at(step)
        self.optimizer.step()
        self.model.constrain_weights()
        return terms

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

    def gradients(self, batch: Batch, anchor_weight: float, anti_weight: float) -> tuple[Tensor, list[Tensor]]:
        """A batch's loss terms, and each parameter's gradient of their weighted sum."""
        parts = (part.to(self.device).chunk(self.shards) for part in batch)
        shards = [Batch(*shard) for shard in zip(*parts, strict=True)]
        counts = torch.stack([self._counts(shard) for shard in shards])
        weights = torch.tensor([1.0, *[anchor_weight] * len(self.anchors), anti_weight], device=self.device)

        def work(shard: Batch, share: Tensor) -> tuple[Tensor, ...]:
            stream = [self.model.embed(shard.inputs).movedim(-1, 0).contiguous()]
            for block in self.model.blocks:
                stream.append(self._block(block, stream[-1], self.context))
            terms = self._terms(self, stream, shard) * share
            return terms.detach(), *torch.autograd.grad(terms @ weights, self.parameters)

        results = self._map(work, shards, counts / counts.sum(0).clamp_min(1))
        terms, *gradients = (sum(parts[1:], parts[0]).contiguous() for parts in zip(*results, strict=True))
        return terms, gradients

    def _loss_terms(self, stream: list[States], batch: Batch) -> Float[Tensor, " term"]:
        logits = self.context.linear(self.model.unembed.W_U.T, stream[-1])
        is_target = torch.arange(len(logits), device=logits.device)[:, None, None] == batch.targets
        surprise = logits.logsumexp(0) - (logits * is_target).sum(0)
        scored = batch.targets != PAD
        anchor_terms = []
        anti_subspace = logits.new_zeros(())
        for concept, (axis, anchor, repeller) in enumerate(zip(self.axes, self.anchors, self.repellers, strict=True)):
            alignments = torch.stack([axis.alignment(states.movedim(0, -1)) for states in stream])
            anchor_terms.append(anchor.value(alignments, batch.pulled[:, concept], batch.line))
            anti_subspace = anti_subspace + repeller.value(alignments, batch.inputs != PAD)
        return torch.stack([(surprise * scored).sum() / scored.sum(), *anchor_terms, anti_subspace])

    def _counts(self, shard: Batch) -> Float[Tensor, " term"]:
        """How many things each term is a mean over, which is the shard's weight in the batch's mean."""
        pulled = shard.pulled.long()
        if self.recipe.temperature is not None:
            pulled = torch.zeros_like(pulled).scatter_add(2, shard.line[:, None].expand_as(pulled), pulled).sign()
        return torch.stack([(shard.targets != PAD).sum(), *pulled.sum((0, 2)), (shard.inputs != PAD).sum()]).float()

    def _compile(self) -> None:
        from torch._dynamo.exc import BackendCompilerFailed

        eager = self._block, self._terms
        batch = sample_batch(self.recipe, self.seed, 0)
        self.gradients(batch, 0.0, 0.0)  # fills the subspaces' caches, which would otherwise cause a second compile
        options = _CPU_OPTIONS if self.device.type == "cpu" else None
        self._block, self._terms = (torch.compile(each, dynamic=False, options=options) for each in eager)
        try:
            self.gradients(batch, 0.0, 0.0)
        except BackendCompilerFailed as error:
            self._block, self._terms = eager
            reason = str(error).strip().splitlines()[0]
            warnings.warn(f"Training is slower without a working C++ compiler ({reason})", stacklevel=2)
