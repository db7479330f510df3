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
