"""Fitting a subspace at every slice of a model, or at a point in every layer, in one pass over labelled text."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from anchor_adapters.adapting import adapt
from anchor_adapters.base import Adapter, Model
from anchor_adapters.errors import AnchorHooksError, brief
from anchor_adapters.frame import Frame, Mask
from anchor_adapters.inputs import Array, Lines, as_python, is_row
from anchor_adapters.positions import Positions, Selection
from anchor_hooks.analysis.batching import Batch, Job, in_batches
from anchor_hooks.edits.placement import Indices, Key, Placed
from anchor_hooks.subspaces.fitter import Fitter
from anchor_hooks.subspaces.labels import Labels, parse_labels
from anchor_hooks.subspaces.origin import Origin
from anchor_hooks.subspaces.subspace import Subspace


class StreamFit(dict[Key, Fitter]):
    """A `Fitter` for each slice, layer or (layer, head). Each fit gives a dict of subspaces, which any edit takes.

    Add two to merge them.
    """

    def diff_in_means(self) -> dict[Key, Subspace]:
        """`Fitter.diff_in_means` of each."""
        return {key: fitter.diff_in_means() for key, fitter in self.items()}

    def ridge(self, penalty: float = 1e-2) -> dict[Key, Subspace]:
        """`Fitter.ridge` of each.

        Args:
            penalty: The weight on the probe's summed squares.
        """
        return {key: fitter.ridge(penalty) for key, fitter in self.items()}

    def inlp(self, rounds: int = 8, penalty: float = 1e-2) -> dict[Key, Subspace]:
        """`Fitter.inlp` of each.

        Args:
            rounds: How many probes to fit.
            penalty: The weight on each probe's summed squares.
        """
        return {key: fitter.inlp(rounds, penalty) for key, fitter in self.items()}

    def pca(self, rank: int = 1) -> dict[Key, Subspace]:
        """`Fitter.pca` of each.

        Args:
            rank: How many components to take.
        """
        return {key: fitter.pca(rank) for key, fitter in self.items()}

    def leace(self, shrinkage: float | None = None, *, jitter: float | None = None) -> dict[Key, Subspace]:
        """`Fitter.leace` of each.

        Args:
            shrinkage: How far to mix the covariance toward a multiple of the identity.
            jitter: What to add to its diagonal.
        """
        return {key: fitter.leace(shrinkage, jitter=jitter) for key, fitter in self.items()}

    def __add__(self, other: StreamFit) -> StreamFit:
        if self.keys() != other.keys():
            raise AnchorHooksError(f"Can't merge fits of different slices, {list(self)} and {list(other)}.")
        return StreamFit({key: fitter + other[key] for key, fitter in self.items()})


def fit(
    model: Model,
    tokens: Lines,
    labels: Array | None = None,
    *,
    token_labels: Array | None = None,
    slices: Indices | None = None,
    positions: Selection | None = None,
    point: str | None = None,
    layers: Indices | None = None,
    heads: Indices | None = None,
    include_bos: bool = False,
    attention_mask: Array | None = None,
    batch_size: int | None = None,
) -> StreamFit:
    """Gather the moments of labelled states, from which `.diff_in_means()`, `.leace()` and the other fits follow.

    Booleans, integers and strings are classes, and floats are quantities. An array may have one more axis, for several
    quantities. What is labelled -100, NaN or None is left out, and so are pads.

    Above a width of 800, the second moments wait in temporary files: up to 134 MB a slice at width 4,096.

    Args:
        model: Any model.
        tokens: Text, chats, ids or a tokenizer's output.
        labels: A label for each line.
        token_labels: Or a label for each token: shaped like the tokens, or as a list for each line.
        slices: The slices to fit. By default, all.
        positions: The tokens to fit on. By default, all.
        point: A point inside the blocks, to fit there in place of the stream.
        layers: With a point, the layers.
        heads: At `"z"`, the heads. Each gets its own fit.
        include_bos: Whether a language model's first token counts. Its state is huge, BOS or not, and swamps a fit.
        attention_mask: Which of the ids are real.
        batch_size: How many lines to run at a time.
    """
    adapter = adapt(model)
    frame = adapter.frame(tokens, attention_mask)
    points = Placed(slices=slices, point=point, layers=layers, heads=heads).points(adapter)
    per_token = labels_per_token(labels, token_labels, frame)
    is_labelled = torch.from_numpy(per_token.given_over(2)).to(frame.real.device)
    selected = tokens_to_fit(adapter, frame, positions, is_labelled, include_bos)
    origin = Origin.of(adapter)
    fitters = StreamFit({each.key: Fitter(origin, each.name) for each in points})

    def work(batch: Batch) -> tuple[list[Tensor], np.ndarray]:
        chosen = selected[batch.frame.lines].cpu()  # from where it can index any device
        if not chosen.any():
            return [], np.empty(0)
        trace = batch.clean()
        states = [trace.per_token(trace.stored(each))[chosen[:, batch.frame.window]] for each in points]
        return states, per_token.values[batch.frame.lines][chosen.numpy()]

    def take(result: tuple[list[Tensor], np.ndarray]) -> None:
        for fitter, states in zip(fitters.values(), result[0], strict=False):
            fitter.update(states, result[1])

    last_read = int(selected.any(0).nonzero()[-1])
    job = Job.of(adapter, frame, {each.whole for each in points}, range(last_read + 1))
    in_batches(job, frame, work, take, batch_size)
    return fitters


def fit_contrast(
    model: Model,
    positive: Lines,
    negative: Lines,
    *,
    positions: Selection = -1,
    attention_masks: Sequence[Array | None] = (None, None),
    **options: Any,
) -> StreamFit:
    """`fit` on two sets of lines. Directions point toward `positive`.

        refusal = ah.fit_contrast(model, refused_chats, answered_chats, positions="assistant").diff_in_means()

    Args:
        model: Any model.
        positive: Text, chats, ids or a tokenizer's output.
        negative: The same, for the other side.
        positions: The tokens to fit on. By default, each line's last.
        attention_masks: The mask of each side's ids.
        **options: As for `fit`, such as `slices` or `point`.
    """
    if "attention_mask" in options or len(attention_masks) != 2:
        raise AnchorHooksError("Each side has its own mask. Pass attention_masks=(positive's, negative's).")
    adapter = adapt(model)
    frames = [adapter.frame(lines, mask) for lines, mask in zip((positive, negative), attention_masks, strict=True)]
    toward, away = (
        fit(adapter, frame, np.full(len(frame.real), label), positions=positions, **options)
        for frame, label in zip(frames, (True, False), strict=True)
    )
    return toward + away


def tokens_to_fit(
    adapter: Adapter, frame: Frame, positions: Selection | None, labelled: Mask, include_bos: bool = False
) -> Mask:
    """The `labelled` tokens at `positions`, without a language model's first. None at all is an error."""
    chosen = Positions.of(slice(None) if positions is None else positions)
    chosen.check_readable(frame)
    asked = chosen.select(frame) & labelled
    selected = asked if include_bos or not adapter.first_token_is_outlier else asked & (frame.position > 0)
    is_lost = asked.any(1) & ~selected.any(1)
    if is_lost.any() and (positions is not None or not selected.any()):
        raise AnchorHooksError(
            f"In line {int(is_lost.int().argmax())} only the first token is selected. A language model's first state "
            "would swamp the fit, BOS or not. Put a word before it, or pass include_bos=True."
        )
    if not selected.any():
        raise AnchorHooksError("No labelled token is selected for the fit. Labels of -100, NaN or None are left out.")
    return selected


