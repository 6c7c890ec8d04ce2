"""What is done to a table once it is read, whatever its format."""

import ast
import contextlib
import dataclasses
import json
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from fedloom import plugins
from fedloom.data.dialogues import with_history
from fedloom.data.reading import Options
from fedloom.data.table import Answers, Column, Lists, Table, Text
from fedloom.data.values import answer_pairs, column_of, nested_column, values_of
from fedloom.errors import FedloomError, blaming_user_code

_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_ITEM = re.compile(rf"{_QUOTED}|-?\d+")
_LIST = re.compile(rf"\[\s*(?:(?>{_ITEM.pattern})[,\s]*+)*+\]")  # as Python, JSON or numpy write it
_ARRAY = re.compile(r"array\((\[.*?\]),\s+dtype=\w+\)|array\((\[[\d\s,]*\])\)", re.DOTALL)


def prepared(table: Table, options: Options) -> Table:
    table = _with_lists_unpacked(_with_answers_joined(table), options)
    if options.settings.preprocess:
        table = _with_answers_joined(_preprocessed(table, options.settings.preprocess, options))
    return with_history(table, options)


def _with_answers_joined(table: Table) -> Table:
    """Hugging Face's answers, an object of two lists, arrive as two columns."""
    for name in [name.removesuffix(".text") for name in table.columns if name.endswith(".text")]:
        if (starts := f"{name}.answer_start") in table.columns:
            parts = (values_of(table.columns[own], len(table)) for own in (f"{name}.text", starts))
            answers = Answers.placed(answer_pairs({"text": t, "answer_start": s}) for t, s in zip(*parts, strict=True))
            kept = {n: column for n, column in table.columns.items() if n not in (f"{name}.text", starts)}
            table = dataclasses.replace(table, columns=kept | {name: answers})
    return table


def _with_lists_unpacked(table: Table, options: Options) -> Table:
    """A data frame that is saved as CSV has its lists written out as text."""
    if options.task not in (None, "sequence-tagging", "question-answering"):
        return table
    for name, column in list(table.columns.items()):
        if isinstance(column, Text) and column.names and all(text[:1] in ("[", "{") for text in column.names):
            with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError):
                values = [*map(_parsed, column.names), None]
                lists = nested_column([values[code] for code in column.codes.tolist()])
                if isinstance(lists, Answers) or (isinstance(lists, Lists) and _may_hold_lists(table, options)):
                    table = table.replacing(name, lists)
    return table


def _may_hold_lists(table: Table, options: Options) -> bool:
    """In an ordinary table, such a text is a category."""
    return bool(options.task or any(map(table.find, ("tokens", "words", "answers"))))


def _parsed(text: str) -> Any:
    if text.startswith('["'):
        with contextlib.suppress(ValueError):
            return json.loads(text)
    if _LIST.fullmatch(text):  # Python itself would join the texts of numpy's ['a' 'b']
        return [ast.literal_eval(item) if "\\" in item else _unquoted(item) for item in _ITEM.findall(text)]
    return ast.literal_eval(_ARRAY.sub(lambda found: found[1] or found[2], text))


def _unquoted(item: str) -> str:
    return item[1:-1] if item[0] in "'\"" else item


def _preprocessed(table: Table, reference: str, options: Options) -> Table:
    from fedloom.data.cells import typed

    function = plugins.load(reference)
    before = {name: values_of(column, len(table)) for name, column in table.columns.items()}
    rows = []
    for row in range(len(table)):
        try:
            with blaming_user_code():
                # The function may change a list in place, and that must show as a change.
                result = function({name: _copied(values[row]) for name, values in before.items()})
        except (FedloomError, TypeError) as error:
            raise table.error_at(row, f"data.preprocess failed. {error}") from error
        if not isinstance(result, Mapping):
            raise table.error_at(row, f"data.preprocess gave {type(result).__name__}. Return the row, as a dict.")
        rows.append(result)
    after = {name: [row.get(name) for row in rows] for name in dict.fromkeys(name for row in rows for name in row)}
    same = [name for name in after if name in before and all(map(_is_same, before[name], after[name], strict=False))]
    changed: dict[str, Column] = {str(name): column_of(values) for name, values in after.items() if name not in same}
    source = dataclasses.replace(table.sources[0], task=None)
    made = typed(Table.of(changed, source), options, None).columns
    return Table.of({str(name): table.columns[name] if name in same else made[str(name)] for name in after}, source)


def _copied(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _copied(item) for key, item in value.items()}
    return value.copy() if isinstance(value, list | np.ndarray) else value


def _is_same(old: Any, new: Any) -> bool:
    if isinstance(old, np.ndarray) or isinstance(new, np.ndarray):
        return np.array_equal(old, new)
    return type(old) is type(new) and bool(old == new)
