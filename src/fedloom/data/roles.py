"""Decides which columns are the inputs and the label, and which task they pose, where the job does not say."""

import numpy as np

from fedloom.data.memory import CLIENT_COLUMN
from fedloom.data.table import Pictures, Table, Text, parse_numbers
from fedloom.errors import suggest
from fedloom.job.schema import Data, TaskName
from fedloom.job.settings import JobError

LABEL_NAMES = ("(label)", "label", "labels", "y", "target", "class", "fine_label")
# Row numbers that pandas and R write have an empty or made-up header.
_ID_NAMES = ("id", "", "unnamed: 0")
_FEW_CLASSES = 20


def assign_roles(data: Data, table: Table, partition_column: str | None) -> Data:
    """The settings with `label`, `input` and `task` filled in and checked against the table."""
    named = [("data.label", data.label), ("data.id", data.id), ("clients.partition.column", partition_column)]
    named += [("data.input", name) for name in data.input or []]
    named += [("data.categorical", name) for name in data.categorical or []]
    for key, name in named:
        if name is not None and name not in table.columns:
            raise JobError(f"{key}: {table.name} has no column {name!r}. {suggest(name, table.columns, 'columns')}")
    label = data.label or _guess_label(table)
    if label in (data.input or []):
        raise JobError(f"data.input holds the label column {label!r}. Remove it there.")
    others = (label, data.id, partition_column, CLIENT_COLUMN)
    candidates = data.input or [n for n in table.columns if n not in others and n.lower() not in _ID_NAMES]
    if not candidates:
        raise JobError(f"{table.name} has no column to learn from besides the label {label!r}.")
    images = [name for name in candidates if _holds_images(table, name)]
    task = data.task or _guess_task(data, table, label, bool(images))
    if task == "image-classification":
        if len(images) != 1:
            raise JobError(f"{table.name} has {len(images)} image columns. Name one in data.input, or set data.task.")
        candidates = images
    return data.model_copy(update={"label": label, "input": candidates, "task": task})


def _guess_label(table: Table) -> str:
    found = [name for name in table.columns if name.lower() in LABEL_NAMES]
    if "(label)" in found or len(found) == 1:
        return "(label)" if "(label)" in found else found[0]
    columns = ", ".join((found or list(table.columns))[:30])
    raise JobError(f"cannot tell which column of {table.name} is the label. Set data.label to one of: {columns}.")


def _holds_images(table: Table, name: str) -> bool:
    column = table.columns[name]
    return isinstance(column, Pictures) or (isinstance(column, np.ndarray) and column.ndim in (3, 4))


def _guess_task(data: Data, table: Table, label: str, has_images: bool) -> TaskName:
    if data.classes is None and _is_quantity(table, label, has_images):
        return "tabular-regression"
    return "image-classification" if has_images else "tabular-classification"


def _is_quantity(table: Table, label: str, has_images: bool) -> bool:
    column = table.columns[label]
    if isinstance(column, Text):
        values, unreadable = parse_numbers(column)
        if column.declared or unreadable.mean() > 0.5:
            return False
    else:
        values = table.numbers(label)
    if values.size != len(values):
        return True
    distinct = np.unique(values[np.isfinite(values)]).astype(np.float64)
    if (distinct != distinct.round()).any():
        return len(distinct) > 2
    if has_images or len(distinct) <= _FEW_CLASSES:
        return False
    numbered = distinct[0] in (0, 1) and distinct[-1] - distinct[0] == len(distinct) - 1
    return not (numbered and len(values) >= 5 * len(distinct))
