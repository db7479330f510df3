"""Where a concept lives in the stream."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from jaxtyping import Float
from torch import Tensor

from anchor_adapters.errors import AnchorHooksError, whole_number
from anchor_adapters.inputs import as_tensor
from anchor_adapters.stream import Stream
from anchor_hooks.subspaces.geometry import PerState, States, length, widened
from anchor_hooks.subspaces.origin import Origin

if TYPE_CHECKING:
    from anchor_hooks.subspaces.fitter import Fitter

MAX_WIDTH = 2**20


@dataclass(frozen=True, eq=False, repr=False)
class Subspace:
    """`basis` is what an edit removes and `dual` is how much it reads: the coefficients are `(h - mean) @ dual.T`.

    The rows of `basis` are orthonormal. The subspace is *orthogonal* when `dual` is `basis` and `mean` is zero.
    """

    basis: Float[Tensor, "rank d_model"]
    dual: Float[Tensor, "rank d_model"]
    mean: Float[Tensor, " d_model"]
    label: str = "custom"
    origin: Origin | None = None
    _casts: dict[Any, tuple[Tensor, ...]] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        for name in ("basis", "dual", "mean"):
            object.__setattr__(self, name, finite_array(name, getattr(self, name)).clone())
        if not isinstance(self.label, str) or not isinstance(self.origin, Origin | None):
            raise AnchorHooksError("A subspace's label must be text, and its origin must come from ah.fit.")
        if self.basis.ndim != 2 or self.dual.shape != self.basis.shape or self.mean.shape != self.basis.shape[1:]:
            shapes = ", ".join(str(list(t.shape)) for t in (self.basis, self.dual, self.mean))
            raise AnchorHooksError(f"basis and dual must be [rank, d_model] and mean [d_model], not {shapes}.")
        basis = self.basis.detach().cpu().double()
        if self.rank > self.d_model or not torch.allclose(basis @ basis.T, torch.eye(self.rank).double(), atol=1e-5):
            raise AnchorHooksError("The rows of basis must be orthonormal. Subspace.from_vectors makes them so.")

    @classmethod
    def axis(cls, index: Any, d_model: int) -> "Subspace":
        """One coordinate axis, or the span of several."""
        whole_number("d_model", d_model, 1, MAX_WIDTH)
        indices = as_tensor("The axis", index).reshape(-1).tolist()
        axes = torch.tensor([whole_number("The axis", i, 0, d_model - 1) for i in indices], dtype=torch.long)
        vectors = (axes[:, None] == torch.arange(d_model)).float()
        return replace(cls.from_vectors(vectors), label=f"axis {', '.join(map(str, indices))}")

    @classmethod
    def from_vectors(cls, vectors: Any, mean: Any = None) -> "Subspace":
        """The span of one vector or of several rows. Projecting about a `mean` is mean ablation."""
        given = torch.atleast_2d(finite_array("The direction", vectors))
        if given.ndim != 2 or not given.numel():
            raise AnchorHooksError(f"Give one vector or rows [rank, d_model], not an array {list(given.shape)}.")
        if not given.any(1).all():
            raise AnchorHooksError("A zero vector has no direction. Check how it was computed.")
        if len(given) > given.shape[1]:
            raise AnchorHooksError(f"Vectors go in rows, [rank, d_model], so {list(given.shape)} needs transposing.")
        basis = _orthonormal(given.cpu().double()).to(given)
        return cls(basis, basis, torch.zeros_like(basis[0]) if mean is None else mean, "vectors")

    @classmethod
    def random(cls, d_model: int, rank: int = 1, seed: int = 0) -> "Subspace":
        """A control that was not chosen to mean anything."""
        shape = whole_number("rank", rank, 1, whole_number("d_model", d_model, 1, MAX_WIDTH)), d_model
        return replace(
            cls.from_vectors(torch.randn(shape, generator=torch.Generator().manual_seed(seed))), label="random"
        )

    @staticmethod
    def diff_in_means(x: Any, labels: Any) -> "Subspace":
        """From the mean state of the False class to that of the True class. See `Fitter` for more classes."""
        return _fitter(x, labels).diff_in_means()

    @staticmethod
    def ridge(x: Any, z: Any, penalty: float = 1e-2) -> "Subspace":
        """The weights of a ridge probe for `z`."""
        return _fitter(x, z).ridge(penalty)

    @staticmethod
    def leace(x: Any, z: Any, shrinkage: float | None = None) -> "Subspace":
        """The oblique subspace whose projection leaves `z` linearly unreadable, with the least change (LEACE)."""
        return _fitter(x, z).leace(shrinkage)

    @property
    def rank(self) -> int:
        return self.basis.shape[0]

    @property
    def d_model(self) -> int:
        return self.basis.shape[1]

    @cached_property
    def has_mean(self) -> bool:
        return bool(self.mean.any()) or self.mean.requires_grad

    @cached_property
    def is_orthogonal(self) -> bool:
        return not self.has_mean and torch.equal(self.basis, self.dual.to(self.basis))

    def portable(self) -> "Subspace":
        """The same subspace, no longer tied to the model that it was fitted on."""
        return replace(self, origin=None)

    def like(self, states: Tensor) -> tuple[Tensor, ...]:
        """`basis`, `dual` and `mean` on the device and in the dtype of `states`."""
        key = states.device, states.dtype
        if key in self._casts:
            return self._casts[key]
        self._check_width(states.shape[-1])
        with torch.inference_mode(False):  # a cast made during generation must still serve a later backward pass
            cast = tuple(part.to(states) for part in (self.basis, self.dual, self.mean))
        if not any(part.requires_grad for part in cast):
            self._casts[key] = cast
        return cast

    def coefficients(self, states: States) -> Float[Tensor, "*sites rank"]:
        states = widened(states)
        _, dual, mean = self.like(states)
        return torch.nn.functional.linear(states - mean if self.has_mean else states, dual)

    def add(self, states: States, coefficients: Float[Tensor, "*sites rank"], scale: float | Tensor = 1.0) -> States:
        """`states + scale * coefficients @ basis`."""
        basis = self.like(states)[0]
        if isinstance(scale, Tensor):
            coefficients, scale = coefficients * scale, 1.0
        if self.rank == 1:
            return states.addcmul(coefficients, basis[0], value=scale)
        return states.add(coefficients @ basis, alpha=scale)

    def alignment(self, states: States) -> PerState:
        """The cosine to the direction, or for a higher rank the unsigned cosine to the span."""
        states = widened(states)
        inside = states @ self.like(states)[0].T
        return ((inside[..., 0] if self.rank == 1 else length(inside)) / length(states)).clamp(-1, 1)

    def check_against(self, stream: Stream, reads_cosine: bool = True) -> None:
        """Refuse a model in which this subspace doesn't mean what it did where it was fitted."""
        self._check_width(stream.width)
        if self.origin is not None:
            # Centering takes the all-ones part out of each state. A subspace with none acts the same either way.
            ones_part = torch.cat([self.basis, self.dual / length(self.dual)[:, None]]).sum(1) / self.d_model**0.5
            self.origin.check(Origin.of(stream.model), reads_cosine or bool((ones_part.abs() > 1e-4).any()))

    def _check_width(self, width: int) -> None:
        if width != self.d_model:
            raise AnchorHooksError(
                f"The subspace has width {self.d_model}, but the stream has width {width}. "
                f"Build it with d_model={width}."
            )

    def __repr__(self) -> str:
        fitted_on = f", fitted on {self.origin.name}" if self.origin else ""
        return f"Subspace({self.label}, rank {self.rank} of {self.d_model}{fitted_on})"


def finite_array(name: str, value: Any) -> Tensor:
    array = as_tensor(name, value)
    if array.is_complex() or not widened(array).isfinite().all():
        raise AnchorHooksError(f"{name} holds NaN, infinite or complex values. Leave those rows out.")
    return widened(array)


def _orthonormal(vectors: Float[Tensor, "rows d_model"]) -> Float[Tensor, "rank d_model"]:
    """Gram-Schmidt, which unlike an SVD keeps the first direction and has well-behaved gradients."""
    basis = vectors[:0]
    for vector in vectors / vectors.abs().amax(1, keepdim=True):
        rest = vector / vector.norm()
        rest = rest - (basis @ rest) @ basis
        if rest.norm() > 1e-6:
            basis = torch.cat([basis, rest[None] / rest.norm()])
    return basis


def _fitter(x: Any, labels: Any) -> "Fitter":
    from anchor_hooks.subspaces.fitter import Fitter  # it builds Subspaces, so it imports this module

    return Fitter().update(x, labels)
