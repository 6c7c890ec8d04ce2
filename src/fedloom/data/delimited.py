"""CSV, TSV and their relatives."""

import csv
import io
import itertools
import logging
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import csv as arrow_csv

from fedloom.data.blocks import Block, Grid, is_note, read_grid, skipped_note
from fedloom.data.layout import SAMPLE_ROWS, Header, find_header, usual_width
from fedloom.data.limits import open_binary
from fedloom.data.reading import Options
from fedloom.data.table import Table, Text
from fedloom.data.text_files import check_encoding, open_text
from fedloom.errors import FedloomError
from fedloom.job.schema import TEXT_TASKS

log = logging.getLogger("fedloom")

_DELIMITERS = "\t;|,"  # where two fit, the earlier is meant: commas also stand inside numbers and text
_SAMPLE_CHARACTERS = 1 << 21
_BLOCK_BYTES = 1 << 21
_MOST_ODD_ROWS = 100_000
_QUOTED = re.compile(r'"([^"]|"")*+" *')


def read_delimited(path: Path, options: Options) -> Table:
    settings = options.settings
    with open_text(path, settings.encoding) as file:
        sample = file.read(_SAMPLE_CHARACTERS)
    check_encoding(path, settings.encoding, sample, is_free_text=options.task in TEXT_TASKS)
    lines = list(itertools.islice(io.StringIO(sample, newline=""), 5 * SAMPLE_ROWS))
    if len(sample) == _SAMPLE_CHARACTERS and len(lines) < 5 * SAMPLE_ROWS and len(lines := lines[:-1]) < 2:
        raise FedloomError(f"{path} has rows of more than the limit of {_SAMPLE_CHARACTERS // 2:,} characters.")
    announced = re.fullmatch(r'"?sep=(.)"?\s*', lines[0]) if lines else None  # Excel's own hint
    lines[:1] = ["\n"] if announced else lines[:1]
    delimiter = settings.delimiter or (announced[1] if announced else max(_DELIMITERS, key=partial(_fit, lines)))
    quoted = delimiter != "\t" or not _has_bare_quotes(path, options)
    rows, line_counts = _records(lines, delimiter, quoted)
    header = find_header(str(path), rows, settings.header_row)
    skipped_lines = line_counts[header.rows - 1] if header.rows else int(bool(announced))
    remarks: dict[int, str] = {}
    blocks = partial(_blocks, path, settings.encoding, delimiter, quoted, header, skipped_lines, remarks)
    table = read_grid(Grid(str(path), path.parent, header.names, blocks, point_is_safe=delimiter != ";"), options)
    for place, text in remarks.items():
        log.warning(skipped_note(str(path), place, text))
    _check_quotes(table, delimiter, len(header.names), options)
    written = rows[header.rows - 1][1:] if header.rows else []
    return _without_padding(table, options) if written and all(name[:1] == " " for name in written) else table


def _without_padding(table: Table, options: Options) -> Table:
    """The header shows that a space follows each delimiter. It is no part of a text, nor are the quotes that it hid."""

    def unpadded(cell: str) -> str | None:
        if cell.startswith(" ") and _QUOTED.fullmatch(cell := cell[1:]):
            return cell.rstrip()[1:-1].replace('""', '"')
        return cell or None

    for name, column in list(table.columns.items())[1:]:
        if isinstance(column, Text) and options.is_free_text(name, column.sample):
            table = table.replacing(name, column.renamed(unpadded))
    return table


def _has_bare_quotes(path: Path, options: Options) -> bool:
    """Corpora are often written with tabs and no quoting, so that a quote which opens a cell is part of its text."""
    if options.task not in (None, *TEXT_TASKS):
        return False
    widths, found = set(), False
    with open_text(path, options.settings.encoding) as file:
        for line in itertools.islice(file, None if options.task else 5 * SAMPLE_ROWS):
            if line.strip():
                widths.add(line.count("\t"))
                cells = line.rstrip("\r\n").split("\t") if '"' in line else []
                found = found or any(cell.startswith('"') and not _QUOTED.fullmatch(cell) for cell in cells)
    return found and len(widths) == 1


def _records(lines: list[str], delimiter: str, quoted: bool = True) -> tuple[list[list[str]], list[int]]:
    """The first rows, and the number of lines read up to the end of each."""
    reader = csv.reader(lines, delimiter=delimiter, quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE)
    rows, line_counts = [], []
    try:
        for row in itertools.islice(reader, SAMPLE_ROWS):
            rows.append(row)
            line_counts.append(reader.line_num)
    except csv.Error:  # a very long cell; the rows before it will do
        pass
    return rows, line_counts


