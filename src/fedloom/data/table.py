"""Typed columns that remember which file and row they came from."""

import dataclasses
import re
import unicodedata
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedloom.data.prose import spaced
from fedloom.errors import FedloomError, suggest

Array = NDArray[Any]
Rows = Array | slice
HOLDER = "(holder)"  # a column that names each row's file or folder, where there are several
_DAY = 86_400


@lru_cache(maxsize=1 << 17)
def column_key(name: str) -> str:
    """Equal for headers that differ only in letter case, or in the spaces, dashes and underscores between words."""
    return re.sub(r"(?<=\w)-(?=\w)|[\s_]+", "", unicodedata.normalize("NFKC", name)).casefold()


@dataclass(frozen=True)
class Text:
    """A text column: each row's index into `names`, or -1 for a gap."""

    codes: Array
    names: list[str]
    declared: bool = False  # the file lists these names, in this order, as its classes
    problem: str | None = None  # it looks like numbers or dates, and this is why it cannot be read as such

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: Rows) -> Text:
        return dataclasses.replace(self, codes=self.codes[rows])

    def counts(self) -> dict[str, int]:
        """How often each name that is present occurs."""
        codes, counts = np.unique(self.codes[self.codes >= 0], return_counts=True)
        return {self.names[code]: count for code, count in zip(codes.tolist(), counts.tolist(), strict=True)}

    def positions_in(self, names: Sequence[str]) -> Array:
        """Each row's index into another list of names, or -1."""
        position = {name: index for index, name in enumerate(names)}
        return np.array([*(position.get(name, -1) for name in self.names), -1], np.int32)[self.codes]

    def renamed(self, rename: Callable[[str], str | None]) -> Text:
        """Names that become equal are merged; those that become None are gaps."""
        new: list[Any] = [None] * len(self.names)
        for code in range(len(new)) if len(new) <= len(self) else np.unique(self.codes[self.codes >= 0]).tolist():
            new[code] = rename(self.names[code])
        names = [name for name in dict.fromkeys(new) if name is not None]
        return dataclasses.replace(self, codes=Text(self.codes, new).positions_in(names), names=names)

    def sample(self) -> list[str | None]:
        return self[spaced(len(self))].values().tolist()

    def values(self) -> Array:
        """Each row's name, or None."""
        if len(self.names) > len(self):  # a few rows of a column of free text
            return np.array([self.names[code] if code >= 0 else None for code in self.codes.tolist()], object)
        return np.array([*self.names, None], object)[self.codes]


@dataclass(frozen=True)
class Dates:
    seconds: Array  # since 1970, with NaN for gaps

    def __getitem__(self, rows: Rows) -> Dates:
        return Dates(self.seconds[rows])

    def as_numbers(self) -> Array:
        """Days since 1970, then the sine and cosine of the place in the year, the week and the day."""
        days = self.seconds.round() / _DAY
        angles = [2 * np.pi * (days % period) / period for period in (365.2425, 7, 1)]
        return np.stack([days, *(wave(angle) for angle in angles for wave in (np.sin, np.cos))], axis=1)


@dataclass(frozen=True)
class Pictures:
    """Image files, not yet decoded."""

    files: Array  # of each file's bytes or its Path
    lazy: bool | None = None  # decoded batch by batch; None leaves that to their size

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, rows: Rows) -> Pictures:
        return Pictures(self.files[rows], self.lazy)


@dataclass(frozen=True)
class Lists:
    """Any number of texts in each row: words, tags, answers or earlier turns."""

    rows: Array  # of tuples

    @classmethod
    def of(cls, rows: Iterable[Iterable[str]]) -> Lists:
        return cls(np.fromiter(map(tuple, rows), object))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: Rows) -> Lists:
        return Lists(self.rows[rows])


