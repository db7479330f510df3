"""The nGPT as an instance of TransformerLens 3's HookedTransformer, for code that checks the class."""

import functools
from dataclasses import fields
from importlib.metadata import version
from typing import Any

import transformer_lens
from transformer_lens.config import TransformerLensConfig

from anchor_adapters.errors import AnchorHooksError


def as_hooked_transformer(self: Any) -> Any:
    """A copy of this model that is a `HookedTransformer`, and runs the same blocks. TransformerLens 3 only."""
    if "HookedTransformer" not in vars(transformer_lens):
        raise AnchorHooksError(
            f"TransformerLens {version('transformer-lens')} has no HookedTransformer class. "
            "This model is already accepted wherever TransformerLens takes one, so pass it as it is."
        )
    if isinstance(self, transformer_lens.HookedTransformer):
        return self.clone()
    return _subclass(self.__class__)(self.checkpoint()).to(self.cfg.device)


@functools.cache
def _subclass(ngpt: type) -> type:
    class HookedNGPT(ngpt, transformer_lens.HookedTransformer):
        def __init__(self, checkpoint: Any) -> None:
            ngpt.__init__(self, checkpoint)  # type: ignore[misc]
            own: Any = self.cfg  # type: ignore[has-type]
            config_class = transformer_lens.HookedTransformerConfig
            shared = {f.name for f in fields(config_class)} & {f.name for f in fields(TransformerLensConfig)}
            self.cfg = config_class(**{name: getattr(own, name) for name in shared}, model_name=own.model_name)
            self.cfg.stream_on_sphere = True

        def process_weights_(self, *_: Any, **__: Any) -> None:
            raise AnchorHooksError("The nGPT has no LayerNorm or biases to fold, and centering would change it.")

    return HookedNGPT
