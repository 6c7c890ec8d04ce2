"""An owner's half of the federated preprocessing step. Every answer is numbers that add up over owners."""

import hashlib
import math
from collections.abc import Iterator
from functools import cache
from typing import Any, Literal, NamedTuple

import numpy as np

from fedloom.data.roles import loosely
from fedloom.data.table import Array, Table, Text
from fedloom.tasks.layout import Field, Layout

Subject = Literal["inputs", "label"]
HASH_BITS = (18, 24, 30, 36, 42)  # names are counted by ever longer beginnings of their hashes
QUESTIONS = ("sums", "squares", "pixels", "name_counts", "name_lengths", "name_letters")
_SLICE_VALUES = 1 << 20


class _Names(NamedTuple):
    texts: list[bytes]
    hashes: Array
    counts: Array


class Holder:
    """Questions name no column, so they reach only those of the layout. Images must be decoded already."""

    def __init__(self, table: Table, layout: Layout) -> None:
        self._table, self._layout = table, layout
        self._names = cache(self._count_names)

    def answer(self, question: str, *arguments: Any) -> Any:
        if question not in QUESTIONS:
            raise ValueError(f"the unknown statistic {question!r}")
        return getattr(self, question)(*arguments)

    def sums(self, subject: Subject, wanted: Array) -> tuple[int, Array, Array]:
        counts, totals = np.zeros(len(wanted), np.int64), np.zeros(len(wanted))
        for place, values in self._numbers(subject):
            counts[place] += (values == values).sum(axis=0)
            totals[place] += np.nansum(values, axis=0)
        return len(self._table), counts, totals * wanted

    def squares(self, subject: Subject, wanted: Array, means: Array) -> Array:
        squares = np.zeros(len(wanted))
        for place, values in self._numbers(subject):
            squares[place] += np.nansum(np.square(values - means[place]), axis=0)
        return squares * wanted

    def pixels(self) -> tuple[int, Array, Array]:
        images = self._table.numbers(self._layout.inputs[0].name)
        channels = images.shape[3]
        flat = images.reshape(len(images), -1)
        sums = np.zeros((2, flat.shape[1]))
        for start in range(0, len(flat), 64):  # few enough for float32 to sum squared bytes exactly
            block: Array = flat[start : start + 64].astype(np.float32 if flat.dtype == np.uint8 else np.float64)
            sums += block.sum(axis=0), np.einsum("ij,ij->j", block, block)
        total, squares = sums.reshape(2, -1, channels).sum(axis=1)
        return images.size // channels, total, squares

    def name_counts(self, subject: Subject, level: int, prefixes: Array) -> Array:
        """For each of the last level's sorted `prefixes`, a count for each way in which it can go on."""
        names, new_bits = self._names(subject), HASH_BITS[level] - (HASH_BITS[level - 1] if level else 0)
        longer = names.hashes >> (HASH_BITS[-1] - HASH_BITS[level])
        places, found = _places(longer >> new_bits, prefixes)
        counts = np.zeros((len(prefixes), 1 << new_bits), np.int64)
        np.add.at(counts, (places[found], longer[found] % (1 << new_bits)), names.counts[found])
        return counts

    def name_lengths(self, subject: Subject, hashes: Array) -> Array:
        lengths = np.zeros(len(hashes), np.int64)
        for place, text, count in self._spelt(subject, hashes):
            lengths[place] += count * len(text)
        return lengths

    def name_letters(self, subject: Subject, hashes: Array, lengths: Array) -> Array:
        """Each byte of each name, times its count. Divided by the count of all owners, the sum spells the name."""
        letters, starts = np.zeros(lengths.sum(), np.int64), lengths.cumsum() - lengths
        for place, text, count in self._spelt(subject, hashes):
            if len(text) == lengths[place]:
                letters[starts[place] :][: len(text)] += count * np.frombuffer(text, np.uint8).astype(np.int64)
        return letters

    def _numbers(self, subject: Subject) -> Iterator[tuple[slice, Array]]:
        for piece in self._table.slices(_SLICE_VALUES):
            for field, place in number_places(self._layout, subject):
                values = piece.numbers(field.name).reshape(len(piece), -1).astype(np.float64, copy=False)
                piece.refuse(np.isinf(values), f"column {field.name!r} holds infinity. Correct it, or leave it empty.")
                yield place, values

    def _count_names(self, subject: Subject) -> _Names:
        counts = {
            f"{index} {name}".encode(errors="replace"): count
            for index, field in enumerate(name_fields(self._layout, subject))
            for name, count in (self._table.text if subject == "label" else self._categories)(field.name)
            .counts()
            .items()
        }
        return _Names(
            list(counts), np.fromiter(map(name_hash, counts), np.int64), np.fromiter(counts.values(), np.int64)
        )

    def _categories(self, column: str) -> Text:
        return categories(self._table, column)

    def _spelt(self, subject: Subject, hashes: Array) -> Iterator[tuple[int, bytes, int]]:
        names = self._names(subject)
        places, found = _places(names.hashes, hashes)
        return ((places[own], names.texts[own], names.counts[own]) for own in np.flatnonzero(found))


def categories(table: Table, column: str) -> Text:
    return table.text(column).renamed(loosely)


def name_hash(text: bytes) -> int:
    return int.from_bytes(hashlib.blake2s(text, digest_size=8).digest()) >> (64 - HASH_BITS[-1])


def name_fields(layout: Layout, subject: Subject) -> list[Field]:
    return [layout.label] if subject == "label" else layout.of_kind("category")


def number_places(layout: Layout, subject: Subject) -> Iterator[tuple[Field, slice]]:
    """Each column of numbers, with its place when they are all laid end to end."""
    start = 0
    for field in [layout.label] if subject == "label" else layout.of_kind("number", "date"):
        yield field, slice(start, start := start + math.prod(field.shape))


def _places(values: Array, ordered: Array) -> tuple[Array, Array]:
    places = np.searchsorted(ordered, values).clip(max=len(ordered) - 1)
    return places, ordered[places] == values
