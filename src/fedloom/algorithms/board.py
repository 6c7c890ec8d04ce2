"""A vector of which each client keeps a copy, and is sent only the entries that have changed since its last visit."""

import torch
from torch import Tensor

from fedloom.messages import Record
from fedloom.sparse import Sparse


class Copy(Record):
    version: int
    values: Tensor


class News(Record):
    since: int  # 0 for a client that has no copy
    version: int
    changes: Sparse

    def applied(self, copy: Copy | None) -> Copy | None:
        """None if the copy is not the one that these changes start from."""
        if not self.since:
            return Copy(self.version, self.changes.dense().to(self.changes.values.dtype))
        return Copy(self.version, self.changes.over(copy.values)) if copy and copy.version == self.since else None


class Board(Record):
    """The server notes when each entry last changed, and so needs no copy for each client."""

    values: Tensor
    changed: Tensor
    version: int = 0

    @classmethod
    def blank(cls, size: int, dtype: torch.dtype) -> Board:
        return cls(torch.zeros(size, dtype=dtype), torch.zeros(size, dtype=torch.int32))

    def showing(self, wanted: Tensor, threshold: float) -> Board:
        """Takes the entries that have moved by more than the threshold."""
        rounded = wanted.to(self.values.dtype)
        is_new = ((wanted - self.values).abs() > threshold) & (rounded != self.values)
        version = self.version + 1
        return Board(torch.where(is_new, rounded, self.values), self.changed.masked_fill(is_new, version), version)

    def news(self, since: int) -> News:
        return News(since, self.version, Sparse.of(self.values, self.changed > since if since else None))
