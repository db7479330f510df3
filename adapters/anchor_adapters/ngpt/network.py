"""The nGPT's modules and forward pass."""

import copy
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import einops
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from transformer_lens import HookedRootModule
from transformer_lens.cache.key_value_cache import TransformerLensKeyValueCache
from transformer_lens.config import TransformerLensConfig
from transformer_lens.hook_points import HookPoint
from transformer_lens.utilities import lm_cross_entropy_loss

from anchor_adapters.errors import AnchorHooksError, brief, whole_number
from anchor_adapters.frame import Frame, Mask
from anchor_adapters.inputs import Array, Lines, real_tokens, tokens_and_mask
from anchor_adapters.ngpt.architecture import Architecture, stream_axis
from anchor_adapters.ngpt.block import Block, Embed, Unembed, unit
from anchor_adapters.ngpt.contexts.hooked import Hooked
from anchor_adapters.ngpt.formats import Checkpoint
from anchor_adapters.ngpt.tokenizer import Tokenizer, WordTokenization


@dataclass(repr=False)
class Config(TransformerLensConfig):
    """The sizes, under TransformerLens's names."""

    model_name: str = "nGPT"
    d_vocab_out: int = -1
    n_params: int = 0


class Output(NamedTuple):
    """What `return_type="both"` gives."""

    logits: Float[Tensor, "batch pos d_vocab"]
    loss: Tensor


