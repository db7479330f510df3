"""Ready-made metrics for `ah.sweep`. The analyses of a single cache are these same ones.

Where a metric takes a `position`, it must pick one token in each line. The default is the `=` on a model with a
line layout, and otherwise the last token. Answers are token ids or the text of single tokens: one for each line, or
one for all.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from anchor_adapters.errors import AnchorHooksError
from anchor_adapters.stream import Model, Stream
from anchor_hooks.analysis.contract import contract_errors
from anchor_hooks.analysis.trace import Trace
from anchor_hooks.hooks.placement import parse_subspaces, subspace_by_slice
from anchor_hooks.hooks.positions import Positions
from anchor_hooks.subspaces.geometry import angle

EVERYWHERE = Positions.of(slice(None))


@dataclass(frozen=True)
class Metric:
    """`measure` takes a Trace and returns a tensor `[line, *dims]`. A plain function will do in place of a Metric.

    A dimension named `position` must come first, and runs over the batch's columns. If `measure` looks at one
    position only, name it in `reads` (None for the default one), and a sweep skips what can't affect it. Batches may
    be measured at the same time; a plain function is called for one at a time, in any order.
    """

    measure: Callable[[Trace], Any]
    dims: tuple[str, ...] = ()
    reads: Any = EVERYWHERE
    units: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "dims", (self.dims,) if isinstance(self.dims, str) else tuple(self.dims))
        if "position" in self.dims[1:]:
            raise AnchorHooksError(f"position must come first among a metric's dims, not as in {self.dims}.")


def response(answers: Any, position: Any = None) -> Metric:
    """The probability of the answer."""
    log_prob = _log_prob_of("answers", answers, at := _parsed(position))
    return Metric(lambda trace: log_prob(trace).exp(), reads=at)


def damage(answers: Any, position: Any = None) -> Metric:
    """The clean response minus the edited one."""
    metric = response(answers, position)
    return Metric(lambda trace: metric.measure(trace.clean) - metric.measure(trace), reads=metric.reads)


def prediction(position: Any = None) -> Metric:
    """The id of the likeliest token."""
    at = _parsed(position)
    return Metric(lambda trace: trace.log_probs(at).max(-1).indices, reads=at)


def accuracy(answers: Any, position: Any = None) -> Metric:
    """1 where the answer is the likeliest token, and otherwise 0."""
    ids, predicted = _per_line("answers", answers), prediction(position)
    return Metric(lambda trace: (predicted.measure(trace) == ids(trace)).float(), reads=predicted.reads)


def logit_diff(correct: Any, incorrect: Any, position: Any = None) -> Metric:
    at = _parsed(position)
    first, second = _log_prob_of("correct", correct, at), _log_prob_of("incorrect", incorrect, at)
    return Metric(lambda trace: first(trace) - second(trace), reads=at)


def kl(position: Any = None) -> Metric:
    """KL(clean ‖ edited) at `position`, or without one its mean over the line's tokens."""
    if (at := _parsed(position)) is not None:
        return Metric(lambda trace: kl_divergence(trace.clean.log_probs(at), trace.log_probs(at)), (), at, "nats")

    def measure(trace: Trace) -> Tensor:
        by_token = map(kl_divergence, trace.clean.log_probs_in_parts(), trace.log_probs_in_parts())
        return _line_means(torch.cat(list(by_token)), trace.real)

    return Metric(measure, units="nats")


def loss() -> Metric:
    """The mean cross-entropy of each line's next tokens."""

    def measure(trace: Trace) -> Tensor:
        assert trace.frame.tokens is not None
        frame = trace.frame
        following = trace.frame.tokens[frame.real].roll(-1)
        parts = []
        for log_probs in trace.log_probs_in_parts():
            targets, following = following.tensor_split([len(log_probs)])
            parts.append(-log_probs.gather(1, targets[:, None])[:, 0])
        surprise = torch.cat(parts)
        has_next = frame.real & (frame.position < frame.lengths[:, None] - 1)
        return _line_means(surprise[has_next[frame.real]], has_next)

    return Metric(measure, units="nats")