@dataclass(frozen=True)
class Answers(Lists):
    """Pieces of another column's text."""

    starts: Array  # of tuples: each answer's first character, or -1 where that is not known

    @classmethod
    def placed(cls, rows: Iterable[Sequence[tuple[str, int]]]) -> Answers:
        pairs = list(rows)
        texts, starts = (np.fromiter((tuple(pair[side] for pair in row) for row in pairs), object) for side in (0, 1))
        return cls(texts, starts)

    def __getitem__(self, rows: Rows) -> Answers:
        return Answers(self.rows[rows], self.starts[rows])

    def pairs(self) -> list[list[tuple[str, int]]]:
        return [list(zip(*row, strict=True)) for row in zip(self.rows, self.starts, strict=True)]


@dataclass(frozen=True)
class Unusable:
    """A column of a type that no task reads. It is an error only if the job needs it."""

    kind: str
    values: Array | None = None  # as Python objects, for a user's own preprocessing

    def __getitem__(self, rows: Rows) -> Unusable:
        return self if self.values is None else Unusable(self.kind, self.values[rows])


Column = Array | Text | Dates | Pictures | Lists | Unusable


@dataclass(frozen=True)
class Source:
    name: str
    places: Array | range  # each row's number as a spreadsheet or editor shows it, or its file's name
    units: Mapping[str, str] = field(default_factory=dict)  # written beside the numbers, by the column's key
    task: str | None = None  # the one that the file's format is made for

    def place(self, row: int) -> str:
        place = self.places[row]
        return f"{self.name}, {place if isinstance(place, str) else f'row {place}'}"


@dataclass(frozen=True)
class _Selection(Mapping[str, Column]):
    """Some rows of other columns, copied only when a column is asked for."""

    columns: Mapping[str, Column]
    rows: Array

    def __getitem__(self, name: str) -> Column:
        return self.columns[name][self.rows]

    def __contains__(self, name: object) -> bool:
        return name in self.columns

    def __iter__(self) -> Iterator[str]:
        return iter(self.columns)

    def __len__(self) -> int:
        return len(self.columns)


