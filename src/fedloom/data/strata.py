"""What stands in for a row's class, in tasks that have none, when rows are dealt unevenly or the split is drawn."""

import numpy as np

from fedloom.data import splits
from fedloom.data.conll import SPAN_TAG
from fedloom.data.table import HOLDER, Array, Table, Text, natural_order
from fedloom.job.schema import Data

# FedNLP leaves these OntoNotes types out, since they would make nearly every sentence a kind of its own.
_MINOR_TYPES = frozenset(
    ("CARDINAL", "DATE", "MONEY", "QUANTITY", "ORDINAL", "TIME", "LANGUAGE", "WORK_OF_ART", "LAW", "PERCENT")
)
_OUTSIDE = ("O", "0")


def stand_in_classes(table: Table, data: Data, by_file: bool) -> tuple[Array, list[str] | None]:
    """Each row's kind, and the kinds' names, or None for ranges of a number. All rows may be of one kind.

    With `by_file`, the file that a row comes from is the last resort.
    """
    assert data.label
    label = table.column(data.label)
    if data.own_task:
        if isinstance(label, np.ndarray) and label.ndim == 1 and np.isfinite(label).all():
            return splits.quantile_bins(label.astype(np.float64)), None
    elif data.task == "tabular-regression":
        values = table.numbers(data.label).reshape(len(table), -1)
        table.refuse(np.isinf(values), f"the label {data.label!r} is infinite. Correct it, or leave it empty.")
        return splits.quantile_bins(values[:, 0].astype(np.float64)), None
    elif data.task == "sequence-tagging" and (kinds := _entity_sets(table.lists(data.label))):
        return _numbered(kinds)
    for name in ("source", "title") * (data.task == "question-answering") + (HOLDER,) * by_file:
        if table.find(name) and isinstance(column := table.column(name), Text) and len(column.counts()) > 1:
            return _numbered([text or "none" for text in table.texts(name)])
    return np.zeros(len(table), np.int64), ["all rows"]


def _entity_sets(rows: list[tuple[str, ...]]) -> list[str] | None:
    """None where every word has a tag of its own, as with parts of speech."""
    tags = {tag for row in rows for tag in row}
    types = {tag: found[1] if (found := SPAN_TAG.fullmatch(tag)) else tag for tag in tags}
    if tags.isdisjoint(_OUTSIDE) and tags == set(types.values()):
        return None
    left_out = {*_OUTSIDE, *(() if set(types.values()) <= {*_OUTSIDE, *_MINOR_TYPES} else _MINOR_TYPES)}
    return [" + ".join(sorted({types[tag] for tag in row} - left_out)) or "no entity" for row in rows]


def _numbered(kinds: list[str]) -> tuple[Array, list[str]]:
    numbers = {name: number for number, name in enumerate(natural_order(list(set(kinds))))}
    return np.array([numbers[kind] for kind in kinds]), list(numbers)
