"""Tables through Arrow: Parquet, CSV and data frames."""

import json
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv, parquet

from fedloom.data.table import MISSING_NUMBERS, Column, Pictures, Source, Table, Text, Unusable
from fedloom.errors import FedloomError


def read_parquet(path: Path) -> Table:
    try:
        with parquet.ParquetFile(path) as file:
            content = file.read()
    except (pa.ArrowException, OSError) as error:
        raise FedloomError(f"{path} is not a readable Parquet file: {error}") from None
    pandas_index = [name for name in content.column_names if name.startswith("__index_level_")]
    return _table(content.drop_columns(pandas_index), Source(str(path), len(content)))


def read_csv(path: Path, as_text: Collection[str]) -> Table:
    """Columns in `as_text`, matched in lower case, are never turned into numbers."""
    parsing = csv.ParseOptions(newlines_in_values=True)

    def read(threads: bool) -> pa.Table:
        reading = csv.ReadOptions(use_threads=threads, block_size=1 << 22)
        with csv.open_csv(path, reading, parsing) as reader:
            types = dict.fromkeys(reader.schema.names, pa.string())
        return csv.read_csv(path, reading, parsing, csv.ConvertOptions(column_types=types))

    try:
        try:
            content = read(threads=True)
        except pa.ArrowInvalid:
            content = read(threads=False)  # fails again, but now Arrow names the row
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise FedloomError(
            f"{path}: {str(error)[:300]}. A CSV file needs UTF-8 text, a header row and commas between values."
        ) from None
    if content.num_columns == 1 and any(mark in content.column_names[0] for mark in ";\t"):
        raise FedloomError(f"{path} has no commas in its header. Save it with commas between values.")
    columns = [
        column if name.lower() in as_text else _numbers_if_all_are(column)
        for name, column in zip(content.column_names, content.columns, strict=True)
    ]
    return _table(pa.table(columns, content.column_names), Source(str(path), len(content), first_row=2))


def from_frame(frame: Any, name: str) -> Table:
    """Reads a pandas or polars data frame, or an Arrow table."""
    try:
        is_pandas = hasattr(frame, "iloc")
        content = pa.Table.from_pandas(frame, preserve_index=False) if is_pandas else pa.table(frame)
    except (pa.ArrowException, ValueError) as error:
        raise FedloomError(f"{name} cannot be read: {error}. Give each column one name and one type.") from None
    return _table(content, Source(name, len(content), first_row=0))


def _numbers_if_all_are(column: pa.ChunkedArray) -> pa.ChunkedArray:
    try:
        return column.cast(pa.float64())
    except pa.ArrowInvalid:
        trimmed = pc.utf8_trim_whitespace(column)
    gaps = pc.is_in(pc.utf8_lower(trimmed), pa.array(MISSING_NUMBERS))
    try:
        return pc.if_else(gaps, None, trimmed).cast(pa.float64())
    except pa.ArrowInvalid:
        return column


def _table(content: pa.Table, source: Source) -> Table:
    if repeated := [name for name, count in Counter(content.column_names).items() if count > 1]:
        raise FedloomError(f"{source.name} has several columns named {repeated[0]!r}. Rename them.")
    metadata = json.loads((content.schema.metadata or {}).get(b"huggingface", "{}"))
    features = metadata.get("info", {}).get("features", {})
    columns: dict[str, Column] = {}
    for name in content.column_names:
        feature = features.get(name)
        class_names = feature.get("names") if isinstance(feature, dict) else None
        if class_names and pa.types.is_integer(content[name].type):
            codes = content[name].cast(pa.int64()).fill_null(-1).to_numpy()
            columns[name] = Text(np.where((codes < 0) | (codes >= len(class_names)), -1, codes), class_names, True)
        else:
            columns[name] = _column(content[name])
    return Table.of(columns, source)


def _column(column: pa.ChunkedArray) -> Column:
    kind, types = column.type, pa.types
    if types.is_dictionary(kind):
        return _column(column.cast(kind.value_type))
    if types.is_integer(kind) or types.is_floating(kind):
        return column.to_numpy()
    if types.is_decimal(kind) or types.is_null(kind):
        return column.cast(pa.float64()).to_numpy()
    if types.is_boolean(kind):
        return (column.cast(pa.float32()) if column.null_count else column).to_numpy()
    if types.is_string(kind) or types.is_large_string(kind) or types.is_string_view(kind):
        text = column.cast(pa.large_string()).combine_chunks()
        encoded = pc.if_else(pc.equal(text, ""), None, text).dictionary_encode()
        return Text(encoded.indices.fill_null(-1).to_numpy(), encoded.dictionary.to_pylist())
    if types.is_struct(kind) and kind.get_field_index("bytes") >= 0:
        return Pictures(pc.struct_field(column, "bytes").to_numpy())
    if types.is_binary(kind) or types.is_large_binary(kind):
        return Pictures(column.to_numpy())
    if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        lengths = pc.unique(pc.list_value_length(column)).to_pylist()
        values = _column(pc.list_flatten(column))
        if len(lengths) == 1 and lengths[0] and isinstance(values, np.ndarray):
            return values.reshape(len(column), lengths[0], *values.shape[1:])
        return Unusable("lists of unequal length or of text")
    return Unusable(f"values of type {kind}")
