"""Stages change each client's update before it leaves the client."""

from fedloom.job.settings import Settings
from fedloom.messages import LazyVector, Weighted
from fedloom.weights import Update


class Stage(Settings):
    def prepare(self, update: Update) -> Update:
        raise NotImplementedError


class Clip(Stage):
    """Scales a change down so that its Euclidean norm, over all parameters together, is at most `norm`."""

    norm: float

    def prepare(self, update: Update) -> Update:
        total, weight = update.change.total, update.change.weight
        length = total.norm() if isinstance(total, LazyVector) else float(total.double().norm())
        if length <= self.norm * weight:
            return update
        return update.replace(change=Weighted(total * (self.norm * weight / length), weight))
