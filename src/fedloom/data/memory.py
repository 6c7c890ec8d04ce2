"""Tables from Python objects: arrays, tensors, data frames and data sets."""

import hashlib
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fedloom.data.arrays import from_arrays
from fedloom.data.preparing import prepared
from fedloom.data.reading import HISTORY, Options
from fedloom.data.reading import LABEL as LABEL
from fedloom.data.table import Array, Column, Dates, Lists, Pictures, Source, Table, Text
from fedloom.data.values import column_of, nested_column, values_of
from fedloom.errors import FedloomError


def from_memory(data: Any, name: str, options: Options) -> dict[str, Table]:
    """A table for each client of a list or dict, by its key; anything else is one table, under the empty name."""
    if isinstance(data, list) and data and _is_text_with_label(data[0]) and _is_one_example(data[0], options):
        data = iter(data)
    if isinstance(data, list) and not (_is_pair(data, options) or _are_rows(data)):
        data = dict(enumerate(data))
    if not isinstance(data, Mapping):
        return {"": prepared(_one_table(data, name, options), options)}
    if not data:
        raise FedloomError(f"{name} is empty.")
    return {str(key): prepared(_one_table(part, f"{name}[{key!r}]", options), options) for key, part in data.items()}


def inputs_from_memory(rows: Any, column: str, options: Options) -> Table:
    """A table of rows without labels: a data frame, dicts, or texts or one array that become `column`."""
    rows = [rows] if isinstance(rows, str | Mapping) else rows
    return prepared(_inputs(rows, "the rows", options, column, column), options)


def table_digest(table: Table) -> str:
    digest = hashlib.sha256()
    for name, column in table.columns.items():
        digest.update(repr(name).encode())
        if isinstance(column, Text):
            digest.update(repr(column.names).encode() + column.codes.tobytes())
        elif isinstance(column, Lists):
            digest.update(repr(values_of(column, len(table))).encode())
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
    if _are_rows(data):
        return _inputs(data, name, options, options.only_input or "text", "x")
    if isinstance(data, tuple | list) and len(data) == 2:
        inputs, labels = data
        if not (_is_frame(inputs) or _are_rows(inputs) or _are_lists_of_texts(inputs)):
            return from_arrays({"x": _array(inputs), "y": _array(labels)}, name)
        table = _inputs(inputs, name, options, options.only_input or "text", "x")
        if len(table) != len(labels):
            raise FedloomError(f"{name} has {len(table)} rows of inputs but {len(labels)} labels.")
        is_named = _is_frame(inputs) or isinstance(_first(inputs), Mapping)
        return table.replacing(LABEL if is_named else "y", _labels(labels, name))
    if (
        hasattr(data, "shape")
        or isinstance(data, str)
        or not (hasattr(data, "__getitem__") or hasattr(data, "__iter__"))
    ):
        raise FedloomError(f"{name} should be a pair (inputs, labels), a data frame or a torch data set.")
    return _from_data_set(data, name, options)


def _inputs(rows: Any, name: str, options: Options, texts_name: str, array_name: str) -> Table:
    if _is_frame(rows):
        return _one_table(rows, name, options)
    if not (_are_rows(rows) or _are_lists_of_texts(rows)):
        return from_arrays({array_name: _array(rows)}, name)
    rows, names = list(rows), [column for column in options.inputs if column != HISTORY]
    source = Source(name, range(len(rows)))
    if not isinstance(rows[0], str | Mapping) and len(names) > 1:  # such as (question, context)
        if any(isinstance(row, str) or len(row) != len(names) for row in rows):
            raise FedloomError(f"{name}: each row needs {len(names)} texts: {', '.join(names)}.")
        rows = [dict(zip(names, row, strict=True)) for row in rows]
    if not isinstance(rows[0], Mapping):
        return Table.of({texts_name: column_of(rows)}, source)
    from fedloom.data.cells import typed

    if stray := [index for index, row in enumerate(rows) if not isinstance(row, Mapping)]:
        raise FedloomError(f"{source.place(stray[0])}: it should be a dict, as the first row is.")
    keys = dict.fromkeys(key for row in rows for key in row)
    return typed(Table.of({str(k): column_of([row.get(k) for row in rows]) for k in keys}, source), options, None)


