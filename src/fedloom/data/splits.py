"""Choosing rows: held-out sets, the server's labels and long tails. `labels` are class numbers from 0."""

from collections.abc import Sequence

import numpy as np

from fedloom.data.table import Array


def shuffled_ranks(groups: Array, rng: np.random.Generator) -> Array:
    """Each row's place in a random order of its own group."""
    order = rng.permutation(len(groups))
    order = order[np.argsort(groups[order], kind="stable")]
    sizes = np.bincount(groups)
    ranks = np.empty(len(groups), np.int64)
    ranks[order] = np.arange(len(groups)) - np.repeat(sizes.cumsum() - sizes, sizes)
    return ranks


def groups_of(members: Array) -> tuple[Array, Array]:
    """The first row of each group, and each row's group. Groups are numbered as they appear, whatever their ids."""
    _, first, group = np.unique(members, return_index=True, return_inverse=True)
    order = np.argsort(first)
    return first[order], np.argsort(order)[group]


def joined_groups(groups: Array, ties: Sequence[Array]) -> Array:
    """Merges groups that have rows of one tie. A tie that would leave most rows in one group is passed over."""
    for tie in ties:
        merged, previous = groups_of(groups)[1], None
        while not np.array_equal(merged, previous):  # type: ignore[arg-type]
            previous, merged = merged, _least_of_group(_least_of_group(merged, tie), groups)
        if 2 * np.bincount(merged).max() <= len(merged):
            groups = merged
    return groups


def _least_of_group(values: Array, groups: Array) -> Array:
    least = np.full(groups.max() + 1, values.max())
    np.minimum.at(least, groups, values)
    return least[groups]


def hold_out(labels: Array, fraction: float, rng: np.random.Generator) -> Array:
    """Marks that fraction of the rows, spread evenly over the classes. Every class keeps a row."""
    sizes = np.bincount(labels)
    ranks = shuffled_ranks(labels, rng)
    urgency = np.where(ranks == sizes[labels] - 1, np.inf, (ranks + rng.random(len(sizes))[labels]) / sizes[labels])
    count = min(max(1, round(fraction * len(labels))), int(np.isfinite(urgency).sum()))
    held = np.zeros(len(labels), bool)
    held[np.argsort(urgency, kind="stable")[:count]] = True
    return held


def long_tail(labels: Array, imbalance: float, rng: np.random.Generator) -> Array:
    """Marks the rows that remain when class sizes fall exponentially from the largest to 1/imbalance of it."""
    sizes = np.bincount(labels)
    by_size = np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes)]
    exponents = -np.arange(len(by_size)) / max(1, len(by_size) - 1)
    kept = np.zeros(len(sizes), np.int64)
    kept[by_size] = np.maximum(1, np.floor(sizes.max() * imbalance**exponents + 1e-9))
    return shuffled_ranks(labels, rng) < kept[labels]


def quantile_bins(values: Array, count: int = 10) -> Array:
    """Stand-in classes for a numeric label."""
    edges = np.unique(np.quantile(values, np.linspace(0, 1, count + 1)[1:-1]))
    return np.unique(np.searchsorted(edges, values), return_inverse=True)[1]
