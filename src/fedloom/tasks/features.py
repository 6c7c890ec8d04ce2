"""How input columns become a model's input. `encode` runs once for a table, and `tensor` for each batch."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from fedloom.data.images import is_lazy, pixels, tried_files
from fedloom.data.roles import holds_images, loosely
from fedloom.data.table import Array, Table, natural_order
from fedloom.data.units import check_unit
from fedloom.errors import FedloomError
from fedloom.tasks import statistics
from fedloom.tasks.examples import LazyPixels
from fedloom.tasks.holder import categories
from fedloom.tasks.statistics import Survey

_SLICE_VALUES = 1 << 20
_FAR_DEVIATIONS = 50
_GLANCE_IMAGES = 32


@dataclass(frozen=True)
class ImageFeatures:
    """Images stay as they were stored; each batch is standardised by channel."""

    column: str
    shape: list[int]  # channels, height, width
    mean: list[float]
    std: list[float]
    from_bytes: bool
    deep: bool  # files are decoded to floats, since 8 bits would lose most of what they hold
    kind: Literal["image"] = "image"

    @classmethod
    def learn(cls, survey: Survey, scale: bool, as_fractions: bool) -> ImageFeatures:
        """`as_fractions` is for a model that takes pixels from 0 to 1, and standardises them itself."""
        (field,) = survey.layout.inputs
        mean, std = np.zeros(field.shape[0]), np.full(field.shape[0], 1.0 if field.kind == "floats" else 255.0)
        if scale and not (as_fractions and field.kind == "bytes"):
            mean, std = (np.broadcast_to(own, mean.shape) for own in statistics.pixel_scaling(survey))
            if as_fractions:  # as bright and as varied as photographs are
                mean, std = mean - 2 * std, std / 0.225
        return cls(
            field.name, list(field.shape), mean.tolist(), std.tolist(), field.kind == "bytes", field.kind == "deep"
        )

    def blank(self, rows: int) -> Array:
        return np.zeros((rows, *self.shape[1:], self.shape[0]), np.uint8 if self.from_bytes else np.float32)

    def encode(self, table: Table) -> Array | LazyPixels:
        # A run has one image column, whatever another file calls it.
        images = [name for name in table.columns if holds_images(table, name)] if not table.find(self.column) else []
        name = images[0] if len(images) == 1 else self.column
        lazy = is_lazy(table, name, self.shape, self.deep)
        values = pixels(table.take(slice(_GLANCE_IMAGES)) if lazy else table, name, self.shape, self.deep)
        trained_on_fractions = max(self.mean) + max(self.std) <= 2
        if (values.dtype == np.uint8) != self.from_bytes and (values.max() <= 1.5) != trained_on_fractions:
            raise FedloomError(
                f"{table.name}: pixels run to {values.max():.3g}, but to {1 if trained_on_fractions else 255} "
                "in the training images. Scale them alike."
            )
        return LazyPixels(tried_files(table, name), self.shape, self.deep) if lazy else values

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
    is_date: bool = False
    unit: str = ""

    def encode(self, table: Table) -> tuple[Array, Array]:
        """The standardised values, and the flags."""
        values = table.numbers(self.name).reshape(len(table), -1)
        gaps = values != values
        if values.shape[1] != len(self.mean):
            if not gaps.all():
                wanted = (
                    "a date" if self.is_date else "a number" if len(self.mean) == 1 else f"{len(self.mean)} numbers"
                )
                raise table.error_at(int(gaps.all(axis=1).argmin()), f"column {self.name!r} should hold {wanted}.")
            gaps = np.ones((len(table), len(self.mean)), bool)
        table.refuse(np.isinf(values), f"column {self.name!r} holds infinity. Correct it, or leave it empty.")
        check_unit(table, self.name, values, self.unit, abs(self.mean[0]) + self.std[0])
        standard = (values - np.array(self.mean)) / self.std
        standard[gaps] = 0
        return standard, gaps[:, self.flagged]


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
    def learn(cls, survey: Survey, gaps: list[str], scale: bool) -> TableFeatures:
        """A category spelt as one of `gaps` is a gap."""
        scaling, columns = statistics.scaling(survey, "inputs"), []
        for field in survey.layout.of_kind("number", "date"):
            (mean, std, has_gaps), is_date = scaling[field.name], field.kind == "date"
            mean, std = (mean, std) if scale or is_date else (np.zeros_like(mean), np.ones_like(std))
            flagged = np.flatnonzero(has_gaps[: 1 if is_date else None]).tolist()
            columns.append(NumberColumn(field.name, mean.tolist(), std.tolist(), flagged, is_date, field.unit))
        spellings = set(map(loosely, gaps))
        common = {name: own.keys() - spellings for name, own in statistics.common_names(survey, "inputs").items()}
        return cls(columns, [CategoryColumn(name, natural_order(list(own))) for name, own in common.items() if own])

    def blank(self, rows: int) -> Array:
        return np.zeros((rows, *self.shape), np.float32)

    @property
    def shape(self) -> list[int]:
        return [sum(self.widths)]

    @cached_property
    def widths(self) -> list[int]:
        """How many inputs each column makes. The entries of a vector count as columns."""
        widths = []
        for own in self.numbers:
            width = len(own.mean) + len(own.flagged)
            widths += [width] if own.is_date or len(own.mean) == 1 else [1] * width
        return widths + [len(own.names) + 1 for own in self.categories]

    def encode(self, table: Table) -> Array:
        encoded = self.blank(len(table))
        done = 0
        for piece in table.slices(_SLICE_VALUES):  # columns are written across rows, which is quick only in the cache
            rows, start = encoded[done : (done := done + len(piece))], 0
            for number in self.numbers:
                for block in number.encode(piece):
                    rows[:, start : (start := start + block.shape[1])] = block
            for category in self.categories:
                width = len(category.names) + 1
                rows[
                    np.arange(len(piece)), start + categories(piece, category.name).positions_in(category.names) % width
                ] = 1
                start += width
        return encoded

    def surprises(self, table: Table, encoded: Array) -> Iterator[str]:
        """Signs that these rows are written in another way than the training rows."""
        start = 0
        for number in self.numbers:
            far = (abs(encoded[:, start : start + len(number.mean)]) > _FAR_DEVIATIONS).any(axis=1)
            start += len(number.mean) + len(number.flagged)
            if far.any() and number.std != [1] * len(number.std):
                yield str(
                    table.error_at(int(far.argmax()), f"column {number.name!r} is far outside the training values.")
                )
        for category in self.categories:
            start += len(category.names) + 1
            text = categories(table, category.name)
            unseen = (encoded[:, start - 1] > 0) & (text.codes >= 0)
            if 2 * unseen.sum() > len(table):
                yield (
                    f"{table.name}: most values of {category.name!r}, such as {text.values()[unseen][0]!r}, count as "
                    f'"other". The model knows {", ".join(category.names[:5])}{", ..." * (len(category.names) > 5)}.'
                )

    def tensor(self, rows: Array, device: torch.device) -> Tensor:
        return torch.from_numpy(rows).to(device)


@dataclass(frozen=True)
class RawFeatures:
    """One array, handed to the model in its own shape: floats as float32 and integers as int64."""

    column: str
    shape: list[int]
    whole: bool = False
    kind: Literal["raw"] = "raw"

    def blank(self, rows: int) -> Array:
        return np.zeros((rows, *self.shape), np.int64 if self.whole else np.float32)

    def encode(self, table: Table) -> Array:
        values = table.numbers(self.column)
        if list(values.shape[1:]) != self.shape:
            raise FedloomError(f"{table.name}: rows have shape {list(values.shape[1:])}, but should have {self.shape}.")
        return np.ascontiguousarray(values, np.int64 if values.dtype.kind in "iu" else np.float32)

    def tensor(self, rows: Array, device: torch.device) -> Tensor:
        return torch.from_numpy(rows).to(device)


Features = ImageFeatures | TableFeatures | RawFeatures
