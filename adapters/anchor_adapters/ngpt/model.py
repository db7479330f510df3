"""The nGPT as a TransformerLens model."""

import copy
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from transformer_lens import HookedRootModule
from transformer_lens.config import TransformerLensConfig
from transformer_lens.hook_points import HookPoint
from transformer_lens.utilities import lm_cross_entropy_loss

from anchor_adapters.cache import run_with_stream_cache
from anchor_adapters.checkpoints.formats import Checkpoint, save_checkpoint
from anchor_adapters.errors import AnchorHooksError, brief, whole_number
from anchor_adapters.files import PathLike
from anchor_adapters.frame import Frame
from anchor_adapters.inputs import real_tokens
from anchor_adapters.ngpt.architecture import Architecture, stream_axis
from anchor_adapters.ngpt.block import Block, Embed, Unembed, unit
from anchor_adapters.ngpt.contexts.hooked import Hooked
from anchor_adapters.ngpt.generation import generate
from anchor_adapters.ngpt.hooked_transformer import as_hooked_transformer
from anchor_adapters.ngpt.text import TextMethods
from anchor_adapters.ngpt.tokenizer import Tokenizer
from anchor_adapters.ngpt.weight_views import WeightViews


@dataclass(repr=False)
class Config(TransformerLensConfig):
    model_name: str = "nGPT"
    d_vocab_out: int = -1
    n_params: int = 0
    stream_on_sphere: bool = True


class Output(NamedTuple):
    logits: Float[Tensor, "batch pos d_vocab"]
    loss: Tensor


