"""The nGPT as users have it: the network, with all of HookedTransformer's surface."""

from typing import Any

from transformer_lens import HookedRootModule

from anchor_adapters.cache import with_stream_cache
from anchor_adapters.errors import AnchorHooksError
from anchor_adapters.io.files import PathLike
from anchor_adapters.ngpt.adapter import NGPTAdapter
from anchor_adapters.ngpt.formats import save_checkpoint
from anchor_adapters.ngpt.generation import generate
from anchor_adapters.ngpt.hooked_transformer import as_hooked_transformer
from anchor_adapters.ngpt.weight_views import WeightViews


class NGPT(WeightViews):
    """A normalized transformer that TransformerLens accepts wherever it takes a HookedTransformer.

    Get one from `ah.load`, `ah.train` or `NGPT.untrained`. `hook_attn_out` and `hook_mlp_out` carry each sublayer's
    real change to the stream. The sublayers' outputs before normalization are at `hook_attn_raw` and `hook_mlp_raw`.
    `provenance` says how the model was trained.

        h = unit(embed[token])
        each block:  h = unit(h + a·(unit(attention(h)) − h));  h = unit(h + a·(unit(mlp(h)) − h))
        logits = s_z · h @ readout.T

    - `decompose_resid`, `accumulated_resid` and `logit_attrs` are exact. Per-head and per-neuron decompositions refuse,
      as those parts don't add up to the stream. `hook_rot_q` and `hook_rot_k` are unit.
    - A hook on `hook_attn_out` or `hook_mlp_out` adds to the stream, and may leave the sphere until the next sublayer.
      To stay on it, edit the raw output.
    - `W_U` and `W_in` have their gains folded in, so they are copies. `W_E` and a block's `W_Q`, `W_K`, `W_V`, `W_O`
    and
      `W_out` are live. Blocks take an internal layout, so run some with `start_at_layer` and `stop_at_layer`.
    - A color is `c` and three hex digits from 0, 3, 6, 9, c and f. Case, spacing, line endings, `#f00` and `#ff0000`
      are all understood.
    - Padding that the model adds to a list is masked. In a bare tensor of ids, its own attention and loss treat the pad
      token like any other, unless you pass `attention_mask` or `padding_side`. `generate`, edits, losses, fits and
      analyses skip the pads at a line's end. Under a KV cache of your own, only a mask makes pads.
    - Without gradients, a large input goes through each block in parts. That changes only the rounding, which in
      bfloat16 can move a probability by 0.1.

    Args:
        checkpoint: What another nGPT's `checkpoint()` gives.
    """

    generate = generate
    as_hooked_transformer = as_hooked_transformer

    def run_with_cache(self, *args: Any, **kwargs: Any) -> object:
        """As in TransformerLens. The cache also knows its pads, and the states that arrived at any edit."""

        def run(*args: Any, return_cache_object: bool = True, **kwargs: Any) -> object:
            return HookedRootModule.run_with_cache(self, *args, **kwargs)

        return with_stream_cache(NGPTAdapter(self), run, *args, **kwargs)

    def save(self, path: PathLike) -> None:
        """Write the model to a file, which may replace an earlier model and nothing else.

        Args:
            path: A local file. If it ends in `.eqx` it gets the authors' format, and otherwise ours.
        """
        save_checkpoint(self.checkpoint(), path)

    def set_use_attn_result(self, use: bool) -> None:
        """Refuse to `use` what the nGPT doesn't have. TransformerLens's tools turn it off, which does no harm."""
        if use:
            raise AnchorHooksError(
                "The nGPT has no per-head results or split inputs. Hook hook_z, or hook_q, _k and _v."
            )

    set_use_split_qkv_input = set_use_attn_in = set_use_hook_mlp_in = set_use_attn_result