def _fit(lines: list[str], delimiter: str) -> float:
    rows, _ = _records(lines, delimiter)
    width, share = usual_width(rows)
    has_header = any(
        len(row) == width and sum(bool(re.search(r"[^\W\d]", cell)) for cell in row) > 1 for row in rows[:50]
    )
    return (round(share, 1) + has_header / 2) * (width > 1) + (width <= 1 and delimiter == ",") / 10


def _blocks(
    path: Path,
    encoding: str | None,
    delimiter: str,
    quoted: bool,
    header: Header,
    skipped_lines: int,
    remarks: dict[int, str],
) -> Iterator[Block]:
    odd: dict[int, Any] = {}  # rows of another width, by their number

    def set_aside(row: Any) -> str:
        odd[row.number - skipped_lines + header.rows] = row
        return "skip" if len(odd) < _MOST_ODD_ROWS else "error"

    def check_odd_rows(last_data_row: float) -> None:
        for place, row in odd.items():
            if not (text := row.text.strip(f' \t\x1a"{delimiter}')):
                continue
            if row.actual_columns > 1 or not is_note(text) or (place < last_data_row and not text.startswith("#")):
                raise FedloomError(
                    f"{path}, row {place}: it has {row.actual_columns} values, but the header has {len(names)}. "
                    f"Mend the row; a value that holds {delimiter!r} needs quotes around it."
                )
            remarks[place] = text

    names = [str(index) for index in range(len(header.names))]
    reading = arrow_csv.ReadOptions(
        use_threads=False,
        block_size=_BLOCK_BYTES,
        skip_rows=skipped_lines,
        column_names=names,
        encoding=encoding or "utf8",
    )
    parsing = arrow_csv.ParseOptions(
        delimiter=delimiter,
        quote_char=quoted and '"',
        newlines_in_values=True,
        ignore_empty_lines=False,
        invalid_row_handler=set_aside,
    )
    cells = arrow_csv.ConvertOptions(
        column_types=dict.fromkeys(names, pa.string()), null_values=[""], strings_can_be_null=True
    )
    place, last_data_row = header.rows, 0
    try:
        with open_binary(path) as file, arrow_csv.open_csv(file, reading, parsing, cells) as reader:
            for batch in filter(len, reader):
                candidates = np.arange(place + 1, place + 1 + len(batch) + len(odd))
                places = candidates[~np.isin(candidates, list(odd))][: len(batch)]
                place = int(places[-1])
                filled = np.flatnonzero(batch.column(0).is_valid())
                last_data_row = int(places[filled[-1]]) if len(filled) else last_data_row
                check_odd_rows(last_data_row)
                yield Block(batch.columns, places)
    except (pa.ArrowInvalid, UnicodeError) as error:
        check_odd_rows(np.inf)
        with open_text(path, encoding) as file:  # names the cause, if it is the encoding
            while file.read(_BLOCK_BYTES):
                pass
        if "Empty CSV" not in str(error) and "Could not skip" not in str(error):
            raise FedloomError(
                f"{path} cannot be read after row {place}; is a quote left open? ({str(error)[:200]})"
            ) from None
    check_odd_rows(last_data_row)


def _check_quotes(table: Table, delimiter: str, width: int, options: Options) -> None:
    """A stray quote swallows the rows that follow it into one cell, and can leave the file well-formed."""
    for name, column in table.columns.items():
        for code, cell in enumerate(column.names if isinstance(column, Text) and width > 2 else []):
            if "\n" in cell and cell.count(delimiter) == cell.count("\n") * (width - 1):
                if options.is_free_text(name, table.text(name).sample) and not _reads_like_rows(cell, delimiter, width):
                    continue
                row = int((table.text(name).codes == code).argmax())
                raise table.error_at(
                    row, f"a quote in column {name!r} is never closed, so it swallows later rows. Remove it."
                )


def _reads_like_rows(cell: str, delimiter: str, width: int) -> bool:
    """A text has that many commas now and then, but a space or a line's end follows them, or they part thousands."""
    inner = cell.split("\n")[1:-1]
    is_punctuated = re.search(rf"{re.escape(delimiter)}(\s|$)|\d,\d{{3}}\b", cell)
    return bool(inner) and not is_punctuated and all(line.count(delimiter) == width - 1 for line in inner)