class NGPT(TextMethods, WeightViews, HookedRootModule):
    """A normalized transformer that TransformerLens accepts wherever it takes a HookedTransformer.

    `hook_attn_out` and `hook_mlp_out` carry each sublayer's real change to the stream. The sublayers' outputs
    before normalization are at `hook_attn_raw` and `hook_mlp_raw`. `provenance` says how the model was trained.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        HookedRootModule.__init__(self)  # not super(): as_hooked_transformer puts HookedTransformer in between
        self.architecture = architecture = checkpoint.architecture
        self.tokenizer = Tokenizer(checkpoint.vocabulary)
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
        self.blocks: Any = nn.ModuleList(Block(architecture) for _ in range(architecture.n_layer))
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
        generator = torch.Generator().manual_seed(seed)
        weights = {}
        for name, shape in architecture.shapes().items():
            if len(shape) == 2:
                weights[name] = unit(torch.rand(shape, generator=generator) * 2 - 1, stream_axis(name))
            else:
                weights[name] = torch.full(shape, architecture.n_embd**-0.5 if name.endswith(("s_qk", "s_z")) else 1.0)
        return cls(Checkpoint(architecture, Tokenizer(vocabulary).vocabulary, weights, {"seed": seed}))

    def forward(
        self,
        input: Any,
        return_type: str | None = "logits",
        loss_per_token: bool = False,
        prepend_bos: bool | None = None,
        padding_side: str | None = None,
        start_at_layer: int | None = None,
        tokens: Int[Tensor, "batch pos"] | None = None,
        attention_mask: Any = None,
        stop_at_layer: int | None = None,
        past_kv_cache: Any = None,
    ) -> Any:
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
            past_kv_cache.previous_attention_mask, past_kv_cache.previous_tokens = frame.real.int(), frame.tokens

        residual = self.hook_embed(self.embed(tokens)) if start_at_layer is None else input
        context = Hooked.of(self.architecture, frame, residual.dtype)
        h = residual.permute(2, 1, 0).contiguous()
        for layer in range(self.cfg.n_layers)[start_at_layer:stop_at_layer]:
            context.past = None if past_kv_cache is None else past_kv_cache[layer]
            h = self.blocks[layer](h, context)
        residual = h.permute(2, 1, 0).contiguous()
        if stop_at_layer is not None:
            return residual
        if return_type is None:
            return None
        logits = self.unembed(residual)
        if return_type == "logits":
            return logits
        loss = self.loss_fn(logits, tokens, frame.real[:, frame.start :], loss_per_token)
        return loss if return_type == "loss" else Output(logits, loss)

    def frame_of(
        self,
        input: Any,
        prepend_bos: bool | None = None,
        padding_side: str | None = None,
        start_at_layer: int | None = None,
        tokens: Any = None,
        attention_mask: Any = None,
        past_kv_cache: Any = None,
        **_: Any,
    ) -> Frame:
        """The frame of the pass that `forward` would run with these arguments."""
        if start_at_layer is None:
            tokens, real = self.tokens_and_mask(input, prepend_bos, padding_side, attention_mask)
        elif not isinstance(input, Tensor) or input.ndim != 3 or input.shape[-1] != self.cfg.d_model:
            raise AnchorHooksError(f"With start_at_layer, the input must be states [batch, pos, {self.cfg.d_model}].")
        else:
            real = Frame.unpadded(input).real
            real = real if attention_mask is None else real_tokens(attention_mask, real.shape).to(real.device)
            tokens = None if tokens is None else self.to_tokens(tokens)
        start = 0 if past_kv_cache is None else past_kv_cache.previous_attention_mask.shape[1]
        if start:
            real = torch.cat([past_kv_cache.previous_attention_mask.bool(), real], dim=1)
            earlier = past_kv_cache.previous_tokens
            tokens = None if tokens is None or earlier is None else torch.cat([earlier, tokens], dim=1)
        frame = Frame(real, tokens, start=start)
        if (longest := int(frame.lengths.max())) > self.cfg.n_ctx:
            raise AnchorHooksError(f"The input has {longest} tokens, and this model takes {self.cfg.n_ctx}. Split it.")
        return frame

    def input_to_embed(self, input: Any, **options: Any) -> tuple[Tensor, Tensor, None, Tensor]:
        """What `forward` takes with `start_at_layer=0`: the states, the tokens, no position embedding, and the mask."""
        tokens, real = self.tokens_and_mask(input, **options)
        return self.hook_embed(self.embed(tokens)), tokens, None, real.long()

    def loss_fn(self, logits: Tensor, tokens: Any, attention_mask: Any = None, per_token: bool = False) -> Tensor:
        return lm_cross_entropy_loss(logits, tokens, attention_mask, per_token)

    def run_with_cache(self, *args: Any, return_cache_object: bool = True, **kwargs: Any) -> Any:
        def run(*args: Any, **kwargs: Any) -> Any:
            return HookedRootModule.run_with_cache(self, *args, **kwargs)

        output, cache = run_with_stream_cache(self, run, *args, **kwargs)
        return output, cache if return_cache_object else cache.cache_dict

    def set_use_attn_result(self, use: bool) -> None:
        if use:
            raise AnchorHooksError(
                "The nGPT has no per-head results or split inputs. Hook hook_z, or hook_q, _k and _v."
            )

    set_use_split_qkv_input = set_use_attn_in = set_use_hook_mlp_in = set_use_attn_result
    generate = generate
    as_hooked_transformer = as_hooked_transformer

    def matrices(self) -> Mapping[str, nn.Parameter]:
        return {name: parameter for name, parameter in self.named_parameters() if parameter.ndim == 2}

    @torch.no_grad()
    def constrain_weights(self) -> None:
        """Give every matrix unit length along the stream, as training does after each step."""
        for name, matrix in self.matrices().items():
            matrix.copy_(unit(matrix, stream_axis(name)))

    def checkpoint(self) -> Checkpoint:
        weights = {name: self.get_parameter(name).detach().cpu() for name in self.architecture.shapes()}
        return Checkpoint(self.architecture, self.tokenizer.vocabulary, weights, self.provenance)

    def clone(self) -> Self:
        """The same weights in a new model without hooks."""
        return type(self)(self.checkpoint()).to(self.cfg.device)

    def save(self, path: PathLike) -> None:
        """Write the authors' format if the name ends in `.eqx`, and ours otherwise."""
        save_checkpoint(self.checkpoint(), path)

    def to(self, *args: Any, print_details: bool = False, **kwargs: Any) -> Self:
        return nn.Module.to(self, *args, **kwargs)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        if self.architecture.tie_embeddings:
            self.unembed.readout = self.embed.W_E  # some moves replace parameters, which would undo the tie
        self.cfg.device, self.cfg.dtype = str(self.W_E.device), self.W_E.dtype
        return self
