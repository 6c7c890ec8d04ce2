"""`fedloom predict`: a file with one line for each input row."""

from pathlib import Path
from typing import Any

import numpy as np

from fedloom.data.reading import is_id_name
from fedloom.data.table import HOLDER, Array, Column, Lists, Pictures, Source, Table, Text
from fedloom.data.writing import write_csv, write_parquet
from fedloom.errors import FedloomError
from fedloom.runs.folder import as_json
from fedloom.storage import write_atomically, writing
from fedloom.tasks.predictor import Predictor

_FORMATS = (".csv", ".jsonl", ".parquet")


def write_predictions(model: Predictor, data: list[str], out: Path) -> int:
    """One row for each input row, in order. Returns their number."""
    if out.suffix.lower() not in _FORMATS:
        raise FedloomError(f"--out {out}: end the name in one of {', '.join(_FORMATS)}.")
    table = model.read_files(data)
    if out.exists() and any(Path(s.name).exists() and out.samefile(s.name) for s in table.sources):
        raise FedloomError(f"--out {out} is the input file. Choose another name.")
    columns = _identifiers(model, table) | model.columns(table)
    with writing(out):
        out.parent.mkdir(parents=True, exist_ok=True)
    _write(out, columns, len(table))
    return len(table)


def _identifiers(model: Predictor, table: Table) -> dict[str, Array]:
    """What lets a reader match the predictions to the input."""
    columns: dict[str, Array] = {}
    if len((holder := table.text(HOLDER)).names) > 1:
        columns["source"] = holder.values()
    for name, column in table.columns.items():
        if isinstance(column, Pictures) and isinstance(column.files[0], Path):
            columns[name] = np.array([_shown(path) for path in column.files], object)
        elif is_id_name(name) or (model.id_column and name == table.find(model.id_column)):
            columns[name] = table.text(name).values()
    if model.task.name == "sequence-tagging":  # the words, as they were cut
        words = model.task.features.columns[0]  # type: ignore[union-attr]
        columns[words] = np.fromiter(map(list, table.lists(words)), object)
    return columns


def _cell(value: Any) -> Any:
    return " ".join(map(str, value)) if isinstance(value, list) else value


def _typed(values: Array) -> Column:
    if values.dtype != object:
        return values
    if isinstance(values[0], list):
        return Lists.of(map(str, row) for row in values)
    return (
        np.array(values.tolist())
        if isinstance(values[0], int | float)
        else Text(np.arange(len(values)), values.tolist())
    )


def _shown(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def _write(out: Path, columns: dict[str, Array], count: int) -> None:
    if out.suffix.lower() == ".parquet":
        typed = {name: _typed(own) for name, own in columns.items()}
        write_parquet(out, Table.of(typed, Source(str(out), range(count))), typed)
        return
    pieces = (
        zip(*(own[start : start + 10_000].tolist() for own in columns.values()), strict=True)
        for start in range(0, count, 10_000)
    )
    rows: Any = (row for piece in pieces for row in piece)
    if out.suffix.lower() == ".csv":
        write_csv(out, list(columns), ([_cell(value) for value in row] for row in rows))
    else:
        write_atomically(out, (as_json(dict(zip(columns, row, strict=True))) for row in rows))
