"""A model's trainable state as flat vectors, and a client's proposed change to it."""

import torch
from torch import Tensor

from fedloom.messages import Record, Weighted

_STRETCH = 1024


class Update(Record):
    """A client's result, or a sum of them. Stages and rules such as clipping and the median act on these."""

    change: Weighted  # of the parameters
    statistics: Weighted  # the change of the buffers, then of the counters


class Weights(Record):
    """Tied tensors appear once; frozen parameters do not appear."""

    parameters: Tensor
    buffers: Tensor  # float buffers, such as BatchNorm's running mean
    counters: Tensor  # integer and boolean buffers

    def updated(self, update: Update, step: Tensor | None = None) -> Weights:
        """Adds the mean change, or `step` in its place, to the parameters. Buffers always take the plain mean."""
        if step is not None:
            return self.moved(step, update.statistics.mean)
        # The mean is a new tensor, so adding into it spares a copy of the model.
        return self._with(update.change.mean.to(self.parameters.dtype).add_(self.parameters), update.statistics.mean)

    def moved(self, step: Tensor, statistics: Tensor) -> Weights:
        return self._with(self.parameters + step.to(self.parameters.dtype), statistics)

    def _with(self, parameters: Tensor, statistics: Tensor) -> Weights:
        buffers, counters = statistics.split([len(self.buffers), len(self.counters)])
        return Weights(
            parameters,
            (self.buffers + buffers).to(self.buffers.dtype),
            self.counters + counters.round().long(),
        )

    def statistics_until(self, buffers: Tensor, counters: Tensor) -> Tensor:
        """The change from these weights to the given buffers and counters, along their last dimension."""
        # Constant masks often hold infinities, whose difference is NaN.
        change = torch.where(buffers == self.buffers, 0, buffers.double() - self.buffers)
        return torch.cat([change, (counters - self.counters).double()], dim=-1)


def squared_norms(rows: Tensor) -> Tensor:
    """Of each row, in doubles. Short stretches are first summed in float32, which is much quicker."""
    whole = rows.shape[1] - rows.shape[1] % _STRETCH
    parts = torch.linalg.vector_norm(rows[:, :whole].unflatten(1, (-1, _STRETCH)), dim=2)
    if not parts.isfinite().all():
        return rows.double().square().sum(1)
    return parts.double().square().sum(1) + rows[:, whole:].double().square().sum(1)
