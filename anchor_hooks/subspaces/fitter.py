"""Fitting subspaces from labelled states, a batch at a time."""

from anchor_adapters.errors import AnchorHooksError
from anchor_adapters.points import STREAM
from anchor_hooks.subspaces.moments import Fit, Moments
from anchor_hooks.subspaces.origin import Origin
from anchor_hooks.subspaces.subspace import Subspace


class Fitter(Moments):
    """Takes in states and labels with `update`, and gives any fit of them. Add two fitters to merge them.

    Booleans, integers and strings, one for each state, are classes. Floats are quantities, and so is each column of
    labels that have a last axis of their own.

    What is labelled -100, NaN or None is left out. Fits are computed and kept in float64.

    Args:
        origin: The model that the states are from, which `ah.fit` states.
        point: The name of the point that they are from.
    """

    def __init__(self, origin: Origin | None = None, point: str = STREAM) -> None:
        super().__init__()
        self.origin, self.point = origin, point

    def diff_in_means(self) -> Subspace:
        """With two classes, the direction toward the later one in sorted order. With more, the span of their means."""
        return self._subspace(self.fit_diff_in_means())

    def ridge(self, penalty: float = 1e-2) -> Subspace:
        """The span of a centered ridge probe's weights.

        Args:
            penalty: The weight on their summed squares.
        """
        return self._subspace(self.fit_ridge(penalty))

    def inlp(self, rounds: int = 8, penalty: float = 1e-2) -> Subspace:
        """INLP (arXiv 2004.07667) with ridge probes: fit one, project it out, and fit again. This is their span.

        Args:
            rounds: How many probes to fit. Each adds a direction, or one fewer than there are classes.
            penalty: The weight on each probe's summed squares.
        """
        return self._subspace(self.fit_inlp(rounds, penalty))

    def pca(self, rank: int = 1) -> Subspace:
        """The principal components of the states. The labels only decide which way each points.

        Args:
            rank: How many to take.
        """
        return self._subspace(self.fit_pca(rank))

    def leace(self, shrinkage: float | None = None, *, jitter: float | None = None) -> Subspace:
        """LEACE (arXiv 2306.03819). The fitted states lose all covariance with the labels, whatever the settings.

        That guarantee is for the fitted states alone, so include ordinary text among them.

        Args:
            shrinkage: How far to mix the covariance toward a multiple of the identity. By default not at all, unless
                there are too few states for a full-rank covariance: then by the oracle-approximating estimate.
            jitter: What to add to the covariance's diagonal. By default, a millionth of that diagonal's mean.
        """
        return self._subspace(self.fit_leace(shrinkage, jitter))

    def _subspace(self, fit: Fit) -> Subspace:
        return Subspace(**fit._asdict(), origin=self.origin, point=self.point)

    def __add__(self, other: Fitter) -> Fitter:
        if self.origin and other.origin:
            self.origin.check(other.origin, centering_matters=True)
            if self.point != other.point:
                raise AnchorHooksError(f"Can't merge a fit at {self.point} with one at {other.point}.")
        merged, stated = self._merged(other), self if self.origin else other
        merged.origin, merged.point = stated.origin, stated.point
        return merged
