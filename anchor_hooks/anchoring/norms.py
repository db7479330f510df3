"""What a model's norms do to its stream."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from anchor_adapters.base import Adapter
from anchor_adapters.geometry import States


class Norm(NamedTuple):
    """What a LayerNorm or an RMSNorm does: it may center a state, scales it, and then applies a gain and a shift."""

    is_centering: bool
    gain: Float[Tensor, " d_model"]
    shift: Float[Tensor, " d_model"]

    @staticmethod
    @torch.no_grad()
    def of(norm: nn.Module, adapter: Adapter) -> Norm:
        """Found by trying the module, since architectures keep these under many names, and some as `1 + weight`."""
        signs = torch.ones(adapter.width)
        signs[::2] = -1
        signs = signs - signs.mean()
        trials = 64 * torch.stack([torch.zeros_like(signs), torch.ones_like(signs), signs])
        of_zeros, of_ones, of_signs = norm(trials[None].to(adapter.W_E))[0].cpu().double()
        gain = (of_signs - of_zeros) / normalized(signs.double(), is_centering=False)
        return Norm(bool((of_ones - of_zeros).norm() < 0.1 * gain.norm()), gain, of_zeros)


def centers_its_stream(adapter: Adapter) -> bool:
    """Whether every norm is a LayerNorm, so that nothing reads a state's mean coordinate."""
    return all(Norm.of(norm, adapter).is_centering for norm in {reader.norm for reader in adapter.readers()})


def normalized(states: States, is_centering: bool) -> States:
    """The states as a norm has them before its gain and shift."""
    states = states - states.mean(-1, keepdim=True) if is_centering else states
    return F.normalize(states, dim=-1) * states.shape[-1] ** 0.5
