"""Columns from Python values, and Python values from columns."""

import datetime
import re
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from fedloom.data.table import Answers, Column, Dates, Lists, Pictures, Text, Unusable

_SURROGATE = re.compile("[\ud800-\udfff]")
_SEQUENCES = (list, tuple, np.ndarray)


def well_formed(text: str) -> str:
    """Half an emoji cannot be encoded. One character takes its place, so that offsets hold."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def text_of(values: Sequence[Any]) -> Text:
    codes: dict[Any, int] = {}
    rows = [-1 if is_gap(value) or value == "" else codes.setdefault(str(value), len(codes)) for value in values]
    return Text(np.array(rows, np.int32), list(map(well_formed, codes)))


def column_of(values: Sequence[Any]) -> Column:
    present = [value for value in values if not is_gap(value)]
    if all(isinstance(value, Real) and not isinstance(value, bool) for value in present):
        return np.array([np.nan if is_gap(value) else value for value in values])
    if all(isinstance(value, datetime.date) for value in present):
        return Dates(np.array([np.nan if is_gap(value) else _seconds(value) for value in values]))
    if all(isinstance(value, bytes) or hasattr(value, "read_bytes") for value in present):
        return Pictures(np.fromiter(values, object))
    if all(map(_is_scalar, present)):
        return text_of(values)
    if len(present) == len(values) and (vectors := _vectors(values)) is not None:
        return vectors
    return nested_column(values)


def nested_column(values: Sequence[Any]) -> Lists | Unusable:
    """For values of which some are lists or objects."""
    rows = [[] if is_gap(v) else list(v) if isinstance(v, _SEQUENCES) else [v] for v in values]
    if all(_is_scalar(item) for row in rows for item in row):
        return Lists.of(["" if item is None else well_formed(str(item)) for item in row] for row in rows)
    if all(isinstance(item, Mapping) and "text" in item for row in rows for item in row) and any(
        "answer_start" in item for row in rows for item in row
    ):
        return Answers.placed([pair for item in row for pair in answer_pairs(item)] for row in rows)
    return Unusable("nested lists or objects", np.fromiter(values, object))


def answer_pairs(answer: Mapping[str, Any]) -> list[tuple[str, int]]:
    """From `text` and `answer_start`, each a single value or a list. A start that is not given is -1."""
    texts, starts = (
        [] if is_gap(value := answer.get(key)) else list(value) if isinstance(value, _SEQUENCES) else [value]
        for key in ("text", "answer_start")
    )
    offsets = [int(found[1]) if (found := re.fullmatch(r"\s*(\d{1,15})(\.0*)?\s*", str(s))) else -1 for s in starts]
    offsets += [-1] * (len(texts) - len(offsets))
    return [(well_formed(str(t)), start) for t, start in zip(texts, offsets, strict=False) if t not in (None, "")]


def values_of(column: Column, count: int) -> list[Any]:
    if isinstance(column, Text):
        return column.values().tolist()
    if isinstance(column, Answers):
        return [{"text": list(t), "answer_start": list(s)} for t, s in zip(column.rows, column.starts, strict=True)]
    if isinstance(column, Lists):
        return list(map(list, column.rows))
    if isinstance(column, Dates):
        epoch = datetime.datetime(1970, 1, 1)
        return [None if s != s else epoch + datetime.timedelta(seconds=s) for s in column.seconds.tolist()]
    if isinstance(column, Pictures):
        return column.files.tolist()
    if isinstance(column, Unusable):
        return [None] * count if column.values is None else column.values.tolist()
    if column.ndim > 1:
        return list(column)
    if column.dtype.kind != "f":
        return column.tolist()
    # Through text, so that a float32 that was written 0.1 is 0.1 again.
    return [None if v != v else int(v) if v.is_integer() else v for v in map(float, column.astype(str))]


def is_gap(value: Any) -> bool:
    return value is None or (isinstance(value, float) and value != value) or type(value).__name__ == "NAType"


def _is_scalar(value: Any) -> bool:
    return value is None or isinstance(value, str | Real | np.bool_)


def _seconds(value: datetime.date) -> float:
    moment = value if isinstance(value, datetime.datetime) else datetime.datetime.combine(value, datetime.time())
    return moment.replace(tzinfo=moment.tzinfo or datetime.UTC).timestamp()


def _vectors(values: Sequence[Any]) -> Any:
    if isinstance(values[0], list | tuple) and any(isinstance(item, str) for item in values[0]):
        return None
    try:
        array = np.array(values)
    except ValueError:  # of unequal length
        return None
    return array if array.dtype.kind in "biuf" and array.size else None
