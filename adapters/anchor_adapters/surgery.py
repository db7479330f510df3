"""Changing the weights that write a model's stream, in a copy of it."""

import copy
from collections.abc import Callable, Iterator
from types import FunctionType

import torch
from torch import Tensor, nn

from anchor_adapters.errors import AnchorHooksError
from anchor_adapters.ngpt.architecture import stream_axis
from anchor_adapters.stream import Model, Stream, is_bridge


@torch.no_grad()
def rewritten(model: Model, rewrite: Callable[[Tensor], Tensor]) -> Model:
    """A copy in which `rewrite` has mapped every vector `[..., d_model]` that is written to the stream.

    On the nGPT that includes the matrices that read the stream, and the weight constraint follows.
    """
    if Stream(model).on_sphere:
        twin = model.clone()
        weights = [(matrix, stream_axis(name)) for name, matrix in twin.matrices().items()]
    else:
        list(_writers(model))  # refuse before paying for a copy
        twin = _untied_copy(model)
        weights = list(_writers(twin))
    for weight, axis in weights:
        weight.copy_(rewrite(weight.movedim(axis, -1)).movedim(-1, axis))
    if Stream(model).on_sphere:
        twin.constrain_weights()
    return twin


def writer_hook_names(model: Model) -> list[str]:
    """The hook points whose outputs add up to an additive stream."""
    _check_embedding(model)
    names = ["hook_embed", "hook_pos_embed"] if hasattr(model, "pos_embed") else ["hook_embed"]
    kinds = ("attn",) if model.cfg.attn_only else ("attn", "mlp")
    names += [f"blocks.{layer}.hook_{kind}_out" for layer in range(model.cfg.n_layers) for kind in kinds]
    points = model.hook_dict
    if missing := [name for name in names if name not in points]:
        raise AnchorHooksError(f"This model has no {missing[0]}, so what writes its stream is unknown.")
    return [points[name].name for name in names]


def _writers(model: Model) -> Iterator[tuple[Tensor, int]]:
    """Each weight that writes the stream, with its axis that faces the stream."""
    _check_embedding(model)
    layers = [(model.embed, "E"), *([(model.pos_embed, "pos")] if hasattr(model, "pos_embed") else [])]
    try:
        for block in model.blocks:
            if any(getattr(block, name, None) is not None for name in ("ln1_post", "ln2_post")):
                raise AnchorHooksError(
                    "This architecture normalizes each sublayer's output and scales it coordinate by coordinate, "
                    "which puts back what its weights leave out. Use ah.Project instead."
                )
            layers.append((block.attn.o if is_bridge(model) else block.attn, "O"))
            if not model.cfg.attn_only:
                layers.append((block.mlp.out if is_bridge(model) else block.mlp, "out"))
            if getattr(block._modules.get("mlp"), "_processed_W_out", None) is not None:
                yield block.mlp._processed_W_out, 0  # TransformerLens 3's compatibility mode runs from this copy
        for layer, suffix in layers:
            if is_bridge(model):
                layer = layer.original_component
                weight, bias = layer.weight, getattr(layer, "bias", None)
            else:
                weight, bias = getattr(layer, f"W_{suffix}"), getattr(layer, f"b_{suffix}", None)
            if not weight.is_floating_point() or weight.element_size() < 2:
                raise AnchorHooksError("This model's weights are quantized. Load it in float16 or wider to ablate it.")
            yield weight, 0 if isinstance(layer, nn.Linear) else -1
            if bias is not None:
                yield bias, 0
    except AttributeError as error:
        raise AnchorHooksError(
            "Can't find every weight that writes this model's stream. Each block must be one attention and one MLP, "
            f"not a mixture of experts or a recurrent layer ({error}). Use ah.Project instead."
        ) from error


def _check_embedding(model: Model) -> None:
    if model.W_E.shape[1] != model.cfg.d_model:
        raise AnchorHooksError("This model's embedding is projected before it enters the stream. Use ah.Project.")


def _untied_copy(model: Model) -> Model:
    # TransformerLens 3 keeps views of weights as attributes, which deepcopy refuses while they are part of a graph.
    modules = Stream(model).modules()
    attributes = [value for module in modules for value in vars(module).values() if isinstance(value, Tensor)]
    twin = copy.deepcopy(model, {id(view): view.detach().clone() for view in attributes if not view.is_leaf})
    if is_bridge(twin):
        for layer in twin.original_model.modules():
            if isinstance(layer, nn.Linear) and isinstance(vars(layer).get("forward"), FunctionType):
                del layer.forward  # Falcon's bridge patches in a closure, which would still read the original's weights
        head = twin.unembed.original_component
        head.weight = nn.Parameter(head.weight.clone(), head.weight.requires_grad)
        twin.original_model.config.tie_word_embeddings = False
    return twin
