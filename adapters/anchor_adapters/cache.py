"""A trace as a TransformerLens `ActivationCache`, which never decomposes the stream wrongly."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor
from transformer_lens import ActivationCache
from transformer_lens.utilities import Slice, SliceInput

from anchor_adapters.base import Adapter
from anchor_adapters.errors import AnchorHooksError
from anchor_adapters.frame import Frame
from anchor_adapters.passes import Method
from anchor_adapters.points import STREAM, Point
from anchor_adapters.running import Collector
from anchor_adapters.scope import Editor, Scope
from anchor_adapters.trace import Trace, readout_check


def arriving_name(point: Point) -> str:
    """The cache key for the states that reached a point, before any hook there changed them."""
    return f"{point.hook_name}_arriving"


def _unless_misleading(name: str, omits_writes: bool = False) -> Method:
    def method(self: StreamCache, *args: Any, **kwargs: Any) -> object:
        if self.origin.adapter.on_sphere:
            raise AnchorHooksError(
                f"{name} would mislead on the nGPT: a sublayer's output is normalized before it is mixed in, so heads "
                "and neurons don't add up to the stream. Use decompose_resid, or patch hook_z or hook_post."
            )
        if omits_writes and any(key.endswith("_arriving") for key in self.cache_dict):
            raise AnchorHooksError(f"{name} would leave out what the edit wrote. Use decompose_resid, which has it.")
        return getattr(ActivationCache, name)(self, *args, **kwargs)

    return method


class StreamCache(ActivationCache):
    """An `ActivationCache` that also knows its tokens, its edits, and the states that arrived at each edit.

    Args:
        cache_dict: The activations, under TransformerLens's names.
        origin: The pass that they are from. Its own states are not kept.
        has_batch_dim: As in TransformerLens.
    """

    def __init__(self, cache_dict: dict[str, Tensor], origin: Trace, has_batch_dim: bool = True) -> None:
        adapter = origin.adapter
        super().__init__(cache_dict, adapter.model if hasattr(adapter.model, "cfg") else adapter, has_batch_dim)
        self.origin = replace(origin, arriving={}, leaving={}, make_clean=None)

    @staticmethod
    def of(trace: Trace) -> StreamCache:
        """A view of all that `trace` holds."""
        entries: dict[str, Tensor] = {}
        for point, states in trace.leaving.items():
            entries |= dict.fromkeys(point.hook_names(len(trace.adapter.blocks)), states.detach())
        entries |= {arriving_name(point): trace.arriving[point].detach() for point in trace.edited}
        return StreamCache(entries, trace)

    @property
    def frame(self) -> Frame:
        """The tokens and their mask."""
        return self.origin.frame

    def apply_slice_to_batch_dim(self, batch_slice: Slice | SliceInput) -> StreamCache:
        """As in TransformerLens."""
        part = super().apply_slice_to_batch_dim(batch_slice)
        lines = Slice.unwrap(batch_slice).apply(torch.arange(len(self.frame.real)), dim=0).reshape(-1)
        return StreamCache(part.cache_dict, replace(self.origin, frame=self.frame.select(lines)), part.has_batch_dim)

    def decompose_resid(
        self,
        layer: int | None = None,
        mlp_input: bool = False,
        mode: Literal["all", "mlp", "attn"] = "all",
        apply_ln: bool = False,
        pos_slice: Slice | SliceInput = None,
        incl_embeds: bool = True,
        return_labels: bool = False,
    ) -> Tensor | tuple[Tensor, list[str]]:
        """As in TransformerLens, with one more component for each place where a hook changed the stream.

        They are labelled `<slice>_edit`, and at `resid_mid` `<layer>_mid_edit`.
        """
        stack, labels = super().decompose_resid(layer, mlp_input, mode, apply_ln, pos_slice, incl_embeds, True)
        depth = len(self.origin.adapter.blocks) if layer is None or layer == -1 else layer
        changes = self._changes_to_stream(depth, mlp_input) if mode == "all" else {}
        if changes:
            positions = pos_slice if isinstance(pos_slice, Slice) else Slice(pos_slice)
            writes = positions.apply(torch.stack(list(changes.values())), dim=-2)
            if apply_ln:
                writes = self.apply_ln_to_stack(writes, depth, mlp_input, positions, has_batch_dim=self.has_batch_dim)
            stack, labels = torch.cat([stack, writes]), [*labels, *changes]
        return (stack, labels) if return_labels else stack

    compute_head_results = _unless_misleading("compute_head_results")
    stack_head_results = _unless_misleading("stack_head_results")
    get_neuron_results = _unless_misleading("get_neuron_results")
    stack_neuron_results = _unless_misleading("stack_neuron_results")
    get_full_resid_decomposition = _unless_misleading("get_full_resid_decomposition", omits_writes=True)

    def _changes_to_stream(self, depth: int, mlp_input: bool) -> dict[str, Tensor]:
        entries, changes = self.cache_dict, {}
        for index in range(depth + 1):
            point, middle = Point(STREAM, index), Point("resid_mid", index)
            before = entries.get(arriving_name(point), entries.get(point.hook_name))
            # A block's resid_pre is a hook point of its own, after the resid_post of the block before.
            after = entries.get(f"blocks.{index}.hook_resid_pre", entries.get(point.hook_name))
            if before is not None and after is not None and not torch.equal(before, after):
                changes[f"{index}_edit"] = after - before
            if arriving_name(middle) in entries and (index < depth or mlp_input):
                changes[f"{index}_mid_edit"] = entries[middle.hook_name] - entries[arriving_name(middle)]
        return changes


class PassCollector(Collector):
    """Keeps the states of the latest pass, as a trace."""

    trace: Trace

    def __init__(self, adapter: Adapter, points: Sequence[Point]) -> None:
        super().__init__(points)
        self.adapter = adapter

    def begin(self, frame: Frame, editors: Sequence[Editor]) -> None:
        check = readout_check(self.adapter)
        self.trace = Trace(self.adapter, frame, self.arriving, self.leaving, editors, check_readout=check)


def with_stream_cache(adapter: Adapter, run_with_cache: Callable[..., Any], *args: Any, **kwargs: Any) -> object:
    """Call a TransformerLens model's own `run_with_cache`, and add the frame and the arriving states to its result."""
    collector = PassCollector(adapter, adapter.stream)
    with Scope(adapter, observer=collector).following():
        output, cache = run_with_cache(*args, **kwargs)
    trace, has_batch_dim = collector.trace, not kwargs.get("remove_batch_dim")
    entries = getattr(cache, "cache_dict", cache)
    for point in trace.edited:  # whatever names_filter says, or sums of writes would come out short
        for name, states in ((arriving_name(point), trace.arriving[point]), (point.hook_name, trace.leaving[point])):
            states = Slice.unwrap(kwargs.get("pos_slice")).apply(states.detach().to(kwargs.get("device")), dim=1)
            entries[name] = states if has_batch_dim else states[0]
    return output, StreamCache(entries, trace, has_batch_dim) if kwargs.get("return_cache_object", True) else entries
