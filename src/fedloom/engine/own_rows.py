"""Scores of each client on held-out rows of its own."""

import math
import statistics

import numpy as np

from fedloom.data.table import Array
from fedloom.tasks.targets import LOWER_IS_BETTER
from fedloom.tasks.task import ClientScores


def deal_like(labels: Array, train_labels: Array, train_owners: Array, rng: np.random.Generator) -> Array:
    """Each test row's client, or -1: each class is shared out as its training rows are."""
    owners = np.full(len(labels), -1)
    for label in np.intersect1d(labels, train_labels):
        rows, holders = rng.permutation(np.flatnonzero(labels == label)), np.sort(train_owners[train_labels == label])
        owners[rows] = holders[((np.arange(len(rows)) + rng.random()) * len(holders) / len(rows)).astype(int)]
    return owners


def over_clients(scores: ClientScores, metric: str) -> dict[str, float]:
    """The mean, in which each client counts once, and that of the worst tenth."""
    values = sorted((own[metric] for _, own in scores.values() if metric in own), reverse=metric in LOWER_IS_BETTER)
    if not values:
        return {}
    return {"mean": statistics.fmean(values), "worst_tenth": statistics.fmean(values[: math.ceil(len(values) / 10)])}
