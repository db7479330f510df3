"""The moments of states and their labels, and the linear algebra of each fit."""

import copy
from functools import partial
from typing import NamedTuple, Self

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from anchor_adapters.errors import AnchorHooksError, brief, real_number, whole_number
from anchor_adapters.geometry import widened
from anchor_adapters.inputs import Array, as_tensor
from anchor_hooks.subspaces.labels import parse_labels
from anchor_hooks.subspaces.scatter import Scatter

MAX_CLASSES = 4096
_JITTER = 1e-6
_ROUNDING = 1e-6


class Fit(NamedTuple):
    """The fields of a `Subspace` that a fit decides."""

    basis: Tensor
    dual: Tensor
    mean: Tensor
    label: str
    gap: float | None = None


class Moments:
    """Counts, means and centered sums of products, in float64, of states `x` and label columns `z`."""

    def __init__(self) -> None:
        self.count = 0
        self.classes: list[object] | None = None
        self.mean_x = self.mean_z = self.xz = self.zz = torch.zeros(0)
        self.xx, self.xx_trace = Scatter(0), torch.zeros(())

    def update(self, x: Array, labels: Array) -> Self:
        """Take in one more batch.

        Args:
            x: States, `[..., d_model]`.
            labels: A label for each state, or several quantities. States labelled -100, NaN or None are left out.
        """
        states = as_tensor("The states", x).detach()
        if states.ndim < 2 or not states.numel():
            raise AnchorHooksError(f"A fit needs states [..., d_model], not an array {list(states.shape)}.")
        parsed, sites = parse_labels(labels), states.shape[:-1]
        if parsed.values.shape[: len(sites)] != sites or parsed.values.ndim > len(sites) + 1:
            shapes = f"{list(parsed.values.shape)}, but there are {list(sites)}"
            raise AnchorHooksError(f"The labels have shape {shapes} states.")
        is_labelled = parsed.given_over(len(sites))
        if is_labelled.any():
            rows = finite_array("The states", states.cpu()[torch.from_numpy(is_labelled)]).double()
            vars(self).update(vars(self._merged(self._of_batch(rows, parsed.values[is_labelled]))))
        return self

    def usual_length(self) -> Float[Tensor, ""]:
        """The root mean square of the states' lengths."""
        return (self.xx_trace / self.count + self.mean_x.square().sum()).sqrt()

    def fit_diff_in_means(self) -> Fit:
        """The span of the differences between class means."""
        basis = self._label_span()
        if not self._has_classes():
            raise AnchorHooksError("diff_in_means needs classes, not quantities. Threshold them, as in `z >= 0.8`.")
        return self._orthogonal(basis, "diff in means")

    def fit_ridge(self, penalty: float) -> Fit:
        """The span of a centered ridge probe's weights."""
        return self._orthogonal(self._probes(penalty, rounds=1), "ridge")

    def fit_inlp(self, rounds: int, penalty: float) -> Fit:
        """The span of ridge probes, each fitted with the earlier ones' directions projected out."""
        return self._orthogonal(self._probes(penalty, whole_number("rounds", rounds, 1, len(self.mean_x) or 1)), "INLP")

    def fit_pca(self, rank: int) -> Fit:
        """The directions in which the states vary most, each pointing toward the last label column."""
        self._check_has_states()
        rank = whole_number("rank", rank, 1, len(self.mean_x))
        variances, directions = torch.linalg.eigh(self.xx.matrix() / self.count)
        is_varying = variances > (_ROUNDING * self.usual_length()) ** 2
        basis = directions.T[is_varying].flip(0)[:rank]
        return self._orthogonal(basis * torch.where(basis @ self.xz[:, -1:] < 0, -1.0, 1.0), "PCA")

    def fit_leace(self, shrinkage: float | None, jitter: float | None) -> Fit:
        """The oblique projection that leaves no covariance with the labels, and changes the states least."""
        basis = self._label_span()
        if not len(basis):
            return Fit(basis, basis, self.mean_x, "LEACE")
        covariance = self.xx.matrix() / self.count
        mean_variance = covariance.diagonal().mean()
        if shrinkage is None:
            shrinkage = _oas_shrinkage(covariance, self.count) if self.count <= len(covariance) else 0.0
        shrinkage = real_number("shrinkage", shrinkage, 0, 1)
        added = _JITTER * mean_variance if jitter is None else real_number("jitter", jitter, 1e-30)
        covariance.mul_(1 - shrinkage).diagonal().add_(shrinkage * mean_variance + added)
        reads = torch.linalg.solve(covariance, basis.T).T
        return Fit(basis, torch.linalg.solve(reads @ basis.T, reads), self.mean_x, "LEACE")

    def _orthogonal(self, basis: Float[Tensor, "rank d_model"], label: str) -> Fit:
        gap = None
        if len(basis) == 1 and len(self.zz) <= 2 and self._has_classes() and self.zz[-1] > 0:
            gap = abs(float(basis[0] @ self.xz[:, -1] / self.zz[-1]))
        return Fit(basis, basis, torch.zeros_like(self.mean_x), label, gap)

    def _has_classes(self) -> bool:
        """Whether the labels are classes, or floats that are all 0 or 1."""
        return self.classes is not None or torch.allclose(self.zz / self.count, self.mean_z * (1 - self.mean_z))

    def _probes(self, penalty: float, rounds: int) -> Float[Tensor, "rank d_model"]:
        """An orthonormal basis for some rounds of ridge probes. They end early when nothing is left to read."""
        span, gram = self._label_span(), self.xx.matrix()
        gram.diagonal().add_(real_number("penalty", penalty, 1e-12))
        solve = partial(torch.linalg.lu_solve, *torch.linalg.lu_factor(gram))
        weights, basis = solve(span.T), span[:0]
        for _ in range(rounds):
            # The best probes that are orthogonal to the earlier ones, by Lagrange multipliers.
            moved = solve(basis.T)
            allowed = weights - moved @ torch.linalg.solve(basis @ moved, basis @ weights)
            q, r = torch.linalg.qr(allowed)
            is_left = r.diagonal().abs() > (_ROUNDING * weights.norm(dim=0) if len(basis) else 0)
            if not is_left.any():
                break
            basis = torch.cat([basis, (q * r.diagonal().sign()).T[is_left]])
        return basis

    def _check_has_states(self) -> None:
        if not self.count:
            raise AnchorHooksError("This fit has no labelled states. Labels of -100, NaN or None are left out.")

    def _of_batch(self, x: Float[Tensor, "state d_model"], labels: np.ndarray) -> Self:
        batch = copy.copy(self)
        z, batch.classes = _label_columns(labels)
        batch.count, batch.mean_x, batch.mean_z = len(x), x.mean(0), z.mean(0)
        x, z = x - batch.mean_x, z - batch.mean_z
        batch.xx, batch.xx_trace = Scatter(x.shape[1]).plus(x), x.norm().square()
        batch.xz, batch.zz = x.T @ z, z.square().sum(0)
        return batch

    def _merged(self, other: Self) -> Self:
        """Chan, Golub and LeVeque's update, which needs no second pass."""
        if not self.count or not other.count:
            return copy.copy(self if self.count else other)
        a, b = self, other
        if a.classes is not None and b.classes is not None and type(a.classes[0]) is type(b.classes[0]):
            classes = sorted({*a.classes, *b.classes})  # type: ignore[type-var]
            a, b = a._with_classes(classes), b._with_classes(classes)
        if a.xz.shape != b.xz.shape or a.classes != b.classes:
            raise AnchorHooksError(f"Can't merge {self!r} with {other!r}: their widths or kinds of label differ.")
        merged = copy.copy(a)
        merged.count = a.count + b.count
        dx, dz = b.mean_x - a.mean_x, b.mean_z - a.mean_z
        share = b.count / merged.count
        weight = a.count * share
        merged.mean_x, merged.mean_z = a.mean_x + share * dx, a.mean_z + share * dz
        merged.xx = a.xx.plus(weight**0.5 * dx[None], b.xx)
        merged.xx_trace = a.xx_trace + b.xx_trace + weight * dx @ dx
        merged.xz = (a.xz + b.xz).addr_(dx, dz, alpha=weight)
        merged.zz = a.zz + b.zz + weight * dz * dz
        return merged

    def _label_span(self) -> Float[Tensor, "rank d_model"]:
        """An orthonormal basis for the states' covariance with the labels. Empty if the states don't vary."""
        self._check_has_states()
        spread = (self.xx_trace / self.count).sqrt()
        if self.count > 1 and spread <= _ROUNDING * self.mean_x.norm():
            return self.xz.T[:0]
        varying = self.zz > self.count * (1e-12 * self.mean_z) ** 2
        if not varying.any():
            raise AnchorHooksError("Every state has the same label, so there is nothing to fit. Give both kinds.")
        cross = self.xz[:, varying] / (self.zz[varying] * self.count).sqrt()
        directions, sizes, _ = torch.linalg.svd(cross, full_matrices=False)
        basis = directions.T[sizes > torch.maximum(_ROUNDING * sizes[0], 1e-12 * spread)]
        return basis * torch.where(basis @ cross[:, -1:] < 0, -1.0, 1.0)

    def _with_classes(self, classes: list[object]) -> Self:
        """The same moments, with all-zero columns for classes that have not been seen."""
        assert self.classes is not None
        wider = copy.copy(self)
        spread = torch.tensor([[own == each for each in classes] for own in self.classes], dtype=torch.float64)
        wider.classes = classes
        wider.mean_z, wider.xz, wider.zz = self.mean_z @ spread, self.xz @ spread, self.zz @ spread
        return wider

    def __repr__(self) -> str:
        labels = f"{len(self.mean_z)} label columns" if self.classes is None else f"classes {brief(self.classes)}"
        return f"{type(self).__name__}({self.count} states of width {len(self.mean_x)}, {labels})"


