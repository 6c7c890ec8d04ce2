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


def write_predictions(model: Predictor, data: list[str], out: Path | None) -> int:
    """One row for each input row, in order. Returns their number."""
    out = checked_output(out, [])
    table = model.read_files(data)
    checked_output(out, [source.name for source in table.sources])
    write_columns(out, _identifiers(model, table) | model.columns(table))
    return len(table)


def checked_output(out: Path | None, inputs: list[str]) -> Path:
    if out is None:
        raise FedloomError("--out is missing. Name the file for the predictions.")
    if out.suffix.lower() not in _FORMATS:
        raise FedloomError(f"--out {out}: end the name in one of {', '.join(_FORMATS)}.")
    if out.exists() and any(Path(name).exists() and out.samefile(name) for name in inputs):
        raise FedloomError(f"--out {out} is the input file. Choose another name.")
    return out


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
    is_gap = np.array([own is None for own in values])
    if isinstance(first := values[is_gap.argmin()], list):
        return Lists.of(map(str, row) for row in values)
    if isinstance(first, int | float):
        return np.array(values.tolist(), float if is_gap.any() else None)
    return Text(np.where(is_gap, -1, np.arange(len(values))), values.tolist())


def _shown(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def write_columns(out: Path, columns: dict[str, Array]) -> None:
    """None is an empty cell."""
    count = len(next(iter(columns.values())))
    with writing(out):
        out.parent.mkdir(parents=True, exist_ok=True)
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
