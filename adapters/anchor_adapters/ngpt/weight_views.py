"""HookedTransformer's views of the weights. The nGPT has no biases, so those are zeros."""

from operator import attrgetter

import torch
from jaxtyping import Float
from torch import Tensor
from transformer_lens import FactoredMatrix
from transformer_lens.utilities import composition_scores

from anchor_adapters.errors import AnchorHooksError
from anchor_adapters.inputs import Array, token_ids
from anchor_adapters.ngpt.text import TextMethods


def _stacked(path: str) -> property:
    return property(lambda self: torch.stack(list(map(attrgetter(path), self.blocks))))


class WeightViews(TextMethods):
    """Each takes and gives what HookedTransformer's attribute of that name does."""

    W_E = property(attrgetter("embed.W_E"))
    W_U = property(attrgetter("unembed.W_U"))
    b_U = property(attrgetter("unembed.b_U"))
    W_Q, W_K, W_V, W_O = (_stacked(f"attn.W_{part}") for part in "QKVO")
    b_Q, b_K, b_V, b_O = (_stacked(f"attn.b_{part}") for part in "QKVO")
    W_in, W_out, b_in, b_out = (_stacked(f"mlp.{name}") for name in ("W_in", "W_out", "b_in", "b_out"))

    @property
    def QK(self) -> FactoredMatrix:
        """Each head's query-key circuit."""
        return FactoredMatrix(self.W_Q, self.W_K.mT)

    @property
    def OV(self) -> FactoredMatrix:
        """Each head's output-value circuit."""
        return FactoredMatrix(self.W_V, self.W_O)

    def tokens_to_residual_directions(self, tokens: str | Array) -> Float[Tensor, "*tokens d_model"]:
        """The unembedding of some tokens."""
        ids = token_ids("tokens", self.to_single_token(tokens) if isinstance(tokens, str) else tokens, self.cfg.d_vocab)
        return self.W_U.T[ids.reshape(()) if ids.numel() == 1 else ids]

    def accumulated_bias(self, layer: int, mlp_input: bool = False, include_mlp_biases: bool = True) -> Tensor:
        """Zeros."""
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
        """How strongly each head feeds the queries, keys or values of each later one."""
        readers = {"Q": self.QK, "K": self.QK.T, "V": self.OV}
        if mode not in readers:
            raise AnchorHooksError(f"mode must be 'Q', 'K' or 'V', not {mode!r}.")
        is_later = self.W_E.new_ones(self.cfg.n_layers, self.cfg.n_layers).triu(1)
        return composition_scores(self.OV, readers[mode], broadcast_dims=True) * is_later[:, None, :, None]

    def all_head_labels(self) -> list[str]:
        """A label such as `L0H1` for each head."""
        return [f"L{layer}H{head}" for layer in range(self.cfg.n_layers) for head in range(self.cfg.n_heads)]
