"""What a job's columns hold: all that owners must agree on before they can add up anything about their rows."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from typing import Literal

import numpy as np

from fedloom.data.images import is_faint, usual_shape
from fedloom.data.table import Dates, Lists, Pictures, Table, Text, column_key
from fedloom.data.units import unit_of
from fedloom.job.schema import TEXT_TASKS, Data, TaskName
from fedloom.messages import Record


class Field(Record):
    """An image's shape is channels, height and width. Its pixels are bytes, floats, or files decoded to floats."""

    name: str
    kind: Literal["number", "date", "category", "raw", "raw-whole", "bytes", "floats", "deep", "text", "texts"]
    shape: tuple[int, ...] = ()  # of one row's value
    unit: str = ""
    is_empty: bool = False  # so that its kind is unknown

    @property
    def is_image(self) -> bool:
        return self.kind in ("bytes", "floats", "deep")

    @property
    def is_raw(self) -> bool:
        return self.kind in ("raw", "raw-whole")


class Layout(Record):
    task: TaskName
    inputs: list[Field]
    label: Field

    @property
    def has_names(self) -> bool:
        """The label is a class, or tags."""
        return self.label.kind == "category"

    def labels(self, table: Table) -> Table:
        """The table; or for tagging, one with a row for each word's tag, which stands for its sentence in messages."""
        if self.task != "sequence-tagging":
            return table
        tags = table.lists(self.label.name)
        numbers: dict[str, int] = {}
        codes = np.array([numbers.setdefault(tag, len(numbers)) for own in tags for tag in own], np.int32)
        return Table(
            {self.label.name: Text(codes, list(numbers))}, table.sources, table.origin.repeat([*map(len, tags)])
        )

    def is_sound(self) -> bool:
        fields = [*self.inputs, self.label]
        alone = len(self.inputs) == 1 or not any(field.is_image or field.is_raw for field in self.inputs)
        sized = all(min(f.shape, default=1) > 0 and (len(f.shape) == 3 or not f.is_image) for f in fields)
        return bool(self.inputs) and alone and sized

    def of_kind(self, *kinds: str) -> list[Field]:
        return [field for field in self.inputs if field.kind in kinds]


def describe(data: Data, table: Table, longest_side: int) -> Layout:
    """`data` has its roles assigned."""
    assert data.label and data.input and data.task
    first = data.input[0]
    column = table.take(slice(1)).column(first) if len(data.input) == 1 else None
    if data.task in TEXT_TASKS:
        inputs = [Field(name, "texts" if _is_history(data, table, name) else "text") for name in data.input]
    elif not data.scale and isinstance(column, np.ndarray) and column.ndim > 1 and column.dtype != np.uint8:
        inputs = [Field(first, "raw-whole" if column.dtype.kind in "iu" else "raw", column.shape[1:])]
    elif data.task == "image-classification":
        channels, *size = usual_shape(table, first, longest_side)
        is_bytes = isinstance(column, Pictures) or getattr(column, "dtype", None) == np.uint8
        kind: Literal["deep", "bytes", "floats"] = (
            "deep" if is_faint(table, first) else "bytes" if is_bytes else "floats"
        )
        inputs = [Field(first, kind, (channels, *(data.image_size or size)))]
    else:
        glance = table.take(slice(1))
        inputs = [describe_column(table, glance, name, name in (data.categorical or [])) for name in data.input]
    if data.own_task or data.task != "tabular-regression":
        is_named = data.has_classes or data.task == "sequence-tagging"
        return Layout(data.task, inputs, Field(data.label, "category" if is_named else "text"))
    return Layout(data.task, inputs, Field(data.label, "number", table.take(slice(1)).numbers(data.label).shape[1:]))


def _is_history(data: Data, table: Table, name: str) -> bool:
    return data.task == "seq2seq" and len(data.input or []) > 1 and isinstance(table.take(slice(1)).column(name), Lists)


def describe_column(table: Table, glance: Table, name: str, is_category: bool) -> Field:
    column = glance.columns[name]
    if is_category or (isinstance(column, Text) and not column.problem):
        return Field(name, "category")
    first = glance.numbers(name)
    is_empty = first.ndim == 1 and first[0] != first[0] and bool(np.isnan(table.numbers(name)).all())
    return Field(
        name, "date" if isinstance(column, Dates) else "number", first.shape[1:], unit_of(table, name), is_empty
    )


def agree(layouts: Sequence[Layout]) -> Layout:
    """What most owners have. A tie goes to the earlier owner, and keeps a column that only half of them have."""
    task = _commonest(layout.task for layout in layouts)
    layouts = [layout for layout in layouts if layout.task == task]
    by_name: dict[str, list[Field]] = {}
    for field in (field for layout in layouts for field in layout.inputs):
        by_name.setdefault("" if field.is_image else column_key(field.name), []).append(field)
    most = max(map(len, by_name.values()))
    inputs = [_agreed(fields) for fields in by_name.values() if 2 * len(fields) >= min(len(layouts), 2 * most)]
    return Layout(task, inputs, _agreed([layout.label for layout in layouts]))


def _agreed(fields: Sequence[Field]) -> Field:
    known = [field for field in fields if not field.is_empty] or fields
    kind, shape = _commonest((field.kind, field.shape) for field in known)
    if fields[0].is_image and kind != "floats" and any(field.shape[0] == 3 for field in fields):
        shape = (3, *shape[1:])  # grey images can be read as coloured ones without loss
    unit = _commonest([field.unit for field in fields if field.unit] or [""])
    return Field(_commonest(field.name for field in fields), kind, shape, unit)


def _commonest[T: Hashable](values: Iterable[T]) -> T:
    return Counter(values).most_common(1)[0][0]
