"""Removing a subspace from a model's weights, for good."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn

from anchor_adapters.adapting import adapt
from anchor_adapters.base import Adapter, Model
from anchor_adapters.errors import AnchorHooksError, brief
from anchor_adapters.frame import Frame
from anchor_adapters.geometry import widened
from anchor_adapters.hf.named_hooks import NamedHook
from anchor_adapters.packing import EditStates
from anchor_adapters.points import EMBEDDINGS, Point
from anchor_adapters.running import Collector, run_whole
from anchor_adapters.scope import Editor
from anchor_adapters.survey import agree, check_holds_only_weights, rounding, sample_frame
from anchor_hooks.edits.placement import Placed
from anchor_hooks.subspaces.subspace import Subspace

_originals: weakref.WeakKeyDictionary[nn.Module, weakref.ref[nn.Module]] = weakref.WeakKeyDictionary()


def ablate[AnyModel: Model](model: AnyModel, subspace: Subspace) -> AnyModel:
    """A new model whose stream never carries the subspace. The model given is left as it is.

    On the nGPT the subspace goes from both sides of every matrix, and the weight constraint follows. On a language
    model it goes from all that writes the stream, each expert included. The head is untied and unchanged, and a LoRA
    is merged first. The result is checked on a sample, against the same removal by hooks.

    Args:
        model: Any model without hooks on it.
        subspace: One orthogonal subspace, for every slice.

    Returns:
        A model of the same kind: an adapter for an adapter, and for a PEFT model a plain `transformers` one.
    """
    adapter = adapt(model)
    remove = _remover(adapter, subspace)
    if adapter.on_sphere:
        twin = adapter.rewritten(remove, repr(subspace))
    else:
        check_holds_only_weights(adapter, "Ablate")
        hook_form = _Removal.of(adapter, remove)
        twin = adapter.rewritten(remove, repr(subspace))
        with torch.no_grad():
            expected = run_whole(adapter, sample_frame(adapter), [hook_form])
        if not agree(_check_stream_lacks(subspace, twin), expected, adapter.W_E.dtype):
            raise AnchorHooksError("The ablated weights don't give the same logits as their hook form. Use ah.Project.")
    _originals[twin.core] = weakref.ref(adapter.core)
    return cast(AnyModel, twin if isinstance(model, Adapter) else twin.model)


def ablation_hooks(model: Model, subspace: Subspace) -> list[NamedHook]:
    """What `ablate` does to a language model, as hooks: the subspace goes from every output added to the stream.

    `Project` at every slice differs, as it leaves each MLP to read what the attention just before it wrote.

    Args:
        model: A language model. Pass the hooks to its `hooks`, or to that of `ah.adapt(model)`.
        subspace: One orthogonal subspace.
    """
    adapter = adapt(model)
    if adapter.on_sphere:
        raise AnchorHooksError("Ablating the nGPT renormalizes its weights, which no hook reproduces. Use ah.Project.")
    removal = _Removal.of(adapter, _remover(adapter, subspace))
    if not adapter.has_others_hooks():  # which could write anything
        _check_stream_lacks(subspace, adapter, removal)
    return [(str(adapter.hook_name(point)), lambda output, hook: removal.remove(output)) for point in removal.points]


def is_ablation_of(twin: Adapter, original: Adapter) -> bool:
    """Whether `ablate` made the one model of the other."""
    return twin.core in _originals and _originals[twin.core]() is original.core


@dataclass
class _Removal(Editor):
    """Takes a subspace out of every output that is added to the stream."""

    points: list[Point]
    remove: Callable[[Tensor], Tensor]

    @staticmethod
    def of(adapter: Adapter, remove: Callable[[Tensor], Tensor]) -> _Removal:
        if adapter.W_E.shape[1] != adapter.width:
            raise AnchorHooksError("This model's embedding is projected before it enters the stream. Use ah.Project.")
        layers = range(len(adapter.blocks))
        outputs = [Point(name, 0) for name in EMBEDDINGS]
        outputs += [Point(name, layer) for layer in layers for name in ("attn_out", "mlp_out")]
        return _Removal([point for point in outputs if adapter.tap(point) is not None], remove)

    def for_pass(self, frame: Frame) -> EditStates:
        return lambda point, states: self.remove(states)


def _remover(adapter: Adapter, subspace: Subspace) -> Callable[[Tensor], Tensor]:
    if not isinstance(subspace, Subspace) or not subspace.is_orthogonal:
        raise AnchorHooksError(
            f"Weights can lose one orthogonal Subspace, the same at every slice, and {brief(subspace)} is not one. "
            "Use ah.Project for LEACE, a mean, or a subspace for each slice."
        )
    Placed(slices=0).subspaces(subspace, adapter, reads_cosine=False)
    return lambda vectors: subspace.add(widened(vectors), -subspace.coefficients(vectors)).to(vectors.dtype)


@torch.no_grad()
def _check_stream_lacks(subspace: Subspace, adapter: Adapter, *editors: Editor) -> Tensor:
    """Raise if any slice carries the subspace on a sample. Returns the sample's logits."""
    seen = Collector(adapter.stream)
    logits = run_whole(adapter, sample_frame(adapter), editors, seen)
    carried = float(
        torch.stack([subspace.alignment(seen.leaving[at]).abs().max().cpu() for at in adapter.stream]).max()
    )
    if not carried <= max(1e-4, 2 * rounding(adapter.W_E.dtype, adapter.W_E.device)):
        raise AnchorHooksError(
            "With the subspace gone from its embeddings, attention and MLPs, this model's stream still has an "
            f"alignment of {carried:.2g}. Something else rescales the stream or writes to it. Use ah.Project instead."
        )
    return logits
