"""Where the parts of a `transformers` model are. All that we take on trust about architectures is here."""

import copy
import re
import weakref
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Literal

from torch import Tensor, nn

from anchor_adapters.base import Writer
from anchor_adapters.errors import AnchorHooksError
from anchor_adapters.points import Tap

if TYPE_CHECKING:
    from transformer_lens.model_bridge.generalized_components.base import GeneralizedComponent
    from transformers import PreTrainedModel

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
# TransformerLens doesn't map the inside of experts. These are the names that transformers gives their last layer.
_EXPERT_OUTPUT = re.compile(r"(^|\.)(down_proj|w2|output_linear)(_bias|(\._original_component)?\.(weight|bias))?$")


def paths_of(model: "PreTrainedModel") -> Paths:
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


def block_writers(block: nn.Module, width: int, paths: Paths | None = None) -> Iterator[Writer]:
    """The weights with which a block writes the stream. A bridge's needs no `paths`, as its parts have our names."""

    def part(name: str) -> nn.Module | None:
        return module_at(block, name if paths is None else paths.get(f"blocks.{name}"))

    if part("ln1_post") is not None or part("ln2_post") is not None:
        raise normalizes_outputs()
    yield from layer_writers(part("attn.o"))
    if part("mlp.out") is not None:
        yield from layer_writers(part("mlp.out"))
    else:
        yield from expert_writers(module_at(block, "_original_component") or block, width)


def layer_writers(layer: nn.Module | None) -> Iterator[Writer]:
    """The weight and the bias of an embedding or a linear layer."""
    while hasattr(layer, "base_layer") or hasattr(layer, "_original_component"):  # PEFT's and a bridge's wrappers
        layer = getattr(layer, "base_layer", None) or layer._original_component  # type: ignore[union-attr, assignment]
    weight, bias = getattr(layer, "weight", None), getattr(layer, "bias", None)
    if not isinstance(weight, Tensor):
        raise unknown_writers()
    yield unquantized(weight, 0 if isinstance(layer, nn.Linear) else -1)
    if bias is not None:
        yield Writer(bias, 0)


def expert_writers(parent: nn.Module, width: int) -> Iterator[Writer]:
    """The last layer of each expert in a module, shared experts included."""
    found = {name: weight for name, weight in parent.named_parameters() if _EXPERT_OUTPUT.search(_without_peft(name))}
    if not found:
        raise unknown_writers()
    for name, weight in found.items():
        owner = parent.get_submodule(name.rpartition(".")[0])
        # Experts are stacked on the first axis. Where a matrix is square, only its owner knows which way it lies.
        is_last = name.endswith("bias") or getattr(owner, "is_transposed", False) or weight.shape[-2] != width
        yield unquantized(weight, -1 if is_last else -2)


def unquantized(weight: Tensor, axis: int) -> Writer:
    """A writer, unless its weight can't hold the result of a projection."""
    if not weight.is_floating_point() or weight.element_size() < 2:
        raise AnchorHooksError("This model's weights are quantized. Load it in float16 or wider to ablate it.")
    return Writer(weight, axis)


def normalizes_outputs() -> AnchorHooksError:
    """The error for a block whose weights don't decide what it writes."""
    return AnchorHooksError(
        "This architecture normalizes each sublayer's output and scales it coordinate by coordinate, "
        "which puts back what its weights leave out. Use ah.Project instead."
    )


def unknown_writers() -> AnchorHooksError:
    """The error for a block that we can't take apart."""
    return AnchorHooksError(
        "Can't find every weight that writes this model's stream. Each block must be attention and an MLP or a "
        "mixture of experts, not a recurrent layer. Use ah.Project instead."
    )


def _without_peft(name: str) -> str:
    return name.replace(".base_layer", "")


def _listed_paths(model: "PreTrainedModel") -> Paths:
    # Only now, as these take seconds to import.
    from transformer_lens.factories.architecture_adapter_factory import SUPPORTED_ARCHITECTURES
    from transformer_lens.model_bridge.sources._bridge_builder import build_bridge_config_from_hf

    family = next((cls.__name__ for cls in type(model).__mro__ if cls.__name__ in SUPPORTED_ARCHITECTURES), None)
    if family is None:
        return {}
    try:
        config = build_bridge_config_from_hf(copy.deepcopy(model.config), family, family, model.dtype)
        components = SUPPORTED_ARCHITECTURES[family](config).component_mapping or {}
    except (ValueError, NotImplementedError):  # a variant that it doesn't bridge
        return {}
    paths = {key: part.name for key, part in components.items() if part.name}
    if "blocks" in components:
        paths |= _paths_below(components["blocks"], "blocks", "")
        if "hook_resid_mid" not in components["blocks"].hook_aliases:
            paths["parallel"] = ""
    return paths


def _paths_below(component: "GeneralizedComponent", key: str, prefix: str) -> Paths:
    paths = {}
    for name, part in component.submodules.items():
        if part.name:  # OPT's MLP has no module of its own
            paths[f"{key}.{name}"] = prefix + part.name
        paths |= _paths_below(part, f"{key}.{name}", f"{prefix}{part.name}." if part.name else prefix)
    return paths


def _path_of_blocks(model: "PreTrainedModel") -> str:
    depth = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    lists = [name for name, each in model.named_modules() if isinstance(each, nn.ModuleList) and len(each) == depth]
    outermost = [name for name in lists if not any(name.startswith(f"{other}.") for other in lists)]
    if len(outermost) != 1:
        raise AnchorHooksError(f"Can't find the blocks of {type(model).__name__}. Write an ah.Adapter for it.")
    return outermost[0]
