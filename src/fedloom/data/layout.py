"""Finds the header among the first rows of a sheet or text file, below any title."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from fedloom.data.limits import check_columns
from fedloom.data.prose import is_prose
from fedloom.errors import FedloomError

log = logging.getLogger("fedloom")

SAMPLE_ROWS = 200
_VALUE = re.compile(r"[(+\-$€£ ]*[.,]?\d[\d.,' :/\-+eETZ]*[%)€ ]*")  # a number or a date
_FACT = re.compile(r"(?i).*:$|export|generated|created|report|printed")  # as in "Exported, 2024-01-31" above the header

Row = Sequence[str]


@dataclass(frozen=True)
class Header:
    rows: int  # the rows that come before the data
    names: list[str]  # empty where a column has none


def usual_width(rows: Sequence[Row]) -> tuple[int, float]:
    """The commonest number of cells, and the share of rows that have it. Later rows count more than a title."""
    filled = [row for row in rows if any(cell.strip() for cell in row)]
    widths = Counter(len(row) for row in [*filled, *filled[len(filled) // 2 :]])
    width = max(widths, key=lambda width: (widths[width], width), default=0)
    return width, widths[width] / max(1, widths.total())


def find_header(name: str, rows: Sequence[Row], header_row: int | None) -> Header:
    rows = [[" ".join(cell.split()).strip('\ufeff\u200b"') for cell in row] for row in rows]
    width, _ = usual_width(rows)
    check_columns(name, width)
    if not width:
        raise FedloomError(f"{name} is empty.")
    if header_row == 0:
        return Header(0, [str(number) for number in range(1, width + 1)])
    if header_row is not None and header_row > len(rows):
        raise FedloomError(
            f"{name}: data.header_row = {header_row}, but the header must be in the first {len(rows)} rows."
        )
    index = _guess(name, rows, width) if header_row is None else header_row - 1
    if header_row is None and (above := [row for row in rows[:index] if any(row)]):
        log.warning(
            f"{name}: row {index + 1} is taken as the header, and {next(filter(None, above[0]))[:40]!r} above it as a "
            "title. If that is wrong, set data.header_row."
        )
    names = list(rows[index])
    while len(names) > width and not names[-1]:
        names.pop()
    if len(names) == width - 1 and all(len(row) < width or row[-1] for row in rows[index + 1 : index + 4]):
        raise FedloomError(f"{name}, row {index + 1}: the header has one name fewer than the rows have values. Add it.")
    if names[0].startswith("#") and len(names[0]) > 1:  # as numpy writes a header
        names[0] = names[0].lstrip("# ")
    return Header(index + 1, names + [""] * (width - len(names)))


def _guess(name: str, rows: Sequence[Row], width: int) -> int:
    filled = [index for index, row in enumerate(rows) if any(row)]
    body = [rows[index] for index in filled[len(filled) // 2 :] if len(rows[index]) == width][-30:]
    used = [column for column in range(width) if any(row[column] for row in body)]
    valued = [
        c for c in used if 2 * sum(bool(_VALUE.fullmatch(row[c])) for row in body) > sum(bool(row[c]) for row in body)
    ]

    def cell(index: int, column: int) -> str:
        return rows[index][column] if column < len(rows[index]) else ""

    def words(index: int) -> int:
        return sum(bool(cell(index, column)) and not _VALUE.fullmatch(cell(index, column)) for column in valued)

    def names(index: int) -> int:
        return sum(bool(cell(index, column)) for column in used)

    # Above the data stand the rows up to the first that has values and no word where the values belong.
    start = next(
        (
            i
            for i in filled
            if any(cell(i, column) for column in valued)  # pandas gives its index no name
            and not words(i)
            and 2 * names(i) > len(used)
            and len(rows[i]) == width
            and not _FACT.match(rows[i][0])
        ),
        None,
    )
    above = [index for index in filled[:50] if start is None or index < start]
    wide = [index for index in above if 2 * names(index) > len(used) or names(index) >= max(2, len(used) - 1)]
    if wide and not valued:  # in a table of words, values recur and a header's names do not
        others = [index for index in filled if rows[index] != rows[wide[0]]]
        if all(
            any(cell(index, column) == cell(wide[0], column) for index in others) for column in used
        ) or _is_an_example(rows[wide[0]], [rows[index] for index in others]):
            wide, start = [], wide[0]
    if wide:
        # Equal candidates: one that follows an empty row is the header, below a block of facts; else the first is.
        best = max(map(names, wide))
        full = [index for index in wide if names(index) == best and (not valued or words(index))] or wide
        after_gap = [
            index for index in full if valued and index and not any(rows[index - 1]) and words(index) == len(valued)
        ]
        return after_gap[-1] if after_gap else max(full, key=lambda index: (words(index), -index))
    first = filled[0] if start is None else start
    numbered = [int(cell(first, column)) for column in valued if cell(first, column).isdecimal()]
    if start is None or (len(numbered) > 2 and numbered == list(range(numbered[0], numbered[0] + len(valued)))):
        return first
    raise FedloomError(
        f"{name} seems to have no header: row {first + 1} holds values. Add one; or set data.header_row = 0 to "
        f"number the columns; or data.header_row = {first + 1} if that row is the header."
    )


def _is_an_example(first: Row, others: Sequence[Row]) -> bool:
    """A text beside a class that other rows have too."""
    columns = zip(first, zip(*(row for row in others if len(row) == len(first)), strict=True), strict=False)
    signs = [(is_prose([cell]) and is_prose(column), bool(cell) and cell in column) for cell, column in columns]
    return any(is_text for is_text, _ in signs) and any(recurs for _, recurs in signs)
