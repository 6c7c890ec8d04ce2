"""The splits that a party can offer a tree. A split is a row: its input, its threshold, and 1 if gaps go left."""

import numpy as np

from fedloom.data.table import Array
from fedloom.tasks.holder import COMMON

NO_SPLITS = np.zeros((0, 3), np.float32)


def possible_splits(inputs: Array, bins: int) -> Array:
    """At each input's quantiles. Every split has COMMON rows or more on both sides."""
    found = [NO_SPLITS]
    for index, column in enumerate(inputs.T):
        values = np.sort(column[~np.isnan(column)])
        gaps, thresholds = len(column) - len(values), np.unique(values)
        if len(thresholds) > bins:
            thresholds = np.unique(values[np.arange(1, bins + 1) * len(values) // bins - 1])
        below = np.searchsorted(values, thresholds, side="right")
        # Where gaps are too few to learn from, they go with the greater number.
        for gap_side in [np.zeros(len(below)), np.ones(len(below))] if gaps >= COMMON else [2 * below > len(values)]:
            left = below + gaps * gap_side
            own = np.stack([np.full(len(below), index), thresholds, gap_side], axis=1).astype(np.float32)
            found.append(own[np.minimum(left, len(column) - left) >= COMMON])
    return np.concatenate(found)


def some_splits(splits: Array, most: int, rng: np.random.Generator) -> Array:
    """Those of random inputs, as many as fit."""
    if len(splits) <= most:
        return splits
    inputs = splits[:, 0].astype(int)
    return splits[np.argsort(rng.random(inputs.max() + 1)[inputs], kind="stable")[:most]]


def goes_left(inputs: Array, splits: Array) -> Array:
    """Rows x splits."""
    values = inputs[:, splits[:, 0].astype(int)]
    return (values <= splits[:, 1]) | (np.isnan(values) & (splits[:, 2] > 0))
