"""Rules turn the clients' updates into one. Under all but the mean, a client counts once, whatever weight it claims."""

import itertools
import math
import statistics
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from fedloom.aggregation.stages import Clip, mean_norm
from fedloom.aggregation.total import add_up
from fedloom.job.schema import Count, Positive
from fedloom.job.settings import Settings
from fedloom.messages import Weighted, map_parts
from fedloom.weights import Update

FEWEST_SITES = 3  # in a masked sum: of two, each could subtract itself
_BLOCK_VALUES = 1 << 20
FaultyShare = Annotated[float, Field(gt=0, le=0.49)]


class Rule(Settings):
    gathers: ClassVar[bool] = True

    def fewest_clients(self) -> int:
        """In a round, below which it would defend against nobody."""
        return 1

    def combine(self, *updates: Update) -> Update:
        raise NotImplementedError

    def reduce(self, replies: Sequence[Any]) -> Any:
        """The rule decides the updates in these replies; whatever else they hold is summed."""
        blank = Update(Weighted(0.0, 0.0), Weighted(0.0, 0.0))
        rest = add_up(map_parts(Update, lambda _: blank, reply) for reply in replies)
        return map_parts(Update, lambda _, *updates: self.combine(*updates), rest, *replies)


class Mean(Rule):
    """The weighted mean. It is the sum itself, so no single update need be seen."""

    gathers = False


class Median(Rule):
    """The median of each coordinate (Yin et al. 2018)."""

    def combine(self, *updates: Update) -> Update:
        return Update(_middle([own.change for own in updates]), _middle([own.statistics for own in updates]))


class TrimmedMean(Rule):
    """The mean of each coordinate, without that share of the largest values and of the smallest (Yin et al. 2018)."""

    share: FaultyShare = 0.25

    def fewest_clients(self) -> int:
        return math.ceil(1 / self.share)

    def combine(self, *updates: Update) -> Update:
        changes, buffers = [own.change for own in updates], [own.statistics for own in updates]
        return Update(_middle(changes, self.share), _middle(buffers, self.share))


class MultiKrum(Rule):
    """The mean of the changes that lie nearest to their neighbours (Blanchard et al. 2017)."""

    share: FaultyShare = 0.3  # of a cohort that may be faulty
    keep: Count | None = None  # by default, all the others

    def fewest_clients(self) -> int:
        return next(n for n in itertools.count(max(5, self.keep or 0)) if n >= 2 * math.ceil(self.share * n) + 3)

    def combine(self, *updates: Update) -> Update:
        counted = [own for own in updates if own.change.weight] or updates
        faulty = max(0, min(math.ceil(self.share * len(counted)), (len(counted) - 3) // 2))
        changes = [own.change for own in counted]
        products = sum((block.double() @ block.double().T for block in _blocks(changes)), torch.zeros(()))
        distances = products.diagonal() + products.diagonal()[:, None] - 2 * products
        # The nearest is the change itself.
        scores = distances.sort().values[:, : max(2, len(counted) - faulty - 1)].sum(1)
        chosen = [counted[index] for index in scores.argsort(stable=True)[: self.keep or len(counted) - faulty]]
        return Update(add_up(_once(own.change) for own in chosen), _middle([own.statistics for own in chosen]))


class NormBound(Rule):
    """The mean of the changes, each cut to `norm` or else to the cohort's median norm (Sun et al. 2019)."""

    norm: Positive | None = None

    def combine(self, *updates: Update) -> Update:
        counted = [own for own in updates if own.change.weight] or updates
        changes = [own.change for own in counted]
        clip = Clip(norm=self.norm or statistics.median_low(map(mean_norm, changes)))
        return Update(
            add_up(_once(clip.prepare(own).change) for own in counted), _middle([own.statistics for own in counted])
        )


RULES: dict[str, type[Rule]] = {
    "mean": Mean,
    "median": Median,
    "trimmed-mean": TrimmedMean,
    "multi-krum": MultiKrum,
    "norm-bound": NormBound,
}


def _once(value: Weighted) -> Weighted:
    return Weighted(value.total / value.weight, 1.0) if value.weight else value


def _blocks(values: Sequence[Weighted]) -> Iterator[Tensor]:
    """Clients x some coordinates."""
    width = max(1, _BLOCK_VALUES // len(values))
    for start in range(0, len(values[0].total), width):
        yield torch.stack([value.total[start : start + width] / (value.weight or 1) for value in values])


def _middle(values: Sequence[Weighted], share: float = 0.5) -> Weighted:
    counted = [value for value in values if value.weight]
    if not counted or not len(counted[0].total):
        return (counted or values)[0]
    cut = min(int(share * len(counted) + 1e-9), (len(counted) - 1) // 2)
    # numpy's sort is vectorised; its partition is slower.
    ordered = (torch.from_numpy(np.sort(block.T.contiguous().numpy())) for block in _blocks(counted))
    means = [own[:, cut : len(counted) - cut].mean(1, dtype=torch.float64) for own in ordered]
    return Weighted(torch.cat(means).to(counted[0].total.dtype), 1.0)