def alignment(subspace: Any, arriving: bool = False) -> Metric:
    """The cosine to the subspace at each site, after any edit there or, with `arriving`, before it."""
    subspaces = parse_subspaces(subspace)

    @cache
    def resolved(model: Model) -> dict[int, Any]:
        by_slice = subspace_by_slice(subspaces, None, Stream(model))
        for each in set(by_slice.values()):
            each.check_against(Stream(model))
        return by_slice

    def measure(trace: Trace) -> Tensor:
        by_slice = resolved(trace.stream.model)

        def at(index: int) -> Tensor:
            states = trace.stored(index, arriving)
            return by_slice[index].alignment(states) if index in by_slice else torch.full(states.shape[:-1], torch.nan)

        return trace.per_site(at)

    return Metric(measure, ("position", "slice"))


def writes() -> Metric:
    """The angle between the state that arrived at each site and the state that left it."""
    return Metric(Trace.writes, ("position", "slice"), units="radians")


def write_sum(position: Any = None) -> Metric:
    """The sum of a line's writes over all slices, up to and including `position`."""
    at = _parsed(position)

    def measure(trace: Trace) -> Tensor:
        return (trace.writes().sum(2) * trace.real).cumsum(1).gather(1, trace.column(at)[:, None])[:, 0]

    return Metric(measure, units="radians")


def touched(min_write: float = 0.0) -> Metric:
    """The share of a line's tokens that the edit turned by more than `min_write` radians at some slice."""
    return Metric(lambda trace: _line_means((trace.writes() > min_write).any(2)[trace.real].float(), trace.real))


def displacement(slice: int | None = -1, position: Any = None) -> Metric:
    """The angle between the edited and clean states, at every position unless one is given. `slice=None` is all."""
    if (at := _parsed(position)) is not None and slice is not None:
        return Metric(lambda trace: angle(trace.clean.state(slice, at), trace.state(slice, at)), (), at, "radians")
    if at is not None:
        raise AnchorHooksError("With slice=None, displacement covers every site. Leave position out, and select later.")
    if slice is None:
        return Metric(lambda trace: trace.displacement(trace.slices), ("position", "slice"), units="radians")
    return Metric(lambda trace: trace.displacement([slice])[..., 0], ("position",), units="radians")


def contract() -> Metric:
    """For each line, the worst miss of a closed form and the largest write at a skipped site. See `check_contract`."""
    return Metric(lambda trace: contract_errors(trace, trace.edit), ("clause",), units="radians")


def kl_divergence(p: Float[Tensor, "*line d_vocab"], q: Float[Tensor, "*line d_vocab"]) -> Float[Tensor, "*line"]:
    """KL(p ‖ q) between log-probabilities. A token that `p` rules out adds nothing, even at −inf."""
    return (p - q).masked_fill_(p == -torch.inf, 0.0).mul_(p.exp().clamp_min(1e-37)).sum(-1)


def _parsed(position: Any) -> Positions | None:
    return None if position is None else Positions.of(position)


def _per_line(name: str, tokens: Any) -> Callable[[Trace], Int[Tensor, " line"]]:
    ids_for = cache(lambda model: Stream(model).token_ids(name, tokens))

    def for_batch(trace: Trace) -> Tensor:
        ids, lines = ids_for(trace.stream.model), trace.frame.total_lines
        if ids.shape not in ((), (1,), (lines,)):
            raise AnchorHooksError(f"{name} has shape {list(ids.shape)}, but there are {lines} lines. Give one each.")
        return ids.expand(lines)[trace.lines].to(trace.real.device)

    return for_batch


def _log_prob_of(name: str, tokens: Any, at: Positions | None) -> Callable[[Trace], Float[Tensor, " line"]]:
    ids = _per_line(name, tokens)
    return lambda trace: trace.log_probs(at).gather(1, ids(trace)[:, None])[:, 0]


def _line_means(values: Float[Tensor, " chosen"], chosen: Tensor) -> Float[Tensor, " line"]:
    return values.new_zeros(chosen.shape).masked_scatter(chosen, values).sum(1) / chosen.sum(1)
