"""Classes as the targets of a ridge probe."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import xarray as xr
from jaxtyping import Int

from anchor_adapters.errors import AnchorHooksError, brief
from anchor_hooks.subspaces.labels import parse_labels

MAX_CLASSES = 256
_UNLABELLED = -1


@dataclass(frozen=True)
class Classes:
    """The classes' names, and the number of each line's."""

    names: np.ndarray
    numbers: Int[np.ndarray, " line"]

    @staticmethod
    def among(targets: object) -> Classes | None:
        """The classes, if `targets` has text for each line, or a boolean, or a 0 or 1."""
        if isinstance(targets, Mapping):
            return None
        values, is_given = parse_labels(targets)
        is_binary = values.dtype.kind in "biu" and np.isin(values[is_given], (0, 1)).all()
        if values.ndim != 1 or not (is_binary or values.dtype.kind == "U"):
            return None
        names, numbers = np.unique(values[is_given], return_inverse=True)
        if not 2 <= len(names) <= MAX_CLASSES:
            raise AnchorHooksError(f"A probe needs 2 to {MAX_CLASSES} classes, and these are {brief(names.tolist())}.")
        by_line = np.full(len(values), _UNLABELLED)
        by_line[is_given] = numbers
        return Classes(names, by_line)

    def as_targets(self, given: object) -> object:
        """What was `given` if it is numbers already, and otherwise a channel for each class."""
        if self.names.dtype.kind != "U":
            return given
        is_of_class = self.numbers[:, None] == np.arange(len(self.names))
        values = np.where(self.numbers[:, None] == _UNLABELLED, np.nan, is_of_class)
        return xr.DataArray(values, {"channel": self.names}, ("line", "channel"))

    def dealt(self, folds: int) -> Int[np.ndarray, " line"]:
        """Each line's fold. Pairs that are listed in the same order in each class share one."""
        place_in_class = (self.numbers[:, None] == np.arange(len(self.names))).cumsum(0)
        return place_in_class[np.arange(len(self.numbers)), self.numbers] % folds

    def accuracy(self, prediction: xr.DataArray) -> xr.DataArray:
        """The share of each class's lines for which its channel is the highest, as a mean over the classes."""
        if "channel" in prediction.dims:
            chosen, is_made = prediction.fillna(0).argmax("channel"), prediction.notnull().all("channel")
        else:
            chosen, is_made = prediction > 0.5, prediction.notnull()
        is_right = (chosen == xr.DataArray(self.numbers, dims="line")).where(is_made)
        by_class = [is_right.isel(line=self.numbers == number).mean("line") for number in range(len(self.names))]
        return xr.concat(by_class, "class").mean("class", skipna=False)
