"""Writes tables: Parquet that reads back as it was, and CSV that a spreadsheet cannot take for formulas."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from fedloom.data.table import Answers, Column, Dates, Lists, Pictures, Table, Text
from fedloom.storage import write_atomically

_FORMULA = re.compile(r"\s*[=+\-@].|[\t\r]", re.DOTALL)
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    def pieces() -> Iterator[bytes]:
        remaining = chain([header], rows)
        while block := list(islice(remaining, 10_000)):
            text = io.StringIO()
            csv.writer(text).writerows(
                [_inert(cell) if isinstance(cell, str) else cell for cell in row] for row in block
            )
            yield text.getvalue().encode()

    write_atomically(path, pieces())


def write_parquet(path: Path, table: Table, names: Iterable[str]) -> None:
    import pyarrow as pa
    from pyarrow import parquet

    sink = pa.BufferOutputStream()
    columns = {name: table.column(name) for name in names}
    declared = {
        n: {"_type": "ClassLabel", "names": c.names} for n, c in columns.items() if isinstance(c, Text) and c.declared
    }
    metadata = {"huggingface": json.dumps({"info": {"features": declared}})} if declared else None
    parquet.write_table(pa.table({name: _arrow(column) for name, column in columns.items()}, metadata=metadata), sink)
    write_atomically(path, [sink.getvalue()])


def _inert(text: str) -> str:
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def _arrow(column: Column) -> Any:
    import pyarrow as pa

    if isinstance(column, Text):
        return (
            pa.array(column.codes, mask=column.codes < 0) if column.declared else pa.array(column.values(), pa.string())
        )
    if isinstance(column, Lists):
        texts = pa.array(column.rows.tolist(), pa.large_list(pa.large_string()))
        if not isinstance(column, Answers):
            return texts
        starts = pa.array(column.starts.tolist(), pa.list_(pa.int64()))
        return pa.StructArray.from_arrays([texts, starts], ["text", "answer_start"])
    if isinstance(column, Dates):
        return pa.array(np.nan_to_num(column.seconds * 1e6).round().astype("M8[us]"), mask=np.isnan(column.seconds))
    if isinstance(column, Pictures):
        files = [file.read_bytes() if isinstance(file, Path) else file for file in column.files]
        return pa.StructArray.from_arrays([pa.array(files, pa.large_binary())], ["bytes"])
    assert isinstance(column, np.ndarray)
    values = pa.array(column.ravel())
    for size in reversed(column.shape[1:]):
        values = pa.FixedSizeListArray.from_arrays(values, size)
    return values
