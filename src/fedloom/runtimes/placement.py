"""Which clients train together, and on which worker. Placement depends on sizes alone, so reruns repeat it."""

import heapq
import math
from collections.abc import Sequence

import numpy as np

from fedloom.data.table import Array


def form_groups(costs: Array, most: int, workers: int) -> list[Array]:
    """Positions in `costs`: groups of similar clients, at most `most` in each, of about equal total cost."""
    order = np.argsort(-costs, kind="stable")
    if most == 1 or not len(order):
        return list(order[:, None])
    # An even power of two serves the usual core counts alike, and equal groups give equal models bit for bit.
    count = max(2, 2 ** math.ceil(math.log2(len(costs) / most)))
    if count % workers and count < 4 * workers:
        count = workers * math.ceil(count / workers)
    middles = costs[order].cumsum() - costs[order] / 2
    slots = (middles * count / costs.sum()).astype(np.int64)
    runs = np.split(order, np.flatnonzero(np.diff(slots)) + 1)
    return [group for run in runs for group in np.array_split(run, math.ceil(len(run) / most))]


def assign(costs: Sequence[float], workers: int) -> list[list[int]]:
    """Positions in `costs` for each worker: the costliest first, each to the worker with least to do."""
    shares: list[list[int]] = [[] for _ in range(workers)]
    loads = [(0.0, worker) for worker in range(workers)]
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        load, worker = loads[0]
        heapq.heapreplace(loads, (load + costs[index], worker))
        shares[worker].append(index)
    return [share for share in shares if share]