@dataclass(frozen=True)
class Table:
    columns: Mapping[str, Column]
    sources: list[Source]
    origin: Array  # each row's position in the sources laid end to end

    @classmethod
    def of(cls, columns: Mapping[str, Column], source: Source) -> Table:
        if not len(source.places):
            raise FedloomError(f"{source.name} has no rows.")
        return cls(columns, [source], np.arange(len(source.places), dtype=np.int32))

    def __len__(self) -> int:
        return len(self.origin)

    @property
    def name(self) -> str:
        return self.sources[0].name

    def take(self, rows: Rows) -> Table:
        columns, selection = self.columns, None
        if isinstance(columns, _Selection):
            selection = _Selection(columns.columns, columns.rows[rows])
        elif not isinstance(rows, slice):
            selection = _Selection(columns, rows)
        return Table(selection or {name: columns[name][rows] for name in columns}, self.sources, self.origin[rows])

    def whole(self) -> Table:
        """The rows taken, as a table of their own."""
        return Table.of(dict(self.columns), Source(self.name, range(len(self))))

    def slices(self, values: int, width: int | None = None) -> Iterator[Table]:
        """The table in pieces of about this many values, at `width` values a row if that is not the table's own."""
        width = width or sum(getattr(column, "size", 1) for column in self.take(slice(1)).columns.values())
        size = max(values // width, min(4096, 16 * len(self.columns)))  # each column of a piece has a fixed cost
        return (self.take(slice(start, start + size)) for start in range(0, len(self), size))

    def replacing(self, name: str, column: Column) -> Table:
        return Table(ChainMap({self.find(name) or name: column}, self.columns), self.sources, self.origin)  # type: ignore[arg-type]

    def find(self, name: str) -> str | None:
        """This table's own spelling of a column's name."""
        return name if name in self.columns else self._spellings.get(column_key(name))

    @cached_property
    def _spellings(self) -> dict[str, str]:
        return {column_key(name): name for name in self.columns}

    def column(self, name: str) -> Column:
        if (found := self.find(name)) is None:
            known = [own for own in self.columns if own != HOLDER]
            raise FedloomError(f"{self.name} has no column {name!r}. {suggest(name, known, 'columns')}")
        return self.columns[found]

    def error_at(self, row: int, problem: str) -> FedloomError:
        position = int(self.origin[row])
        for source in self.sources:
            if position < len(source.places):
                break
            position -= len(source.places)
        return FedloomError(f"{source.place(position)}: {problem}")

    def refuse(self, bad: Array, problem: str) -> None:
        """Raises for the first row that has a true value in `bad`."""
        if bad.any():
            raise self.error_at(int(bad.reshape(len(bad), -1).any(axis=1).argmax()), problem)

    def text(self, name: str) -> Text:
        column = self.column(name)
        if isinstance(column, Dates):
            column = np.where(
                np.isnan(column.seconds), np.datetime64("NaT"), np.nan_to_num(column.seconds).astype("M8[s]")
            )
        if isinstance(column, np.ndarray) and column.size == len(column):
            values, codes = np.unique(column.ravel(), return_inverse=True)
            whole = values.dtype.kind == "f"
            names = [str(int(v)) if whole and v.is_integer() else str(v).removesuffix("T00:00:00") for v in values]
            return Text(np.where(column.ravel() != column.ravel(), -1, codes), names)
        if not isinstance(column, Text):
            raise FedloomError(f"{self.name}: column {name!r} should hold one name or number in each row.")
        return column

    def texts(self, name: str) -> list[str]:
        """Each row's text. A gap is empty, and a list has a line for each item."""
        if isinstance(column := self.column(name), Lists):
            return ["\n".join(row) for row in column.rows]
        return [text or "" for text in self.text(name).values()]

    def lists(self, name: str) -> list[tuple[str, ...]]:
        """Each row's items. A text is cut at white space."""
        if isinstance(column := self.column(name), Lists):
            return column.rows.tolist()
        if isinstance(column, np.ndarray) and column.ndim == 2:  # numbered tags, in sentences of one length
            return [tuple(f"{value:g}" for value in row) for row in column.tolist()]
        return [tuple(text.split()) for text in self.texts(name)]

    def numbers(self, name: str) -> Array:
        """The column as numbers, with NaN for gaps."""
        column = self.column(name)
        if isinstance(column, Text):
            return self._numbers_in_text(name, column)
        if isinstance(column, Dates):
            return column.as_numbers()
        if not isinstance(column, np.ndarray):
            kind = "lists of unequal length or of text" if isinstance(column, Lists) else "images"
            kind = column.kind if isinstance(column, Unusable) else kind
            raise FedloomError(f"{self.name}: column {name!r} holds {kind}, not numbers. List it in data.ignore.")
        return column

    def _numbers_in_text(self, name: str, column: Text) -> Array:
        if column.problem:
            raise FedloomError(column.problem)
        values = np.full(len(column.names) + 1, np.nan)
        for code in dict.fromkeys(column.codes[column.codes >= 0].tolist()):
            try:
                values[code] = float(column.names[code].replace("_", "?"))  # Python alone reads 1_2 as 12
            except ValueError:
                raise self.error_at(
                    int((column.codes == code).argmax()), misfit(column.names[code], name, "number")
                ) from None
        return values[column.codes]


def misfit(value: str, column: str, kind: str) -> str:
    return (
        f"{value[:60]!r} in column {column!r} is not a {kind} like the others. Correct it; or add it to data.missing "
        "if it marks a gap; or list the column in data.categorical if it holds names."
    )


def natural_order(names: Sequence[str]) -> list[str]:
    """Numbers by value, also where they stand inside text."""

    def parts(name: str) -> tuple[list[Any], str]:
        pieces = re.split(r"([0-9]{1,30})", name.casefold())
        return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)], name

    try:
        return sorted(names, key=lambda name: (float(name), name))
    except ValueError:
        return sorted(names, key=parts)
