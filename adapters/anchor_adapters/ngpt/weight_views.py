"""HookedTransformer's views of the weights. The nGPT has no biases, so those are zeros."""

from operator import attrgetter
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from transformer_lens import FactoredMatrix
from transformer_lens.utilities import composition_scores

from anchor_adapters.errors import AnchorHooksError
from anchor_adapters.inputs import token_ids


def _stacked(path: str) -> Any:
    return property(lambda self: torch.stack(list(map(attrgetter(path), self.blocks))))


class WeightViews:
    cfg: Any
    to_single_token: Any

    W_E: Any = property(attrgetter("embed.W_E"))
    W_U: Any = property(attrgetter("unembed.W_U"))
    b_U: Any = property(attrgetter("unembed.b_U"))
    W_Q, W_K, W_V, W_O = (_stacked(f"attn.W_{part}") for part in "QKVO")
    b_Q, b_K, b_V, b_O = (_stacked(f"attn.b_{part}") for part in "QKVO")
    W_in, W_out, b_in, b_out = (_stacked(f"mlp.{name}") for name in ("W_in", "W_out", "b_in", "b_out"))

    @property
    def QK(self) -> FactoredMatrix:
        return FactoredMatrix(self.W_Q, self.W_K.mT)

    @property
    def OV(self) -> FactoredMatrix:
        return FactoredMatrix(self.W_V, self.W_O)

    def tokens_to_residual_directions(self, tokens: Any) -> Float[Tensor, "*tokens d_model"]:
        ids = token_ids("tokens", self.to_single_token(tokens) if isinstance(tokens, str) else tokens, self.cfg.d_vocab)
        return self.W_U.T[ids.reshape(()) if ids.numel() == 1 else ids]

    def accumulated_bias(self, layer: int, mlp_input: bool = False, include_mlp_biases: bool = True) -> Tensor:
        return self.W_E.new_zeros(self.cfg.d_model)

    def tl_parameters(self) -> dict[str, Tensor]:
        """The weights under HookedTransformer's parameter names."""
        owners = dict.fromkeys(("W_Q", "W_K", "W_V", "W_O"), "attn") | dict.fromkeys(("W_in", "W_out"), "mlp")
        return {"embed.W_E": self.W_E, "unembed.W_U": self.W_U} | {
            f"blocks.{layer}.{owner}.{name}": weight
            for name, owner in owners.items()
            for layer, weight in enumerate(getattr(self, name))
        }

    def all_composition_scores(self, mode: str) -> Float[Tensor, "layer head later_layer later_head"]:
        readers = {"Q": self.QK, "K": self.QK.T, "V": self.OV}
        if mode not in readers:
            raise AnchorHooksError(f"mode must be 'Q', 'K' or 'V', not {mode!r}.")
        is_later = self.W_E.new_ones(self.cfg.n_layers, self.cfg.n_layers).triu(1)
        return composition_scores(self.OV, readers[mode], broadcast_dims=True) * is_later[:, None, :, None]

    def all_head_labels(self) -> list[str]:
        return [f"L{layer}H{head}" for layer in range(self.cfg.n_layers) for head in range(self.cfg.n_heads)]
