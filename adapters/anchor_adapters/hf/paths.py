"""Where the parts of a `transformers` model are."""

import copy
import weakref
from contextlib import suppress
from typing import Literal

from torch import nn
lazy from transformer_lens.factories.architecture_adapter_factory import SUPPORTED_ARCHITECTURES
lazy from transformer_lens.model_bridge.generalized_components.base import GeneralizedComponent
lazy from transformer_lens.model_bridge.sources._bridge_builder import build_bridge_config_from_hf
lazy from transformers import PreTrainedModel

from anchor_adapters.errors import AnchorHooksError
from anchor_adapters.points import Tap

Paths = dict[str, str]
"""From TransformerLens's name for a part, such as `blocks.attn.o`, to its path in the model or in one of its blocks."""
_paths: weakref.WeakKeyDictionary[nn.Module, Paths] = weakref.WeakKeyDictionary()

# For each point, the parts that may carry it. The first that a block has is taken.
_TAPS: dict[str, list[tuple[str, Literal["input", "output"]]]] = {
    "z": [("attn.o", "input")],
    "attn_out": [("ln1_post", "output"), ("attn", "output")],
    "resid_mid": [("ln2", "input"), ("mlp", "input")],
    "post": [("mlp.out", "input"), ("mlp.dense_out", "input")],
    "mlp_out": [("ln2_post", "output"), ("mlp", "output"), ("mlp.out", "output")],
}


def paths_of(model: PreTrainedModel) -> Paths:
    """The paths that TransformerLens lists for a model's family. Of another family, only the blocks are found."""
    if model not in _paths:
        paths = _listed_paths(model)
        if not isinstance(module_at(model, paths.get("blocks")), nn.ModuleList):
            paths = {"blocks": _path_of_blocks(model)}
        _paths[model] = paths
    return _paths[model]


def module_at(parent: nn.Module, *paths: str | None) -> nn.Module | None:
    """The submodule at the first of some paths that has one."""
    for path in filter(None, paths):
        with suppress(AttributeError):
            return parent.get_submodule(path)
    return None


def tap_in(block: nn.Module, name: str, paths: Paths) -> Tap | None:
    """Where the point `name` passes in a block, if it has that point."""
    if name == "resid_mid" and "parallel" in paths:
        return None
    for part, side in _TAPS[name]:
        if (module := module_at(block, paths.get(f"blocks.{part}"))) is not None:
            return Tap(module, side, in_place=name == "resid_mid")  # a block keeps that tensor as its residual
    return None


def _listed_paths(model: PreTrainedModel) -> Paths:
    # Only now, as these take seconds to import.
    family = next((cls.__name__ for cls in type(model).__mro__ if cls.__name__ in SUPPORTED_ARCHITECTURES), None)
    if family is None:
        return {}
    try:
        config = build_bridge_config_from_hf(copy.deepcopy(model.config), family, family, model.dtype)
        components = SUPPORTED_ARCHITECTURES[family](config).component_mapping or {}
    except ValueError, NotImplementedError:  # a variant that it doesn't bridge
        return {}
    paths = {key: part.name for key, part in components.items() if part.name}
    if "blocks" in components:
        paths |= _paths_below(components["blocks"], "blocks", "")
        if "hook_resid_mid" not in components["blocks"].hook_aliases:
            paths["parallel"] = ""
    return paths


def _paths_below(component: GeneralizedComponent, key: str, prefix: str) -> Paths:
    paths = {}
    for name, part in component.submodules.items():
        if part.name:  # OPT's MLP has no module of its own
            paths[f"{key}.{name}"] = prefix + part.name
        paths |= _paths_below(part, f"{key}.{name}", f"{prefix}{part.name}." if part.name else prefix)
    return paths


def _path_of_blocks(model: PreTrainedModel) -> str:
    depth = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    lists = [name for name, each in model.named_modules() if isinstance(each, nn.ModuleList) and len(each) == depth]
    outermost = [name for name in lists if not any(name.startswith(f"{other}.") for other in lists)]
    if len(outermost) != 1:
        raise AnchorHooksError(f"Can't find the blocks of {type(model).__name__}. Write an ah.Adapter for it.")
    return outermost[0]