def labels_per_token(labels: object, token_labels: object, frame: Frame) -> Labels:
    """Labels by line and column, from those of the lines or those of the tokens."""
    if (labels is None) == (token_labels is None):
        raise AnchorHooksError("Give either labels, one for each line, or token_labels, one for each token.")
    shape = tuple(frame.real.shape)
    by_line = None if token_labels is None or hasattr(token_labels, "columns") else as_python(token_labels)
    if isinstance(by_line, list | tuple) and all(map(is_row, by_line)) and {*map(len, by_line)} != {shape[1]}:
        return _spread_over_real_tokens(by_line, frame)
    parsed, leading = (parse_labels(token_labels), shape) if labels is None else (parse_labels(labels), shape[:1])
    values = parsed.values
    if values.shape[: len(leading)] != leading or values.ndim > len(leading) + 1:
        raise AnchorHooksError(f"The labels have shape {list(values.shape)}, but should start with {list(leading)}.")
    if labels is None:
        return parsed
    if values.shape == shape and values.dtype.kind != "f":
        raise AnchorHooksError("labels is shaped like the tokens. Pass it as token_labels, or as floats for columns.")
    return Labels(*(np.broadcast_to(part[:, None], shape + part.shape[1:]) for part in parsed))


def _spread_over_real_tokens(by_line: Sequence[Sequence[object]], frame: Frame) -> Labels:
    counts, lengths = list(map(len, by_line)), frame.lengths.tolist()
    if counts != lengths:
        raise AnchorHooksError(
            f"token_labels has lines of {brief(counts)} labels, and the input lines of {brief(lengths)} tokens. "
            "A BOS token needs a label too."
        )
    joined = parse_labels([label for line in by_line for label in (line.tolist() if hasattr(line, "tolist") else line)])
    spread = Labels(*(np.zeros((*frame.real.shape, *part.shape[1:]), part.dtype) for part in joined))
    for whole, part in zip(spread, joined, strict=True):
        whole[frame.real.cpu().numpy()] = part
    return spread
