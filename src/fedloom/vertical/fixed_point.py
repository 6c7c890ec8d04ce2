"""Real matrices and vectors as BFV's whole numbers, within bounds that rule out an overflow.

A product is at most the column's length times the vector's. Each party scales its own to a public length.
"""

import math
from collections.abc import Sequence

import numpy as np

from fedloom.crypto import bfv
from fedloom.data.table import Array
from fedloom.errors import FedloomError

_COLUMN_LENGTH = 2**24
_SLACK = 1.02  # for the rounding of floats, in a root mean square that should be 1 at most


class Scaling:
    """For columns and vectors whose root mean square is at most 1. Each of `addends` parties may add a vector."""

    def __init__(self, rows: int, addends: int, repeats: int) -> None:
        self._rows, self.repeats, root = rows, repeats, math.sqrt(rows)
        # Rounding lengthens a vector by root / 2 at most.
        lengths = _COLUMN_LENGTH, bfv.MOST_SUM // _COLUMN_LENGTH // addends
        self._column_scale, self._vector_scale = ((length - root / 2) / (_SLACK * root) for length in lengths)

    def matrix(self, values: Array) -> bfv.Matrix:
        self._check(values)
        return bfv.Matrix(
            lambda rows, columns: np.rint(values[rows, columns].astype(np.float64) * self._column_scale),
            values.shape,
            self.repeats,
        )

    def encrypt(
        self, key: bfv.PublicKey, vectors: Array, plus: Sequence[list[bfv.Ciphertexts]] = ()
    ) -> list[bfv.Ciphertexts]:
        """Each column of `vectors`, plus the others' own."""
        self._check(vectors)
        whole = np.rint(vectors.T.astype(np.float64) * self._vector_scale).astype(np.int64)
        return [key.encrypt(own, self.repeats, others) for own, *others in zip(whole, *plus, strict=True)]

    def means(self, sums: Array, offsets: Sequence[Array]) -> Array:
        """Columns x vectors: the mean over rows of each product."""
        whole = [bfv.without_offsets(*pair) for pair in zip(sums, offsets, strict=True)]
        return np.stack(whole, axis=1) / (self._column_scale * self._vector_scale * self._rows)

    def _check(self, values: Array) -> None:
        squares = np.einsum("ij,ij->j", values, values, dtype=np.float64)
        if len(values) != self._rows or not (squares <= _SLACK**2 * self._rows).all():
            raise FedloomError("Values exceed the bounds of the encrypted arithmetic, so none was sent.")
