"""From the label holder's outputs to scores, and to the columns of a file of predictions."""

from typing import Any

import numpy as np
import torch

from fedloom.data.table import Array, Table
from fedloom.tasks.predictor import prediction_columns
from fedloom.vertical.holding import Target
from fedloom.vertical.method import Labels


def scores(target: Target, outputs: Array, table: Table) -> dict[str, Any]:
    """Over the rows that have a label."""
    labels = target.encode(table)
    if not (is_known := Labels(target, labels, labels).is_known(labels)).any():
        return {"test": {}, "details": {}}
    targets = torch.from_numpy(labels[is_known])
    sums = target.sums(target.shaped(torch.from_numpy(outputs[is_known]), targets), targets)
    return {"test": target.metrics(sums), "details": target.details(sums)}


def spread_out(target: Target, outputs: Array, rows: Array, count: int) -> dict[str, Array]:
    """The columns for `count` rows, of which only `rows` have outputs. The others hold None."""
    columns = {}
    some = outputs if len(rows) else np.zeros((1, target.outputs))
    for name, values in prediction_columns(target, torch.from_numpy(some)).items():
        columns[name] = np.full(count, None)
        columns[name][rows] = values[: len(rows)].tolist()
    return columns
