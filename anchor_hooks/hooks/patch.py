"""The operator that takes states from another run."""

from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from anchor_adapters.cache_reading import CacheReader
from anchor_adapters.errors import AnchorHooksError, whole_number
from anchor_adapters.stream import Stream
from anchor_hooks.hooks.edit import Operator
from anchor_hooks.hooks.placement import parse_subspaces, resolve_slices, subspace_by_slice
from anchor_hooks.hooks.plan import Site
from anchor_hooks.hooks.positions import MAX_TERMS
from anchor_hooks.subspaces.geometry import States, widened
from anchor_hooks.subspaces.subspace import Subspace, finite_array


@dataclass(frozen=True, eq=False, repr=False)
class Source:
    """A copy of a cache's stream, by position. `slice_count` is its model's, which negative slices count from."""

    states: dict[int, Float[Tensor, "line position d_model"]]
    lengths: Int[Tensor, " line"]
    slice_count: int

    def __post_init__(self) -> None:
        whole_number("slice_count", self.slice_count, 1, MAX_TERMS)
        for index, states in self.states.items():
            whole_number("A cached slice", index, 0, self.slice_count - 1)
            finite_array(f"Slice {index} of the cache to patch from", states)
            fits = states.ndim == 3 and self.lengths.shape == states.shape[:1] and self.lengths.dtype == torch.long
            if not fits or not states.numel() or self.lengths.max() > states.shape[1]:
                raise AnchorHooksError(f"Slice {index} of the cache to patch from doesn't match its lines' lengths.")

    @staticmethod
    def of(cache: Any) -> "Source":
        if isinstance(cache, Source):
            return cache
        reader = CacheReader(cache)
        states = {index: reader.frame.by_position(each, 0.0).clone() for index, each in reader.leaving.items()}
        return Source(states, reader.frame.lengths, len(reader.stream.slices))

    def __repr__(self) -> str:
        return f"<states of {len(self.lengths)} lines>"


@dataclass(frozen=True, eq=False, repr=False)
class Patch(Operator):
    """Take each state, or only its part in `subspace`, from the same slice, line and position of another cache.

    A cache of one line serves every line.
    """

    cache: Any
    subspace: Any = None

    tokenwise = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(cache=Source.of(self.cache))
        self._set(subspace=None if self.subspace is None else parse_subspaces(self.subspace))

    def resolve(self, stream: Stream) -> dict[int, Subspace | None]:
        subspaces: dict[int, Subspace | None] = dict.fromkeys(resolve_slices(self.slices, stream))
        if self.subspace is not None:
            subspaces = dict(subspace_by_slice(self.subspace, self.slices, stream))
        for index, subspace in subspaces.items():
            if index not in self.cache.states:
                raise AnchorHooksError(
                    f"The cache to patch from lacks slice {index}. It has {list(self.cache.states)}."
                )
            if (width := self.cache.states[index].shape[-1]) != stream.width:
                raise AnchorHooksError(f"The cache to patch from has width {width}, and this model {stream.width}.")
            if subspace is not None:
                subspace.check_against(stream, reads_cosine=False)
        return subspaces

    def move(self, states: States, site: Site) -> States:
        source = self._source(states, site)
        if site.subspace is None:
            return source
        states = widened(states)
        return site.subspace.add(states, (widened(source) - states) @ site.subspace.like(states)[1].T)

    def _source(self, states: States, site: Site) -> States:
        frame, cached = site.frame, self.cache.states[site.slice]
        if len(cached) not in (1, frame.total_lines):
            raise AnchorHooksError(
                f"The cache to patch from has {len(cached)} lines, but the input {frame.total_lines}."
            )
        lines = torch.arange(len(cached)).expand(frame.total_lines)[frame.lines]
        lengths = self.cache.lengths.cpu()[lines]
        if self.positions and self.positions.counts_from_end and not torch.equal(lengths, frame.prompt_lengths.cpu()):
            raise AnchorHooksError(
                "These positions count from the end, and the cached lines differ in length from the input's. "
                "Patch between prompts of equal length."
            )
        position = frame.position[:, frame.start :][:, : states.shape[1]].cpu()
        beyond = position >= lengths[:, None]
        if (beyond := beyond if site.selected is None else beyond & site.selected.cpu()).any():
            raise AnchorHooksError(
                f"The cache to patch from ends before position {int(position[beyond][0])}. "
                "Narrow the patch, as with .at(positions='prompt')."
            )
        return cached[lines[:, None], position.clamp(0, cached.shape[1] - 1)].to(states)
