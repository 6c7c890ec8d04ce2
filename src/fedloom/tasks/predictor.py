"""A trained network together with its run's preprocessing."""

import logging
import math
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fedloom.data.memory import LABEL, inputs_from_memory
from fedloom.data.reading import Options
from fedloom.data.roles import split_by_label
from fedloom.data.sources import load_files, load_objects
from fedloom.data.table import Array, Table, column_key
from fedloom.errors import FedloomError
from fedloom.job.schema import Reading
from fedloom.tasks.features import TableFeatures
from fedloom.tasks.targets import Classes, Values
from fedloom.tasks.task import Task

log = logging.getLogger("fedloom")

_BATCH_VALUES = 1 << 18
_SLICE_VALUES = 1 << 22


class Predictor(nn.Module):
    """Takes rows as they were given for training: a path, a data frame, an array or a tensor.

    `network` is the bare model, and `classes` the label of each output, or None for regression.
    """

    def __init__(self, network: nn.Module, task: Task, reading: Reading, id_column: str | None) -> None:
        super().__init__()
        self.network, self.task, self.id_column = network, task, id_column
        self.classes = task.target.names if isinstance(task.target, Classes) else None
        names = (
            [category.name for category in task.features.categories] if isinstance(task.features, TableFeatures) else []
        )
        names += [task.target.column] * bool(self.classes) + [id_column or ""]
        self._options = Options(reading, frozenset(map(column_key, filter(None, names))))
        self.eval()

    def forward(self, rows: Any) -> Tensor:
        """Logits for classes, or values in the label's own units."""
        outputs, target = self.outputs(self.read(rows)), self.task.target
        if not isinstance(target, Values):
            return outputs
        values = outputs.reshape(len(outputs), -1) * outputs.new_tensor(target.std) + outputs.new_tensor(target.mean)
        return values.reshape(len(outputs), *target.shape)

    @torch.no_grad()
    def predict(self, rows: Any) -> Array:
        """Each row's label or value."""
        return self.task.target.decode(self.outputs(self.read(rows)))

    @torch.no_grad()
    def probabilities(self, rows: Any) -> Array:
        """Rows x classes, in the order of `classes`."""
        if not isinstance(self.task.target, Classes):
            raise FedloomError("A regression model gives no probabilities. Use predict.")
        return self.task.target.probabilities(self.outputs(self.read(rows)))

    @torch.no_grad()
    def evaluate(self, rows: Any) -> dict[str, Any]:
        """Scores on labelled rows: `rows`, `test` and `details`, as in a run's summary."""
        target = self.task.target
        table = self.read(rows) if _is_path(rows) else load_objects("the rows", rows, self._options).table
        if LABEL in table.columns or (not table.find(target.column) and "y" in table.columns and not _is_path(rows)):
            table = table.replacing(target.column, table.columns[LABEL if LABEL in table.columns else "y"])
        table, _ = split_by_label(table, target.column, self._options, self.classes)
        targets = torch.from_numpy(target.encode(table))
        sums = target.sums(target.shaped(self.outputs(table).cpu(), targets), targets)
        return {"rows": len(table), "test": target.metrics(sums), "details": target.details(sums)}

    def read(self, rows: Any) -> Table:
        if _is_path(rows):
            paths = [os.fspath(path) for path in (rows if isinstance(rows, list) else [rows])]
            return load_files(
                "data.test", [p if p.startswith("hf:") else str(Path(p).absolute()) for p in paths], self._options
            ).table
        features = self.task.features
        if not isinstance(features, TableFeatures):
            return inputs_from_memory(rows, features.column, self._options)
        if not hasattr(rows, "columns") and len(features.numbers) + len(features.categories) > 1:
            raise FedloomError("The model was trained on named columns. Pass a data frame or a file, not a bare array.")
        return inputs_from_memory(rows, [*features.numbers, *features.categories][0].name, self._options)  # type: ignore[attr-defined]

    def outputs(self, table: Table) -> Tensor:
        features, device = self.task.features, next(self.network.parameters()).device
        results: list[Tensor] = []
        for piece in table.slices(_SLICE_VALUES, math.prod(features.shape)):
            encoded = features.encode(piece)
            if isinstance(features, TableFeatures) and not results:
                for surprise in features.surprises(piece, encoded):
                    log.warning(surprise)
            size = max(2, _BATCH_VALUES // encoded[0].size)
            for start in range(0, len(encoded), size):
                results.append(self.network(features.tensor(encoded[start : start + size].copy(), device).contiguous()))
        return torch.cat(results)


def _is_path(rows: Any) -> bool:
    return isinstance(rows[0] if isinstance(rows, list) and rows else rows, str | os.PathLike)
