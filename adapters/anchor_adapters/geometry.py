"""Lengths and angles between states, in at least float32."""

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

States = Float[Tensor, "*sites d_model"]
PerState = Float[Tensor, "*sites"]
_FEW_NUMBERS = 2**13  # as in a decoding step, where starting a matrix product costs more than doing it


def widened(x: Tensor) -> Tensor:
    """`x` in at least float32."""
    return x.float() if x.element_size() < 4 or not x.is_floating_point() else x


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T` in the precision that they have, which autocast would halve."""
    if weight.shape[0] == 1 and x.ndim > 1 and x.numel() <= _FEW_NUMBERS:
        return (x * weight).sum(-1, keepdim=True)
    if not torch._C._is_any_autocast_enabled() and not x.is_mps:  # one flag for every device but that one
        return F.linear(x, weight)
    with torch.autocast(x.device.type, enabled=False):
        return F.linear(x, weight)


def dot(a: States, b: States) -> PerState:
    """The inner product of each pair of states."""
    return (a * b).sum(-1)


def length(x: States) -> PerState:
    """Never quite zero, so that dividing by it and its gradient stay finite."""
    # One pass with no temporary. But it is ten times slower features-first, and its curvature at 0 is not finite.
    if x.stride(-1) == 1 and not x.requires_grad:
        return torch.linalg.vector_norm(x, dim=-1).clamp_min(1e-12)
    return dot(x, x).clamp_min(1e-24).sqrt()


def angle(a: States, b: States) -> PerState:
    """In radians, and exactly 0 between equal states. A state that has vanished is a right angle from any other."""
    a, b = widened(a).to(b.device), widened(b)
    along, squared = dot(a, b), dot(a, a)
    across = b.addcmul(a, (along / squared.clamp_min(1e-30))[..., None], value=-1)
    across_squared = dot(across, across)
    # atan2, because arccos can't resolve angles below 4.5e-4 in float32.
    radians = torch.atan2((across_squared * squared).sqrt(), along)
    return radians.masked_fill((squared == 0) != ((across_squared == 0) & (along == 0)), torch.pi / 2)


def angle_on_sphere(a: States, b: States) -> PerState:
    """`angle` for states that have unit length or have vanished, from their distance, which is a third of the work."""
    if min(a.element_size(), b.element_size()) < 4:  # half precision has coarse lengths
        return angle(a, b)
    chord = (b - a.to(b.device)).square_().sum(-1).sqrt_()
    radians = 2 * (chord / 2).asin()
    is_far = chord > 0.99  # a vanished state is at 1, and near 2 the arcsine is coarse
    if is_far.any():
        radians[is_far] = angle(a.to(b.device)[is_far], b[is_far])
    return radians
