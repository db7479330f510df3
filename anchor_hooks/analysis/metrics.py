"""Ready-made metrics for `ah.sweep`. The analyses of a single cache are these same ones.

Where a metric takes a `position`, it must pick one token in each line. The default is the `=` on the nGPT, and
otherwise the last token.

Answers are text or token ids: one for each line, or one for all. Text is tokenized as it continues its prompt, so
`"Paris"` after `"The capital of France is"` is `" Paris"`. An answer of several tokens is scored whole.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch
from jaxtyping import Float
from torch import Tensor

from anchor_adapters import cpu
from anchor_adapters.base import Adapter
from anchor_adapters.errors import AnchorHooksError
from anchor_adapters.frame import Mask
from anchor_adapters.geometry import angle
from anchor_adapters.inputs import Array
from anchor_adapters.points import STREAM, Point, dims_at, point_name
from anchor_adapters.positions import EVERYWHERE, Positions, Selection
from anchor_adapters.trace import Trace
from anchor_hooks.analysis.answers import AnswerKey, Answers
from anchor_hooks.analysis.contract import contract_errors
from anchor_hooks.edits.placement import Placed, Subspaces, point_of
from anchor_hooks.subspaces.subspace import Subspace

__all__ = [
    "accuracy",
    "alignment",
    "contract",
    "damage",
    "displacement",
    "kl",
    "kl_divergence",
    "logit_diff",
    "loss",
    "prediction",
    "response",
    "touched",
    "write_sum",
    "writes",
]


@dataclass(frozen=True)
class Metric:
    """A measurement of each line. A plain function of a `Trace` will do in place of one.

    Batches may be measured at the same time. A plain function is called for one at a time, in any order.

    Args:
        measure: Takes an `ah.Trace`, and returns `[line, *dims]`.
        dims: Names for the further dimensions. `position` must come first, and runs over the batch's columns.
        reads: The one position that `measure` looks at, or None for the default one. A sweep then skips what can't
            affect it.
        units: What figures show beside its name.
        point: A point inside the blocks whose states it reads.
    """

    measure: Callable[[Trace], Array]
    dims: tuple[str, ...] = ()
    reads: Selection | None = EVERYWHERE
    units: str | None = None
    point: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "dims", (self.dims,) if isinstance(self.dims, str) else tuple(self.dims))
        object.__setattr__(self, "point", point_name(self.point))
        if "position" in self.dims[1:]:
            raise AnchorHooksError(f"position must come first among a metric's dims, not as in {self.dims}.")


def response(answers: Answers, position: Selection | None = None) -> Metric:
    """The probability of the answer.

    Args:
        answers: Each line's answer.
        position: The token that it follows.
    """
    key = AnswerKey("answers", answers, at := _parsed(position))
    return Metric(lambda trace: key.score(trace).log_prob.exp(), reads=at)


def damage(answers: Answers, position: Selection | None = None) -> Metric:
    """The clean response minus the edited one.

    Args:
        answers: Each line's answer.
        position: The token that it follows.
    """
    key = AnswerKey("answers", answers, at := _parsed(position))

    def probability(trace: Trace) -> Tensor:
        return key.score(trace).log_prob.exp().cpu()  # the two traces may be on different devices

    return Metric(lambda trace: probability(trace.clean) - probability(trace), reads=at)


def prediction(position: Selection | None = None) -> Metric:
    """The id of the likeliest next token, or -1 where the logits are NaN.

    Args:
        position: The token that it follows.
    """
    at = _parsed(position)

    def measure(trace: Trace) -> Tensor:
        best = trace.log_probs(at).max(-1)
        return best.indices.masked_fill(best.values.isnan(), -1)

    return Metric(measure, reads=at)


def accuracy(answers: Answers, position: Selection | None = None) -> Metric:
    """1 where greedy decoding gives the answer, and otherwise 0.

    Args:
        answers: Each line's answer.
        position: The token that it follows.
    """
    key = AnswerKey("answers", answers, at := _parsed(position))

    def measure(trace: Trace) -> Tensor:
        log_prob, is_greedy = key.score(trace, checks_greedy=True)
        assert is_greedy is not None
        return is_greedy.float().masked_fill(log_prob.isnan(), torch.nan)

    return Metric(measure, reads=at)


def logit_diff(correct: Answers, incorrect: Answers, position: Selection | None = None) -> Metric:
    """The log-probability of one answer minus that of another.

    Args:
        correct: Each line's first answer.
        incorrect: Each line's second.
        position: The token that they follow.
    """
    at = _parsed(position)
    first, second = AnswerKey("correct", correct, at), AnswerKey("incorrect", incorrect, at)
    return Metric(lambda trace: first.score(trace).log_prob - second.score(trace).log_prob, reads=at)


def kl(position: Selection | None = None) -> Metric:
    """KL(clean ‖ edited) of the next token.

    Args:
        position: The token to read it at. By default, its mean over all of a line's tokens.
    """
    if (at := _parsed(position)) is not None:
        return Metric(lambda trace: kl_divergence(trace.clean.log_probs(at), trace.log_probs(at)), (), at, "nats")

    def measure(trace: Trace) -> Tensor:
        by_token = torch.zeros(trace.real.shape, device=trace.real.device)
        parts = (each.log_probs_in_parts(trace.real.to(each.real.device)) for each in (trace.clean, trace))
        for (_, clean), (chosen, edited) in zip(*parts, strict=True):
            divergences = [kl_divergence(clean[some], edited[some]) for some in cpu.cache_sized(clean)]
            by_token[chosen] = torch.cat(divergences).to(by_token)
            del clean, edited  # before the next ones are made
        return _line_means(by_token, trace.real)

    return Metric(measure, units="nats")


def loss(positions: Selection | None = None) -> Metric:
    """The mean cross-entropy of each line's next tokens.

    Args:
        positions: The tokens whose predictions count, such as "assistant". By default, all.
    """
    at = _parsed(positions) or EVERYWHERE

    def measure(trace: Trace) -> Tensor:
        frame = trace.frame
        following = frame.ids.masked_scatter(frame.real, frame.ids[frame.real].roll(-1))
        counted = frame.real if at is EVERYWHERE else at.select(frame)
        has_next = (counted & (frame.position < frame.lengths[:, None] - 1))[:, frame.window]
        surprise = torch.zeros(has_next.shape, device=has_next.device)
        for chosen, log_probs in trace.log_probs_in_parts(has_next):
            surprise[chosen] = -log_probs.gather(1, following[chosen][:, None])[:, 0].to(surprise)
        return _line_means(surprise, has_next)

    return Metric(measure, units="nats")


def alignment(subspace: Subspaces, arriving: bool = False, *, point: str | None = None) -> Metric:
    """The cosine to a subspace at each site, and NaN where a dict has none.

    Args:
        subspace: One subspace, or a dict of them as a fit gives.
        arriving: Whether to read the states from before any edit at the site.
        point: A point inside the blocks. A fit's dict brings its own.
    """
    name = point_of(subspace, point)

    @cache
    def resolved(adapter: Adapter, depths: tuple[int, ...]) -> dict[Point, Subspace]:
        is_everywhere = isinstance(subspace, Subspace) and name != STREAM
        return Placed(point=name, layers=depths if is_everywhere else None).subspaces(subspace, adapter)

    def measure(trace: Trace) -> Tensor:
        by_point = resolved(trace.adapter, tuple(trace.depths(name)))

        def at(site: Point) -> Tensor:
            if site.name == "z" and site.head is None:
                return torch.stack([at(site._replace(head=head)) for head in range(trace.adapter.n_heads)], dim=-1)
            states = trace.stored(site, arriving)
            if site not in by_point:
                return torch.full(states.shape[:-1], torch.nan, device=states.device)
            return by_point[site].alignment(states)

        return trace.per_site(at, name)

    return Metric(measure, ("position", *dims_at(name)), point=name)


def writes(point: str | None = None) -> Metric:
    """The angle between the state that arrived at each site and the state that left it.

    Args:
        point: A point inside the blocks.
    """
    name = point_name(point)
    return Metric(lambda trace: trace.writes(name), ("position", *dims_at(name)), units="radians", point=name)


def write_sum(position: Selection | None = None) -> Metric:
    """The sum of a line's writes over all slices.

    Args:
        position: The last token to count.
    """
    at = _parsed(position)

    def measure(trace: Trace) -> Tensor:
        if inside := [point for point in trace.edited if point.name != STREAM]:
            raise AnchorHooksError(f"A sum of the stream's writes would leave out the edit at {inside[0]}.")
        by_token = trace.writes().sum(2).where(trace.real, 0.0)
        return by_token.cumsum(1).gather(1, trace.column(at)[:, None])[:, 0]

    return Metric(measure, units="radians")


def touched(min_write: float = 0.0) -> Metric:
    """The share of a line's tokens that the edit turned at some point. NaN in a line whose states are not finite.

    Args:
        min_write: The angle, in radians, that a turn must exceed.
    """

    def measure(trace: Trace) -> Tensor:
        names = {STREAM, *(point.name for point in trace.edited)}
        is_turned = torch.cat([trace.writes(name).flatten(2) for name in names], dim=2) > min_write
        return _line_means(is_turned.any(2).float(), trace.real).where(trace.is_finite(), torch.nan)

    return Metric(measure)


def displacement(slice: int | None = -1, position: Selection | None = None) -> Metric:
    """The angle between the edited and the clean states.

    Args:
        slice: Where to compare them, or None for every slice.
        position: One token. By default, every position.
    """
    if (at := _parsed(position)) is not None:
        if slice is None:
            raise AnchorHooksError("With slice=None, displacement covers every site. Leave position out.")
        return Metric(lambda trace: angle(trace.clean.state(slice, at), trace.state(slice, at)), (), at, "radians")

    def measure(trace: Trace) -> Tensor:
        depths = trace.depths() if slice is None else [slice]
        angles = trace.displacement([trace.adapter.point(STREAM, depth) for depth in depths])
        return angles if slice is None else angles[..., 0]

    return Metric(measure, ("position", "slice") if slice is None else ("position",), units="radians")


def contract() -> Metric:
    """For each line, the worst miss of a closed form and the largest write at a skipped site. See `check_contract`."""
    return Metric(lambda trace: contract_errors(trace, trace.editors), ("clause",), units="radians")


def kl_divergence(p: Float[Tensor, "*line d_vocab"], q: Float[Tensor, "*line d_vocab"]) -> Float[Tensor, "*line"]:
    """KL(p ‖ q). A token that `p` rules out adds nothing, even at −inf.

    Args:
        p: Log-probabilities.
        q: Other log-probabilities.
    """
    return (p - q.to(p.device)).masked_fill_(p == -torch.inf, 0.0).mul_(p.exp().clamp_min(1e-37)).sum(-1)


def _parsed(position: Selection | None) -> Positions | None:
    return None if position is None else Positions.of(position)


def _line_means(values: Float[Tensor, "line column"], chosen: Mask) -> Float[Tensor, " line"]:
    return values.where(chosen, 0.0).sum(1) / chosen.sum(1)
