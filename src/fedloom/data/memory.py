"""Tables from Python objects: arrays, tensors, data frames and data sets."""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from fedloom.data.arrays import from_arrays
from fedloom.data.reading import LABEL as LABEL
from fedloom.data.reading import Options
from fedloom.data.table import Array, Dates, Pictures, Table, Text
from fedloom.errors import FedloomError


def from_memory(data: Any, name: str, options: Options) -> dict[str, Table]:
    """A table for each client of a list or dict, by its key; anything else is one table, under the empty name."""
    if isinstance(data, list) and not _is_pair(data):
        data = dict(enumerate(data))
    if not isinstance(data, Mapping):
        return {"": _one_table(data, name, options)}
    if not data:
        raise FedloomError(f"{name} is empty.")
    return {str(key): _one_table(part, f"{name}[{key!r}]", options) for key, part in data.items()}


def inputs_from_memory(rows: Any, column: str, options: Options) -> Table:
    """A table of rows without labels: a data frame, or one array that becomes `column`."""
    return _one_table(rows, "the rows", options) if _is_frame(rows) else from_arrays({column: _array(rows)}, "the rows")


def table_digest(table: Table) -> str:
    digest = hashlib.sha256()
    for name, column in table.columns.items():
        digest.update(repr(name).encode())
        if isinstance(column, Text):
            digest.update(repr(column.names).encode() + column.codes.tobytes())
        elif isinstance(column, Pictures):
            for file in column.files:
                digest.update(file if isinstance(file, bytes) else str(file).encode())
        elif isinstance(column, Dates):
            digest.update(column.seconds.tobytes())
        elif isinstance(column, np.ndarray):
            digest.update(f"{column.dtype}{column.shape}".encode())
            digest.update(np.ascontiguousarray(column).data)
    return digest.hexdigest()


def _one_table(data: Any, name: str, options: Options) -> Table:
    if _is_frame(data):
        from fedloom.data.arrow import from_frame

        return from_frame(data, name, options)
    if isinstance(data, tuple | list) and len(data) == 2:
        inputs, labels = data
        if not _is_frame(inputs):
            return from_arrays({"x": _array(inputs), "y": _array(labels)}, name)
        table, extra = _one_table(inputs, name, options), from_arrays({"y": _array(labels)}, name)
        if len(table) != len(extra):
            raise FedloomError(f"{name} has {len(table)} rows of inputs but {len(extra)} labels.")
        return table.replacing(LABEL, extra.columns["y"])
    if (
        hasattr(data, "shape")
        or isinstance(data, str)
        or not (hasattr(data, "__getitem__") or hasattr(data, "__iter__"))
    ):
        raise FedloomError(f"{name} should be a pair (inputs, labels), a data frame or a torch data set.")
    return _from_data_set(data, name)


def _from_data_set(data: Any, name: str) -> Table:
    if hasattr(data, "batch_sampler"):
        raise FedloomError(f"{name} is a DataLoader. Pass its .dataset, and set train.batch_size in the job.")
    indexed = hasattr(data, "__len__") and not hasattr(data, "__iter__")
    inputs: list[Array] = []
    labels: list[Array] = []
    for row, item in enumerate((data[index] for index in range(len(data))) if indexed else data):
        if not isinstance(item, tuple | list) or len(item) != 2:
            raise FedloomError(f"{name}, row {row}: a data set should give pairs (input, label).")
        inputs.append(_array(item[0]))
        labels.append(_array(item[1]))
        if (inputs[-1].shape, labels[-1].shape) != (inputs[0].shape, labels[0].shape):
            raise FedloomError(f"{name}, row {row}: its shape differs from the first row's. Resize the rows alike.")
    return from_arrays({"x": np.array(inputs), "y": np.array(labels)}, name)


def _is_frame(data: Any) -> bool:
    return hasattr(data, "columns")


def _is_pair(data: list[Any]) -> bool:
    return len(data) == 2 and hasattr(data[1], "shape") and not _is_frame(data[1])


def _array(values: Any) -> Array:
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        values = values.float() if values.is_floating_point() and values.element_size() < 4 else values
        return values.numpy()
    if hasattr(values, "isna") and values.isna().to_numpy().any():  # pandas has gaps of its own kind
        return values.to_numpy(na_value=np.nan)
    return np.asarray(values)
