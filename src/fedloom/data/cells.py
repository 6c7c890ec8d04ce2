"""Decides what each text column of one file holds: numbers, dates, image paths or names.

A column's own values settle its decimal mark or date order; failing that, the job does, then the rest of the file.
What stays in doubt is kept as text with a `problem`, which is raised only if the job uses the column.
"""

import dataclasses
import re
import unicodedata
from collections import Counter
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedloom.data import dates, numbers
from fedloom.data.images import IMAGE_SUFFIXES
from fedloom.data.reading import Options
from fedloom.data.table import Array, Column, Dates, Pictures, Table, Text, column_key, misfit

_GLANCE = 200
_FEW_VALUES = 12
_UNTIDY = r"^$|^ | $|[^ !#-~]"
_WRAPPED = re.compile(r'=?"(.*)"', re.DOTALL)  # Excel's ="007", and quotes that a space hid from the parser


def typed(
    table: Table, options: Options, folder: Path | None, mark: str | None = None, point_is_safe: bool = True
) -> Table:
    """`mark` is the decimal mark already seen in the file. Unless `point_is_safe`, 1.234 alone is in doubt."""
    columns = dict(table.columns)
    texts: dict[str, _Cells] = {}
    for name, column in columns.items():
        if isinstance(column, Text) and not (column.declared or options.is_free_text(name, column.sample)):
            is_tidy = not numbers.matches(pa.array(column.names, pa.large_string()), _UNTIDY).any()
            columns[name] = tidy = column if is_tidy else column.renamed(_tidy)
            if not options.keeps_text(name):
                texts[name] = _Cells(table, name, tidy, options)
    marks: Counter[str] = Counter([mark] if mark else [])
    orders: Counter[bool] = Counter()
    for cells in texts.values():
        marks += Counter(cells.numeric.votes(cells.counts) if cells.numeric else {})
        orders += Counter(cells.dated.votes(cells.counts) if cells.dated else {})
    settings = options.settings
    file_mark = settings.decimal or _unanimous(marks)
    file_order = _unanimous(orders) if settings.day_first is None else settings.day_first
    for name, cells in texts.items():
        if not cells.counts.any():
            columns[name] = np.full(len(table), np.nan, np.float32)
        elif cells.numeric:
            columns[name] = cells.as_numbers(cells.numeric, file_mark, point_is_safe)
        elif cells.dated:
            columns[name] = cells.as_dates(cells.dated, file_order)
        elif cells.mostly(np.array([name.lower().endswith(IMAGE_SUFFIXES) for name in cells.text.names])):
            columns[name] = _pictures(cells.text, Path(settings.image_folder or folder or "."))
    units = {column_key(name): cells.unit for name, cells in texts.items() if cells.unit}
    return Table.of(columns, dataclasses.replace(table.sources[0], units=units))


