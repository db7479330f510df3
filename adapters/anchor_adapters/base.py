"""All that differs between classes of model, behind one interface."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple, Self

from jaxtyping import Float, Int
from torch import Tensor, nn
from transformer_lens.config import TransformerLensConfig
lazy from transformers import PreTrainedModel, PreTrainedTokenizerBase

from anchor_adapters.attachments import others_hooks
from anchor_adapters.decoding import Choose, Decoder, NewTokens, decoded
from anchor_adapters.errors import AnchorHooksError, brief, is_whole
from anchor_adapters.frame import Frame, Mask
from anchor_adapters.inputs import Array, Lines, frame_of
from anchor_adapters.packing import Packing
from anchor_adapters.passes import Watcher
from anchor_adapters.points import STREAM, Point, Tap
from anchor_adapters.tokenization import Tokenization

Logits = Float[Tensor, "_line _column d_vocab"]
"""Of each token that the head is given. Where only a few are wanted, a hook narrows its input to those."""
_LIBRARIES_WITH_PASSIVE_HOOKS = ("transformers.", "accelerate.")


class Writer(NamedTuple):
    """A weight whose vectors are added to the stream.

    Attributes:
        weight: The tensor that the model runs with, not a copy.
        axis: Its axis that faces the stream.
        is_embedding: Whether it writes before the first block.
    """

    weight: Tensor
    axis: int
    is_embedding: bool = False


class Reader(NamedTuple):
    """A weight that multiplies the normalized stream.

    Attributes:
        point: The states that it reads: a slice, or a layer's `"resid_mid"`.
        norm: The LayerNorm or RMSNorm that they pass through first.
        weight: The tensor that the model runs with, not a copy.
        axis: Its axis that faces the stream.
        bias: What is added to the product, if anything.
    """

    point: Point
    norm: nn.Module
    weight: Tensor
    axis: int
    bias: Tensor | None = None


class Adapter(ABC):
    """A model, as the rest of the library sees it. Every call that takes a model takes an adapter.

    `ah.adapt` makes one for the nGPT, a TransformerLens model or a `transformers` model. For another kind, subclass
    this and write `forward`. That gives edits, caches, fits, losses and sweeps on the stream:

        class MyAdapter(ah.Adapter):
            def __init__(self, model):
                super().__init__(model, embedding=model.embed, blocks=model.layers, head=model.head)

            def forward(self, tokens, real):
                return self.model(tokens)

    Override `tap` for points inside blocks, `watcher` for generation with a KV cache, `writers` and `copy` for
    `ah.ablate`, and `readers` as well for `ah.anchor`.

    Args:
        model: The module that users call.
        embedding: Its token embedding, whose `weight` is `[d_vocab, d_model]`.
        blocks: Its blocks in order. Each takes the stream first, and returns it alone or first.
        head: The layer that turns the final states into logits.
        tokenization: How it reads text. By default it takes ids only.
        name: What results and messages call it. By default, its class.
        width: The stream's width, if that isn't the embedding's.
        n_heads: How many attention heads a layer has, for the point `"z"`.
        n_ctx: The most tokens that a line may have.
    """

    on_sphere = False
    """Whether the stream's states have unit length, which edits then restore. Otherwise sublayers add to it."""
    first_token_is_outlier = True
    """Whether a line's first state is huge, as in language models, whose attention rests there. Fits leave it out."""
    is_causal = False
    """Whether a state never depends on later tokens, so that a pass may stop at the last one that is read."""
    can_pad_left = False
    """Whether `forward` ignores pads before a line's tokens, so that prompts of any lengths can share a batch."""
    can_skip_blocks = True
    """Whether later blocks need nothing from earlier ones but the stream."""

    def __init__(
        self,
        model: nn.Module,
        *,
        embedding: nn.Module,
        blocks: Sequence[nn.Module] | nn.ModuleList,
        head: nn.Module,
        tokenization: Tokenization | None = None,
        name: str | None = None,
        width: int | None = None,
        n_heads: int = 1,
        n_ctx: int = sys.maxsize,
    ) -> None:
        self.model, self.embedding, self.blocks, self.head = model, embedding, list(blocks), head
        self.tokenization = tokenization or Tokenization(len(self.W_E))
        self.name = name or type(model).__name__
        self.width = width or self.W_E.shape[1]
        self.n_heads, self.n_ctx = n_heads, n_ctx

    # What a subclass says about its model.

    @abstractmethod
    def forward(self, tokens: Int[Tensor, "line column"], real: Mask) -> Logits:
        """Run the model once, without a KV cache, and return its logits.

        Args:
            tokens: The ids. Pads come after a line's tokens, unless the user gave them otherwise.
            real: Which of them are not pads.
        """

    def tap(self, point: Point) -> Tap | None:
        """Where a point's states pass, or None if the model has no such point.

        A tap inside a block is used only once a trial pass has shown that the block adds up as the points' names say.

        Args:
            point: The point, without a head.
        """
        if point.name != STREAM:
            return None
        return Tap(self.blocks[point.depth - 1]) if point.depth else Tap(self.blocks[0], "input")

    def watcher(self) -> Watcher:
        """A new follower of the user's own calls of the model."""
        return Watcher(self.model, self.tokenization)

    def writers(self) -> Iterator[Writer]:
        """Every weight that writes the stream, none of them shared with the head."""
        raise AnchorHooksError(f"{type(self).__name__} doesn't list the weights that write its stream. Use ah.Project.")

    def readers(self) -> Iterator[Reader]:
        """Every weight that reads the stream, the head's included."""
        raise AnchorHooksError(f"{type(self).__name__} doesn't list the weights that read its stream.")

    def decoder(self) -> Decoder:
        """A new way to continue one batch. By default it runs each step whole, without a KV cache."""
        return lambda tokens, real: self.forward(tokens, real)[:, -1]

    def continuations(self, prompts: Frame, steps: int, choose: Choose) -> NewTokens:
        """What the model writes next, by the rules of its own generation.

        Args:
            prompts: The batch, padded on the left.
            steps: The most tokens to write.
            choose: Picks each line's next token from its logits.
        """
        return decoded(self.decoder(), prompts, steps, choose, self.end_tokens)

    @property
    def end_tokens(self) -> Sequence[int]:
        """The ids at which the model's own generation stops."""
        return [] if self.tokenization.eos is None else [self.tokenization.eos]

    def copy(self) -> Self:
        """An adapter for a copy of the model, whose `writers` and `readers` may be changed."""
        raise AnchorHooksError(f"{type(self).__name__} can't copy its model, so it can't be ablated. Use ah.Project.")

    def rewritten(self, rewrite: Callable[[Tensor], Tensor], description: str) -> Self:
        """An adapter for a copy, in which `rewrite` has mapped every vector that is written to the stream.

        Args:
            rewrite: A function of vectors `[..., d_model]`.
            description: What was removed, for a model that keeps its history.
        """
        list(self.writers())  # refuse before paying for a copy
        twin = self.copy()
        for weight, axis, _ in twin.writers():
            weight.detach().copy_(rewrite(weight.detach().movedim(axis, -1)).movedim(-1, axis))
        return twin

    def as_transformers(self) -> PreTrainedModel:
        """A plain `transformers` model with these weights, which saving may change."""
        raise AnchorHooksError(
            "Only a TransformerBridge or a transformers model can be exported. An nGPT saves with model.save; in place "
            "of a HookedTransformer, ablate the transformers model."
        )

    def tokenizer_to_export(self) -> PreTrainedTokenizerBase | None:
        """The tokenizer that belongs beside `as_transformers`."""
        return None

    def packing(self, frame: Frame, first_read: int) -> Packing | None:
        """A faster way to run a batch many times over, where `can_pack` says that there is one.

        Args:
            frame: The batch.
            first_read: The first column whose final state is wanted.
        """
        return None

    def can_pack(self, frame: Frame) -> bool:
        """Whether `packing` has a way for the batch `frame`."""
        return False

    def unembed(self, final: Tensor, chosen: Sequence[Tensor]) -> Tensor | None:
        """The logits of `final[chosen]`, if the model has a shorter way to them than its forward pass."""
        return None

    def as_block_output(self, states: Float[Tensor, "line column d_model"]) -> Tensor:
        """`states` as one block hands them to the next."""
        return states

    def hook_name(self, point: Point) -> str | None:
        """The name under which `fwd_hooks` edits a `point` rightly and exactly once, if there is one."""
        return point.hook_name

    def tokens_hook(self) -> tuple[str, Callable[[Tensor], Tensor]] | None:
        """An activation that shows at least which tokens are pads: its name, and a function from it to ids."""
        return None

    def has_others_hooks(self) -> bool:
        """Whether hooks that aren't ours may change or watch a pass."""
        hooks = (hook for module in self.modules() for hook in others_hooks(module))
        return any(not is_passive(hook) for hook in hooks)

    def modules(self) -> Iterator[nn.Module]:
        """Every module of the model."""
        return self.model.modules()

    @property
    def core(self) -> nn.Module:
        """The module that all wrappers of this model share."""
        return self.model

    @property
    def W_E(self) -> Float[Tensor, "d_vocab d_embedding"]:
        """The token embedding."""
        return self.embedding.weight  # type: ignore[return-value]

    # What follows from that.

    @property
    def slices(self) -> range:
        """Slice 0 is the embedding, and slice k is the stream after block k."""
        return range(len(self.blocks) + 1)

    @property
    def stream(self) -> list[Point]:
        """The point of each slice."""
        return [Point(STREAM, index) for index in self.slices]

    @cached_property
    def cfg(self) -> TransformerLensConfig:
        """The model's sizes under TransformerLens's names, as its `ActivationCache` reads them."""
        return TransformerLensConfig(
            d_model=self.width,
            d_head=self.width // self.n_heads,
            n_heads=self.n_heads,
            n_layers=len(self.blocks),
            n_ctx=self.n_ctx,
            d_vocab=len(self.W_E),
        )

    def point(self, name: str, depth: int, head: int | None = None) -> Point:
        """A point of this model. Negative numbers count from the end.

        Args:
            name: The point's name.
            depth: A slice on the stream, and otherwise a layer.
            head: An attention head, at `"z"`.
        """
        word, count = ("slice", len(self.slices)) if name == STREAM else ("layer", len(self.blocks))
        return Point(name, _counted(word, depth, count), None if head is None else _counted("head", head, self.n_heads))

    def frame(self, lines: Lines, attention_mask: Array | None = None, padding_side: str = "right") -> Frame:
        """Any form of input as one batch on the model's device.

        Args:
            lines: Text, chats, ids or a tokenizer's output.
            attention_mask: Which of the ids are real. Text, chats and a tokenizer's output say so themselves.
            padding_side: Where lines of different lengths get their pads.
        """
        if self.W_E.is_meta:
            raise AnchorHooksError(f"{self.name}'s embedding is offloaded. Give it a device in the device_map.")
        frame = frame_of(lines, self.tokenization, attention_mask, padding_side)
        frame.check_readable()
        if not frame.lengths.all():
            line = int(frame.lengths.argmin())
            raise AnchorHooksError(f"Line {line} has no real token: attention_mask hides them all.")
        if (longest := int(frame.lengths.max())) > self.n_ctx:
            raise AnchorHooksError(f"A line has {longest} tokens, and this model takes {self.n_ctx}. Split it.")
        return frame.to(self.W_E.device)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name}, {len(self.blocks)} layers of width {self.width})"


Model = nn.Module | Adapter
"""The nGPT, a TransformerLens model, a `transformers` causal language model with or without PEFT, or an `Adapter`."""


def is_passive(hook: Callable[..., object]) -> bool:
    """Whether a hook is a library's own, which only collects outputs or moves tensors."""
    return getattr(hook, "__module__", "").startswith(_LIBRARIES_WITH_PASSIVE_HOOKS)


def _counted(word: str, index: int, count: int) -> int:
    if not is_whole(index) or not -count <= index < count:
        raise AnchorHooksError(f"{word.title()} {brief(index)} doesn't exist: this model has {word}s 0 to {count - 1}.")
    return int(index) % count
