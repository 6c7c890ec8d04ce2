"""Encoded rows, and how they are cut into batches."""

from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedloom.data.images import decode_all
from fedloom.data.table import Array
from fedloom.errors import FedloomError
from fedloom.messages import Record


class Batch(NamedTuple):
    inputs: Tensor
    targets: Tensor


class Ragged(Record):
    """Sequences of any length, laid end to end."""

    values: Array
    starts: Array

    @classmethod
    def of(cls, sequences: Sequence[Sequence[Any]]) -> Ragged:
        starts = np.cumsum([0, *map(len, sequences)])
        return cls(np.array(list(chain.from_iterable(sequences)), np.int32), starts)

    def __len__(self) -> int:
        return len(self.starts) - 1

    def __getitem__(self, index: int) -> Array:
        return self.values[self.starts[index] : self.starts[index + 1]]

    def then(self, more: Ragged) -> Ragged:
        starts = np.concatenate([self.starts, self.starts[-1] + more.starts[1:]])
        return Ragged(np.concatenate([self.values, more.values]), starts)

    def lengths(self, chosen: Array) -> Array:
        return self.starts[chosen + 1] - self.starts[chosen]

    def padded(self, chosen: Array, fill: int) -> Array:
        lengths = self.lengths(chosen)
        is_real = np.arange(lengths.max()) < lengths[:, None]
        padded = np.full(is_real.shape + self.values.shape[1:], fill, np.int64)
        padded[is_real] = self.values[_ranges(self.starts[chosen], lengths)]
        return padded


class LazyPixels(Record):
    """Stands in for an array of images, and decodes only the rows that are taken."""

    files: list[str | bytes]  # each one's path, or its content
    shape: list[int]  # channels, height, width
    deep: bool

    def __len__(self) -> int:
        return len(self.files)

    def take(self, rows: Array, axis: int = 0) -> Array:
        files = [Path(file) if isinstance(file := self.files[row], str) else file for row in rows]
        return decode_all(files, self.shape, self.deep, lambda _, problem: FedloomError(f"During the run, {problem}"))


class Examples(Record):
    """A long text becomes several pieces. `inputs` and `targets` have an entry for each piece."""

    inputs: Any  # an array, LazyPixels or Ragged
    targets: Any
    first_pieces: Array | None = None  # of each row, then the number of pieces; None if each row is one piece
    notes: Any = None  # what scoring needs beside the targets
    cut_short: int = 0  # rows
    hidden: Array | None = None  # each row's class, or -1, where a simulation hides labels: only for the report

    def __len__(self) -> int:
        return len(self.targets) if self.first_pieces is None else len(self.first_pieces) - 1

    def pieces(self, rows: Array) -> Array:
        firsts = self.first_pieces
        return rows if firsts is None else _ranges(firsts[rows], firsts[rows + 1] - firsts[rows])

    def lengths(self, pieces: Array) -> Array:
        return self.inputs.lengths(pieces)

    def by_length(self, pieces: Array, tokens: int) -> Iterator[Array]:
        """Positions in `pieces`, longest first, in batches of at most so many tokens with their padding."""
        lengths = self.lengths(pieces)
        order = np.argsort(-lengths, kind="stable")
        while len(order):
            size = max(1, tokens // int(lengths[order[0]]))
            yield order[:size]
            order = order[size:]

    def regrouped(self, batches: Sequence[Array], rng: np.random.Generator) -> list[Array]:
        """As many batches of the same pieces, each of texts of like length, so that little of it is padding.

        Where each token is a target, batches get equal tokens, not equal rows: else short texts would count for more.
        """
        pieces, is_by_token = np.concatenate(batches), isinstance(self.targets, Ragged)
        weights = self.targets.lengths(pieces) if is_by_token else np.ones(len(pieces))
        order = np.argsort(self.lengths(pieces) + weights, kind="stable")
        totals = weights[order].cumsum()
        cuts = np.searchsorted(totals, np.linspace(0, totals[-1], len(batches) + 1)[1:-1], side="right")
        groups = [group for group in np.split(pieces[order], cuts) if len(group)]
        return [groups[index] for index in rng.permutation(len(groups))]


def laid_out(inputs: Tensor, channels_last: bool) -> Tensor:
    """With explicit strides, since a single channel counts as either layout."""
    if not channels_last:
        return inputs.contiguous().view(-1).view(inputs.shape)
    _, channels, height, width = inputs.shape
    strides = (channels * height * width, 1, channels * width, channels)
    return inputs.contiguous(memory_format=torch.channels_last).as_strided(inputs.shape, strides)


def _ranges(starts: Array, lengths: Array) -> Array:
    return np.arange(lengths.sum()) + np.repeat(starts - (lengths.cumsum() - lengths), lengths)
