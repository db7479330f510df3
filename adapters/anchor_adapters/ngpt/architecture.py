"""The sizes and options that define an nGPT, under the names that the authors' checkpoints use."""

import math
from dataclasses import dataclass, fields

from anchor_adapters.errors import AnchorHooksError, brief, real_number, whole_number
from anchor_adapters.io.container import Document

MAX_PARAMETERS = 2**29
MAX_LAYERS = 1024
MAX_SIZE = 2**20


@dataclass(frozen=True)
class Architecture:
    """The shape of an nGPT. The defaults are the studies' size.

    Args:
        vocab_size: How many ids it has.
        block_size: The most tokens in a line.
        n_embd: The stream's width.
        n_head: How many attention heads a layer has.
        n_head_dim: The width of each, which must be even.
        n_ff: The MLP's width.
        n_layer: How many blocks it has.
        residual_alpha_exp: Each sublayer moves the stream by the share `n_layer ** -residual_alpha_exp`.
        learnable_alpha: Whether that share has a learned factor.
        tie_embeddings: Whether the readout is the embedding.
        line_mask_token: A token that ends a line, past which attention doesn't look back.
    """

    vocab_size: int = 256
    block_size: int = 64
    n_embd: int = 64
    n_head: int = 8
    n_head_dim: int = 8
    n_ff: int = 256
    n_layer: int = 4
    residual_alpha_exp: float = 1.0
    learnable_alpha: bool = False
    tie_embeddings: bool = True
    line_mask_token: int | None = None

    def __post_init__(self) -> None:
        for name in _SIZES:
            whole_number(name, getattr(self, name), 1, MAX_LAYERS if name == "n_layer" else MAX_SIZE)
        real_number("residual_alpha_exp", self.residual_alpha_exp, -8, 8)
        for name in ("learnable_alpha", "tie_embeddings"):
            if not isinstance(getattr(self, name), bool):
                raise AnchorHooksError(f"{name} must be true or false, not {brief(getattr(self, name))}.")
        if self.line_mask_token is not None:
            whole_number("line_mask_token", self.line_mask_token, 0, self.vocab_size - 1)
        if self.n_head_dim % 2:
            raise AnchorHooksError(f"n_head_dim must be even for the rotary encoding, not {self.n_head_dim}.")
        count = sum(map(math.prod, self.shapes().values()))
        if count > MAX_PARAMETERS:
            raise AnchorHooksError(f"these sizes make {count:,} parameters, and the limit is {MAX_PARAMETERS:,}.")

    @classmethod
    def from_header(cls, header: Document) -> Architecture:
        """The architecture that a file's `header` describes. An unknown key is refused."""
        if unknown := sorted(header.keys() - {field.name for field in fields(cls)}):
            raise AnchorHooksError(
                f"its model config has the unknown key {brief(unknown[0])}, which could change the forward pass. "
                "Try a newer anchor_hooks."
            )
        if missing := [name for name in _SIZES if name not in header]:
            raise AnchorHooksError(f"its model config lacks {', '.join(missing)}.")
        return cls(**header)

    @property
    def step_size(self) -> float:
        """The share by which a sublayer moves the stream."""
        return float(self.n_layer**-self.residual_alpha_exp)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Every parameter's name and shape, in the order of an .eqx file."""
        width, heads = self.n_embd, self.n_head * self.n_head_dim
        block: dict[str, tuple[int, ...]] = {
            "attn.qkv": (3 * heads, width),
            "attn.out": (width, heads),
            "attn.s_qk": (1,),
            "mlp.up": (self.n_ff, width),
            "mlp.down": (width, self.n_ff),
            "mlp.s_u": (1,),
        }
        if self.learnable_alpha:
            block |= {"attn_step": (1,), "mlp_step": (1,)}
        tables = ["embed.W_E"] if self.tie_embeddings else ["embed.W_E", "unembed.readout"]
        return {
            **dict.fromkeys(tables, (self.vocab_size, width)),
            **{f"blocks.{layer}.{name}": shape for layer in range(self.n_layer) for name, shape in block.items()},
            "unembed.s_z": (1,),
        }


_SIZES = ("vocab_size", "block_size", "n_embd", "n_head", "n_head_dim", "n_ff", "n_layer")


def stream_axis(name: str) -> int:
    """The axis of a weight matrix that faces the stream, which is also the one kept at unit length."""
    return 0 if name.endswith((".out", ".down")) else 1
