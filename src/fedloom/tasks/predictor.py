"""A trained network together with its run's preprocessing."""

from typing import Any

import torch
from torch import Tensor, nn

from fedloom.data.memory import inputs_from_memory
from fedloom.data.table import Array
from fedloom.tasks.features import TableFeatures
from fedloom.tasks.targets import Values
from fedloom.tasks.task import Task

_BATCH_VALUES = 1 << 19


class Predictor(nn.Module):
    """Takes rows as they were given for training: an array, a tensor or a data frame. `network` is the bare model."""

    def __init__(self, network: nn.Module, task: Task) -> None:
        super().__init__()
        self.network, self.task = network, task

    def forward(self, rows: Any) -> Tensor:
        """Logits for classes, or values in the label's own units."""
        outputs, target = self._outputs(rows), self.task.target
        if not isinstance(target, Values):
            return outputs
        values = outputs.reshape(len(outputs), -1) * outputs.new_tensor(target.std) + outputs.new_tensor(target.mean)
        return values.reshape(len(outputs), *target.shape)

    @torch.no_grad()
    def predict(self, rows: Any) -> Array:
        """Each row's label or value."""
        return self.task.target.decode(self._outputs(rows))

    def _outputs(self, rows: Any) -> Tensor:
        features, device = self.task.features, next(self.network.parameters()).device
        column = "x" if isinstance(features, TableFeatures) else features.column
        if isinstance(features, TableFeatures) and len(features.numbers) == 1 and not features.categories:
            column = features.numbers[0].name
        encoded = features.encode(inputs_from_memory(rows, column))
        size = max(2, _BATCH_VALUES // encoded[0].size)
        batches = (
            features.tensor(encoded[start : start + size].copy(), device) for start in range(0, len(encoded), size)
        )
        return torch.cat([self.network(batch.contiguous()) for batch in batches])
