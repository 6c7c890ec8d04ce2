"""Checks that files mean the same by the numbers in a column."""

import itertools
import logging
from collections.abc import Sequence

import numpy as np

from fedloom.data.table import Array, Table, column_key

log = logging.getLogger("fedloom")

_LARGEST_FRACTION = 1.5
_SAMPLE_ROWS = 1000
_OTHER_SCALE = 30


def unit_of(table: Table, name: str) -> str:
    """The first unit that any of the table's files writes in the column."""
    return next(filter(None, (source.units.get(column_key(name)) for source in table.sources)), "")


def check_unit(table: Table, name: str, values: Array, unit: str, usual_size: float) -> None:
    """Refuses rows in another unit than the training rows', whose values are about `usual_size`."""
    if not (unit or unit_of(table, name)):
        return
    source_of_row = np.searchsorted(np.cumsum([len(source.places) for source in table.sources]), table.origin, "right")
    for index, source in enumerate(table.sources):
        own = source.units.get(column_key(name), "")
        wrong = (source_of_row == index) & ~np.isnan(values[:, 0])
        if (unit, own) == ("%", ""):  # bare fractions are the same thing, as a spreadsheet stores them
            wrong &= abs(values[:, 0]) > _LARGEST_FRACTION
        elif (unit, own) == ("", "%"):
            wrong &= usual_size > _LARGEST_FRACTION
        elif own == unit or not (own and unit):
            continue
        table.refuse(
            wrong,
            f"column {name!r} is in {own or 'bare numbers'} here, but in {unit or 'bare numbers'} in training rows. "
            "Write it alike in all files.",
        )


def warn_of_other_scales(tables: Sequence[Table], name: str) -> None:
    """Sites differ, but hardly so much that one's values are all many times another's."""
    samples = [(abs(table.numbers(name)[:_SAMPLE_ROWS]), table.name) for table in tables]
    ranges = sorted((*np.quantile(v[v > 0], [0.1, 0.9]), file) for v, file in samples if (v > 0).sum() >= 5)
    for (_, high, small), (low, _, large) in itertools.pairwise(ranges):
        if low > _OTHER_SCALE * high:
            log.warning(
                f"Column {name!r} is about {high:.3g} in {small} but {low:.3g} in {large}. "
                "Check its unit and its decimal mark."
            )
