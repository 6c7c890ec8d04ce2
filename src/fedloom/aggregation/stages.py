"""Stages change each client's update before it leaves the client."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from fedloom.messages import LazyVector, Weighted, formed
from fedloom.weights import Update, squared_norms


class Stage(Protocol):
    def prepare(self, update: Update) -> Update: ...


@dataclass(frozen=True)
class Clip:
    """Scales a change down so that its Euclidean norm, over all parameters together, is at most `norm`."""

    norm: float

    def prepare(self, update: Update) -> Update:
        if (length := mean_norm(update.change)) <= self.norm:
            return update
        return update.replace(change=Weighted(update.change.total * (self.norm / length), update.change.weight))


@dataclass(frozen=True)
class Withhold:
    """Sets the changes at some places to zero."""

    parameters: Tensor  # true where the change stays with the client
    statistics: Tensor

    def prepare(self, update: Update) -> Update:
        pairs = (update.change, self.parameters), (update.statistics, self.statistics)
        return Update(*(own.replace(total=formed(own.total).masked_fill(marks, 0)) for own, marks in pairs))


def mean_norm(change: Weighted) -> float:
    """A change without a weight is measured as it is."""
    total = change.total
    length = total.norm() if isinstance(total, LazyVector) else float(squared_norms(total[None])) ** 0.5
    return length / (abs(change.weight) or 1)
