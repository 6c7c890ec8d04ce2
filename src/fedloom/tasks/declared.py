"""Scales and categories that the job declares, in place of those that the rows would give."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from fedloom.data.roles import loosely
from fedloom.data.table import column_key
from fedloom.errors import suggest
from fedloom.job.schema import Data
from fedloom.job.settings import JobError
from fedloom.tasks.features import CategoryColumn, Features, ImageFeatures, NumberColumn, TableFeatures
from fedloom.tasks.layout import Layout
from fedloom.tasks.targets import Values

_ALL_OTHERS = "*"


def declaration(declared: Mapping[str, Any] | None, column: str) -> Any:
    by_key = {name if name == _ALL_OTHERS else column_key(name): own for name, own in (declared or {}).items()}
    return by_key.get(column_key(column), by_key.get(_ALL_OTHERS))


def as_declared(features: Features, layout: Layout, data: Data) -> Features:
    named = {"ranges": [*(own for own in layout.inputs if own.kind not in ("category", "date")), layout.label]}
    for key, fields in (named | {"categories": layout.of_kind("category")}).items():
        for name in (getattr(data, key) or {}).keys() - {_ALL_OTHERS}:
            if column_key(name) not in {column_key(own.name) for own in fields}:
                hint = suggest(name, [own.name for own in fields], "columns")
                raise JobError(f"data.{key} names {name!r}, which is no such column of the job. {hint}")
    if isinstance(features, ImageFeatures):
        return with_range(features, features.column, data)
    if not isinstance(features, TableFeatures):
        return features
    learnt = {own.name: own.names for own in features.categories}
    names = {
        own.name: declaration(data.categories, own.name) or learnt.get(own.name) for own in layout.of_kind("category")
    }
    return TableFeatures(
        [own if own.is_date else with_range(own, own.name, data) for own in features.numbers],
        [CategoryColumn(name, list(dict.fromkeys(map(loosely, own)))) for name, own in names.items() if own],
    )


def with_range[Scaled: (NumberColumn, ImageFeatures, Values)](scaled: Scaled, column: str, data: Data) -> Scaled:
    """The range's ends come to lie two deviations from its middle."""
    if (bounds := declaration(data.ranges, column)) is None:
        return scaled
    (low, high), count = bounds, len(scaled.mean)
    return dataclasses.replace(scaled, mean=[low / 2 + high / 2] * count, std=[high / 4 - low / 4] * count)
