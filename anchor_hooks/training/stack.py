"""Several seeds of one training as one model, whose step a GPU replays without Python."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext

import torch
from jaxtyping import Float
from torch import Tensor, nn

from anchor_adapters import cpu
from anchor_adapters.ngpt.architecture import stream_axis
from anchor_adapters.ngpt.block import unit
from anchor_hooks.training.compiling import compiled, compiles
from anchor_hooks.training.objective import Arrays, Losses, Objective
from anchor_hooks.training.stepper import BETAS, Stepper

LossesByRun = Float[Tensor, "run term"]
MOST_NUMBERS = 2**26
"""How many states, neurons and logits a stack's step may have. More gain no speed, and these take about 3 GB."""


def stack_size(stepper: Stepper) -> int:
    """How many runs like this to stack. That is 0 off a GPU, or with a term that is a function: it needs Python."""
    if stepper.device.type != "cuda" or stepper.objective.functions:
        return 0
    sizes = stepper.model.architecture
    for_a_token = sizes.n_layer * (sizes.n_embd + sizes.n_ff) + sizes.vocab_size
    return max(MOST_NUMBERS // (stepper.batch(0).inputs.numel() * for_a_token), 1)


class Stack:
    """Steps some runs together. Their own weights and moments become views of the stacked ones, so they stay current.

    A step of a small model is a thousand tiny kernels. Stacking makes each larger, and a CUDA graph launches them all.
    """

    def __init__(self, steppers: Sequence[Stepper]) -> None:
        self.steppers, first = steppers, steppers[0]
        self.training, self.device = first.training, first.device
        self.module = _Losses(first.objective)
        self.weights = {name: nn.Parameter(self._stacked(name)) for name, _ in first.model.named_parameters()}
        self.learning_rate = torch.zeros((), device=self.device)
        self.optimizer = torch.optim.Adam(self.weights.values(), self.learning_rate, BETAS, fused=True, capturable=True)
        for name, weight in self.weights.items():
            self.optimizer.state[weight] = self._stacked_moments(name)

        # The graph reads its input from these tensors, so it serves the steps that have the first one's shape.
        self.inputs = [tensor.to(self.device) for tensor in self._inputs(0)]
        self.losses: Callable[..., LossesByRun] = torch.vmap(self._losses_of_one)
        self.replay: Callable[[], LossesByRun] | None = None

    @contextmanager
    def running(self, compile: bool) -> Iterator[None]:
        """Set up the kernels and the graph for `step`."""
        with torch.enable_grad(), cpu.workers(1, 1), torch.cuda.device(self.device) if self._on_gpu else nullcontext():
            if self._on_gpu:
                self.replay = self._capture(compile)
            yield

    def step(self, step: int) -> LossesByRun:
        """Update the weights, and return each run's losses."""
        inputs = self._inputs(step)
        self.learning_rate.fill_(self.training.learning_rate_at(step))
        if self.replay is None or inputs[-1].shape != self.inputs[-1].shape:
            return self._update(self.losses, *(tensor.to(self.device) for tensor in inputs))
        for kept, new in zip(self.inputs, inputs, strict=True):
            kept.copy_(new.pin_memory(), non_blocking=True)  # so the next batch is drawn while the GPU works
        return self.replay()

    @property
    def _on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def _stacked(self, name: str) -> Tensor:
        parameters = [stepper.model.get_parameter(name) for stepper in self.steppers]
        stacked = torch.stack([parameter.detach() for parameter in parameters])
        for parameter, view in zip(parameters, stacked, strict=True):
            parameter.data = view
        return stacked

    def _stacked_moments(self, name: str) -> dict[str, Tensor]:
        states = [stepper.optimizer.state[stepper.model.get_parameter(name)] for stepper in self.steppers]
        zeros = torch.zeros_like(self.weights[name][0])
        moments = {
            part: torch.stack([state.get(part, zeros) for state in states]) for part in ("exp_avg", "exp_avg_sq")
        }
        steps_taken = states[0].get("step", zeros.new_zeros(()))
        for number, state in enumerate(states):
            state.update({part: stacked[number] for part, stacked in moments.items()}, step=steps_taken)
        return moments | {"step": steps_taken}

    def _inputs(self, step: int) -> list[Tensor]:
        """The terms' weights, and then the runs' `Arrays`, stacked on the CPU."""
        by_run = [stepper.objective.arrays(stepper.batch(step)) for stepper in self.steppers]
        return [torch.tensor(self.training.weights_at(step)), *map(_padded_stack, zip(*by_run, strict=True))]

    def _losses_of_one(self, weights: Mapping[str, Tensor], *arrays: Tensor) -> Losses:
        return torch.func.functional_call(
            self.module, {f"model.{name}": each for name, each in weights.items()}, arrays
        )

    def _backward(self, losses_of: Callable[..., LossesByRun], term_weights: Losses, *arrays: Tensor) -> LossesByRun:
        self.optimizer.zero_grad()
        losses = losses_of(self.weights, *arrays)
        (losses * term_weights).sum().backward()
        return losses.detach()

    def _update(self, losses_of: Callable[..., LossesByRun], *inputs: Tensor) -> LossesByRun:
        losses = self._backward(losses_of, *inputs)
        self.optimizer.step()
        with torch.no_grad():
            for name in self.module.model.matrices():
                unit(self.weights[name], 1 + stream_axis(name), out=self.weights[name])
        return losses

    def _capture(self, compile: bool) -> Callable[[], LossesByRun]:
        losses_of, stream, graph = self.losses, torch.cuda.Stream(), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            self._backward(losses_of, *self.inputs)  # what is set up on first use can't be while capturing
            if compile:
                fast = compiled(losses_of, self.device)
                losses_of = fast if compiles(lambda: self._backward(fast, *self.inputs)) else losses_of
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            losses = self._update(losses_of, *self.inputs)

        def replay() -> LossesByRun:
            graph.replay()
            return losses.clone()

        return replay


class _Losses(nn.Module):
    """An objective as a module, which is what `functional_call` can swap the weights of."""

    def __init__(self, objective: Objective) -> None:
        super().__init__()
        self.objective, self.model = objective, objective.model

    def forward(self, *arrays: Tensor) -> Losses:
        return self.objective.forward(Arrays(*arrays)).losses


def _padded_stack(arrays: Sequence[Tensor]) -> Tensor:
    """Smaller arrays get zeros at their ends. Those are pads after every real token, and count for nothing."""
    stacked = arrays[0].new_zeros(len(arrays), *map(max, zip(*(array.shape for array in arrays), strict=True)))
    for place, array in zip(stacked, arrays, strict=True):
        place[tuple(map(slice, array.shape))] = array
    return stacked
