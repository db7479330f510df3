"""The adapter for TransformerLens 3's HookedTransformer."""

import re
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
from jaxtyping import Int
from torch import Tensor, nn
from transformer_lens.cache.key_value_cache import TransformerLensKeyValueCache

from anchor_adapters.base import Logits, Reader, Writer
from anchor_adapters.decoding import Decoder
from anchor_adapters.frame import Frame, Mask
from anchor_adapters.hf.paths import module_at
from anchor_adapters.hf.weights import normalizes_outputs, unknown_readers, unknown_writers, unquantized
from anchor_adapters.inputs import is_text
from anchor_adapters.lens.adapter import LensAdapter
from anchor_adapters.passes import Arguments, Generation, Method, Watcher
from anchor_adapters.points import STREAM, Point, Tap

_READER = re.compile(r"(blocks\.(?P<layer>\d+)\.)?(?P<part>attn|mlp|unembed)\.(?P<name>_?W_(Q|K|V|in|gate|U))")


class HookedTransformerAdapter(LensAdapter):
    """A HookedTransformer, whose hook points are all that their names say."""

    def forward(self, tokens: Int[Tensor, "line column"], real: Mask) -> Logits:
        return self.model(tokens, attention_mask=real.long())

    def tap(self, point: Point) -> Tap | None:
        module = module_at(self.model, point.hook_name)
        return None if module is None else Tap(module)

    def watcher(self) -> _HookedWatcher:
        return _HookedWatcher(self)

    def tokens_hook(self) -> tuple[str, Callable[[Tensor], Tensor]] | None:
        pad = self.tokenization.pad
        if pad is None:
            return None
        return "hook_embed", lambda embedded: torch.where((embedded == self.W_E[pad].to(embedded)).all(-1), pad, -1)

    def writers(self) -> Iterator[Writer]:
        if module_at(self.blocks[0], "ln1_post") is not None:
            raise normalizes_outputs()
        names = {name.rpartition(".")[2]: name for name, _ in self.model.named_parameters()}
        if "W_O" not in names or (not self.lens.cfg.attn_only and "W_out" not in names):
            raise unknown_writers()
        for name, weight in self.model.named_parameters():
            if name.endswith(("W_E", "W_pos", "W_O", "b_O", "W_out", "b_out")):
                yield Writer(unquantized(weight), -1, is_embedding=name.endswith(("W_E", "W_pos")))
            elif name.endswith("W_out.weight"):  # an expert's
                yield Writer(unquantized(weight), 0)

    def readers(self) -> Iterator[Reader]:
        for name, weight in self.model.named_parameters():
            if found := _READER.fullmatch(name):
                owner = self.model.get_submodule(name.rpartition(".")[0])
                bias = getattr(owner, found["name"].replace("W_", "b_"), None)
                yield Reader(*self._read_by(found["part"], found["layer"]), unquantized(weight), -2, bias)

    def decoder(self) -> Decoder:
        past = None

        def decode(tokens: Tensor, real: Tensor) -> Tensor:
            nonlocal past
            past = past or TransformerLensKeyValueCache.init_cache(self.lens.cfg, tokens.device, len(tokens))
            seen = past.previous_attention_mask.shape[1]
            return self.model(tokens[:, seen:], attention_mask=real[:, seen:].long(), past_kv_cache=past)[:, -1]

        return decode

    def _read_by(self, part: str, layer: str | None) -> tuple[Point, nn.Module]:
        """The point and the norm that the unembedding reads, or a layer's attention or MLP."""
        if layer is None:
            point, norm = self.stream[-1], module_at(self.model, "ln_final")
        else:
            is_second = part == "mlp" and self.tap(Point("resid_mid", int(layer))) is not None
            point = Point("resid_mid" if is_second else STREAM, int(layer))
            norm = module_at(self.blocks[int(layer)], "ln2" if part == "mlp" else "ln1")
        if norm is None:
            raise unknown_readers()
        return point, norm

    def copy(self) -> Self:
        return type(self)(self.copied_model())


class _HookedWatcher(Watcher):
    def __init__(self, adapter: HookedTransformerAdapter) -> None:
        super().__init__(adapter.model, adapter.tokenization)
        self.adapter = adapter
        self._embedded: Tensor | None = None

    def methods(self) -> list[tuple[nn.Module, str, Method]]:
        embedding = self.adapter.embedding, "forward", self._note_embedded
        return [*super().methods(), embedding, self.adapter.stream_cache_method()]

    def generation_of_call(self, arguments: Arguments) -> Generation:
        self._embedded = None
        return super().generation_of_call(arguments)

    def first_layer_of_call(self, arguments: Arguments) -> int:
        return range(len(self.adapter.blocks) + 1)[arguments.get("start_at_layer") or 0]

    def frame_of_call(self, arguments: Arguments) -> tuple[Frame, bool]:
        given, mask, past = arguments["input"], arguments.get("attention_mask"), arguments.get("past_kv_cache")
        start = 0 if past is None else past[0].past_keys.shape[1]
        if arguments.get("start_at_layer") is not None:
            embedded = self._embedded if self.generation else None
            tokens = arguments.get("tokens") if embedded is None else embedded[:, start:]
            return self.continued(tokens, given, mask, start), past is not None
        options = {name: arguments[name] for name in ("prepend_bos", "padding_side") if name in arguments}
        tokens = self.adapter.lens.to_tokens(given, **options) if is_text(given) else torch.atleast_2d(given)
        mask = self.adapter.mask_of_input(arguments) if mask is None else mask
        if mask is None and getattr(self.adapter.lens.tokenizer, "padding_side", None) == "left":
            mask = self.adapter.mask_on_side(tokens, arguments)
        if mask is not None and past is not None:
            mask = torch.cat([past.previous_attention_mask, mask.to(past.previous_attention_mask)], dim=1)
        return self.continued(tokens, tokens, mask, start), past is not None

    def _note_embedded(self, method: Method, tokens: Tensor, *args: Any, **kwargs: Any) -> object:
        """Its `generate` embeds tokens itself, and hands `forward` only their states."""
        earlier = self._embedded if self.generation else None
        self._embedded = tokens if earlier is None else torch.cat([earlier, tokens], dim=1)
        return method(tokens, *args, **kwargs)
