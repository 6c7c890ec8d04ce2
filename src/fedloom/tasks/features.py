"""How input columns become a model's input. `encode` runs once for a table, and `tensor` for each batch."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from fedloom.data.images import pixels
from fedloom.data.table import Array, Table, Text, natural_order, parse_numbers
from fedloom.errors import FedloomError
from fedloom.tasks import statistics
from fedloom.tasks.statistics import Survey


@dataclass(frozen=True)
class ImageFeatures:
    """Images stay as they were stored; each batch is standardised by channel."""

    column: str
    shape: list[int]  # channels, height, width
    mean: list[float]
    std: list[float]
    kind: Literal["image"] = "image"

    @classmethod
    def learn(cls, survey: Survey, column: str, sample: Array, scale: bool) -> ImageFeatures:
        _, height, width, channels = sample.shape
        mean, std = np.zeros(channels), np.full(channels, 255.0 if sample.dtype == np.uint8 else 1.0)
        if scale:
            mean, std = statistics.pixel_scaling(survey, column)
        return cls(column, [channels, height, width], mean.tolist(), std.tolist())

    def encode(self, table: Table) -> Array:
        return pixels(table, self.column, self.shape[1:], self.shape[0])

    def tensor(self, rows: Array, device: torch.device) -> Tensor:
        shift, factor = self._affine.to(device)
        flat = torch.from_numpy(rows).to(device).flatten(1).to(torch.float32, copy=True)
        return torch.addcmul(shift, flat, factor, out=flat).view(rows.shape).permute(0, 3, 1, 2)

    @cached_property
    def _affine(self) -> Tensor:
        # Repeated for every pixel: broadcasting over three channels does not vectorise.
        mean, std = torch.tensor([self.mean, self.std], dtype=torch.float64, device="cpu")
        return torch.stack([-mean / std, 1 / std]).float().repeat(1, self.shape[1] * self.shape[2])


@dataclass(frozen=True)
class NumberColumn:
    """A column of numbers, or of vectors. A gap becomes the mean, and is flagged where training rows had gaps."""

    name: str
    mean: list[float]
    std: list[float]
    flagged: list[int]


@dataclass(frozen=True)
class CategoryColumn:
    """One input for each name, then one for gaps and all other names."""

    name: str
    names: list[str]


@dataclass(frozen=True)
class TableFeatures:
    numbers: list[NumberColumn]
    categories: list[CategoryColumn]
    kind: Literal["table"] = "table"

    @classmethod
    def learn(cls, survey: Survey, numbers: list[str], categories: list[str], scale: bool) -> TableFeatures:
        columns = []
        for name, (mean, std, gaps) in statistics.scaling(survey, numbers).items():
            mean, std = (mean, std) if scale else (np.zeros_like(mean), np.ones_like(std))
            columns.append(NumberColumn(name, mean.tolist(), std.tolist(), np.flatnonzero(gaps).tolist()))
        # The survey answers in the order of its own sum, which need not be the table's.
        columns.sort(key=lambda column: numbers.index(column.name))
        return cls(columns, [CategoryColumn(n, natural_order(statistics.common_names(survey, n))) for n in categories])

    @property
    def shape(self) -> list[int]:
        return [
            sum(len(c.mean) + len(c.flagged) for c in self.numbers) + sum(len(c.names) + 1 for c in self.categories)
        ]

    def encode(self, table: Table) -> Array:
        encoded = np.zeros((len(table), *self.shape), np.float32)
        start = 0
        for number in self.numbers:
            values = table.numbers(number.name).reshape(len(table), -1)
            if values.shape[1] != len(number.mean):
                raise FedloomError(
                    f"{table.name}: column {number.name!r} has {values.shape[1]} values in a row, "
                    f"but {len(number.mean)} in the training rows."
                )
            table.refuse(np.isinf(values), f"column {number.name!r} holds infinity. Correct it, or leave it empty.")
            gaps = values != values
            for block in (np.where(gaps, 0, (values - np.array(number.mean)) / number.std), gaps[:, number.flagged]):
                encoded[:, start : start + block.shape[1]] = block
                start += block.shape[1]
        for category in self.categories:
            width = len(category.names) + 1
            encoded[np.arange(len(table)), start + table.text(category.name).positions_in(category.names) % width] = 1
            start += width
        return encoded

    def tensor(self, rows: Array, device: torch.device) -> Tensor:
        return torch.from_numpy(rows).to(device)


@dataclass(frozen=True)
class RawFeatures:
    """One array, handed to the model in its own shape: floats as float32 and integers as int64."""

    column: str
    shape: list[int]
    kind: Literal["raw"] = "raw"

    def encode(self, table: Table) -> Array:
        values = table.numbers(self.column)
        if list(values.shape[1:]) != self.shape:
            raise FedloomError(f"{table.name}: rows have shape {list(values.shape[1:])}, but should have {self.shape}.")
        return np.ascontiguousarray(values, np.int64 if values.dtype.kind in "iu" else np.float32)

    def tensor(self, rows: Array, device: torch.device) -> Tensor:
        return torch.from_numpy(rows).to(device)


Features = ImageFeatures | TableFeatures | RawFeatures


def holds_categories(table: Table, name: str) -> bool:
    """A text column that is mostly numbers is a number column with mistakes, which `Table.numbers` then names."""
    column = table.column(name)
    if not isinstance(column, Text):
        return False
    values, unreadable = parse_numbers(column)
    return bool(column.declared or unreadable.sum() >= max(1, np.isfinite(values).sum()))
