"""The operator that takes states from another run."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import torch
from jaxtyping import Int
from torch import Tensor
from transformer_lens import ActivationCache

from anchor_adapters.base import Adapter
from anchor_adapters.cache_reading import trace_of
from anchor_adapters.errors import AnchorHooksError, whole_number
from anchor_adapters.frame import Frame
from anchor_adapters.geometry import States, widened
from anchor_adapters.io.values import Storable
from anchor_adapters.points import STREAM, Point
from anchor_adapters.positions import EVERYWHERE, MAX_TERMS, Not, Selector, Term, select_term
from anchor_adapters.survey import widths_at
from anchor_hooks.edits.edit import Operator
from anchor_hooks.edits.placement import Subspaces, parse_subspaces
from anchor_hooks.edits.plan import Site
from anchor_hooks.subspaces.moments import finite_array
from anchor_hooks.subspaces.subspace import Subspace


@dataclass(frozen=True, eq=False, repr=False)
class Source(Storable):
    """A copy of a cache's states, by position, as a `Patch` keeps and saves it.

    Attributes:
        states: Those of each slice.
        lengths: How many tokens each line has.
        slice_count: How many slices the cache's model has, which negative ones count from.
        inner: Those at each (point, layer) inside the blocks.
        tokens: The ids, if the cache knew them.
        prompt_lengths: How many tokens each line's prompt has, if generation went past them.
    """

    states: dict[int, Tensor]
    lengths: Int[Tensor, " line"]
    slice_count: int
    inner: dict[tuple[str, int], Tensor] = field(default_factory=dict)
    tokens: Int[Tensor, "line position"] | None = None
    prompt_lengths: Int[Tensor, " line"] | None = None

    def __post_init__(self) -> None:
        whole_number("slice_count", self.slice_count, 1, MAX_TERMS)
        if self.lengths.ndim != 1 or not len(self.lengths) or self.lengths.dtype != torch.long:
            raise AnchorHooksError("The cache to patch from doesn't say how long its lines are.")
        by_position = [] if self.tokens is None else [self.tokens[..., None]]
        for point, states in self.by_point.items():
            whole_number("A cached slice", point.depth, 0, self.slice_count - 1)
            by_position.append(finite_array(f"In the cache to patch from, {point}", states))
        fits = (
            x.ndim >= 3 and x.numel() and len(x) == len(self.lengths) and self.lengths.max() <= x.shape[1]
            for x in by_position
        )
        if not all(fits) or (self.prompt_lengths is not None and self.prompt_lengths.shape != self.lengths.shape):
            raise AnchorHooksError("The cache to patch from doesn't match its lines' lengths.")

    @staticmethod
    def of(cache: ActivationCache | Source) -> Source:
        """A copy of `cache`, unless it is one."""
        if isinstance(cache, Source):
            return cache
        trace = trace_of(cache, point=None)
        frame = trace.frame
        copies = {point: frame.by_position(states.detach(), 0.0).clone() for point, states in trace.leaving.items()}
        return Source(
            states={point.depth: states for point, states in copies.items() if point.name == STREAM},
            lengths=frame.lengths.cpu(),
            slice_count=len(trace.adapter.slices),
            inner={(point.name, point.depth): states for point, states in copies.items() if point.name != STREAM},
            tokens=None if frame.tokens is None else frame.by_position(frame.tokens, 0).cpu().clone(),
            prompt_lengths=frame.prompt_lengths.cpu() if frame.has_generated else None,
        )

    @property
    def by_point(self) -> dict[Point, Tensor]:
        """All the states."""
        stream = {Point(STREAM, index): states for index, states in self.states.items()}
        return stream | {Point(*key): states for key, states in self.inner.items()}

    def frame_beside(self, target: Frame) -> Frame:
        """The frame of the lines that serve those of `target`, in the same order."""
        if len(self.lengths) not in (1, target.total_lines):
            counts = f"{len(self.lengths)} lines, but the input {target.total_lines}"
            raise AnchorHooksError(f"The cache to patch from has {counts}.")
        lengths, longest = target.for_each_line(self.lengths), int(self.lengths.max())
        return Frame(
            real=torch.arange(longest) < lengths[:, None],
            tokens=None if self.tokens is None else target.for_each_line(self.tokens[:, :longest]),
            tokenization=target.tokenization,
            is_generated=self.prompt_lengths is not None,
            prompt_ends=None if self.prompt_lengths is None else target.for_each_line(self.prompt_lengths),
        )

    def __repr__(self) -> str:
        return f"<states of {len(self.lengths)} lines>"


@dataclass(frozen=True, eq=False, repr=False)
class Patch(Operator):
    """Take each state from the same point and line of another cache.

    Lines may differ in length. Each selector is then applied to both, and the first token that it picks in the input
    takes the state of the first that it picks in the cache, and so on. So `-1` pairs the two last tokens. A mask is
    shaped like the input, and takes the same positions from the cache, as does a `Token` or a selector of your own
    between lines of one length.

    A selected token without a counterpart is an error.

    Args:
        cache: The cache, of as many lines as the input or of one for all. Its states are copied.
        subspace: If given, only each state's part in it is taken.
    """

    cache: ActivationCache | Source
    subspace: Subspaces | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(cache=Source.of(self.cache))
        self._set(subspace=None if self.subspace is None else parse_subspaces(self.subspace))

    def resolve(self, adapter: Adapter) -> Mapping[Point, Subspace | None]:
        if self.subspace is None:
            subspaces = super().resolve(adapter)
        else:
            subspaces = self.subspaces(self.subspace, adapter, reads_cosine=False)
        cached = Source.of(self.cache).by_point
        for point, width in zip(subspaces, widths_at(adapter, subspaces), strict=True):
            if point.whole not in cached:
                mend = (
                    f"It has {list(Source.of(self.cache).states)}"
                    if point.name == STREAM
                    else f"Make it with point={point.name!r}"
                )
                raise AnchorHooksError(f"The cache to patch from lacks {point.whole}. {mend}.")
            found, wanted = list(cached[point.whole].shape[2:]), [adapter.n_heads] * (point.name == "z")
            if found != [*wanted, width]:
                raise AnchorHooksError(f"The cache to patch from has width {found[-1]}, and this model {width}.")
        return subspaces

    def move(self, states: States, site: Site) -> States:
        source = Source.of(self.cache)
        cached = source.by_point[site.point.whole]
        cached = cached if site.point.head is None else cached[:, :, site.point.head]
        positions = self._source_positions(site.frame, source.frame_beside(site.frame))
        lines = site.frame.for_each_line(torch.arange(len(cached)))
        taken = cached[lines[:, None], positions].to(states)
        if site.given_subspace is None:
            return taken
        states = widened(states)
        return site.subspace.add(states, site.subspace.coefficients(taken) - site.subspace.coefficients(states))

    def stored_fields(self) -> dict[str, object]:
        """Without the states that it never reads."""
        source = Source.of(self.cache)
        if self._is_inside_a_block:
            inner = {key: states for key, states in source.inner.items() if self.point in (None, key[0])}
            source = replace(source, states={}, inner=inner)
        elif self.slices is not None:
            every = range(source.slice_count)
            used = every[self.slices] if isinstance(self.slices, slice) else [k % len(every) for k in self.slices]  # type: ignore[union-attr]
            source = replace(source, states={k: each for k, each in source.states.items() if k in used}, inner={})
        return super().stored_fields() | {"cache": source}

    def _source_positions(self, target: Frame, source: Frame) -> Int[Tensor, "line column"]:
        """For each token of the pass, the position in the cache that serves it. It is 0 where none is selected."""
        found = torch.zeros(target.real.shape, dtype=torch.long)
        for term in (self.positions or EVERYWHERE).terms:
            selected = (select_term(term, target) if self.positions else target.real).cpu()
            paired = _paired(term, selected, target, source)
            if (lacking := selected & (paired >= source.lengths[:, None])).any():
                line, column = map(int, lacking.nonzero()[0])
                raise AnchorHooksError(
                    f"The cache to patch from ends before position {int(target.position[line, column])} of line "
                    f"{line + (target.lines.start or 0)} has a counterpart: it has fewer selected tokens. "
                    "Narrow the patch, as with .at(positions='prompt') or .at(positions=-1)."
                )
            found = torch.where(selected, paired, found)
        return found[:, target.window]


def _paired(term: Term, selected: Tensor, target: Frame, source: Frame) -> Int[Tensor, "line column"]:
    """The source position for each token that a term has `selected`. It is past the end where there is none."""
    same_position = target.position.cpu()
    parts = _parts(term)
    is_by_position = torch.tensor([any(isinstance(part, Tensor) for part in parts)])
    if any(isinstance(part, Selector) for part in parts):  # the usual patch, of a word that the other line has replaced
        is_by_position = (
            is_by_position | (source.prompt_lengths == target.prompt_lengths.cpu()) | (source.tokens is None)
        )
    if is_by_position.all():
        return same_position
    columns = source.real.shape[1]
    in_order = torch.where(select_term(term, source), torch.arange(columns), columns).sort().values
    rank = (selected.cumsum(1) - 1).clamp(0, columns)
    by_rank = torch.nn.functional.pad(in_order, (0, 1), value=columns).gather(1, rank)
    return torch.where(is_by_position[:, None], same_position, by_rank)


def _parts(term: Term) -> list[Term]:
    """The plain terms in one that may be the opposite of others."""
    return [part for each in term.positions.terms for part in _parts(each)] if isinstance(term, Not) else [term]
