"""Excel and OpenDocument workbooks."""

from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

from fedloom.data.blocks import Block, Grid, read_grid
from fedloom.data.layout import SAMPLE_ROWS, find_header
from fedloom.data.limits import check_archive, open_seekable
from fedloom.data.reading import Options
from fedloom.data.table import Table
from fedloom.errors import FedloomError, suggest

_BLOCK_ROWS = 20_000

_EXACT_BELOW = 1e15


def read_workbook(path: Path, options: Options) -> Table:
    try:
        with open_seekable(path) as file:
            check_archive(path, file)
            rows = _sheet_rows(path, CalamineWorkbook.from_filelike(file), options.settings.sheet)
    except CalamineError as error:
        raise FedloomError(f"{path} is not a readable workbook ({error}). Save it again as .xlsx or .csv.") from None
    header = find_header(str(path), [list(map(_text, row)) for row in rows[:SAMPLE_ROWS]], options.settings.header_row)

    def blocks() -> Iterator[Block]:
        for start in range(header.rows, len(rows), _BLOCK_ROWS):
            part = rows[start : start + _BLOCK_ROWS]
            yield Block.of([list(map(_text, row)) for row in part], range(start + 1, start + 1 + len(part)))

    return read_grid(Grid(str(path), path.parent, header.names, blocks), options)


def _sheet_rows(path: Path, book: CalamineWorkbook, wanted: str | None) -> list[list[Any]]:
    if wanted is not None and wanted not in book.sheet_names:
        raise FedloomError(f"data.sheet: {path} has no sheet {wanted!r}. {suggest(wanted, book.sheet_names, 'sheets')}")
    names = [wanted] if wanted else [s.name for s in book.sheets_metadata if s.visible == SheetVisibleEnum.Visible]
    filled = [sheet for name in names if (sheet := book.get_sheet_by_name(name, load_merged_cells=False)).height]
    sheets = [sheet for sheet in filled if sheet.height > 1] or filled[:1]
    tables = [sheet for sheet in sheets if sheet.width > 1] or sheets  # a single column beside a table is a note
    if len(tables) > 1:
        raise FedloomError(
            f"{path} has several sheets with data. Set data.sheet to one of: {', '.join(s.name for s in tables)}."
        )
    return tables[0].to_python(skip_empty_area=False) if tables else []


def _text(cell: Any) -> str:
    if isinstance(cell, int | float) and abs(cell) >= _EXACT_BELOW:
        return f"{Decimal(repr(cell)).normalize():e}"  # all its digits would suggest that they are known
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)
