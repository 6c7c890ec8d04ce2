"""An owner's half of the federated preprocessing step. Every answer is numbers that add up over owners."""

import hashlib
import math
from collections import Counter
from collections.abc import Iterator
from functools import cache
from itertools import chain
from typing import Any, Literal, NamedTuple

import numpy as np

from fedloom.data.answers import gold_answers
from fedloom.data.images import pixel_blocks
from fedloom.data.partitions import Population
from fedloom.data.roles import loosely
from fedloom.data.table import Array, Table, Text
from fedloom.tasks.layout import Field, Layout
from fedloom.tasks.text.segmenting import entry, traits, words_of

Subject = Literal["inputs", "label", "words", "words and traits"]
COMMON = 10  # a name is asked for only once it has been seen this often
HASH_BITS = (18, 24, 30, 36, 42)  # names are counted by ever longer beginnings of their hashes
QUESTIONS = ("sums", "squares", "pixels", "name_counts", "name_lengths", "name_letters", "name_totals", "text_counts")
_SLICE_VALUES = 1 << 20
_LONGEST_WORD = 100
_TYPICAL_CHARACTERS = 2000  # of a text that is cut short anyway, so that a few long ones do not sway the mean


class _Names(NamedTuple):
    texts: list[bytes]
    hashes: Array
    counts: Array
    totals: Array  # the counts, without the cap on each owner's words


class Holder:
    """Questions name no column, so they reach only those of the layout."""

    def __init__(self, table: Table, layout: Layout, population: Population | None = None) -> None:
        """With a `population`, it answers for all of its clients."""
        self._table, self._layout, self._population = table, layout, population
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
        field = self._layout.inputs[0]
        channels, height, width = field.shape
        sums = np.zeros((2, channels * height * width))
        for images in pixel_blocks(self._table, field.name, field.shape, field.kind == "deep"):
            # A block has few enough images for float32 to sum squared bytes exactly.
            block: Array = images.reshape(len(images), -1).astype(
                np.float32 if images.dtype == np.uint8 else np.float64
            )
            sums += block.sum(axis=0), np.einsum("ij,ij->j", block, block)
        total, squares = sums.reshape(2, -1, channels).sum(axis=1)
        return len(self._table) * height * width, total, squares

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

    def name_totals(self, subject: Subject, hashes: Array) -> Array:
        names, totals = self._names(subject), np.zeros(len(hashes), np.int64)
        places, found = _places(names.hashes, hashes)
        np.add.at(totals, places[found], names.totals[found])
        return totals

    def text_counts(self) -> Array:
        """The rows; their bytes; English and other letters, in the texts' beginnings; questions without an answer."""
        layout, table = self._layout, self._table
        fields = [*layout.inputs, layout.label] if layout.task == "seq2seq" else layout.inputs
        characters = Counter("".join(text[:100] for field in fields for text in table.texts(field.name)))
        letters = [sum(n for c, n in characters.items() if c.isalpha() and c.isascii() == own) for own in (True, False)]
        longest = None if layout.task == "language-modeling" else _TYPICAL_CHARACTERS
        size = sum(len(text[:longest].encode()) for field in layout.inputs for text in table.texts(field.name))
        is_asked = layout.task == "question-answering"
        answers = gold_answers(table, layout.inputs[1].name, layout.label.name) if is_asked else []
        return np.array([len(table), size, *letters, sum(not own for own in answers)])

    def _numbers(self, subject: Subject) -> Iterator[tuple[slice, Array]]:
        for piece in self._table.slices(_SLICE_VALUES):
            for field, place in number_places(self._layout, subject):
                values = piece.numbers(field.name).reshape(len(piece), -1).astype(np.float64, copy=False)
                piece.refuse(np.isinf(values), f"column {field.name!r} holds infinity. Correct it, or leave it empty.")
                yield place, values

    def _count_names(self, subject: Subject) -> _Names:
        if subject == "inputs":
            counted = totals = [categories(self._table, f.name).counts() for f in name_fields(self._layout, subject)]
        elif subject == "label":
            counted = totals = [self._layout.labels(self._table).text(self._layout.label.name).counts()]
        else:
            counted, totals = ([own] for own in self._count_words(subject == "words and traits"))
        texts = [f"{index} {name}".encode(errors="replace") for index, own in enumerate(counted) for name in own]
        numbers = (np.array([n for own in part for n in own.values()], np.int64) for part in (counted, totals))
        return _Names(texts, np.fromiter(map(name_hash, texts), np.int64), *numbers)

    def _count_words(self, with_traits: bool) -> tuple[dict[str, int], dict[str, int]]:
        """An owner's count of a word stops short of `COMMON`, so that no word of one owner alone is ever spelt."""
        table, population, is_cut = self._table, self._population, self._layout.task == "sequence-tagging"
        columns: list[Any] = [(table.lists if is_cut else table.texts)(field.name) for field in self._layout.inputs]
        entries = cache(lambda word: (entry(word), *(traits(word) if with_traits else ())))
        capped, totals = Counter[str](), Counter[str]()
        for rows in map(population.rows, range(len(population))) if population else [range(len(table))]:
            texts = (column[row] for column in columns for row in rows)
            own = Counter[str]()
            for word, count in Counter(chain.from_iterable(texts if is_cut else map(words_of, texts))).items():
                for name in entries(word) if len(word) <= _LONGEST_WORD else ():
                    own[name] += count
            capped.update({name: min(count, COMMON - 1) for name, count in own.items()})
            totals.update(own)
        return capped, totals

    def _spelt(self, subject: Subject, hashes: Array) -> Iterator[tuple[int, bytes, int]]:
        names = self._names(subject)
        places, found = _places(names.hashes, hashes)
        return ((places[own], names.texts[own], names.counts[own]) for own in np.flatnonzero(found))


def categories(table: Table, column: str) -> Text:
    return table.text(column).renamed(loosely)


def name_hash(text: bytes) -> int:
    return int.from_bytes(hashlib.blake2s(text, digest_size=8).digest()) >> (64 - HASH_BITS[-1])


def name_fields(layout: Layout, subject: Subject) -> list[Field]:
    if subject == "inputs":
        return layout.of_kind("category")
    return [layout.label] if subject == "label" else layout.of_kind("text")[:1]


def number_places(layout: Layout, subject: Subject) -> Iterator[tuple[Field, slice]]:
    """Each column of numbers, with its place when they are all laid end to end."""
    start = 0
    for field in [layout.label] if subject == "label" else layout.of_kind("number", "date"):
        yield field, slice(start, start := start + math.prod(field.shape))


def _places(values: Array, ordered: Array) -> tuple[Array, Array]:
    places = np.searchsorted(ordered, values).clip(max=len(ordered) - 1)
    return places, ordered[places] == values
