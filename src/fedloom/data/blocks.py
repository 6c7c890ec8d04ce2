"""From blocks of text cells to a table. Plain numbers are converted as they stream past; `cells` does the rest."""

import dataclasses
import logging
import re
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedloom.data import numbers, prose
from fedloom.data.arrow import release_memory, text_column, unique_names
from fedloom.data.cells import typed
from fedloom.data.reading import Options, is_id_name
from fedloom.data.table import Array, Column, Source, Table
from fedloom.errors import FedloomError

log = logging.getLogger("fedloom")

_TOTAL = re.compile(r"(?i)((grand|sub) ?)?(totals?|sum|summe|gesamt|average|mean|median|sd|std|stdev)( ?[(:].*)?")
_FOOTER_ROWS = 8
_SAMPLE_CELLS = 20_000


@dataclass(frozen=True)
class Block:
    columns: list[pa.Array]  # of text, with null for an empty cell
    places: Array

    @classmethod
    def of(cls, rows: Sequence[Sequence[str | None]], places: Sequence[int]) -> Block:
        return cls(
            [pa.array([cell or None for cell in cells], pa.string()) for cells in zip(*rows, strict=True)],
            np.array(places),
        )

    def row(self, index: int) -> list[str]:
        return [(column[index].as_py() or "").strip() for column in self.columns]

    def sample(self, column: int) -> list[str | None]:
        return self.columns[column][prose.spaced(len(self.places))].to_pylist()

    def keeping(self, kept: Array) -> Block:
        return self if kept.all() else Block([column.filter(kept) for column in self.columns], self.places[kept])


@dataclass(frozen=True)
class Grid:
    name: str
    folder: Path
    header: list[str]
    blocks: Callable[[], Iterator[Block]]  # may be called again
    is_sheet: bool = True  # people have edited it: it may hold empty rows, totals and notes
    point_is_safe: bool = True


