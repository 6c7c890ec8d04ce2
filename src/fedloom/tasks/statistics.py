"""The federated preprocessing step. Each question here has an answer that adds up over owners of rows."""

import zlib
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from fedloom.data.roles import loosely
from fedloom.data.table import Array, Table, Text

# Puts a question, with its argument, to every owner of training rows and returns the sum of the answers.
Survey = Callable[[Callable[[Table, Any], Any], Any], Any]

COMMON = 10  # a name is asked for only once it has been seen this often
_BUCKETS = 1 << 18


def scaling(survey: Survey, columns: list[str]) -> dict[str, tuple[Array, Array, Array]]:
    """For each column: the mean, the standard deviation (1 where constant) and whether there are gaps."""
    sums = survey(_sums, columns)
    means = {name: total / np.maximum(count, 1) for name, (_, count, total) in sums.items()}
    # A second pass, because sums of raw squares cancel for values such as time stamps.
    squares = survey(_squared_deviations, means)
    result = {}
    for name, (rows, count, _) in sums.items():
        deviation = np.sqrt(squares[name] / np.maximum(count, 1))
        result[name] = means[name], np.where(deviation > 1e-12 * abs(means[name]), deviation, 1.0), count < rows
    return result


def pixel_scaling(survey: Survey, column: str) -> tuple[Array, Array]:
    """Each channel's mean and standard deviation."""
    count, total, squares = survey(_pixel_sums, column)
    deviation = np.sqrt((squares / count - (total / count) ** 2).clip(min=0))
    return total / count, np.where(deviation > 1e-3 * abs(total / count), deviation, 1.0)


def common_names(survey: Survey, column: str) -> list[str]:
    """Names seen `COMMON` times or more. Counts are first summed by hash, so that rare names are not asked for."""
    frequent = survey(_counts_by_hash, column) >= COMMON
    return [name for name, count in survey(_names, (column, frequent)).items() if count >= COMMON]


def categories(table: Table, column: str) -> Text:
    return table.text(column).renamed(loosely)


def _values(table: Table, name: str) -> Array:
    return table.numbers(name).reshape(len(table), -1).astype(np.float64, copy=False)


def _sums(table: Table, columns: list[str]) -> dict[str, tuple[int, Array, Array]]:
    sums = {}
    for name in columns:
        values = _values(table, name)
        table.refuse(np.isinf(values), f"column {name!r} holds infinity. Correct it, or leave it empty.")
        sums[name] = len(values), (values == values).sum(axis=0), np.nansum(values, axis=0)
    return sums


def _squared_deviations(table: Table, means: dict[str, Array]) -> dict[str, Array]:
    return {name: np.nansum(np.square(_values(table, name) - mean), axis=0) for name, mean in means.items()}


def _pixel_sums(table: Table, column: str) -> tuple[int, Array, Array]:
    images = table.numbers(column)
    channels = images.shape[3]
    flat = images.reshape(len(images), -1)
    sums = np.zeros((2, flat.shape[1]))
    for start in range(0, len(flat), 64):  # few enough for float32 to sum squared bytes exactly
        block: Array = flat[start : start + 64].astype(np.float32 if flat.dtype == np.uint8 else np.float64)
        sums += block.sum(axis=0), np.einsum("ij,ij->j", block, block)
    total, squares = sums.reshape(2, -1, channels).sum(axis=1)
    return images.size // channels, total, squares


def _bucket(name: str) -> int:
    return zlib.crc32(name.encode()) % _BUCKETS


def _counts_by_hash(table: Table, column: str) -> Array:
    counts = np.zeros(_BUCKETS, np.int32)
    for name, count in categories(table, column).counts().items():
        counts[_bucket(name)] += count
    return counts


def _names(table: Table, request: tuple[str, Array]) -> Counter[str]:
    column, wanted = request
    return Counter({name: count for name, count in categories(table, column).counts().items() if wanted[_bucket(name)]})
