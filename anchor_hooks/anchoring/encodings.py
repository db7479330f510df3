"""Finding where a model keeps its concepts, and how to read them with the least disturbance to all else."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from anchor_adapters.base import Adapter
from anchor_adapters.errors import AnchorHooksError
from anchor_adapters.geometry import widened
from anchor_adapters.running import run_to
from anchor_hooks.analysis.fitting import StreamFit, fit
from anchor_hooks.anchoring.concepts import Concept, Example
from anchor_hooks.anchoring.lines import Line, batched, framed
from anchor_hooks.anchoring.norms import centers_its_stream
from anchor_hooks.anchoring.route import Encoding, Route, Vectors
from anchor_hooks.edits.placement import Key
from anchor_hooks.subspaces.fitter import Fitter
from anchor_hooks.subspaces.subspace import Subspace

Matrix = Float[Tensor, "d_model d_model"]
_DAMPED_ABOVE = 3  # times the median eigenvalue
_ROWS_AT_ONCE = 2048
_LEAST_INDEPENDENCE = 0.15  # the smallest singular value of the concepts' directions: for two, a cosine of 0.98


class Background(NamedTuple):
    """What a model's states are like on ordinary text.

    The moments divide each point's states by their usual length, so that early and late points count alike.

    Attributes:
        fitted: The states at each slice, labelled 0.
        scales: The usual length of a state at each slice.
        moment: The second moment of the stream, pooled over all the points at which it is read.
        embedding_moment: That of slice 0 alone.
        centering: Takes out what the model's norms ignore: under LayerNorm, a state's mean coordinate.
    """

    fitted: StreamFit
    scales: Float[Tensor, " slice"]
    moment: Matrix
    embedding_moment: Matrix
    centering: Matrix

    @staticmethod
    def of(adapter: Adapter, text: Sequence[Line], batch_size: int | None) -> Background:
        """Run the model over some `text`."""
        points = list(dict.fromkeys([*adapter.stream, *(reader.point for reader in adapter.readers())]))
        fitted = StreamFit({depth: Fitter() for depth in adapter.slices})
        moment, embedding_moment = torch.zeros(2, adapter.width, adapter.width, dtype=torch.float64)
        for lines in batched(text, batch_size):
            frame = framed(adapter, lines)
            by_point = run_to(adapter, frame, points)[1]
            is_later = (frame.position > 0)[frame.real].cpu()
            for point in points:
                states = widened(by_point[point][frame.real.to(by_point[point].device)])
                later = states[is_later]
                if point in adapter.stream:
                    fitted[point.depth].update(later, torch.zeros(len(later)))
                # A line's first state is huge, and attention relies on it. Being in the moment keeps it off the axes.
                scaled = states / later.square().sum(1).mean().sqrt()
                products = (scaled.T @ scaled).cpu()
                moment += products / len(points)
                if point == adapter.stream[0]:
                    embedding_moment += products

        count = sum(map(len, text))
        scales = torch.stack([fitter.usual_length() for fitter in fitted.values()])
        tables = _moment_of_embedding_tables(adapter) / scales[0] ** 2
        moment, embedding_moment = moment / count + tables / len(points), embedding_moment / count + tables
        centering = torch.eye(adapter.width, dtype=torch.float64) - centers_its_stream(adapter) / adapter.width
        moment, embedding_moment = (centering @ each @ centering for each in (moment, embedding_moment))
        return Background(fitted, scales, moment, embedding_moment, centering)


@dataclass(frozen=True)
class Findings:
    """Where a model keeps some concepts.

    Attributes:
        background: Its states on ordinary text.
        old: Each concept's direction in the stream.
        embedding: The concepts' encoding in the embeddings.
        leaces: For each concept, LEACE at every slice, fitted among the ordinary tokens.
    """

    background: Background
    old: Vectors
    embedding: Encoding
    leaces: list[dict[Key, Subspace]]

    @staticmethod
    def of(adapter: Adapter, concepts: Sequence[Concept], background: Background, batch_size: int | None) -> Findings:
        """Run the model over the examples of the `concepts`."""
        directions, leaces = [], []
        for concept in concepts:
            fitted = _fit_sides(adapter, concept, batch_size)
            directions.append(_main_direction(fitted, background))
            leaces.append((fitted + background.fitted).leace())
        old = torch.stack(directions)
        _check_are_distinct(old, concepts)
        in_embedding = torch.stack([_embedding_direction(adapter, each, background.centering) for each in concepts])
        embedding = Encoding(in_embedding, _quietest_dual(in_embedding, background.embedding_moment))
        return Findings(background, old, embedding, leaces)

    def routes(self, gradients: Float[Tensor, "concept slice d_model"], reaches: Sequence[float]) -> list[Route]:
        """A route for each reach.

        At 0 the dual is the one that ordinary states move least, as in LEACE. At 1 it is the one that the model's own
        predictions read, which removes more of a concept from words unlike the examples, and disturbs more.
        """
        _, scales, moment, _, centering = self.background
        quiet = _quietest_dual(self.old, moment)
        read = (gradients * scales[:, None]).sum(1) @ centering
        # Damp it along the directions in which ordinary states vary most, where it would cost far more than it gains.
        damping = moment / (_DAMPED_ABOVE * torch.linalg.eigvalsh(moment).median())
        read = torch.linalg.solve(torch.eye(len(moment)) + damping, read.T).T
        read = read / (read * self.old).sum(1, keepdim=True)
        detour = read - (read @ self.old.T) @ quiet  # which reads nothing of the old directions
        return [Route.of(Encoding(self.old, quiet + reach * detour), self.embedding) for reach in reaches]


def _fit_sides(adapter: Adapter, concept: Concept, batch_size: int | None) -> StreamFit:
    """Moments with labels that sum to 0, so that their covariance with the states is the difference in means."""

    def fit_side(examples: list[Example], sign: float) -> StreamFit:
        label = sign / sum(int(example.labelled.sum()) for example in examples)
        labels = [torch.where(example.labelled, label, torch.nan).double() for example in examples]
        frame = framed(adapter, [example.ids for example in examples])
        return fit(adapter, frame, token_labels=labels, batch_size=batch_size)

    return fit_side(concept.positive, 1.0) + fit_side(concept.negative, -1.0)


def _main_direction(fitted: StreamFit, background: Background) -> Float[Tensor, " d_model"]:
    """The direction that is nearest to the difference in means at every slice, and points to the positive side."""
    differences = torch.stack([each.xz[:, 0] for each in fitted.values()])
    differences = differences @ background.centering / background.scales[:, None]
    direction = torch.linalg.svd(differences, full_matrices=False).Vh[0]
    return direction * (differences @ direction).sum().sign()


def _embedding_direction(adapter: Adapter, concept: Concept, centering: Matrix) -> Float[Tensor, " d_model"]:
    """The difference between the embeddings that the two sides' lines have. It is zero if they have the same tokens."""

    def counts_per_line(examples: list[Example]) -> Tensor:
        tokens = torch.cat([example.ids[example.labelled] for example in examples])
        return tokens.bincount(minlength=len(adapter.W_E)).double() / len(examples)

    excess = counts_per_line(concept.positive) - counts_per_line(concept.negative)
    tokens = excess.nonzero()[:, 0]
    rows = adapter.W_E.detach()[tokens].cpu().double()
    # About their mean, so that a side's having longer lines adds nothing.
    return F.normalize(excess[tokens] @ (rows - rows.mean(0)) @ centering, dim=0)