def finite_array(name: str, value: object) -> Tensor:
    """`value` as a real, finite tensor in at least float32. `name` is what an error calls it."""
    array = as_tensor(name, value)
    if array.is_complex() or not widened(array).isfinite().all():
        raise AnchorHooksError(f"{name} holds NaN, infinite or complex values. Leave those rows out.")
    return widened(array)


def _label_columns(labels: np.ndarray) -> tuple[Float[Tensor, "state column"], list[object] | None]:
    if labels.ndim > 1 or labels.dtype.kind not in "biuU":
        return finite_array("The labels", labels).double().reshape(len(labels), -1), None
    classes, numbers = np.unique(labels, return_inverse=True)
    if len(classes) > MAX_CLASSES:
        raise AnchorHooksError(f"The labels have over {MAX_CLASSES} classes. If they are a quantity, pass floats.")
    return torch.nn.functional.one_hot(torch.from_numpy(numbers)).double(), classes.tolist()


def _oas_shrinkage(covariance: Tensor, count: int) -> float:
    """The oracle-approximating estimate (Chen, Wiesel, Eldar and Hero, 2010), which needs only these moments."""
    width, squares, trace_squared = len(covariance), covariance.square().sum(), covariance.trace() ** 2
    excess = (count + 1 - 2 / width) * (squares - trace_squared / width)
    return float((((1 - 2 / width) * squares + trace_squared) / excess).clamp(0, 1))
