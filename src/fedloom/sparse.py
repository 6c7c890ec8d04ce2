"""Some entries of a vector, in whichever form takes the fewest bytes."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedloom.messages import Record


class Sparse(Record):
    size: int
    places: NDArray[np.uint8 | np.int32]  # a bit for each entry, or the indices; unused if all values are there
    values: Tensor

    @classmethod
    def of(cls, vector: Tensor, wanted: Tensor | None = None) -> Sparse:
        """The `wanted` entries, or those that are not zero. Where listing them would cost more, all entries."""
        marks = (vector != 0 if wanted is None else wanted).numpy()
        size, count = len(marks), int(np.count_nonzero(marks))
        places = np.flatnonzero(marks).astype(np.int32) if 32 * count < size else np.packbits(marks)
        if places.nbytes >= (size - count) * vector.itemsize:
            return cls(size, np.empty(0, np.int32), vector)
        return cls(size, places, vector[torch.from_numpy(marks)])

    def over(self, vector: Tensor) -> Tensor:
        """A copy of `vector` in which these entries are replaced."""
        if len(self.values) == self.size:
            return self.values.to(vector.dtype, copy=True)
        return vector.index_copy(0, torch.from_numpy(self._indices()), self.values.to(vector.dtype))

    def dense(self) -> Tensor:
        return self.over(torch.zeros(self.size))

    def fits(self, size: int) -> bool:
        """Whether one that came from elsewhere is a vector of that size."""
        places, values = self.places, self.values
        if not (self.size == size and isinstance(places, np.ndarray) and places.ndim == values.ndim == 1):
            return False
        if len(values) == size:
            return True
        indices = self._indices()
        return len(indices) == len(values) and bool(((indices >= 0) & (indices < size)).all())

    def _indices(self) -> NDArray[np.int64]:
        is_bits = self.places.dtype == np.uint8
        return (np.flatnonzero(np.unpackbits(self.places.view(np.uint8))) if is_bits else self.places).astype(np.int64)


class SparseUpdate(Record):
    """What an `Update` says, without its weight."""

    change: Sparse
    statistics: Tensor


def without_small(vector: Tensor, threshold: float) -> Tensor:
    """Entries no larger than the threshold become zero. NaN stays, so that it is noticed."""
    return vector.masked_fill(vector.abs() <= threshold, 0)
