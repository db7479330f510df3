"""Where a concept lives in the stream."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from anchor_adapters.errors import AnchorHooksError, real_number, whole_number
from anchor_adapters.geometry import PerState, States, length, linear, widened
from anchor_adapters.inputs import Array, as_tensor
from anchor_adapters.io.container import Format, target_for
from anchor_adapters.io.files import Location, PathLike, reading, write_atomically
from anchor_adapters.io.values import Storable, decode, encode
from anchor_adapters.points import STREAM, point_name
from anchor_hooks.subspaces.moments import Moments, finite_array
from anchor_hooks.subspaces.origin import Origin

MAX_WIDTH = 2**20
SUBSPACE_FORMAT = Format("subspace", version=1)


class Parts(NamedTuple):
    """A subspace's tensors."""

    basis: Tensor
    dual: Tensor
    mean: Tensor


@dataclass(frozen=True, eq=False, repr=False)
class Subspace(Storable):
    """Where a concept lives. A state's coefficients are `(h - mean) @ dual.T`.

    It is *orthogonal* when `dual` is `basis` and `mean` is zero. It follows the device and dtype of the states.

    `-subspace` points the other way. States that don't vary beyond rounding give a fit of rank 0, whose edit changes
    nothing.

    A subspace from `ah.fit` remembers a sample of its model's embedding, its depth, and whether its stream was
    centered. It refuses another model, and a change of centering that would alter its meaning. A fine-tune, another
    dtype, or the same model plain or bridged passes. `portable` drops the check.

    Args:
        basis: Orthonormal rows: what an edit removes.
        dual: Rows that read how much of each there is.
        mean: The state whose coefficients are zero.
        label: What it is called.
        origin: The model that it was fitted on. It then refuses any other.
        point: The name of the point where it was fitted.
        gap: For a direction that was fitted to two classes, the distance between their means along it.
    """

    basis: Float[Tensor, "rank d_model"]
    dual: Float[Tensor, "_rank _d_model"]  # the constructor checks these itself, with a better message
    mean: Float[Tensor, " _d_model"]
    label: str = "custom"
    origin: Origin | None = None
    point: str = STREAM
    gap: float | None = None
    _casts: dict[tuple[torch.device, torch.dtype], Parts] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        for name in ("basis", "dual", "mean"):
            object.__setattr__(self, name, finite_array(name, getattr(self, name)).clone())
        object.__setattr__(self, "point", point_name(self.point))
        object.__setattr__(self, "gap", None if self.gap is None else real_number("gap", self.gap, 0))
        if not isinstance(self.label, str) or not isinstance(self.origin, Origin | None):
            raise AnchorHooksError("A subspace's label must be text, and its origin must come from ah.fit.")
        if self.basis.ndim != 2 or self.dual.shape != self.basis.shape or self.mean.shape != self.basis.shape[1:]:
            shapes = ", ".join(str(list(t.shape)) for t in (self.basis, self.dual, self.mean))
            raise AnchorHooksError(f"basis and dual must be [rank, d_model] and mean [d_model], not {shapes}.")
        basis = self.basis.detach().cpu().double()
        if self.rank > self.d_model or not torch.allclose(basis @ basis.T, torch.eye(self.rank).double(), atol=1e-5):
            raise AnchorHooksError("The rows of basis must be orthonormal. Subspace.from_vectors makes them so.")

    @classmethod
    def axis(cls, index: Array, d_model: int) -> Subspace:
        """One coordinate axis, or the span of several.

        Args:
            index: The coordinate, or a list of them.
            d_model: The width of the states.
        """
        whole_number("d_model", d_model, 1, MAX_WIDTH)
        indices = as_tensor("The axis", index).reshape(-1).tolist()
        axes = torch.tensor([whole_number("The axis", i, 0, d_model - 1) for i in indices], dtype=torch.long)
        vectors = (axes[:, None] == torch.arange(d_model)).float()
        return replace(cls.from_vectors(vectors), label=f"axis {', '.join(map(str, indices))}")

    @classmethod
    def from_vectors(cls, vectors: Array, mean: Array | None = None) -> Subspace:
        """The span of one vector or of several.

        Args:
            vectors: One vector, or rows `[rank, d_model]`.
            mean: A state to project about, which makes projection a mean ablation.
        """
        given = torch.atleast_2d(finite_array("The direction", vectors))
        if given.ndim != 2 or not given.numel():
            raise AnchorHooksError(f"Give one vector or rows [rank, d_model], not an array {list(given.shape)}.")
        if not given.any(1).all():
            raise AnchorHooksError("A zero vector has no direction. Check how it was computed.")
        if len(given) > given.shape[1]:
            raise AnchorHooksError(f"Vectors go in rows, [rank, d_model], so {list(given.shape)} needs transposing.")
        basis = _orthonormal(given.cpu().double()).to(given)
        return cls(basis, basis, torch.zeros_like(basis[0]) if mean is None else as_tensor("mean", mean), "vectors")

    @classmethod
    def random(cls, d_model: int, rank: int = 1, seed: int = 0) -> Subspace:
        """A control that was not chosen to mean anything.

        Args:
            d_model: The width of the states.
            rank: How many directions it has.
            seed: What they are drawn from.
        """
        shape = whole_number("rank", rank, 1, whole_number("d_model", d_model, 1, MAX_WIDTH)), d_model
        return replace(
            cls.from_vectors(torch.randn(shape, generator=torch.Generator().manual_seed(seed))), label="random"
        )

    @classmethod
    def diff_in_means(cls, x: Array, labels: Array) -> Subspace:
        """From the mean state of the False class to that of the True class. With more classes, their means' span.

        Args:
            x: States, `[..., d_model]`.
            labels: The class of each.
        """
        return cls(**Moments().update(x, labels).fit_diff_in_means()._asdict())

    @classmethod
    def ridge(cls, x: Array, z: Array, penalty: float = 1e-2) -> Subspace:
        """The weights of a centered ridge probe.

        Args:
            x: States, `[..., d_model]`.
            z: What the probe reads from each.
            penalty: The weight on its summed squares.
        """
        return cls(**Moments().update(x, z).fit_ridge(penalty)._asdict())

    @classmethod
    def leace(cls, x: Array, z: Array, shrinkage: float | None = None, *, jitter: float | None = None) -> Subspace:
        """The oblique subspace whose projection leaves `z` linearly unreadable, with the least change (LEACE).

        Args:
            x: States, `[..., d_model]`.
            z: The label of each.
            shrinkage: As for `Fitter.leace`.
            jitter: As for `Fitter.leace`.
        """
        return cls(**Moments().update(x, z).fit_leace(shrinkage, jitter)._asdict())

    @staticmethod
    def sae(
        encoder: Array,
        decoder: Array,
        bias: float | Tensor,
        *,
        center: Array | None = None,
        threshold: float | Tensor = 0,
    ) -> Feature:
        """One feature of a sparse autoencoder, whose coefficient is its activation. In SAELens's names:

            Subspace.sae(sae.W_enc[:, n], sae.W_dec[n], sae.b_enc[n], center=sae.b_dec)

        `Project` takes out what the feature adds to the reconstruction, and `Clamp` sets its activation. Both keep the
        reconstruction's error. It can't stand for a TopK or gated SAE, or for one that normalizes its input.

        SAELens's `blocks.k.hook_resid_pre` is slice k. Load the model as the SAE's was, centered or not.

        Args:
            encoder: The feature's column of the encoder.
            decoder: Its row of the decoder.
            bias: Its encoder bias.
            center: What the SAE subtracts from its input: `b_dec`, if its config has `apply_b_dec_to_input`.
            threshold: For a JumpReLU, the value up to which the activation is 0.
        """
        reads, writes = finite_array("encoder", encoder).detach(), finite_array("decoder", decoder).detach()
        if reads.ndim != 1 or reads.shape != writes.shape:
            raise AnchorHooksError(
                f"Give one feature's two vectors, W_enc[:, n] and W_dec[n], not {list(reads.shape)} and "
                f"{list(writes.shape)}. For several features, chain their edits with >>."
            )
        mean = torch.zeros_like(reads) if center is None else as_tensor("center", center).detach()
        numbers = {"bias": real_number("bias", bias), "threshold": real_number("threshold", threshold, 0)}
        basis, length = Subspace.from_vectors(writes).basis, float(writes.norm())
        return Feature(basis, reads[None], mean, "SAE feature", decoder_length=length, **numbers)  # type: ignore[arg-type]

    @staticmethod
    def open(path: PathLike) -> Subspace:
        """Open a subspace written by `save`.

        Args:
            path: A file, as a path or an fsspec URL.
        """
        location = Location.of(path)
        with reading(location), location.on_disk() as file:
            document, tensors = SUBSPACE_FORMAT.read(file)
            if not isinstance(subspace := decode(document["subspace"], tensors), Subspace):
                raise AnchorHooksError("it holds no subspace.")
            return subspace

    def save(self, path: PathLike) -> None:
        """Write it to one safetensors file, for `ah.Subspace.open`. To keep a fit's whole dict, save an edit of it.

        Args:
            path: A local file. It may replace an earlier subspace, and nothing else.
        """
        tensors: dict[str, Tensor] = {}
        document = {"subspace": encode(self, tensors)}
        write_atomically({target_for("subspace", path): SUBSPACE_FORMAT.pack(document, tensors)})

    def __neg__(self) -> Subspace:
        """The same subspace, pointing the other way."""
        label = self.label.removeprefix("−") if self.label.startswith("−") else f"−{self.label}"
        return replace(self, basis=-self.basis, dual=-self.dual, label=label)

    @property
    def rank(self) -> int:
        """How many directions it has."""
        return self.basis.shape[0]

    @property
    def d_model(self) -> int:
        """The width of the states that it is for."""
        return self.basis.shape[1]

    @cached_property
    def has_mean(self) -> bool:
        """Whether its mean is not zero, or may come not to be."""
        return bool(self.mean.any()) or self.mean.requires_grad

    @cached_property
    def is_orthogonal(self) -> bool:
        """Whether projecting it out is an orthogonal projection through the origin."""
        return not self.has_mean and torch.equal(self.basis, self.dual.to(self.basis))

    def portable(self) -> Subspace:
        """The same subspace, no longer tied to the model that it was fitted on."""
        return replace(self, origin=None)

    def like(self, states: Tensor) -> Parts:
        """`basis`, `dual` and `mean` on the device and in the dtype of `states`."""
        key = states.device, states.dtype
        if cast := self._casts.get(key):
            return cast
        self.check_width(states.shape[-1])
        with torch.inference_mode(False):  # a cast made during generation must still serve a later backward pass
            cast = Parts(self.basis.to(states), self.dual.to(states), self.mean.to(states))
        if not any(part.requires_grad for part in cast):
            self._casts[key] = cast
        return cast

    def coefficients(self, states: States) -> Float[Tensor, "*sites rank"]:
        """How much of each direction there is in `states`."""
        states = widened(states)
        _, dual, mean = self.like(states)
        return linear(states - mean if self.has_mean else states, dual)

    def add(self, states: States, coefficients: Float[Tensor, "*sites rank"], scale: float | Tensor = 1.0) -> States:
        """`states` plus `scale` times `coefficients` of the basis."""
        basis = self.like(states).basis
        if isinstance(scale, Tensor):
            coefficients, scale = coefficients * scale, 1.0
        if basis.shape[0] == 1 and states.ndim > 1:
            return states.addcmul(coefficients, basis, value=scale)
        return states.add(linear(coefficients, basis.T), alpha=scale)

    def alignment(self, states: States) -> PerState:
        """The cosine of `states` to the direction, or for a higher rank the unsigned cosine to the span."""
        states = widened(states)
        inside = linear(states, self.like(states).basis)
        return ((inside[..., 0] if self.rank == 1 else length(inside)) / length(states)).clamp(-1, 1)

    def check_origin(self, here: Origin, reads_cosine: bool = True) -> None:
        """Refuse a model in which this subspace doesn't mean what it did where it was fitted.

        Args:
            here: That model.
            reads_cosine: Whether the use depends on the states' lengths.
        """
        if self.origin is None or self.origin == here:
            return
        # Centering takes the all-ones part out of each state. A subspace with none acts the same either way.
        ones_part = torch.cat([self.basis, self.dual / length(self.dual)[:, None]]).sum(1) / self.d_model**0.5
        self.origin.check(here, centering_matters=reads_cosine or bool((ones_part.abs() > 1e-4).any()))

    def check_width(self, width: int, place: str = "the stream") -> None:
        """Refuse a `place` of another `width`."""
        if width != self.d_model:
            raise AnchorHooksError(
                f"The subspace has width {self.d_model}, but {place} has width {width}. Build it with d_model={width}."
            )

    def __repr__(self) -> str:
        fitted_on = f", fitted on {self.origin.name}" if self.origin else ""
        return f"Subspace({self.label}, rank {self.rank} of {self.d_model}{fitted_on})"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Feature(Subspace):
    """What `Subspace.sae` gives. `basis` is its decoder's direction, and `dual` its encoder."""

    bias: float
    threshold: float
    decoder_length: float

    def __post_init__(self) -> None:
        super().__post_init__()
        vars(self)["bias"] = real_number("bias", self.bias)
        vars(self).update({name: real_number(name, getattr(self, name), 0) for name in ("threshold", "decoder_length")})

    @cached_property
    def is_orthogonal(self) -> bool:
        return False

    def coefficients(self, states: States) -> Float[Tensor, "*sites rank"]:
        before_threshold = super().coefficients(states) + self.bias
        return before_threshold * (before_threshold > self.threshold)

    def add(self, states: States, coefficients: Float[Tensor, "*sites rank"], scale: float | Tensor = 1.0) -> States:
        return super().add(states, coefficients, scale * self.decoder_length)

    def __neg__(self) -> Subspace:
        raise AnchorHooksError(
            "An SAE feature has no opposite. Steer by a negative amount, or Clamp to a negative value."
        )


def _orthonormal(vectors: Float[Tensor, "rows d_model"]) -> Float[Tensor, "rank d_model"]:
    """Gram-Schmidt, which unlike an SVD keeps the first direction and has well-behaved gradients."""
    basis = vectors[:0]
    for vector in vectors / vectors.abs().amax(1, keepdim=True):
        rest = vector / vector.norm()
        rest = rest - (basis @ rest) @ basis
        if rest.norm() > 1e-6:
            basis = torch.cat([basis, rest[None] / rest.norm()])
    return basis
