"""Losses for classes of unequal size. Each is a mean over rows."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fedloom.data.table import Array

_LEAST_COUNT = 1e-3  # stands in for a class that the rows lack, whose logarithm would be infinite
_MOST_RATIO, _UNKNOWN_RATIO = 5000.0, 10.0
_RIVALRY = 0.8


@dataclass(frozen=True)
class ClassLoss:
    def for_rows(self, targets: Array, classes: int) -> ClassLoss:
        """The loss of whoever holds rows with these targets."""
        return self

    def __call__(self, outputs: Tensor, targets: Tensor) -> Tensor:
        raise NotImplementedError


@dataclass(frozen=True)
class Focal(ClassLoss):
    """-(1 - p)^gamma log p (Lin et al. 2017)."""

    gamma: float = 2.0

    def __call__(self, outputs: Tensor, targets: Tensor) -> Tensor:
        losses = functional.cross_entropy(outputs, targets, reduction="none")
        doubt = -torch.expm1(-losses)
        return (doubt.clamp(min=1e-12) ** self.gamma * losses).mean()  # a power below 1 has no slope at 0


@dataclass(frozen=True)
class BalancedSoftmax(ClassLoss):
    """Cross-entropy of z + log n, where n counts the owner's own rows of each class (Ren et al. 2020)."""

    offsets: Tensor | None = dataclasses.field(default=None, compare=False)

    def for_rows(self, targets: Array, classes: int) -> BalancedSoftmax:
        counts = np.bincount(targets, minlength=classes).clip(min=_LEAST_COUNT)
        return dataclasses.replace(self, offsets=torch.from_numpy(np.log(counts)).float())

    def __call__(self, outputs: Tensor, targets: Tensor) -> Tensor:
        if self.offsets is None:
            return functional.cross_entropy(outputs, targets)
        return functional.cross_entropy(outputs[:, : len(self.offsets)] + self.offsets.to(outputs.device), targets)


@dataclass(frozen=True)
class Ratio(ClassLoss):
    """-(1 + 0.1 R) log p (Wang et al. 2021). The server estimates R for each class; until then it is 0."""

    ratios: Tensor | None = dataclasses.field(default=None, compare=False)

    def __call__(self, outputs: Tensor, targets: Tensor) -> Tensor:
        losses = functional.cross_entropy(outputs, targets, reduction="none")
        return (losses if self.ratios is None else (1 + 0.1 * self.ratios.to(losses)[targets]) * losses).mean()


CLASS_LOSSES: dict[str, type[ClassLoss]] = {"focal": Focal, "balanced-softmax": BalancedSoftmax, "ratio": Ratio}


def class_ratios(changes: Iterable[Tensor]) -> Tensor:
    """R for each class, from how training on that class alone changes a layer. One change is held at a time.

    An entry belongs to the class that raises it most, unless another moves it nearly as far.
    """
    for count, change in enumerate(changes, 1):
        change = change.flatten().double()
        if count == 1:
            top, owner, total, rival = change, torch.zeros(len(change), dtype=torch.long), change, 0 * change
            continue
        is_top = change > top
        rival = torch.maximum(rival, torch.where(is_top, top, change).abs())
        top, owner, total = torch.maximum(top, change), owner.masked_fill(is_top, count - 1), total + change
    is_owned = rival <= _RIVALRY * top.abs()
    own, others = (
        torch.zeros(count, dtype=torch.float64).index_add_(0, owner[is_owned], values[is_owned]).abs()
        for values in (top, (total - top) / (count - 1))
    )
    return torch.where(others > 0, (own / others).clamp(max=_MOST_RATIO), _UNKNOWN_RATIO).float()
