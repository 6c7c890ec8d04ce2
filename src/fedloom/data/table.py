"""Typed columns that remember which file and row they came from."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedloom.errors import FedloomError, suggest

Array = NDArray[Any]
MISSING_NUMBERS = ("", "na", "n/a", "nan", "null")


@dataclass(frozen=True)
class Text:
    """A text column: each row's index into `names`, or -1 for a gap."""

    codes: Array
    names: list[str]
    declared: bool = False  # the file lists these names, in this order, as its classes

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: Array | slice) -> Text:
        return Text(self.codes[rows], self.names, self.declared)

    def counts(self) -> dict[str, int]:
        """How often each name that is present occurs."""
        codes, counts = np.unique(self.codes[self.codes >= 0], return_counts=True)
        return {self.names[code]: count for code, count in zip(codes.tolist(), counts.tolist(), strict=True)}

    def positions_in(self, names: Sequence[str]) -> Array:
        """Each row's index into another list of names, or -1."""
        position = {name: index for index, name in enumerate(names)}
        return np.array([*(position.get(name, -1) for name in self.names), -1], np.int64)[self.codes]


@dataclass(frozen=True)
class Pictures:
    """Image files, not yet decoded."""

    files: Array  # of bytes objects

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, rows: Array | slice) -> Pictures:
        return Pictures(self.files[rows])


@dataclass(frozen=True)
class Unusable:
    """A column of a type that no task reads. It is an error only if the job needs it."""

    kind: str

    def __getitem__(self, rows: Array | slice) -> Unusable:
        return self


Column = Array | Text | Pictures | Unusable


@dataclass(frozen=True)
class Source:
    name: str
    rows: int
    first_row: int = 1  # 2 under a header, as a spreadsheet counts


@dataclass(frozen=True)
class Table:
    columns: dict[str, Column]
    sources: list[Source]
    origin: Array  # each row's position in the sources laid end to end

    @classmethod
    def of(cls, columns: dict[str, Column], source: Source) -> Table:
        if source.rows == 0:
            raise FedloomError(f"{source.name} has no rows.")
        return cls(columns, [source], np.arange(source.rows))

    def __len__(self) -> int:
        return len(self.origin)

    @property
    def name(self) -> str:
        return self.sources[0].name

    def take(self, rows: Array | slice) -> Table:
        return Table({name: column[rows] for name, column in self.columns.items()}, self.sources, self.origin[rows])

    def replacing(self, name: str, column: Column) -> Table:
        return Table(self.columns | {name: column}, self.sources, self.origin)

    def column(self, name: str) -> Column:
        if name not in self.columns:
            raise FedloomError(f"{self.name} has no column {name!r}. {suggest(name, self.columns, 'columns')}")
        return self.columns[name]

    def error_at(self, row: int, problem: str) -> FedloomError:
        position = int(self.origin[row])
        for source in self.sources:
            if position < source.rows:
                break
            position -= source.rows
        return FedloomError(f"{source.name}, row {position + source.first_row}: {problem}")

    def refuse(self, bad: Array, problem: str) -> None:
        """Raises for the first row that has a true value in `bad`."""
        if bad.any():
            raise self.error_at(int(bad.reshape(len(bad), -1).any(axis=1).argmax()), problem)

    def text(self, name: str) -> Text:
        column = self.column(name)
        if isinstance(column, np.ndarray) and column.size == len(column):
            values, codes = np.unique(column.ravel(), return_inverse=True)
            names = [str(value).removesuffix(".0") for value in values]
            return Text(np.where(column.ravel() != column.ravel(), -1, codes), names)
        if not isinstance(column, Text):
            raise FedloomError(f"{self.name}: column {name!r} should hold one name or number in each row.")
        return column

    def numbers(self, name: str) -> Array:
        """The column as numbers, with NaN for gaps."""
        column = self.column(name)
        if isinstance(column, Text):
            values, unreadable = parse_numbers(column)
            if unreadable.any():
                row = int(unreadable.argmax())
                raise self.error_at(
                    row,
                    f"{column.names[column.codes[row]]!r} in column {name!r} is not a number. "
                    "Correct it, or list the column in data.categorical if it holds names.",
                )
            return values
        if not isinstance(column, np.ndarray):
            kind = column.kind if isinstance(column, Unusable) else "images"
            raise FedloomError(f"{self.name}: column {name!r} holds {kind}, not numbers. Leave it out of data.input.")
        return column


def parse_numbers(column: Text) -> tuple[Array, Array]:
    """Each row as a number, and which rows are neither a number nor a gap."""
    values = np.full(len(column.names) + 1, np.nan)
    unreadable = np.zeros(len(values), bool)
    for code, name in enumerate(column.names):
        try:
            values[code] = float(name.replace("_", "?"))  # Python alone reads 1_2 as 12
        except ValueError:
            unreadable[code] = name.strip().lower() not in MISSING_NUMBERS
    return values[column.codes], unreadable[column.codes]


def natural_order(names: Sequence[str]) -> list[str]:
    """Sorted by value if all are numbers, else as text."""
    try:
        return sorted(names, key=lambda name: (float(name), name))
    except ValueError:
        return sorted(names)


def concatenate(tables: Sequence[Table]) -> Table:
    """Joins whole tables. They need the same columns, in any order."""
    first = tables[0]
    if len(tables) == 1:
        return first
    for table in tables[1:]:
        if different := sorted(set(table.columns) ^ set(first.columns)):
            raise FedloomError(f"Only one of {first.name} and {table.name} has the column {different[0]!r}.")
    sources = [source for table in tables for source in table.sources]
    return Table({name: _join(name, tables) for name in first.columns}, sources, np.arange(sum(map(len, tables))))


def _join(name: str, tables: Sequence[Table]) -> Column:
    parts: list[Any] = [table.columns[name] for table in tables]
    if unusable := [part for part in parts if isinstance(part, Unusable)]:
        return unusable[0]
    if any(isinstance(part, Text) for part in parts):
        texts = [table.text(name) for table in tables]
        names = list(dict.fromkeys(name for text in texts for name in text.names))
        return Text(np.concatenate([text.positions_in(names) for text in texts]), names, texts[0].declared)
    if all(isinstance(part, Pictures) for part in parts):
        return Pictures(np.concatenate([part.files for part in parts]))
    arrays = [table.numbers(name) for table in tables]
    for table, array in zip(tables, arrays, strict=True):
        # Bytes run to 255 and floats rarely do, so joining the two would mix scales.
        pixels_differ = array.ndim > 2 and (array.dtype == np.uint8) != (arrays[0].dtype == np.uint8)
        if array.shape[1:] != arrays[0].shape[1:] or pixels_differ:
            raise FedloomError(
                f"Column {name!r} has rows of {arrays[0].dtype} {arrays[0].shape[1:]} in {tables[0].name} "
                f"but {array.dtype} {array.shape[1:]} in {table.name}. Make them alike."
            )
    return np.concatenate(arrays)
