"""JSON and JSON Lines."""

import contextlib
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from fedloom.data.blocks import Block, Grid, read_grid
from fedloom.data.limits import check_columns
from fedloom.data.reading import Options
from fedloom.data.squad import begins_questions, read_questions
from fedloom.data.table import Column, Table
from fedloom.data.text_files import open_text
from fedloom.data.values import nested_column, well_formed
from fedloom.errors import FedloomError

_BLOCK_ROWS = 5000


class _Number(str):
    """Stays as written, so that it takes the same path as a CSV file's."""

    __slots__ = ()


_DECODER = json.JSONDecoder(parse_float=_Number, parse_int=_Number, parse_constant=_Number)
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")

Placed = tuple[int, Any]


def read_json(path: Path, options: Options) -> Table:
    chunks: list[tuple[dict[str, pa.Array], list[int]]] = []
    lists: dict[str, dict[int, Any]] = {}
    names: dict[str, None] = {}
    count = 0
    try:
        records = _records(path, options.settings.encoding)
        first = list(itertools.islice(records, 1))
        records = itertools.chain(first, records)
        if first and begins_questions(first[0][1]):
            return read_questions(path, records)
        if first and isinstance(first[0][1], str):  # a bare list of texts
            records = ((place, {options.only_input or "text": text}) for place, text in records)
        while placed := list(itertools.islice(records, _BLOCK_ROWS)):
            rows = [_flat(path, place, record) for place, record in placed]
            names |= dict.fromkeys(name for row in rows for name in row)
            check_columns(path, len(names))
            columns = {name: _cells([row.get(name) for row in rows], name, count, lists) for name in names}
            chunks.append((columns, [place for place, _ in placed]))
            count += len(rows)
    except RecursionError:
        raise FedloomError(f"{path} is nested too deeply to be a table.") from None
    if not names:
        raise FedloomError(f"{path} has no rows.")

    def blocks() -> Iterator[Block]:
        for columns, places in chunks:
            yield Block([columns.get(name, pa.nulls(len(places), pa.string())) for name in names], np.array(places))

    table = read_grid(Grid(str(path), path.parent, [name.strip() for name in names], blocks, is_sheet=False), options)
    for name, values in lists.items():
        cells = [cell for block in blocks() for cell in block.columns[list(names).index(name)].to_pylist()]
        column = _list_column([values.get(row, cell) for row, cell in enumerate(cells)], name, options)
        table = table.replacing(name.strip(), column)
    return table


def _records(path: Path, encoding: str | None) -> Iterator[Placed]:
    """Each record with its line in JSON Lines, or its position from 1 in a JSON document."""
    with open_text(path, encoding) as file:
        lines = ((number, line) for number, line in enumerate(file, 1) if line.strip())
        first = list(itertools.islice(lines, 2))
        if (
            len(first) == 2
            and first[0][1].strip().endswith("}")
            and first[1][1].lstrip().startswith("{")
            and first[0][1].lstrip().startswith("{")
        ):
            yield from ((number, _decoded(path, line, number)) for number, line in itertools.chain(first, lines))
            return
    with open_text(path, encoding) as file:
        document = _decoded(path, file.read() or "[]", 1)
    is_one_line = len(first) == 1 and isinstance(document, dict) and re.search(r"(?i)\.(jsonl|ndjson)", path.name)
    yield from enumerate([document] if is_one_line and "data" not in document else _rows_of(document), 1)


def _decoded(path: Path, text: str, first_line: int) -> Any:
    try:
        value = _DECODER.decode(text.rstrip())
    except json.JSONDecodeError as error:
        raise FedloomError(
            f"{path}, line {first_line + error.lineno - 1}: not valid JSON ({error.msg}). Mend it."
        ) from None
    return json.loads(well_formed(json.dumps(value, ensure_ascii=False))) if _SURROGATE.search(text) else value


def _rows_of(document: Any) -> list[Any]:
    """Besides a list of records: one list under a key, and pandas' layouts by column and split."""
    if not isinstance(document, dict) or begins_questions(document):
        return document if isinstance(document, list) else [document]
    values = list(document.values())
    if isinstance(document.get("columns"), list) and isinstance(document.get("data"), list):
        return [
            dict(zip(document["columns"], row, strict=False)) if isinstance(row, list) else row
            for row in document["data"]
        ]
    if len(inner := [v for v in values if isinstance(v, list) and v and isinstance(v[0], dict)]) == 1:
        return inner[0]
    if len(values) > 1 and all(isinstance(v, list) and len(v) == len(values[0]) for v in values):
        return [dict(zip(document, row, strict=True)) for row in zip(*values, strict=True)]
    if values and all(isinstance(v, dict) and v.keys() == values[0].keys() for v in values):
        if all(key.isdecimal() for key in document):
            return values
        return [{name: column[key] for name, column in document.items()} for key in values[0]]
    return [document]


def _flat(path: Path, place: int, record: Any) -> dict[str, Any]:
    if not isinstance(record, dict):
        raise FedloomError(f'{path}, row {place}: each row should be an object, such as {{"age": 41}}.')
    if dict not in map(type, record.values()):
        return record
    flat: dict[str, Any] = {}
    for name, value in record.items():
        inner = _flat(path, place, value) if isinstance(value, dict) else {None: value}
        flat |= {name if key is None else f"{name}.{key}": cell for key, cell in inner.items()}
    return flat


def _cells(values: list[Any], name: str, start: int, lists: dict[str, dict[int, Any]]) -> pa.Array:
    """Lists go to `lists`, by row."""
    if kinds := {list, bool} & set(map(type, values)):
        if list in kinds:
            lists.setdefault(name, {}).update(
                (row, _compact(v)) for row, v in enumerate(values, start) if isinstance(v, list)
            )
        values = [None if isinstance(value, list) else value if value is None else str(value) for value in values]
    return pa.array(values, pa.string())


def _compact(values: list[Any]) -> Any:
    """Numbers become an array at once, since they are many times larger as text."""
    if not values or any(type(value) is str for value in values):
        return values
    try:
        return np.array(values, np.float64)
    except ValueError, TypeError:
        return values


def _list_column(rows: list[Any], name: str, options: Options) -> Column:
    if not options.is_free_text(name, list) and not name.endswith((".text", ".answer_start")):
        with contextlib.suppress(ValueError, TypeError):
            if (vectors := np.array(rows, np.float64)).size:
                return vectors
    return nested_column([list(map(_written, r)) if isinstance(r, np.ndarray) and r.ndim == 1 else r for r in rows])


def _written(number: float) -> str:
    return str(number).removesuffix(".0")
