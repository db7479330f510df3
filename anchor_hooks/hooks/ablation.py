"""Removing a subspace from a model's weights, for good."""

from collections.abc import Callable

import torch
from torch import Tensor

from anchor_adapters.errors import AnchorHooksError, brief
from anchor_adapters.export import logits_agree, sample_tokens
from anchor_adapters.runners import has_hooks
from anchor_adapters.stream import Model, Stream
from anchor_adapters.surgery import rewritten, writer_hook_names
from anchor_hooks.hooks.recording import record
from anchor_hooks.subspaces.geometry import widened
from anchor_hooks.subspaces.subspace import Subspace


def ablate(model: Model, subspace: Subspace) -> Model:
    """A new model whose stream never carries the subspace.

    On the nGPT it goes from both sides of every matrix, and the weight constraint follows. On a language model it
    goes from all that writes the stream, and the result is checked against `ablation_hooks` before it is returned.
    """
    stream, remove = Stream(model), _remover(model, subspace)
    if stream.on_sphere:
        # A vector that lay wholly inside the subspace leaves only rounding, which the constraint must not scale up.
        twin = rewritten(model, lambda vectors: (left := remove(vectors)) * (left.norm(dim=-1, keepdim=True) > 1e-6))
        twin.cfg.model_name = f"{model.cfg.model_name} (ablated)"
        twin.provenance["ablated"] = [*twin.provenance.get("ablated", []), repr(subspace)]
        return twin
    if has_hooks(stream):
        raise AnchorHooksError("Ablate a model without hooks on it, so that the result can be checked.")
    with stream.evaluating():
        twin = rewritten(model, remove)
        logits = _check_stream_lacks(subspace, twin)
        with torch.no_grad():
            expected = model.run_with_hooks(sample_tokens(model), fwd_hooks=_hooks(model, remove))
    if not logits_agree(logits, expected, model.W_E.dtype):
        raise AnchorHooksError("The ablated weights don't give the same logits as their hook form. Use ah.Project.")
    return twin


def ablation_hooks(model: Model, subspace: Subspace) -> list[tuple[str, Callable[..., Tensor]]]:
    """What `ablate` does to a language model, as hooks: the subspace goes from every output added to the stream.

    `Project` at every slice differs, as it leaves each MLP to read what the attention just before it wrote.
    """
    stream = Stream(model)
    if stream.on_sphere:
        raise AnchorHooksError("Ablating the nGPT renormalizes its weights, which no hook reproduces. Use ah.Project.")
    hooks = _hooks(model, _remover(model, subspace))
    if not has_hooks(stream):  # which could write anything
        with stream.evaluating(), model.hooks(fwd_hooks=hooks):
            _check_stream_lacks(subspace, model)
    return hooks


def _hooks(model: Model, remove: Callable[[Tensor], Tensor]) -> list[tuple[str, Callable[..., Tensor]]]:
    return [(name, lambda output, hook: remove(output)) for name in writer_hook_names(model)]


def _remover(model: Model, subspace: Subspace) -> Callable[[Tensor], Tensor]:
    if not isinstance(subspace, Subspace) or not subspace.is_orthogonal:
        raise AnchorHooksError(
            f"Weights can lose one orthogonal Subspace, the same at every slice, and {brief(subspace)} is not one. "
            "Use ah.Project for LEACE, a mean, or a subspace for each slice."
        )
    subspace.check_against(Stream(model), reads_cosine=False)
    return lambda vectors: subspace.add(widened(vectors), -subspace.coefficients(vectors)).to(vectors.dtype)


@torch.no_grad()
def _check_stream_lacks(subspace: Subspace, model: Model) -> Tensor:
    """Raise if any slice carries the subspace on a sample. Returns the sample's logits."""
    with record(model) as recording:
        logits = model(sample_tokens(model))
    carried = max(float(subspace.alignment(recording.states(index)).abs().max()) for index in recording.stream.slices)
    if not carried <= max(1e-4, 2 * torch.finfo(model.W_E.dtype).eps):
        raise AnchorHooksError(
            "With the subspace gone from its embeddings, attention and MLPs, this model's stream still has an "
            f"alignment of {carried:.2g}. Something else rescales the stream or writes to it. Use ah.Project instead."
        )
    return logits
