"""`fedloom predict`: a file with one line for each input row."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from fedloom.data.reading import is_id_name
from fedloom.data.sources import HOLDER
from fedloom.data.table import Array, Pictures, Source, Table, Text
from fedloom.data.writing import write_csv, write_parquet
from fedloom.errors import FedloomError
from fedloom.runs.folder import as_json
from fedloom.storage import write_atomically, writing
from fedloom.tasks.predictor import Predictor
from fedloom.tasks.targets import Classes

_FORMATS = (".csv", ".jsonl", ".parquet")


def write_predictions(model: Predictor, data: list[str], out: Path) -> int:
    """One row for each input row, in order. Returns their number."""
    if out.suffix.lower() not in _FORMATS:
        raise FedloomError(f"--out {out}: end the name in one of {', '.join(_FORMATS)}.")
    table = model.read(data)
    if out.exists() and any(Path(s.name).exists() and out.samefile(s.name) for s in table.sources):
        raise FedloomError(f"--out {out} is the input file. Choose another name.")
    with torch.no_grad():
        outputs, target = model.outputs(table), model.task.target
    table.refuse(~outputs.isfinite().numpy(), "the model's output is not a number. Check the row for extreme values.")
    columns = _identifiers(model, table)
    if isinstance(target, Classes):
        probabilities = target.probabilities(outputs)
        columns["prediction"] = np.array(target.names, object)[probabilities.argmax(axis=1)]
        columns |= {
            f"probability_{name}": own.round(7) for name, own in zip(target.names, probabilities.T, strict=True)
        }
    else:
        values = target.decode(outputs).reshape(len(table), -1).T
        columns |= {"prediction" + (f"_{k}" if len(values) > 1 else ""): own for k, own in enumerate(values)}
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
    return columns


def _shown(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def _write(out: Path, columns: dict[str, Array], count: int) -> None:
    if out.suffix.lower() == ".parquet":
        typed = {
            name: Text(np.arange(count), own.tolist()) if own.dtype == object else own for name, own in columns.items()
        }
        write_parquet(out, Table.of(typed, Source(str(out), range(count))), typed)
        return
    pieces = (
        zip(*(own[start : start + 10_000].tolist() for own in columns.values()), strict=True)
        for start in range(0, count, 10_000)
    )
    rows: Any = (row for piece in pieces for row in piece)
    if out.suffix.lower() == ".csv":
        write_csv(out, list(columns), rows)
    else:
        write_atomically(out, (as_json(dict(zip(columns, row, strict=True))) for row in rows))
