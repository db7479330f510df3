"""A language model's linear layers, computed faster on a CPU during a pass of our own."""

from collections.abc import Iterable
from functools import partial
from typing import cast

import torch
from jaxtyping import Float
from torch import Tensor, nn

from anchor_adapters import cpu
from anchor_adapters.attachments import Attachments

FEWEST_TOKENS = 16
_FEWEST_WEIGHTS = 2**16


def linear_layers(parts: Iterable[nn.Module]) -> list[nn.Module]:
    """The layers in some `parts` that only multiply, and that nobody has wrapped. `Conv1D` is GPT-2's `Linear`."""
    layers = (layer for part in parts for layer in part.modules() if "forward" not in vars(layer))
    return [layer for layer in layers if type(layer) is nn.Linear or type(layer).__qualname__ == "Conv1D"]


def speed_up(parts: Iterable[nn.Module], tokens: int, attachments: Attachments) -> None:
    """Have the linear layers in some `parts` go through `product`, if that pays for so many `tokens`."""
    for layer in linear_layers(parts) if tokens >= FEWEST_TOKENS else ():
        if _gains(layer):
            attachments.set_attribute(layer, "forward", partial(product, layer))


def product(layer: nn.Module, states: Float[Tensor, "*tokens width"]) -> Float[Tensor, "*tokens out"]:
    """What one of the `linear_layers` gives."""
    is_plain = not torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu") and cpu.can_use_onednn(states)
    if not is_plain or states.numel() < FEWEST_TOKENS * states.shape[-1] or not _gains(layer):
        return type(layer).forward(layer, states)
    weight, bias = cast(Tensor, layer.weight), cast(Tensor | None, layer.bias)
    return cpu.fastest_linear(states, weight if isinstance(layer, nn.Linear) else weight.T, bias)


def _gains(layer: nn.Module) -> bool:
    weight = layer._parameters.get("weight")  # a quantized one is of another class, and a pruned one isn't here
    if type(weight) is not nn.Parameter or weight.numel() < _FEWEST_WEIGHTS:
        return False
    # On a slice of a larger weight, as a bridge's Q, K and V are, oneDNN is a thousand times slower.
    return cpu.can_use_onednn(weight) and (weight.is_contiguous() or weight.T.is_contiguous())
