"""The second moments of wide states, held without filling the memory."""

import io
import tempfile
from dataclasses import dataclass
from typing import IO, Self

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

_WIDEST_IN_MEMORY = 800  # 5 MB for each slice


@dataclass(frozen=True)
class _Shelved:
    """An array in a file that goes with its last user: a temporary one on disk, if the array is wide."""

    file: IO[bytes]
    offset: int
    length: int

    @classmethod
    def put(cls, array: Tensor, file: IO[bytes] | None = None) -> Self:
        if file is None:
            file = io.BytesIO() if array.shape[1] <= _WIDEST_IN_MEMORY else tempfile.TemporaryFile()  # noqa: SIM115
        offset = file.seek(0, io.SEEK_END)
        np.save(file, array.numpy())
        return cls(file, offset, len(array))

    def get(self) -> Tensor:
        self.file.seek(self.offset)
        return torch.from_numpy(np.load(self.file))


@dataclass(frozen=True)
class Scatter:
    """A sum of outer products `rows.T @ rows`, which is multiplied out only once that makes it smaller.

    At width 4,096 the matrix takes 134 MB for each slice, and a difference in means never reads it.
    """

    width: int
    matrices: tuple[_Shelved, ...] = ()
    rows: tuple[_Shelved, ...] = ()

    def plus(self, rows: Float[Tensor, "row d_model"], other: Scatter | None = None) -> Scatter:
        """This sum with the outer products of `rows`, and all of `other`, added."""
        other = other or Scatter(self.width)
        joined = Scatter(self.width, self.matrices + other.matrices, self.rows + other.rows)
        if len(joined.matrices) > 1 or len(rows) + sum(part.length for part in joined.rows) > self.width:
            return _of_matrix(joined.matrix().addmm_(rows.T, rows))
        first = _Shelved.put(rows, self.rows[0].file if self.rows else None)
        # All on one shelf, so that a long fit doesn't hold a file open for each batch.
        moved = [_Shelved.put(part.get(), first.file) for part in other.rows]
        return Scatter(self.width, joined.matrices, (*self.rows, first, *moved))

    def matrix(self) -> Float[Tensor, "d_model d_model"]:
        """The sum itself, in float64."""
        first, *others = self.matrices or [None]
        total = torch.zeros(self.width, self.width, dtype=torch.float64) if first is None else first.get()
        for part in filter(None, others):
            total += part.get()
        for rows in map(_Shelved.get, self.rows):
            total.addmm_(rows.T, rows)
        return total

    def __reduce__(self) -> tuple[object, ...]:
        return _of_matrix, (self.matrix(),)  # open files can't be copied


def _of_matrix(matrix: Float[Tensor, "d_model d_model"]) -> Scatter:
    return Scatter(len(matrix), (_Shelved.put(matrix),))
