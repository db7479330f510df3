"""The nGPT as an instance of TransformerLens 3's HookedTransformer, for code that checks the class."""

import functools
from dataclasses import fields
from importlib.metadata import version

import transformer_lens
from transformer_lens.config import TransformerLensConfig

from anchor_adapters.errors import AnchorHooksError
from anchor_adapters.ngpt.formats import Checkpoint
from anchor_adapters.ngpt.network import Config, Network


def as_hooked_transformer(self: Network) -> Network:
    """A copy of this model that is a `HookedTransformer`, and runs the same blocks. TransformerLens 3 only."""
    if "HookedTransformer" not in vars(transformer_lens):
        raise AnchorHooksError(
            f"TransformerLens {version('transformer-lens')} has no HookedTransformer class. "
            "This model is already accepted wherever TransformerLens takes one, so pass it as it is."
        )
    if isinstance(self, transformer_lens.HookedTransformer):
        return self.clone()
    ngpt: type = type(self)
    return _subclass(ngpt)(self.checkpoint()).to(self.cfg.device)


@functools.cache
def _subclass(ngpt: type) -> type:
    class HookedNGPT(ngpt, transformer_lens.HookedTransformer):
        def __init__(self, checkpoint: Checkpoint) -> None:
            ngpt.__init__(self, checkpoint)  # type: ignore[misc]
            own: Config = self.cfg  # type: ignore[has-type]
            config_class = transformer_lens.HookedTransformerConfig
            shared = {f.name for f in fields(config_class)} & {f.name for f in fields(TransformerLensConfig)}
            self.cfg = config_class(**{name: getattr(own, name) for name in shared}, model_name=own.model_name)

        def process_weights_(self, *_: object, **__: object) -> None:
            raise AnchorHooksError("The nGPT has no LayerNorm or biases to fold, and centering would change it.")

    return HookedNGPT
