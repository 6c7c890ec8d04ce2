"""A trained text model together with its tokenizer or vocabulary."""

import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedloom.data.memory import inputs_from_memory
from fedloom.data.table import Array, Table
from fedloom.errors import FedloomError
from fedloom.tasks.examples import Batch, Examples
from fedloom.tasks.predictor import Predictor
from fedloom.tasks.text.base import Tallied, TextTask, note_cut_short

_ROWS_AT_ONCE = 4096


class TextPredictor(Predictor):
    """Takes a `pathlib.Path`, a data frame, or a list of texts."""

    task: TextTask

    def read(self, rows: Any) -> Table:
        """A string is always a text, so that no text can make the model read a file."""
        if isinstance(rows[0] if isinstance(rows, list) and rows else rows, os.PathLike):
            return self.read_files(rows)
        if isinstance(rows, str) and os.path.isfile(rows):  # noqa: PTH113
            raise FedloomError(f"{rows!r} could be a file or a text. Pass pathlib.Path(...), or a list of texts.")
        columns = self.task.features.columns
        has_names = hasattr(rows, "columns") or (isinstance(rows, list) and all(isinstance(row, dict) for row in rows))
        if len(columns) > 1 and not has_names:
            raise FedloomError(f"The model reads the columns {', '.join(columns)}. Pass dicts, a data frame or a file.")
        return inputs_from_memory(rows, columns[0], self._options)

    def outputs(self, table: Table) -> Tensor:
        if isinstance(self.task.target, Tallied):
            raise FedloomError(f"A {self.task.name} model has no row of logits. Use predict, or its `network`.")
        return torch.cat([self._outcomes(examples).inputs for examples in self._encoded(table)])

    @torch.no_grad()
    def predict(self, rows: Any) -> Array:
        """Each row's label, tags, answer, text or next word."""
        if not isinstance(self.task.target, Tallied):
            return super().predict(rows)
        return self.columns(self.read(rows))["prediction"]

    @torch.no_grad()
    def columns(self, table: Table) -> dict[str, Array]:
        if not isinstance(self.task.target, Tallied):
            return super().columns(table)
        parts = [self.task.predictions(self.network, own, np.arange(len(own))) for own in self._encoded(table)]
        return {name: np.fromiter((value for own in parts for value in own[name]), object) for name in parts[0]}

    def scored(self, table: Table) -> Batch:
        examples = self.task.encode(table)
        note_cut_short(table.name, examples.cut_short, len(table))
        return self._outcomes(examples)

    def _outcomes(self, examples: Examples) -> Batch:
        return self.task.outcomes(self.network, examples, np.arange(len(examples)), 0, False)

    def _encoded(self, table: Table) -> Iterator[Examples]:
        cut = 0
        for start in range(0, len(table), _ROWS_AT_ONCE):
            examples = self.task.encode(table.take(slice(start, start + _ROWS_AT_ONCE)), labelled=False)
            cut += examples.cut_short
            yield examples
        note_cut_short(table.name, cut, len(table))
