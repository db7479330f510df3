"""Labels, from whatever form the user has them in."""

from typing import NamedTuple

import numpy as np
from torch import Tensor
lazy import pandas as pd

from anchor_adapters.errors import AnchorHooksError, brief

IGNORED = -100
"""The label that PyTorch's losses leave out."""


class Labels(NamedTuple):
    """Some labels, and which of them are given. Those that were -100, NaN or None hold an arbitrary value."""

    values: np.ndarray
    is_given: np.ndarray

    def given_over(self, axes: int) -> np.ndarray:
        """Whether each item has all its labels, where the first `axes` count the items."""
        return np.asarray(self.is_given.reshape(*self.is_given.shape[:axes], -1).all(-1))


def parse_labels(labels: object) -> Labels:
    """Labels from a tensor on any device, an array, a Series, or nested lists of those."""
    array = _as_array(labels)
    if array.dtype.kind in "fi":
        return Labels(array, (array != IGNORED) & ~np.isnan(array))
    if array.dtype != object:
        return Labels(array, np.ones(array.shape, bool))
    is_given = ~np.asarray(pd.isna(array))
    is_given[is_given] = array[is_given] != IGNORED
    # Without the gaps, they show their kind: classes stay classes.
    given = _as_array(array[is_given].tolist(), keeps_objects=False)
    if given.shape != (is_given.sum(),):
        raise AnchorHooksError(f"The labels must be a rectangular array, not {brief(labels)}.")
    values = np.zeros(array.shape, given.dtype)
    values[is_given] = given
    return Labels(values, is_given)


def _as_array(labels: object, keeps_objects: bool = True) -> np.ndarray:
    if isinstance(labels, Tensor):
        return (labels.detach().cpu().double() if labels.is_floating_point() else labels.cpu()).numpy()
    if isinstance(labels, list | tuple) and any(isinstance(item, Tensor | list | tuple) for item in labels):
        labels = [_as_array(item) for item in labels]
    try:
        array = np.asarray(labels)
    except ValueError as error:
        raise AnchorHooksError(f"The labels must be a rectangular array, not {brief(labels)}.") from error
    is_text_in_list = array.dtype.kind == "U" and isinstance(labels, list | tuple)
    if keeps_objects and is_text_in_list:  # NumPy would turn a NaN or -100 among strings into one more string
        return np.array(labels, dtype=object)
    return np.array(array.tolist()) if array.dtype == object and array.size and _holds_rows(array) else array


def _holds_rows(array: np.ndarray) -> bool:
    """Whether an array of objects, as from a Series, has a row of the same length in each cell."""
    return all(np.ndim(cell) == 1 for cell in array.flat) and len({len(cell) for cell in array.flat}) == 1