class _Cells:
    def __init__(self, table: Table, name: str, text: Text, options: Options) -> None:
        self._table, self._name, self.text = table, name, text
        self.unit = ""
        self._cells = pa.array(text.names, pa.string())
        gaps = pc.is_in(pc.utf8_lower(self._cells), pa.array(options.number_gaps)).to_numpy(zero_copy_only=False)
        self.counts = np.bincount(text.codes[text.codes >= 0], minlength=len(text.names)) * ~gaps

    def mostly(self, marked: Array) -> bool:
        return bool(2 * self.counts[marked].sum() > self.counts.sum())

    @cached_property
    def numeric(self) -> numbers.Candidates | None:
        if not any(fits.any() for fits in numbers.Candidates.of(self._cells[:_GLANCE]).fits.values()):
            return None
        if (numbers.matches(self._cells, r"^0\d+$") & (self.counts > 0)).any():
            return None  # a code, such as 007
        found = numbers.Candidates.of(self._cells)
        readable = (found.fits["."] | found.fits[","]) & (self.counts > 0)
        few = (
            np.count_nonzero(self.counts) <= _FEW_VALUES
            and 10 * self.counts[self.counts < 10].sum() < self.counts.sum()
        )
        if few and 10 * self.counts[~readable].sum() >= self.counts.sum() >= 100:
            return None  # too common for a slip: grades such as 2, 3, 4 and 5more
        words = {unit for unit in found.units[readable] if unit.isalpha()}
        return found if self.mostly(readable) and len(words) < 2 else None  # "1 day" and "2 weeks" are names

    @cached_property
    def dated(self) -> dates.Candidates | None:
        if (
            self.numeric
            or not len(self._cells)
            or not self._date_like(dates.Candidates.of(self._cells[:_GLANCE])).any()
        ):
            return None
        found = dates.Candidates.of(self._cells)
        return found if self.mostly(self._date_like(found)) else None

    def as_numbers(self, found: numbers.Candidates, file_mark: str | None, point_is_safe: bool) -> Column:
        mark = _majority(found.votes(self.counts)) or file_mark
        doubtful = numbers.matches(found.digits, "," if point_is_safe else "[.,]") & found.fits["."]
        if mark is None and (doubtful & (self.counts > 0)).any():
            return self._in_doubt(
                doubtful, 'a fraction or thousands. Set data.decimal = "," or "." to say which mark is the decimal one'
            )
        readable = found.fits[mark or "."] & (self.counts > 0)
        # A bare number may stand among amounts of one currency, but not among percentages.
        units: Counter[str] = Counter()
        for unit in set(found.units[readable]):
            units[unit] = int(self.counts[readable & (found.units == unit)].sum())
        unit = "%" if units["%"] > units[""] else max(units.keys() - {"", "%"}, key=lambda u: (units[u], u), default="")
        self.unit = unit
        readable &= (found.units == unit) | ((found.units == "") & (unit != "%"))
        return self._misfit(readable, "number") or numbers.narrowed(self._by_row(found.values(mark or ".", readable)))

    def as_dates(self, found: dates.Candidates, file_order: bool | None) -> Column:
        order = _majority(found.votes(self.counts))
        order = file_order if order is None else order
        doubtful = np.nan_to_num(found.seconds[True] - found.seconds[False]) != 0
        if order is None and doubtful.any():
            return self._in_doubt(doubtful, "day first or month first. Set data.day_first = true or false")
        seconds = np.where(self.counts > 0, found.seconds[bool(order)], np.nan)
        return self._misfit(~np.isnan(seconds), "date") or Dates(self._by_row(seconds))

    def _date_like(self, found: dates.Candidates) -> Array:
        return ~(np.isnan(found.seconds[True]) & np.isnan(found.seconds[False]))

    def _by_row(self, values: Array) -> Array:
        return np.append(values, np.nan)[self.text.codes]

    def _first(self, marked: Array) -> tuple[int, str]:
        row = int(np.append(marked, False)[self.text.codes].argmax())
        return row, self.text.names[self.text.codes[row]]

    def _misfit(self, readable: Array, kind: str) -> Text | None:
        if not (wrong := ~readable & (self.counts > 0)).any():
            return None
        row, value = self._first(wrong)
        return dataclasses.replace(self.text, problem=str(self._table.error_at(row, misfit(value, self._name, kind))))

    def _in_doubt(self, doubtful: Array, choice: str) -> Text:
        row, value = self._first(doubtful)
        error = self._table.error_at(row, f"{value!r} in column {self._name!r} could be {choice}.")
        return dataclasses.replace(self.text, problem=str(error))


def _tidy(cell: str) -> str | None:
    cell = unicodedata.normalize("NFC", cell.strip().strip("\u200b\ufeff"))
    return (found[1] if cell.endswith('"') and (found := _WRAPPED.fullmatch(cell)) else cell) or None


def _majority(votes: Mapping[Any, int]) -> Any:
    return max(votes, key=votes.__getitem__) if any(votes.values()) else None


def _unanimous(votes: Counter[Any]) -> Any:
    return next(iter(votes)) if len(votes) == 1 else None


def _pictures(text: Text, folder: Path) -> Pictures:
    paths = [folder / name.replace("\\", "/") for name in text.names]
    return Pictures(np.array([*paths, None], object)[text.codes])
