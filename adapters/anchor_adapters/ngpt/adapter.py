"""The adapter for the nGPT."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Self

import einops
from jaxtyping import Float, Int
from torch import Tensor

from anchor_adapters.base import Adapter, Logits, Writer
from anchor_adapters.frame import Frame, Mask, states_of
from anchor_adapters.ngpt.architecture import stream_axis
from anchor_adapters.ngpt.block import unit
from anchor_adapters.ngpt.network import Network
from anchor_adapters.ngpt.packed import PackedBatch
from anchor_adapters.packing import Packing
from anchor_adapters.passes import Arguments, Watcher
from anchor_adapters.points import Point, Tap


class NGPTAdapter(Adapter):
    """The nGPT, whose stream lies on the unit sphere."""

    can_pad_left = True
    on_sphere = True
    first_token_is_outlier = False
    is_causal = True
    model: Network

    def __init__(self, model: Network) -> None:
        super().__init__(
            model,
            embedding=model.embed,
            blocks=model.blocks,
            head=model.unembed,
            tokenization=model.tokenization,
            name=model.cfg.model_name,
            n_heads=model.cfg.n_heads,
            n_ctx=model.cfg.n_ctx,
        )

    @property
    def W_E(self) -> Tensor:
        return self.model.embed.W_E

    def forward(self, tokens: Int[Tensor, "line column"], real: Mask) -> Logits:
        return self.model(tokens, attention_mask=real)

    def tap(self, point: Point) -> Tap | None:
        module = self.model.hook_dict.get(point.hook_name)
        return None if module is None else Tap(module)

    def watcher(self) -> Watcher:
        return _NGPTWatcher(self.model, self.tokenization)

    def unembed(self, final: Tensor, chosen: Sequence[Tensor]) -> Float[Tensor, "chosen d_vocab"]:
        return self.model.unembed(states_of(final, chosen).to(self.W_E))

    def as_block_output(self, states: Tensor) -> Tensor:
        return einops.rearrange(states, "line column d_model -> d_model column line").contiguous()

    def packing(self, frame: Frame, first_read: int) -> Packing:
        return PackedBatch(self.model, frame, first_read)

    def can_pack(self, frame: Frame) -> bool:
        return PackedBatch.suits(self.model, frame)

    def tokens_hook(self) -> tuple[str, Callable[[Tensor], Tensor]]:
        return "hook_embed", lambda embedded: (embedded.detach() @ unit(self.W_E.detach(), 1).T).argmax(-1)

    def writers(self) -> Iterator[Writer]:
        """Every matrix, those that read the stream included, as in the published ablation."""
        return (Writer(matrix, stream_axis(name)) for name, matrix in self.model.matrices().items())

    def copy(self) -> Self:
        return type(self)(self.model.clone())

    def rewritten(self, rewrite: Callable[[Tensor], Tensor], description: str) -> Self:
        def without_rounding(vectors: Tensor) -> Tensor:
            """A vector that is removed whole leaves only rounding, which the constraint must not scale up."""
            left = rewrite(vectors)
            return left * (left.norm(dim=-1, keepdim=True) > 1e-6)

        twin = super().rewritten(without_rounding, description)
        twin.model.constrain_weights()
        twin.name = twin.model.cfg.model_name = f"{self.name} (ablated)"
        twin.model.provenance["ablated"] = [*twin.model.provenance.get("ablated", []), description]
        return twin


class _NGPTWatcher(Watcher):
    model: Network

    def frame_of_call(self, arguments: Arguments) -> tuple[Frame, bool]:
        frame, is_cached = self.model.frame_of(**arguments), arguments.get("past_kv_cache") is not None
        if frame.tokens is not None and arguments.get("attention_mask") is None and not is_cached:
            frame = replace(frame, real=frame.real & self.model.tokenization.real_tokens(frame.tokens))
        return frame, is_cached

    def first_layer_of_call(self, arguments: Arguments) -> int:
        return range(self.model.cfg.n_layers)[arguments.get("start_at_layer") :].start
