"""Fitting a subspace at every slice of a model, in one pass over labelled text."""

from typing import Any

import numpy as np
import torch

from anchor_adapters.errors import AnchorHooksError, brief
from anchor_adapters.frame import Frame
from anchor_adapters.stream import Model, Stream
from anchor_hooks.analysis.batching import Batch, in_batches
from anchor_hooks.hooks.placement import parse_slices, resolve_slices
from anchor_hooks.hooks.positions import Positions
from anchor_hooks.subspaces.fitter import Fitter, label_array
from anchor_hooks.subspaces.origin import Origin
from anchor_hooks.subspaces.subspace import Subspace

_IGNORED = -100


class StreamFit(dict[int, Fitter]):
    """A Fitter for each slice. Each fit gives a dict of subspaces, which any edit takes. Add two to merge them."""

    def diff_in_means(self) -> dict[int, Subspace]:
        return {index: fitter.diff_in_means() for index, fitter in self.items()}

    def ridge(self, penalty: float = 1e-2) -> dict[int, Subspace]:
        return {index: fitter.ridge(penalty) for index, fitter in self.items()}

    def leace(self, shrinkage: float | None = None) -> dict[int, Subspace]:
        return {index: fitter.leace(shrinkage) for index, fitter in self.items()}

    def __add__(self, other: "StreamFit") -> "StreamFit":
        if self.keys() != other.keys():
            raise AnchorHooksError(f"Can't merge fits of different slices, {list(self)} and {list(other)}.")
        return StreamFit({index: fitter + other[index] for index, fitter in self.items()})


@torch.no_grad()
def fit(
    model: Model,
    tokens: Any,
    labels: Any = None,
    *,
    token_labels: Any = None,
    slices: Any = None,
    positions: Any = None,
    include_bos: bool = False,
    attention_mask: Any = None,
    batch_size: int | None = None,
) -> StreamFit:
    """Gather the moments of the selected states. Pads never count, and a leading BOS token only if asked.

    Give either `labels`, one for each line, or `token_labels`, shaped like the tokens or as a list for each line.
    An array may have one more axis, for several quantities. `Fitter` says which labels are classes. The class -100 is
    left out, as in PyTorch's losses.
    """
    stream = Stream(model)
    frame = stream.tokenize(tokens, attention_mask)
    per_token = _per_token(labels, token_labels, frame)
    selected = _selected(stream, frame, positions, include_bos, per_token)
    origin, indices = Origin.of(model), resolve_slices(parse_slices(slices), stream)
    fitters = StreamFit({index: Fitter(origin) for index in indices})

    def work(batch: Batch) -> tuple[list[torch.Tensor], np.ndarray]:
        chosen = selected[batch.frame.lines]
        states = [batch.clean().states(index)[chosen[:, : batch.columns]] for index in indices]
        return states, per_token[batch.frame.lines][chosen.cpu().numpy()]

    for states, z in in_batches(work, stream, frame, batch_size, range(int(selected.any(0).nonzero()[-1]) + 1)):
        for fitter, x in zip(fitters.values(), states, strict=True):
            if len(x):
                fitter.update(x, z)
    return fitters


def fit_contrast(
    model: Model,
    positive: Any,
    negative: Any,
    *,
    positions: Any = -1,
    attention_masks: Any = (None, None),
    **options: Any,
) -> StreamFit:
    """`fit` on two sets of prompts, by default at their last tokens. Directions point toward `positive`."""
    if "attention_mask" in options or len(attention_masks) != 2:
        raise AnchorHooksError("Each side has its own mask. Pass attention_masks=(positive's, negative's).")
    fits = []
    for prompts, mask, label in zip((positive, negative), attention_masks, (True, False), strict=True):
        frame = Stream(model).tokenize(prompts, mask)
        labels = np.full(len(frame.real), label)
        fits.append(fit(model, frame.tokens, labels, positions=positions, attention_mask=frame.real, **options))
    return fits[0] + fits[1]


def _selected(stream: Stream, frame: Frame, positions: Any, include_bos: bool, labels: np.ndarray) -> torch.Tensor:
    chosen = Positions.of(slice(None) if positions is None else positions)
    chosen.check(stream, frame)
    selected = chosen.mask(stream, frame)
    if not include_bos and (bos := stream.special_token("bos")) is not None:
        selected = selected & ~((frame.position == 0) & (frame.tokens == bos))
    if labels.dtype.kind == "i" and labels.ndim == 2:
        selected = selected & torch.from_numpy(labels != _IGNORED).to(selected.device)
    if not selected.any():
        raise AnchorHooksError("No token is selected for the fit. A leading BOS token needs include_bos=True.")
    return selected


def _per_token(labels: Any, token_labels: Any, frame: Frame) -> np.ndarray:
    if (labels is None) == (token_labels is None):
        raise AnchorHooksError("Give either labels, one for each line, or token_labels, one for each token.")
    shape = tuple(frame.real.shape)
    is_by_line = isinstance(token_labels, list | tuple) and all(np.ndim(line) == 1 for line in token_labels)
    if is_by_line and any(len(line) != shape[1] for line in token_labels):
        return _spread_over_real_tokens(token_labels, frame)
    array, leading = (label_array(token_labels), shape) if labels is None else (label_array(labels), shape[:1])
    if array.shape[: len(leading)] != leading or array.ndim > len(leading) + 1:
        raise AnchorHooksError(f"The labels have shape {list(array.shape)}, but should start with {list(leading)}.")
    if labels is not None and array.shape == shape and array.dtype.kind != "f":
        raise AnchorHooksError("labels is shaped like the tokens. Pass it as token_labels, or as floats for columns.")
    return array if labels is None else np.broadcast_to(array[:, None], shape + array.shape[1:])


def _spread_over_real_tokens(by_line: Any, frame: Frame) -> np.ndarray:
    counts, lengths = list(map(len, by_line)), frame.lengths.tolist()
    if counts != lengths:
        raise AnchorHooksError(
            f"token_labels has lines of {brief(counts)} labels, and the input lines of {brief(lengths)} tokens. "
            "A BOS token needs a label too."
        )
    labels = np.concatenate([label_array(line) for line in by_line])
    array = np.zeros(frame.real.shape, labels.dtype)
    array[frame.real.cpu().numpy()] = labels
    return array