def read_grid(grid: Grid, options: Options) -> Table:
    as_text = {index for index, name in enumerate(grid.header) if _stays_text(name, options)}
    while True:
        reader = _Reader(grid, options, as_text)
        if not (late := reader.read()):
            break
        as_text |= late  # their earlier cells are no longer at hand as text
    for note in reader.notes:
        log.warning(note)
    if not reader.places:
        raise FedloomError(f"{grid.name} has a header but no rows.")
    columns: list[tuple[str, Column]] = []
    for index, name in enumerate(grid.header):
        if index % max(1, len(grid.header) // 8) == 0:
            release_memory()  # the pieces of the columns joined so far
        parts = reader.parts.pop(index)
        if not isinstance(parts[0], pa.Array):
            column: Column = np.concatenate(parts)
        else:
            column = (_exact if is_id_name(name) else text_column)(pa.chunked_array(parts))
        if name or not isinstance(column, np.ndarray) or not np.isnan(column).all():
            columns.append((name or f"Unnamed: {index}", column))
    release_memory()
    table = Table.of(unique_names(grid.name, columns), Source(grid.name, np.concatenate(reader.places, dtype=np.int32)))
    table = typed(table, options, grid.folder, reader.mark, grid.point_is_safe)
    return _without_sums(table) if grid.is_sheet else table


def _stays_text(name: str, options: Options) -> bool:
    return options.keeps_text(name) or options.is_free_text(name, list)


def _without_sums(table: Table) -> Table:
    """Drops a last row that holds its columns' sums, whatever it calls itself."""
    columns = [c for c in table.columns.values() if isinstance(c, np.ndarray) and c[-1] == c[-1] and c[-1]]
    # Among counts that are mostly zero, a row may equal the sum of the rest by chance.
    sums = sum(
        bool(np.isclose(np.nansum(c[:-1], dtype=float), c[-1], rtol=1e-4) and np.count_nonzero(c[:-1]) > 4)
        for c in columns
    )
    if 2 * sums <= len(columns):
        return table
    source = table.sources[0]
    log.warning(f"{source.place(-1)}: skipped, since it holds the sums of the rows above.")
    return Table.of(table.take(slice(-1)).columns, dataclasses.replace(source, places=source.places[:-1]))


class _Reader:
    def __init__(self, grid: Grid, options: Options, as_text: set[int]) -> None:
        self._grid, self._options, self._as_text = grid, options, set(as_text)
        self._gaps = pa.array(options.number_gaps)
        self._gaps_look_numeric = any(re.search(r"\d", str(value)) for value in options.settings.missing or [])
        self.parts: dict[int, list[Array | pa.Array]] = {index: [] for index in range(len(grid.header))}
        self.places: list[Array] = []
        self.notes: list[str] = []
        self.mark: str | None = None

    def read(self) -> set[int]:
        """Returns the columns that turned out, after the first block, not to be plain numbers."""
        late: set[int] = set()
        pending: deque[Future[list[Array | pa.Array]]] = deque()

        def keep(converted: list[Array | pa.Array]) -> None:
            for index, values in enumerate(converted):
                self.parts[index].append(values)
                late.update([index] if isinstance(values, pa.Array) and index not in self._as_text else [])

        with ThreadPoolExecutor(2) as pool:
            for block in self._blocks():
                if not self.places:
                    self.mark = self._options.settings.decimal or _mark_in(block)
                    converted = self._convert(block)
                    self._as_text |= {index for index, values in enumerate(converted) if isinstance(values, pa.Array)}
                    keep(converted)
                else:
                    pending.append(pool.submit(self._convert, block))
                self.places.append(block.places)
                if len(pending) > 2:
                    keep(pending.popleft().result())
            for future in pending:
                keep(future.result())
        return late

    def _blocks(self) -> Iterator[Block]:
        held: Block | None = None
        for block in self._grid.blocks():
            block = self._without_furniture(block) if self._grid.is_sheet else block
            if len(block.places):
                yield from [held] if held else []
                held = block
        if held and len((held := self._without_footer(held) if self._grid.is_sheet else held).places):
            yield held

    def _without_furniture(self, block: Block) -> Block:
        """Without empty rows, and headers repeated where files were pasted together."""
        empty = np.ones(len(block.places), bool)
        for column in block.columns:
            if not (empty := empty & ~numbers.matches(column, r"[^\s\x1a]")).any():
                break
        header = self._grid.header
        named = next(index for index, name in enumerate([*header, "?"]) if name) % len(header)
        for row in np.flatnonzero(pc.ends_with(block.columns[named], header[named]).fill_null(False)):
            if len(header) > 1 and [cell.lstrip("\ufeff") for cell in block.row(int(row))] == header:
                empty[row] = True
                self.notes.append(f"{self._grid.name}, row {block.places[row]}: skipped a repeat of the header.")
        return block.keeping(~empty)

    def _without_footer(self, block: Block) -> Block:
        kept = np.ones(len(block.places), bool)
        for index in reversed(range(len(kept))[-_FOOTER_ROWS:]):
            row = block.row(index)
            cells = [cell for cell in row if cell]
            total = _TOTAL.fullmatch(cells[0]) and not any(cells[0] in block.row(i) for i in range(index)[-50:])
            if not (total or (len(row) > 2 and len(cells) == 1 and is_note(cells[0]))):
                break
            if self._holds_free_text(block, row):
                break
            kept[index] = False
            self.notes.append(skipped_note(self._grid.name, block.places[index], cells[0]))
        return block.keeping(kept)

    def _holds_free_text(self, block: Block, row: list[str]) -> bool:
        """Such a row is an example, though it may read like a note. Any column of a text task might be its input."""
        return any(
            cell and self._options.is_free_text(name, partial(block.sample, index))
            for index, (name, cell) in enumerate(zip(self._grid.header, row, strict=True))
        )

    def _convert(self, block: Block) -> list[Array | pa.Array]:
        return [cells if index in self._as_text else self._plain(cells) for index, cells in enumerate(block.columns)]

    def _plain(self, cells: pa.Array) -> Array | pa.Array:
        """The cells as numbers, or as they are."""
        digits = cells
        if self.mark == "," or (self.mark is None and not self._grid.point_is_safe):
            if _holds(cells, b"."):
                return cells
            digits = pc.replace_substring(cells, ",", ".") if self.mark else cells
        values = None if self._gaps_look_numeric else _cast(digits)
        if values is None:
            gaps = pc.is_in(pc.utf8_lower(pc.utf8_trim_whitespace(cells)), self._gaps)
            values = _cast(digits := pc.if_else(gaps, None, pc.utf8_trim_whitespace(digits)))
        if values is None or _has_leading_zero(digits):
            return cells
        return numbers.narrowed(values)


def _exact(cells: pa.ChunkedArray) -> Column:
    """As text; or as integers where that loses nothing, since a million ids are far lighter so."""
    if cells.null_count or not pc.all(pc.match_substring_regex(cells, r"^(0|[1-9]\d{0,17})$")).as_py():
        return text_column(cells)
    return np.concatenate([chunk.cast(pa.int64()) for chunk in cells.chunks])


def is_note(cell: str) -> bool:
    """A row's only cell is a remark, not a row cut short, if it is words rather than an id or a number."""
    return bool(re.search(r"[^\W\d]{2}.* |\d [^\W\d]{2}|^[#*-]{1,3} |^[-=*_]{3}", cell))


def skipped_note(name: str, place: int, text: str) -> str:
    return f"{name}, row {place}: skipped {text[:40]!r}, which stands below the table and is not a row of data."


def _cast(cells: pa.Array) -> Array | None:
    try:
        return cells.cast(pa.float64()).to_numpy(zero_copy_only=False)
    except pa.ArrowInvalid:
        return None


def _bytes(cells: pa.Array) -> tuple[Array, Array]:
    """The offsets and characters of the cells, which numpy searches many times quicker than a regular expression."""
    _, offsets, characters = cells.buffers()
    return np.frombuffer(offsets, np.int32)[cells.offset :][: len(cells) + 1], np.frombuffer(
        characters or b"", np.uint8
    )


def _holds(cells: pa.Array, character: bytes) -> bool:
    offsets, characters = _bytes(cells)
    return bool((characters[offsets[0] : offsets[-1]] == character[0]).any())


def _has_leading_zero(cells: pa.Array) -> bool:
    offsets, characters = _bytes(cells)
    starts = offsets[:-1][np.diff(offsets) > 1]
    return bool(((characters.take(starts) == ord("0")) & (characters.take(starts + 1) - np.uint8(ord("0")) < 10)).any())


def _mark_in(block: Block) -> str | None:
    """The decimal mark that the first rows prove, if they agree."""
    rows = max(2, _SAMPLE_CELLS // len(block.columns))
    cells = pc.utf8_trim_whitespace(pa.concat_arrays([column[:rows] for column in block.columns]).drop_null())
    votes = +Counter(numbers.Candidates.of(cells).votes(np.ones(len(cells))))
    return next(iter(votes)) if len(votes) == 1 else None
