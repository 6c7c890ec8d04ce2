"""Tables that come typed through Arrow: Parquet, Hugging Face data sets and data frames."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import parquet

from fedloom.allocator import return_freed_memory
from fedloom.data import limits
from fedloom.data.cells import typed
from fedloom.data.numbers import narrowed
from fedloom.data.reading import Options
from fedloom.data.table import Column, Dates, Lists, Pictures, Source, Table, Text, Unusable, column_key
from fedloom.data.values import nested_column
from fedloom.errors import FedloomError, missing_extra


def read_parquet(path: Path, options: Options) -> Table:
    try:
        with limits.open_seekable(path) as source, parquet.ParquetFile(source, pre_buffer=False) as file:
            metadata, schema = file.metadata, file.schema_arrow
            limits.check_columns(path, len(schema))
            groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
            values = sum(group.column(index).num_values for group in groups for index in range(group.num_columns))
            limits.check_unpacked(path, max(4 * values, sum(group.total_byte_size for group in groups)))
            names = [name for name in schema.names if not name.startswith("__index_level_")]
            # A few columns at a time, so that the file is never in memory twice.
            step = max(1, len(names) // 16)
            parts = (file.read(names[start : start + step], use_threads=False) for start in range(0, len(names), step))
            columns = (pair for part in parts for pair in zip(part.column_names, part.columns, strict=True))
            return _table(columns, schema, Source(str(path), range(1, metadata.num_rows + 1)), options, path.parent)
    except pa.ArrowException as error:
        raise FedloomError(f"{path} is not a readable Parquet file: {error}") from None


def read_hub(reference: str, default_split: str, options: Options) -> tuple[Table, str]:
    """Reads hf:NAME[:CONFIG][@SPLIT]. Also returns a fingerprint of the content."""
    with missing_extra("hub", "Reading a Hugging Face data set"):
        import datasets
    name, _, split = reference.removeprefix("hf:").partition("@")
    name, _, config = name.partition(":")
    try:
        rows = datasets.load_dataset(name, config or None, split=split or default_split)
    except Exception as error:  # the library has a dozen kinds for a wrong name or no network
        raise FedloomError(
            f"Cannot load {reference}: {error} Write hf:NAME, hf:NAME:CONFIG or hf:NAME@SPLIT."
        ) from None
    return _whole(rows.data.table, Source(reference, range(len(rows))), options), rows._fingerprint


def from_frame(frame: Any, name: str, options: Options) -> Table:
    """Reads a pandas or polars data frame, or an Arrow table."""
    try:
        content = pa.Table.from_pandas(frame, preserve_index=False) if hasattr(frame, "iloc") else pa.table(frame)
    except (pa.ArrowException, ValueError) as error:
        raise FedloomError(f"{name} cannot be read: {error}. Give each column one name and one type.") from None
    return _whole(content, Source(name, range(len(content))), options)


def text_column(cells: pa.ChunkedArray) -> Text:
    encoded = cells.cast(pa.large_string()).combine_chunks().dictionary_encode()
    return Text(np.array(encoded.indices.fill_null(-1)), encoded.dictionary.to_pylist())


def release_memory() -> None:
    """What reading has freed would otherwise stay beside the encoded rows."""
    pa.default_memory_pool().release_unused()
    return_freed_memory()


def unique_names(source: str, columns: Sequence[tuple[str, Column]]) -> dict[str, Column]:
    seen: dict[str, str] = {}
    for name, _ in columns:
        if (key := column_key(name)) in seen:
            raise FedloomError(
                f"{source} has columns named {seen[key]!r} and {name!r}, which count as the same. Rename one."
            )
        seen[key] = name
    return dict(columns)


def _whole(content: pa.Table, source: Source, options: Options) -> Table:
    return _table(zip(content.column_names, content.columns, strict=True), content.schema, source, options, None)


def _table(
    content: Iterable[tuple[str, pa.ChunkedArray]],
    schema: pa.Schema,
    source: Source,
    options: Options,
    folder: Path | None,
) -> Table:
    features: Mapping[str, Any] = (
        json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    )
    columns: list[tuple[str, Column]] = []
    for name, values in _flattened(content):
        class_names = _class_names(features.get(name))
        if class_names and pa.types.is_integer(values.type):
            codes = values.cast(pa.int64()).fill_null(-1).to_numpy()
            column: Column = Text(np.where((codes < 0) | (codes >= len(class_names)), -1, codes), class_names, True)
        elif class_names and _is_list(values.type) and pa.types.is_integer(values.type.value_type):
            named = dict(enumerate(class_names))
            column = Lists.of([named.get(code, "") for code in row or ()] for row in values.to_pylist())
        elif options.keeps_text(name) and pa.types.is_integer(values.type) and values.null_count:
            column = text_column(values)  # as floats, long ids would lose digits
        else:
            column = _column(values, folder)
        if isinstance(column, Unusable) and options.settings.preprocess:
            column = Unusable(column.kind, np.fromiter(values.to_pylist(), object))
        if isinstance(column, np.ndarray) and column.ndim == 1 and not options.keeps_text(name):
            column = narrowed(column)
        if len(columns) % max(1, len(schema) // 8) == 0:
            release_memory()
        columns.append((name.strip(), column))
    release_memory()
    return typed(Table.of(unique_names(source.name, columns), source), options, folder)


def _flattened(content: Iterable[tuple[str, pa.ChunkedArray]]) -> Iterator[tuple[str, pa.ChunkedArray]]:
    """Objects become dotted columns, as in JSON, unless they are images."""
    for name, values in content:
        if pa.types.is_struct(values.type) and values.type.get_field_index("bytes") < 0:
            yield from _flattened(zip((f"{name}.{field.name}" for field in values.type), values.flatten(), strict=True))
        else:
            yield name, values


def _class_names(feature: Any) -> list[str] | None:
    """Of a ClassLabel, or of a list of them."""
    if isinstance(feature, list) and feature:
        return _class_names(feature[0])
    return feature.get("names") or _class_names(feature.get("feature")) if isinstance(feature, dict) else None


def _is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def _column(column: pa.ChunkedArray, folder: Path | None) -> Column:
    kind, types = column.type, pa.types
    if types.is_dictionary(kind):
        return _column(column.cast(kind.value_type), folder)
    if types.is_integer(kind) or types.is_floating(kind):
        return column.to_numpy()
    if types.is_decimal(kind) or types.is_null(kind):
        return column.cast(pa.float64()).to_numpy()
    if types.is_boolean(kind):
        return Text(column.cast(pa.int8()).fill_null(-1).to_numpy(), ["False", "True"])
    if types.is_timestamp(kind) or types.is_date(kind):
        return Dates((column.to_numpy() - np.datetime64(0, "s")) / np.timedelta64(1, "s"))
    if types.is_string(kind) or types.is_large_string(kind) or types.is_string_view(kind):
        return text_column(column)
    if types.is_struct(kind) and kind.get_field_index("bytes") >= 0:
        files = np.array(pc.struct_field(column, "bytes").to_numpy())
        if kind.get_field_index("path") >= 0:
            for row in np.flatnonzero(pc.struct_field(column, "bytes").is_null()):
                files[row] = (folder or Path()) / path if (path := (column[row].as_py() or {}).get("path")) else None
        return Pictures(files)
    if types.is_binary(kind) or types.is_large_binary(kind):
        return Pictures(column.to_numpy())
    if _is_list(kind):
        lengths = pc.unique(pc.list_value_length(column)).to_pylist()
        values = _column(pc.list_flatten(column), folder)
        if len(lengths) == 1 and lengths[0] and isinstance(values, np.ndarray):
            return values.reshape(len(column), lengths[0], *values.shape[1:])
        inner = kind.value_type
        are_answers = types.is_struct(inner) and inner.get_field_index("answer_start") >= 0
        if isinstance(values, Text) or types.is_integer(inner) or types.is_null(inner) or are_answers:
            return nested_column(column.to_pylist())
        return Unusable("lists of unequal length or of objects")
    return Unusable(f"values of type {kind}")
