"""Joins tables from several files."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fedloom.data.answers import as_answers
from fedloom.data.reading import is_id_name
from fedloom.data.table import Answers, Column, Dates, Lists, Pictures, Table, Text, Unusable, column_key
from fedloom.data.units import warn_of_other_scales
from fedloom.errors import FedloomError


def concatenate(tables: Sequence[Table]) -> Table:
    """Joins whole tables. Their columns may differ in order and spelling."""
    if len(tables) == 1:
        return tables[0]
    names = {column_key(name): name for table in reversed(tables) for name in table.columns}
    ordered = dict.fromkeys(names[column_key(name)] for table in tables for name in table.columns)
    sources = [source for table in tables for source in table.sources]
    return Table({name: _join(name, tables) for name in ordered}, sources, np.arange(sum(map(len, tables))))


def _join(name: str, tables: Sequence[Table]) -> Column:
    for table in tables:
        if table.find(name) is None:
            problem = f"{table.name} has no column {name!r}, as other files do. Add it, or list it in data.ignore."
            return Text(np.full(sum(map(len, tables)), -1), [], problem=problem)
    parts: list[Any] = [table.column(name) for table in tables]
    filled = [part for part in parts if not _is_empty(part)] or parts
    if unusable := [part for part in parts if isinstance(part, Unusable)]:
        return Unusable(unusable[0].kind)
    if any(isinstance(part, Answers) for part in parts):
        return Answers.placed(row for table in tables for row in as_answers(table, name).pairs())
    if any(isinstance(part, Lists) for part in parts):
        return Lists.of(row for table in tables for row in table.lists(name))
    if all(isinstance(part, Pictures) for part in parts):
        return Pictures(np.concatenate([part.files for part in parts]))
    if all(isinstance(part, Dates) for part in filled):
        return Dates(np.concatenate([part.seconds if isinstance(part, Dates) else part for part in parts]))
    if any(isinstance(part, Text) for part in parts):
        return _join_text(name, tables, parts)
    arrays = [table.numbers(name) for table in tables]
    for table, array in zip(tables, arrays, strict=True):
        # Bytes run to 255 and floats rarely do, so joining the two would mix scales.
        pixels_differ = array.ndim > 2 and (array.dtype == np.uint8) != (arrays[0].dtype == np.uint8)
        if array.shape[1:] != arrays[0].shape[1:] or pixels_differ:
            raise FedloomError(
                f"Column {name!r} holds {_described(parts[0])} in {tables[0].name} "
                f"but {_described(table.column(name))} in {table.name}. Make them alike."
            )
    if arrays[0].ndim == 1 and not is_id_name(name):
        warn_of_other_scales(tables, name)
    return np.concatenate(arrays)


def _join_text(name: str, tables: Sequence[Table], parts: list[Any]) -> Text:
    texts = [table.text(name) for table in tables]
    problem = next((text.problem for text in texts if text.problem), None)
    if problem is None and any(not isinstance(part, Text) and not _is_empty(part) for part in parts):
        try:  # numbers in one file and words in another must not turn quietly into categories
            for table in tables:
                table.numbers(name)
        except FedloomError as error:
            problem = str(error)
    names = list(dict.fromkeys(name for text in texts for name in text.names))
    padded = {code.lstrip("0"): code for code in names if code.isdecimal() and code.startswith("0")}
    for table, part, text in zip(tables, parts, texts, strict=True):
        if not isinstance(part, Text) and (bare := next((code for code in text.names if code in padded), None)):
            problem = problem or (
                f"{table.name} has {bare} in column {name!r} where another file has {padded[bare]}. If a spreadsheet "
                "dropped the zeros, restore them; if these are different codes, list the column in data.categorical."
            )
    return Text(np.concatenate([text.positions_in(names) for text in texts]), names, texts[0].declared, problem)


def _is_empty(column: Column) -> bool:
    return isinstance(column, np.ndarray) and column.ndim == 1 and bool((column != column).all())


def _described(column: Any) -> str:
    if isinstance(column, Dates) or column.ndim == 1:
        return "dates" if isinstance(column, Dates) else "numbers"
    return f"{column.dtype} rows of shape {column.shape[1:]}"
