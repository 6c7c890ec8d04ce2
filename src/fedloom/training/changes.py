"""Clients' parameter changes, kept in the form in which training left them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor

from fedloom.weights import squared_norms


class Block(Protocol):
    """Every member's change to one stretch of the flat parameters."""

    @property
    def size(self) -> int: ...

    def combine(self, members: slice | Tensor, scales: Tensor) -> Tensor: ...

    def squared_norms(self) -> Tensor: ...

    def magnitudes(self) -> Tensor:
        """For each member, a cheap number that is finite only if its change is."""


@dataclass(frozen=True)
class DenseBlock:
    changes: Tensor  # members x anything

    @property
    def size(self) -> int:
        return self.changes[0].numel()

    def combine(self, members: slice | Tensor, scales: Tensor) -> Tensor:
        chosen = self.changes[members].reshape(len(scales), -1)
        return chosen[0] * scales[0] if len(scales) == 1 else scales @ chosen

    def squared_norms(self) -> Tensor:
        return squared_norms(self.changes.reshape(len(self.changes), -1).float())

    def magnitudes(self) -> Tensor:
        return self.changes.reshape(len(self.changes), -1).sum(1)


class Changes:
    """Blocks laid end to end. Serves as the source of lazy vectors."""

    def __init__(self, blocks: Sequence[Block], device: torch.device) -> None:
        self._blocks, self._device = blocks, device
        self.size = sum(block.size for block in blocks)

    def combine(self, members: Sequence[int], scales: Sequence[float]) -> Tensor:
        # Others are left out rather than scaled by zero, since they may hold NaN.
        pairs = sorted(zip(members, scales, strict=True))
        ordered = [member for member, _ in pairs]
        span = range(ordered[0], ordered[-1] + 1)
        chosen = slice(span.start, span.stop) if ordered == list(span) else torch.tensor(ordered, device=self._device)
        factors = torch.tensor([scale for _, scale in pairs], dtype=torch.float32, device=self._device)
        pieces = [block.combine(chosen, factors).reshape(-1) for block in self._blocks]
        return (pieces[0] if len(pieces) == 1 else torch.cat(pieces)).float().cpu()

    def norm(self, member: int) -> float:
        return self._norms[member]

    def is_finite(self, member: int) -> bool:
        return self._finite[member]

    @cached_property
    def _norms(self) -> list[float]:
        return torch.stack([block.squared_norms().double() for block in self._blocks]).sum(0).sqrt().tolist()

    @cached_property
    def _finite(self) -> list[bool]:
        return torch.stack([block.magnitudes().float() for block in self._blocks]).isfinite().all(0).tolist()
