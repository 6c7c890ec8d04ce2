"""A trained network together with its run's preprocessing."""

import logging
import math
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedloom.data.labels import split_by_label
from fedloom.data.memory import inputs_from_memory
from fedloom.data.reading import LABEL, Options
from fedloom.data.sources import load_files, load_objects
from fedloom.data.table import Array, Table, column_key
from fedloom.errors import FedloomError
from fedloom.job.schema import Data, Reading
from fedloom.tasks.examples import Batch
from fedloom.tasks.features import TableFeatures
from fedloom.tasks.own_task import OwnTarget
from fedloom.tasks.targets import Classes, Values
from fedloom.tasks.task import Task

log = logging.getLogger("fedloom")

_BATCH_VALUES = 1 << 18
_SLICE_VALUES = 1 << 22


class Predictor(nn.Module):
    """Takes rows as they were given for training: a path, a data frame, an array or a tensor.

    `network` is the bare model, and `classes` the label of each output, or None where outputs have no labels.
    """

    def __init__(self, network: nn.Module, task: Task, reading: Reading, id_column: str | None) -> None:
        super().__init__()
        self.network, self.task, self.id_column = network, task, id_column
        self.classes = task.need.labels
        names = (
            [category.name for category in task.features.categories] if isinstance(task.features, TableFeatures) else []
        )
        names += [task.target.column] * bool(self.classes) + [id_column or ""]
        inputs = getattr(task.features, "columns", None)
        names += [*inputs, task.target.column] if inputs else []
        roles: dict[str, Any] = {
            "task": task.name,
            "input": inputs,
            "label": task.target.column,
            "classes": self.classes,
        }
        own_task = "own" if isinstance(task.target, OwnTarget) else None
        self._data = Data.model_construct(**vars(reading) | roles, own_task=own_task)
        self._options = Options(self._data, frozenset(map(column_key, filter(None, names))))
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
            raise FedloomError("Only a model of classes gives probabilities. Use predict.")
        return self.task.target.probabilities(self.outputs(self.read(rows)))

    @torch.no_grad()
    def evaluate(self, rows: Any) -> dict[str, Any]:
        """Scores on labelled rows: `rows`, `test` and `details`, as in a run's summary."""
        target, table = self.task.target, self.labelled(rows)
        sums = target.sums(*self.scored(table))
        return {"rows": len(table), "test": target.metrics(sums), "details": target.details(sums)}

    def labelled(self, rows: Any) -> Table:
        target = self.task.target
        table = self.read_files(rows) if is_path(rows) else load_objects("the rows", rows, self._options).table
        if LABEL in table.columns or (not table.find(target.column) and "y" in table.columns and not is_path(rows)):
            table = table.replacing(target.column, table.columns[LABEL if LABEL in table.columns else "y"])
        return split_by_label(table, self._data, self._options)[0]

    def scored(self, table: Table) -> Batch:
        targets = torch.from_numpy(self.task.target.encode(table))
        return Batch(self.task.target.shaped(self.outputs(table).cpu(), targets), targets)

    @torch.no_grad()
    def columns(self, table: Table) -> dict[str, Array]:
        """What `fedloom predict` writes."""
        outputs = self.outputs(table).cpu()
        table.refuse(
            ~outputs.isfinite().numpy(), "the model's output is not a number. Check the row for extreme values."
        )
        return prediction_columns(self.task.target, outputs)

    def read_files(self, paths: Any) -> Table:
        paths = paths if isinstance(paths, list) else [paths]
        absolute = [str(path if str(path).startswith("hf:") else Path(path).absolute()) for path in paths]
        return load_files("data.test", absolute, self._options).table

    def read(self, rows: Any) -> Table:
        if is_path(rows):
            return self.read_files(rows)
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
                assert isinstance(encoded, np.ndarray)
                for surprise in features.surprises(piece, encoded):
                    log.warning(surprise)
            size, rows = max(2, _BATCH_VALUES // math.prod(features.shape)), np.arange(len(encoded))
            for start in range(0, len(encoded), size):
                inputs = features.tensor(encoded.take(rows[start : start + size], axis=0), device)
                results.append(self.network(inputs.contiguous()))
        return torch.cat(results)


def prediction_columns(target: Classes | Values | OwnTarget, outputs: Tensor) -> dict[str, Array]:
    if isinstance(target, Classes):
        chances = target.probabilities(outputs)
        each = {f"probability_{name}": own.round(7) for name, own in zip(target.names, chances.T, strict=True)}
        return {"prediction": np.array(target.names, object)[chances.argmax(axis=1)]} | each
    values = target.decode(outputs).reshape(len(outputs), -1).T
    return {"prediction" + (f"_{k}" if len(values) > 1 else ""): own for k, own in enumerate(values)}


def is_path(rows: Any) -> bool:
    return isinstance(rows[0] if isinstance(rows, list) and rows else rows, str | os.PathLike)