class Network(HookedRootModule):
    """The nGPT, without the conveniences that `NGPT` adds."""

    cfg: Config

    def __init__(self, checkpoint: Checkpoint) -> None:
        if not isinstance(checkpoint, Checkpoint):
            raise AnchorHooksError(
                f"An NGPT is built from a checkpoint, not from {brief(checkpoint)}. Use ah.load for a trained one, or "
                "NGPT.untrained(architecture, vocabulary)."
            )
        HookedRootModule.__init__(self)  # not super(): as_hooked_transformer puts HookedTransformer in between
        self.architecture = architecture = checkpoint.architecture
        self.tokenizer = Tokenizer(checkpoint.vocabulary)
        self.tokenization = WordTokenization(self.tokenizer, architecture.vocab_size)
        self.provenance = copy.deepcopy(checkpoint.provenance)
        self.cfg = Config(
            d_model=architecture.n_embd,
            d_head=architecture.n_head_dim,
            n_heads=architecture.n_head,
            n_layers=architecture.n_layer,
            n_ctx=architecture.block_size,
            d_mlp=architecture.n_ff,
            d_vocab=architecture.vocab_size,
            d_vocab_out=architecture.vocab_size,
            device="cpu",
            act_fn="gelu",
            normalization_type=None,
            positional_embedding_type="rotary",
            default_prepend_bos=False,
        )
        self.embed = Embed(architecture)
        self.hook_embed = HookPoint()
        self.blocks = nn.ModuleList(Block(architecture) for _ in range(architecture.n_layer))
        self.ln_final = nn.Identity()
        self.unembed = Unembed(architecture, self.embed)
        self.to(checkpoint.weights["embed.W_E"].dtype)
        with torch.no_grad():
            for name, parameter in self.named_parameters():
                parameter.copy_(checkpoint.weights[name])
        self.cfg.n_params = sum(parameter.numel() for parameter in self.blocks.parameters())
        self.setup()
        self.eval()

    @classmethod
    def untrained(cls, architecture: Architecture, vocabulary: Iterable[str], seed: int = 0) -> Self:
        """A model with random weights. An untied readout starts as a copy of the embedding.

        Args:
            architecture: Its sizes.
            vocabulary: Its words.
            seed: What the weights are drawn from.
        """
        generator = torch.Generator().manual_seed(seed)
        weights = {}
        for name, shape in architecture.shapes().items():
            if len(shape) == 2:
                weights[name] = unit(torch.rand(shape, generator=generator) * 2 - 1, stream_axis(name))
            else:
                weights[name] = torch.full(shape, architecture.n_embd**-0.5 if name.endswith(("s_qk", "s_z")) else 1.0)
        if not architecture.tie_embeddings:
            weights["unembed.readout"] = weights["embed.W_E"]
        return cls(Checkpoint(architecture, Tokenizer(vocabulary).vocabulary, weights, {"seed": seed}))

    def forward(
        self,
        input: Lines,
        return_type: str | None = "logits",
        loss_per_token: bool = False,
        prepend_bos: bool | None = None,
        padding_side: str | None = None,
        start_at_layer: int | None = None,
        tokens: Int[Tensor, "batch pos"] | None = None,
        attention_mask: Array | None = None,
        stop_at_layer: int | None = None,
        past_kv_cache: TransformerLensKeyValueCache | None = None,
    ) -> Tensor | Output | None:
        """As `HookedTransformer.forward`. With `start_at_layer`, `input` is the residual stream entering that block."""
        if return_type not in ("logits", "loss", "both", None):
            raise AnchorHooksError(f"return_type must be 'logits', 'loss', 'both' or None, not {brief(return_type)}.")
        for name, layer in (("start_at_layer", start_at_layer), ("stop_at_layer", stop_at_layer)):
            whole_number(name, layer or 0, -self.cfg.n_layers, self.cfg.n_layers)
        frame = self.frame_of(input, prepend_bos, padding_side, start_at_layer, tokens, attention_mask, past_kv_cache)
        tokens = None if frame.tokens is None else frame.tokens[:, frame.start :]
        if tokens is None and (self.architecture.line_mask_token is not None or return_type in ("loss", "both")):
            raise AnchorHooksError("The loss and a line mask need token ids. Pass tokens= along with start_at_layer.")
        if past_kv_cache is not None and not past_kv_cache.frozen:
            past_kv_cache.previous_attention_mask = frame.real.int()
            vars(past_kv_cache)["previous_tokens"] = frame.tokens  # ours: selectors and a line mask need them

        residual = self.hook_embed(self.embed(tokens)) if start_at_layer is None else input
        assert isinstance(residual, Tensor)
        context = Hooked.of(self.architecture, frame, residual.dtype)
        h = einops.rearrange(residual, "line column d_model -> d_model column line").contiguous()
        for layer in range(self.cfg.n_layers)[start_at_layer:stop_at_layer]:
            context.past = None if past_kv_cache is None else past_kv_cache[layer]
            h = self.blocks[layer](h, context)
        residual = einops.rearrange(h, "d_model column line -> line column d_model").contiguous()
        if stop_at_layer is not None:
            return residual
        if return_type is None:
            return None
        logits = self.unembed(residual)
        if return_type == "logits":
            return logits
        loss = self.loss_fn(logits, frame.ids[:, frame.window], frame.real[:, frame.window], loss_per_token)
        return loss if return_type == "loss" else Output(logits, loss)

    def frame_of(
        self,
        input: Lines,
        prepend_bos: bool | None = None,
        padding_side: str | None = None,
        start_at_layer: int | None = None,
        tokens: Array | None = None,
        attention_mask: Array | None = None,
        past_kv_cache: TransformerLensKeyValueCache | None = None,
        **_: object,
    ) -> Frame:
        """The frame of the pass that `forward` would run with these arguments."""
        if start_at_layer is None:
            ids: Tensor | None
            ids, real = self.tokens_and_mask(input, prepend_bos, padding_side, attention_mask)
        elif not isinstance(input, Tensor) or input.ndim != 3 or input.shape[-1] != self.cfg.d_model:
            raise AnchorHooksError(f"With start_at_layer, the input must be states [batch, pos, {self.cfg.d_model}].")
        else:
            real = Frame.unpadded(input, self.tokenization).real
            real = real if attention_mask is None else real_tokens(attention_mask, real.shape).to(real.device)
            ids = None if tokens is None else self.tokens_and_mask(tokens)[0]
        start = 0 if past_kv_cache is None else past_kv_cache.previous_attention_mask.shape[1]
        if past_kv_cache is not None and start:
            real = torch.cat([past_kv_cache.previous_attention_mask.bool(), real], dim=1)
            earlier = vars(past_kv_cache)["previous_tokens"]
            ids = None if ids is None or earlier is None else torch.cat([earlier, ids], dim=1)
        frame = Frame(real, ids, self.tokenization, start=start)
        if (longest := int(frame.lengths.max())) > self.cfg.n_ctx:
            raise AnchorHooksError(f"The input has {longest} tokens, and this model takes {self.cfg.n_ctx}. Split it.")
        return frame

    def tokens_and_mask(
        self,
        input: object,
        prepend_bos: bool | None = None,
        padding_side: str | None = None,
        attention_mask: Array | None = None,
    ) -> tuple[Int[Tensor, "line column"], Mask]:
        """Text or ids as a batch, and which are real. Ids have pads only if `padding_side` says so."""
        if prepend_bos:
            raise AnchorHooksError("This model has no BOS token. Leave prepend_bos out.")
        side = padding_side or self.tokenizer.padding_side
        tokens, real = tokens_and_mask(input, self.tokenization, attention_mask, side)
        if real is None:
            real = tokens != self.tokenizer.pad_token_id if padding_side else torch.ones_like(tokens, dtype=torch.bool)
        return tokens.to(self.cfg.device), real.to(self.cfg.device)

    def input_to_embed(self, input: Lines, **options: Any) -> tuple[Tensor, Tensor, None, Tensor]:
        """What `forward` takes with `start_at_layer=0`: the states, the tokens, no position embedding, and the mask."""
        tokens, real = self.tokens_and_mask(input, **options)
        return self.hook_embed(self.embed(tokens)), tokens, None, real.long()

    def loss_fn(
        self, logits: Tensor, tokens: Tensor, attention_mask: Tensor | None = None, per_token: bool = False
    ) -> Tensor:
        """As in HookedTransformer."""
        return lm_cross_entropy_loss(logits, tokens, attention_mask, per_token)

    def matrices(self) -> Mapping[str, nn.Parameter]:
        """The weights that have two axes, by name."""
        return {name: parameter for name, parameter in self.named_parameters() if parameter.ndim == 2}

    @torch.no_grad()
    def constrain_weights(self) -> None:
        """Give every matrix unit length along the stream, as training does after each step."""
        for name, matrix in self.matrices().items():
            matrix.copy_(unit(matrix, stream_axis(name)))

    def checkpoint(self) -> Checkpoint:
        """All that defines this model, on the CPU."""
        weights = {name: self.get_parameter(name).detach().cpu() for name in self.architecture.shapes()}
        return Checkpoint(self.architecture, self.tokenizer.vocabulary, weights, self.provenance)

    def clone(self) -> Self:
        """The same weights in a new model without hooks."""
        return type(self)(self.checkpoint()).to(self.cfg.device)

    def to(self, *args: Any, print_details: bool = False, **kwargs: Any) -> Self:
        """As in PyTorch."""
        return nn.Module.to(self, *args, **kwargs)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        if self.architecture.tie_embeddings:
            self.unembed.readout = self.embed.W_E  # some moves replace parameters, which would undo the tie
        self.cfg.device, self.cfg.dtype = str(self.embed.W_E.device), self.embed.W_E.dtype
        return self
