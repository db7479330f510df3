"""The adapter for a TransformerBridge, raw or in compatibility mode."""

import inspect
import itertools
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any, Self, cast

import torch
from jaxtyping import Int
from torch import Tensor, nn
lazy from transformers import PreTrainedModel, PreTrainedTokenizerBase

from anchor_adapters.base import Logits, Reader, Writer
from anchor_adapters.decoding import Decoder
from anchor_adapters.frame import Mask
from anchor_adapters.hf.adapter import shares_no_keys
from anchor_adapters.hf.decoding import CachedDecoder
from anchor_adapters.hf.paths import module_at
from anchor_adapters.hf.watcher import TransformersWatcher
from anchor_adapters.hf.weights import block_readers, block_writers, embedding_writers, head_reader
from anchor_adapters.lens.adapter import LensAdapter
from anchor_adapters.lens.plain_copy import plain_model, published_tokenizer
from anchor_adapters.passes import Arguments, Method, named
from anchor_adapters.points import EMBEDDINGS, STREAM, Point, Tap

# The hook points that see a layer's input. A mixture of experts has none for its neurons, whatever its aliases say.
_INPUTS = {"z": ("attn.o.hook_in",), "post": ("mlp.out.hook_in", "mlp.dense_out.hook_in")}
_OUTPUTS = {"attn_out": "attn.hook_out", "mlp_out": "mlp.hook_out"}  # for a block that has no alias for them


class BridgeAdapter(LensAdapter):
    """A TransformerBridge. Edits sit on its hook points, so that its own hooks and caches see them."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self.wrapped = cast("PreTrainedModel", model.original_model)
        self.can_skip_blocks = shares_no_keys(self.wrapped)

    def forward(self, tokens: Int[Tensor, "line column"], real: Mask) -> Logits:
        return self.model(tokens, attention_mask=real.long(), use_cache=False)

    def tap(self, point: Point) -> Tap | None:
        if point.name == STREAM:
            block = self.blocks[max(point.depth - 1, 0)]
            return Tap(block._modules["hook_out" if point.depth else "hook_in"])  # type: ignore[arg-type]
        if point.name in EMBEDDINGS:
            module = module_at(self.model, point.name)
            return None if module is None else Tap(module)
        block = self.blocks[point.depth]
        alias = getattr(block, "hook_aliases", {}).get(f"hook_{point.name}", _OUTPUTS.get(point.name, ""))
        if point.name == "resid_mid":
            # An edit at the bridge's own hook point would reach the MLP, and not the stream.
            module = module_at(block, alias.removesuffix(".hook_in")) if alias.endswith(".hook_in") else None
            return None if module is None else Tap(module, "input", in_place=True)
        module = module_at(block, *_INPUTS.get(point.name, (alias,)))
        return None if module is None else Tap(module)

    def watcher(self) -> _BridgeWatcher:
        return _BridgeWatcher(self)

    def hook_name(self, point: Point) -> str | None:
        if point.name in EMBEDDINGS:
            return f"{point.name}.hook_out"
        tap = self.tap(point)
        # A point's own name, not an alias: a bridge may run a hook once for each name that it goes by.
        return None if tap is None or tap.in_place else str(tap.module.name)

    def tokens_hook(self) -> tuple[str, Callable[[Tensor], Tensor]]:
        return "embed.hook_in", torch.clone

    def modules(self) -> Iterator[nn.Module]:
        """A bridge's own `modules` leaves out some of the model that it wraps."""
        return itertools.chain(self.model.modules(), self.wrapped.modules())

    def writers(self) -> Iterator[Writer]:
        for name in EMBEDDINGS:
            if (embedding := module_at(self.model, name)) is not None:
                yield from embedding_writers(embedding)
        for block in self.blocks:
            yield from block_writers(block, self.width)
            if (processed := getattr(module_at(block, "mlp"), "_processed_W_out", None)) is not None:
                yield Writer(processed, 0)  # TransformerLens 3's compatibility mode runs from this copy

    def readers(self) -> Iterator[Reader]:
        for layer, block in enumerate(self.blocks):
            yield from block_readers(self, layer)
            for name in ("in", "gate"):  # as for the writers
                mlp = module_at(block, "mlp")
                if (processed := getattr(mlp, f"_processed_W_{name}", None)) is not None:
                    bias = getattr(mlp, f"_processed_b_{name}")
                    yield Reader(Point("resid_mid", layer), block.get_submodule("ln2"), processed, -1, bias)
        yield head_reader(self.head, module_at(self.model, "ln_final"), self.stream[-1])

    def decoder(self) -> Decoder:
        has_kv_cache = "past_key_values" in inspect.signature(type(self.wrapped).forward).parameters
        return CachedDecoder(self.wrapped) if has_kv_cache else super().decoder()

    def copy(self) -> Self:
        twin = type(self)(self.copied_model())
        for layer in twin.wrapped.modules():
            if isinstance(layer, nn.Linear) and isinstance(vars(layer).get("forward"), FunctionType):
                del layer.forward  # Falcon's bridge patches in a closure, which would still read the original's weights
        head = cast(nn.Linear, twin.head.original_component)
        head.weight = nn.Parameter(head.weight.detach().clone(), head.weight.requires_grad)
        twin.wrapped.config.tie_word_embeddings = False
        return twin

    def as_transformers(self) -> PreTrainedModel:
        return plain_model(self.model, self.wrapped, self.n_heads)

    def tokenizer_to_export(self) -> PreTrainedTokenizerBase | None:
        return None if self.lens.tokenizer is None else published_tokenizer(self.lens.tokenizer)


class _BridgeWatcher(TransformersWatcher):
    """Follows the wrapped model, which runs every pass, and learns from the bridge what it doesn't pass down."""

    def __init__(self, adapter: BridgeAdapter) -> None:
        super().__init__(adapter.wrapped, adapter.tokenization)
        self.adapter = adapter
        self._bridge_call: Arguments | None = None

    def methods(self) -> list[tuple[nn.Module, str, Method]]:
        on_bridge = self._stand_ins(self.adapter.model, self._note_call)
        return [*super().methods(), *on_bridge, self.adapter.stream_cache_method()]

    def mask_of_call(self, arguments: Arguments) -> object:
        mask = super().mask_of_call(arguments)
        if mask is None and self._bridge_call is not None:  # a bridge that pads on the right passes no mask down
            return self.adapter.mask_of_input(self._bridge_call)
        return mask

    def first_layer_of_call(self, arguments: Arguments) -> int:
        layer = (self._bridge_call or {}).get("start_at_layer") or 0
        return layer + len(self.adapter.blocks) if layer < 0 else layer

    def _note_call(self, method: Method, *args: Any, **kwargs: Any) -> object:
        try:
            self._bridge_call = named(method, args, kwargs)
            return method(*args, **kwargs)
        finally:
            self._bridge_call = None
