"""A party's columns as numbers. Nothing about them leaves the party, so it may use medians and quantiles."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fedloom.data.reading import Options
from fedloom.data.roles import loosely
from fedloom.data.table import Array, Table, natural_order
from fedloom.errors import FedloomError, listed
from fedloom.job.schema import Data
from fedloom.tasks.features import CategoryColumn, NumberColumn
from fedloom.tasks.holder import COMMON, categories
from fedloom.tasks.layout import Field, describe_column

log = logging.getLogger("fedloom")

MOST_INPUTS = 10_000
_FARTHEST = 50.0  # spreads from the median; what lies beyond counts as lying there
_MOST_NAMES = 200
_SAMPLE_ROWS = 1000
_LEAST_SPREAD = 1e-3  # of a direction, against the widest
_FAR, _FEW = 10.0, 0.2


@dataclass(frozen=True)
class Columns:
    numbers: list[NumberColumn]
    categories: list[CategoryColumn]  # rarer names and gaps have no input of their own

    @classmethod
    def learn(cls, data: Data, table: Table) -> Columns:
        glance, categorical = table.take(slice(1)), set(map(table.find, data.categorical or ()))
        spelt = [str(table.find(name)) for name in data.input or ()]
        fields = [describe_column(table, glance, name, name in categorical) for name in spelt]
        gaps = set(map(loosely, Options(data).category_gaps))
        named = [_category(table, field.name, gaps) for field in fields if field.kind == "category"]
        if unused := [own.name for own in named if not own.names]:
            log.warning(f"{table.name}: not used, since no value occurs {COMMON} times: {', '.join(unused)}.")
        numbers = [_number(table, field) for field in fields if field.kind != "category"]
        columns = cls(numbers, [own for own in named if own.names])
        if columns.width > MOST_INPUTS:
            raise FedloomError(f"{table.name} makes {columns.width:,} inputs, but a party can have {MOST_INPUTS:,}.")
        return columns

    @property
    def width(self) -> int:
        return sum(len(own.mean) for own in self.numbers) + sum(len(own.names) for own in self.categories)

    @property
    def names(self) -> list[str]:
        return [own.name for own in self.numbers] + [own.name for own in self.categories]

    @property
    def category_names(self) -> list[str]:
        return [own.name for own in self.categories]

    def encode(self, table: Table) -> Array:
        """Rows x inputs, with NaN for gaps."""
        encoded, start = np.empty((self.width, len(table)), np.float32), 0
        if not len(table):
            return encoded.T
        for number in self.numbers:
            with np.errstate(over="ignore"):
                values, gaps = number.encode(table)
            values = np.where(gaps, np.nan, values.clip(-_FARTHEST, _FARTHEST))
            encoded[start : (start := start + values.shape[1])] = values.T
        for category in self.categories:
            places, count = categories(table, category.name).positions_in(category.names), len(category.names)
            encoded[start : (start := start + count)] = np.arange(count)[:, None] == places
        return encoded.T

    def sources(self, encoded: Array) -> int:
        """How many things these rows tell: no more than their varied columns, nor than their directions."""
        sample = encoded[:: max(1, len(encoded) // _SAMPLE_ROWS)]
        values = np.nan_to_num(sample.astype(np.float64))
        is_varied = np.ptp(values, axis=0) > 0
        varied = sum(bool(is_varied[place].any()) for _, place in self._places())
        if varied < 2:
            return varied
        spectrum = np.linalg.svd(values[:, is_varied] - values[:, is_varied].mean(0), compute_uv=False)
        return min(varied, int((spectrum > _LEAST_SPREAD * spectrum[0]).sum()))

    def surprises(self, encoded: Array) -> Iterator[str]:
        """Signs that most of these rows are written in another way than the training rows."""
        for own, place in self._places() if len(encoded) else ():
            values = encoded[:, place]
            if isinstance(own, CategoryColumn):
                if len(values) >= COMMON and values.any(1).mean() < _FEW:
                    yield f"few values of {own.name!r} are among those that the model knows: {listed(own.names, 5)}"
            elif np.isnan(values).all() and len(values) >= COMMON:
                yield f"column {own.name!r} is empty"
            elif 2 * (abs(values) > _FAR).any(1).sum() > (~np.isnan(values)).any(1).sum():
                yield f"most values of {own.name!r} are far outside the training values. Check their unit"

    def _places(self) -> Iterator[tuple[NumberColumn | CategoryColumn, slice]]:
        start = 0
        for own in (*self.numbers, *self.categories):
            assert isinstance(own, NumberColumn | CategoryColumn)
            yield own, slice(start, start := start + len(own.mean if isinstance(own, NumberColumn) else own.names))


def _category(table: Table, name: str, gaps: set[str]) -> CategoryColumn:
    counts = categories(table, name).counts()
    common = [own for own in natural_order(list(counts)) if counts[own] >= COMMON and own not in gaps]
    return CategoryColumn(name, natural_order(sorted(common, key=lambda own: -counts[own])[:_MOST_NAMES]))


def _number(table: Table, field: Field) -> NumberColumn:
    values = table.numbers(field.name).reshape(len(table), -1).astype(np.float64)
    centres, spreads = zip(*(_centre_and_spread(own[np.isfinite(own)]) for own in values.T), strict=True)
    everywhere = list(range(values.shape[1]))
    return NumberColumn(field.name, list(centres), list(spreads), everywhere, field.kind == "date", field.unit)


def _centre_and_spread(values: Array) -> tuple[float, float]:
    """The median, and the deviation without the outermost hundredths. Two values come to lie 1 apart."""
    if not len(ordered := np.sort(values)):
        return 0.0, 1.0
    centre, tail = float(ordered[len(ordered) // 2]), (len(ordered) + 99) // 100 * (len(ordered) > 2)
    inner = ordered[tail : len(ordered) - tail] / 2 - centre / 2  # halves, since a difference may overflow
    if not (reach := float(abs(inner).max())):  # nearly all are equal
        others = abs(ordered[ordered != centre] / 2 - centre / 2)
        return centre, 2 * float(np.sort(others)[len(others) // 2]) if len(others) else 1.0
    is_flag = np.count_nonzero(np.diff(inner)) == 1
    return centre, 2 * reach * (1.0 if is_flag else float((inner / reach).std()))
