"""Fitting subspaces from labelled states, a batch at a time."""

import copy
from typing import Any, Self

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from anchor_adapters.errors import AnchorHooksError, brief, real_number
from anchor_hooks.subspaces.origin import Origin
from anchor_hooks.subspaces.scatter import Scatter
from anchor_hooks.subspaces.subspace import Subspace, finite_array

MAX_CLASSES = 4096
_JITTER = 1e-6
_ROUNDING = 1e-6


class Fitter:
    """The float64 moments of states and labels, from which every fit follows. Add two fitters to merge them.

    Booleans, integers and strings, one per state, are classes. Floats are quantities, and so is each column of
    labels that have a last axis of their own.
    """

    def __init__(self, origin: Origin | None = None) -> None:
        self.origin = origin
        self.count = 0
        self.classes: list[Any] | None = None
        self.mean_x = self.mean_z = self.xz = self.zz = torch.zeros(0)
        self.scatter, self.squares = Scatter(0), torch.zeros(())

    def update(self, x: Any, labels: Any) -> Self:
        """Take in states `[..., d_model]` and their labels."""
        states = finite_array("The states", x).detach()
        if states.ndim < 2 or not states.numel():
            raise AnchorHooksError(f"A fit needs states [..., d_model], not an array {list(states.shape)}.")
        batch = Fitter(self.origin)
        z, batch.classes = _label_columns(labels, states.shape[:-1])
        rows = states.flatten(0, -2).cpu().double()
        batch.count, batch.mean_x, batch.mean_z = len(rows), rows.mean(0), z.mean(0)
        rows, z = rows - batch.mean_x, z - batch.mean_z
        batch.scatter, batch.squares = Scatter(rows.shape[1]).plus(rows), rows.norm().square()
        batch.xz, batch.zz = rows.T @ z, z.square().sum(0)
        vars(self).update(vars(self + batch))
        return self

    def __add__(self, other: "Fitter") -> "Fitter":
        if not self.count or not other.count:
            return copy.copy(self if self.count else other)
        if self.origin and other.origin:
            self.origin.check(other.origin, centering_matters=True)
        a, b = self, other
        if a.classes is not None and b.classes is not None and type(a.classes[0]) is type(b.classes[0]):
            classes = sorted({*a.classes, *b.classes})
            a, b = a._with_classes(classes), b._with_classes(classes)
        if a.xz.shape != b.xz.shape or a.classes != b.classes:
            raise AnchorHooksError(f"Can't merge {self!r} with {other!r}: their widths or kinds of label differ.")
        merged = copy.copy(a)
        merged.origin, merged.count = a.origin or b.origin, a.count + b.count
        dx, dz, share = b.mean_x - a.mean_x, b.mean_z - a.mean_z, b.count / merged.count
        merged.mean_x, merged.mean_z = a.mean_x + share * dx, a.mean_z + share * dz
        merged.scatter = a.scatter.plus((a.count * share) ** 0.5 * dx[None], b.scatter)
        merged.squares = a.squares + b.squares + a.count * share * dx @ dx
        merged.xz = (a.xz + b.xz).addr_(dx, dz, alpha=a.count * share)
        merged.zz = a.zz + b.zz + a.count * share * dz * dz
        return merged

    def diff_in_means(self) -> Subspace:
        """With two classes, the direction toward the later one in sorted order. With more, the span of their means."""
        basis = self._label_span()
        variance = self.zz / self.count
        if self.classes is None and not torch.allclose(variance, self.mean_z * (1 - self.mean_z)):
            raise AnchorHooksError("diff_in_means needs classes, not quantities. Threshold them, as in `z >= 0.8`.")
        return self._orthogonal(basis, "diff in means")

    def ridge(self, penalty: float = 1e-2) -> Subspace:
        """The span of a centered ridge probe's weights, with `penalty` on their summed squares."""
        gram = self.scatter.matrix() + real_number("penalty", penalty, 1e-12) * torch.eye(
            len(self.mean_x), dtype=torch.float64
        )
        weights = torch.linalg.solve(gram, self._label_span().T)
        q, r = torch.linalg.qr(weights)
        return self._orthogonal((q * r.diagonal().sign()).T, "ridge")

    def leace(self, shrinkage: float | None = None) -> Subspace:
        """LEACE (arXiv 2306.03819).

        `shrinkage` mixes the covariance toward a multiple of the identity. By default there is none, unless there are
        too few states for a full-rank covariance. The fitted states lose all covariance with the labels either way.
        """
        basis = self._label_span()
        covariance, identity = self.scatter.matrix() / self.count, torch.eye(len(self.mean_x), dtype=torch.float64)
        if shrinkage is None:
            shrinkage = _oas_shrinkage(covariance, self.count) if self.count <= len(identity) and len(basis) else 0.0
        covariance = covariance.lerp(covariance.diagonal().mean() * identity, real_number("shrinkage", shrinkage, 0, 1))
        reads = torch.linalg.solve(covariance + _JITTER * identity, basis.T).T
        return Subspace(basis, torch.linalg.solve(reads @ basis.T, reads), self.mean_x, "LEACE", self.origin)

    def _orthogonal(self, basis: Tensor, label: str) -> Subspace:
        return Subspace(basis, basis, torch.zeros_like(self.mean_x), label, self.origin)

    def _label_span(self) -> Float[Tensor, "rank d_model"]:
        """An orthonormal basis for the states' covariance with the labels. Empty if the states don't vary."""
        if not self.count:
            raise AnchorHooksError("This fitter has seen no states. Call update first.")
        spread = (self.squares / self.count).sqrt()
        if self.count > 1 and spread <= _ROUNDING * self.mean_x.norm():
            return self.xz.T[:0]
        varying = self.zz > self.count * (1e-12 * self.mean_z) ** 2
        if not varying.any():
            raise AnchorHooksError("Every state has the same label, so there is nothing to fit. Give both kinds.")
        cross = self.xz[:, varying] / (self.zz[varying] * self.count).sqrt()
        directions, sizes, _ = torch.linalg.svd(cross, full_matrices=False)
        basis = directions.T[sizes > torch.maximum(_ROUNDING * sizes[0], 1e-12 * spread)]
        return basis * torch.where(basis @ cross[:, -1:] < 0, -1.0, 1.0)

    def _with_classes(self, classes: list[Any]) -> "Fitter":
        """The same moments, with all-zero columns for classes that this fitter has not seen."""
        assert self.classes is not None
        widened = copy.copy(self)
        spread = torch.tensor([[own == each for each in classes] for own in self.classes], dtype=torch.float64)
        widened.classes = classes
        widened.mean_z, widened.xz, widened.zz = self.mean_z @ spread, self.xz @ spread, self.zz @ spread
        return widened

    def __repr__(self) -> str:
        labels = f"{len(self.mean_z)} label columns" if self.classes is None else f"classes {brief(self.classes)}"
        return f"Fitter({self.count} states of width {len(self.mean_x)}, {labels})"