def _moment_of_embedding_tables(adapter: Adapter) -> Matrix:
    """Short passages show few of the tokens, and none of the late positions."""
    moment = torch.zeros(adapter.width, adapter.width, dtype=torch.float64)
    for weight, axis, is_embedding in adapter.writers():
        if is_embedding:
            table = weight.detach().movedim(axis, -1).reshape(-1, adapter.width)
            for rows in table.split(_ROWS_AT_ONCE):
                moment += (rows.float().T @ rows.float()).cpu() / len(table)
    return moment


def _quietest_dual(old: Vectors, moment: Matrix) -> Vectors:
    """The rows that each read 1 of their own direction and 0 of the others, with the least second moment."""
    floor = 1e-3 * moment.diagonal().median()  # a sample underrates its quietest directions
    reads = torch.linalg.solve(moment + floor * torch.eye(len(moment)), old.T).T
    return torch.linalg.pinv(reads @ old.T, hermitian=True) @ reads


def _check_are_distinct(old: Vectors, concepts: Sequence[Concept]) -> None:
    if torch.linalg.svdvals(old)[-1] < _LEAST_INDEPENDENCE:
        raise AnchorHooksError(
            f"The model keeps {[concept.name for concept in concepts]} in nearly the same directions, so they can't "
            "each have an axis. Leave one out, or give examples in which they vary separately."
        )