def _labels(labels: Any, name: str) -> Column:
    if isinstance(_first(labels), str | Mapping | list | tuple) or (
        isinstance(labels, list) and any(x is None for x in labels)
    ):
        return column_of(list(labels))
    try:
        return from_arrays({"y": _array(labels)}, name).columns["y"]
    except ValueError:  # arrays of unequal length
        return nested_column([_array(row) for row in labels])


def _from_data_set(data: Any, name: str, options: Options) -> Table:
    if hasattr(data, "batch_sampler"):
        raise FedloomError(f"{name} is a DataLoader. Pass its .dataset, and set train.batch_size in the job.")
    indexed = hasattr(data, "__len__") and not hasattr(data, "__iter__")
    inputs: list[Array] = []
    labels: list[Array] = []
    items = iter((data[index] for index in range(len(data))) if indexed else data)
    head = list(itertools.islice(items, 1))
    if _are_rows(head):
        return _one_table([*head, *items], name, options)
    if _is_text_with_label(_first(head)):
        return _one_table(tuple(map(list, zip(*head, *items, strict=False))), name, options)
    for row, item in enumerate(itertools.chain(head, items)):
        if not isinstance(item, tuple | list) or len(item) != 2:
            raise FedloomError(f"{name}, row {row}: a data set should give pairs (input, label).")
        inputs.append(_array(item[0]))
        labels.append(_array(item[1]))
        if (inputs[-1].shape, labels[-1].shape) != (inputs[0].shape, labels[0].shape):
            raise FedloomError(f"{name}, row {row}: its shape differs from the first row's. Resize the rows alike.")
    return from_arrays({"x": np.array(inputs), "y": np.array(labels)}, name)


def _is_frame(data: Any) -> bool:
    return hasattr(data, "columns")


def _is_pair(data: list[Any], options: Options) -> bool:
    if len(data) != 2 or _is_frame(data[1]):
        return False
    has_texts = _are_rows(data[0]) or (_are_lists_of_texts(data[0]) and not isinstance(data[0], tuple))
    if has_texts and (options.task == "language-modeling" or isinstance(_first(data[0]), Mapping)):
        return False
    return has_texts or hasattr(data[1], "shape")


def _first(rows: Any) -> Any:
    """Of a list, or of an array or a series of objects."""
    holds_objects = getattr(getattr(rows, "dtype", None), "kind", "") in ("O", "U", "T") and rows.ndim == 1
    if not (holds_objects or (isinstance(rows, Sequence) and not isinstance(rows, str))):
        return None
    return next((row for row in rows if row is not None and not (isinstance(row, list) and not row)), None)


def _are_rows(data: Any) -> bool:
    """Texts or dicts."""
    return isinstance(_first(data), str | Mapping)


def _are_lists_of_texts(data: Any) -> bool:
    return isinstance(_first(_first(data)), str)


def _is_text_with_label(item: Any) -> bool:
    return isinstance(item, tuple | list) and len(item) == 2 and (isinstance(item[0], str) or _are_rows(item[0]))


def _is_one_example(item: Any, options: Options) -> bool:
    """Words with their tags look just like a client's texts with their labels. Only the task can tell."""
    return isinstance(item, tuple) and (isinstance(item[0], str) or options.task == "sequence-tagging")


def _array(values: Any) -> Array:
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        values = values.float() if values.is_floating_point() and values.element_size() < 4 else values
        return values.numpy()
    if hasattr(values, "isna") and values.isna().to_numpy().any():  # pandas has gaps of its own kind
        return values.to_numpy(na_value=np.nan)
    return np.asarray(values)