def label_array(labels: Any) -> np.ndarray:
    if isinstance(labels, Tensor):
        return (labels.detach().cpu().double() if labels.is_floating_point() else labels.cpu()).numpy()
    try:
        array = np.asarray(labels)
        return np.array(array.tolist()) if array.dtype == object else array  # pandas keeps strings as objects
    except ValueError as error:
        raise AnchorHooksError(f"The labels must be a rectangular array, not {brief(labels)}.") from error


def _label_columns(labels: Any, sites: torch.Size) -> tuple[Float[Tensor, "state column"], list[Any] | None]:
    array = label_array(labels)
    if array.shape[: len(sites)] != sites or array.ndim > len(sites) + 1:
        raise AnchorHooksError(f"The labels have shape {list(array.shape)}, but there are {list(sites)} states.")
    if array.ndim > len(sites) or array.dtype.kind not in "biuU":
        return finite_array("The labels", array).double().reshape(sites.numel(), -1), None
    classes, numbers = np.unique(array, return_inverse=True)
    if len(classes) > MAX_CLASSES:
        raise AnchorHooksError(f"The labels have over {MAX_CLASSES} classes. If they are a quantity, pass floats.")
    return torch.nn.functional.one_hot(torch.from_numpy(numbers).flatten()).double(), classes.tolist()


def _oas_shrinkage(covariance: Tensor, count: int) -> float:
    """The oracle-approximating estimate (Chen, Wiesel, Eldar and Hero, 2010), which needs only these moments."""
    width, squares, trace_squared = len(covariance), covariance.square().sum(), covariance.trace() ** 2
    excess = (count + 1 - 2 / width) * (squares - trace_squared / width)
    return float((((1 - 2 / width) * squares + trace_squared) / excess).clamp(0, 1))
