"""An ActivationCache that knows its tokens and what hooks did to its stream, and never decomposes it wrongly."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformer_lens import ActivationCache
from transformer_lens.utilities import Slice

from anchor_adapters.errors import AnchorHooksError
from anchor_adapters.frame import Frame
from anchor_adapters.overrides import overriding
from anchor_adapters.passes import watch_passes, watch_slices
from anchor_adapters.stream import Model, Stream, slice_name


def arriving_name(index: int) -> str:
    """The cache key for the states that reached a slice, before any hook there changed them."""
    return f"{slice_name(index)}_arriving"


def _unless_misleading(name: str, omits_writes: bool = False) -> Callable[..., Any]:
    def method(self: "StreamCache", *args: Any, **kwargs: Any) -> Any:
        if Stream(self.model).on_sphere:
            raise AnchorHooksError(
                f"{name} would mislead on the nGPT: a sublayer's output is normalized before it is mixed in, so heads "
                "and neurons don't add up to the stream. Use decompose_resid, or patch hook_z or hook_post."
            )
        if omits_writes and self.edited_slices:
            raise AnchorHooksError(f"{name} would leave out what the edit wrote. Use decompose_resid, which has it.")
        return getattr(ActivationCache, name)(self, *args, **kwargs)

    return method


class StreamCache(ActivationCache):
    def __init__(self, cache_dict: dict[str, Tensor], model: Model, frame: Frame, has_batch_dim: bool = True) -> None:
        super().__init__(cache_dict, model, has_batch_dim)
        self.frame = frame

    @staticmethod
    def of_slices(leaving: dict[int, Tensor], arriving: dict[int, Tensor], model: Model, frame: Frame) -> "StreamCache":
        """A cache of the stream alone. `arriving` has only the slices that an edit changed."""
        entries = {slice_name(index): states for index, states in leaving.items()}
        entries |= {f"blocks.{k}.hook_resid_pre": states for k, states in leaving.items() if k < model.cfg.n_layers}
        return StreamCache(entries | {arriving_name(index): states for index, states in arriving.items()}, model, frame)

    @property
    def edited_slices(self) -> list[int]:
        return [index for index in Stream(self.model).slices if arriving_name(index) in self.cache_dict]

    def apply_slice_to_batch_dim(self, batch_slice: Any) -> "StreamCache":
        part = super().apply_slice_to_batch_dim(batch_slice)
        lines = Slice.unwrap(batch_slice).apply(torch.arange(len(self.frame.real)), dim=0).reshape(-1)
        frame = replace(self.frame.batch(lines), part_of=None)  # type: ignore[arg-type]
        return StreamCache(part.cache_dict, self.model, frame, part.has_batch_dim)

    def decompose_resid(
        self,
        layer: int | None = None,
        mlp_input: bool = False,
        mode: Any = "all",
        apply_ln: bool = False,
        pos_slice: Any = None,
        incl_embeds: bool = True,
        return_labels: bool = False,
    ) -> Any:
        """As in TransformerLens, with one more component, `<slice>_edit`, for each slice that a hook changed."""
        parts: Any = super().decompose_resid(layer, mlp_input, mode, apply_ln, pos_slice, incl_embeds, True)
        stack, labels = parts
        depth = self.model.cfg.n_layers if layer in (None, -1) else layer
        edited = [index for index in self.edited_slices if index <= depth and mode == "all"]
        if edited:
            writes = torch.stack([self[slice_name(index)] - self[arriving_name(index)] for index in edited])
            positions = pos_slice if isinstance(pos_slice, Slice) else Slice(pos_slice)
            writes = positions.apply(writes, dim=-2)
            if apply_ln:
                writes = self.apply_ln_to_stack(writes, depth, mlp_input, positions, has_batch_dim=self.has_batch_dim)
            stack, labels = torch.cat([stack, writes]), labels + [f"{index}_edit" for index in edited]
        return (stack, labels) if return_labels else stack

    compute_head_results = _unless_misleading("compute_head_results")
    stack_head_results = _unless_misleading("stack_head_results")
    get_neuron_results = _unless_misleading("get_neuron_results")
    stack_neuron_results = _unless_misleading("stack_neuron_results")
    get_full_resid_decomposition = _unless_misleading("get_full_resid_decomposition", omits_writes=True)


def run_with_stream_cache(model: Model, run: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[Any, StreamCache]:
    """Call a model's own `run_with_cache`, and add the frame and the arriving states to its result."""
    frames: list[Frame] = []
    changed: dict[str, Tensor] = {}

    def keep_if_changed(index: int, arriving: Tensor, leaving: Tensor) -> None:
        if not torch.equal(arriving, leaving):
            changed.update({arriving_name(index): arriving, slice_name(index): leaving})

    with watch_passes(model, frames.append), watch_slices(model, keep_if_changed):
        output, cache = run(*args, **kwargs)
    entries, batched = getattr(cache, "cache_dict", cache), not kwargs.get("remove_batch_dim")
    for name, states in changed.items():  # whatever names_filter says, or sums of writes would come out short
        states = Slice.unwrap(kwargs.get("pos_slice")).apply(states.detach().to(kwargs.get("device")), dim=1)
        entries[name] = states if batched else states[0]
    return output, StreamCache(entries, model, frames[-1], batched)


@contextmanager
def giving_stream_caches(model: Model) -> Iterator[None]:
    """Have any model's `run_with_cache` return a StreamCache for a while, as the nGPT's always does."""

    def run_with_cache(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        output, cache = run_with_stream_cache(model, original, *args, **kwargs)
        return output, cache if kwargs.get("return_cache_object", True) else cache.cache_dict

    with nullcontext() if Stream(model).on_sphere else overriding(model, "run_with_cache", run_with_cache):
        yield
