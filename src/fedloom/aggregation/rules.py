"""Rules turn the clients' updates into one."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch

from fedloom.aggregation.total import add_up
from fedloom.job.settings import Settings
from fedloom.messages import Weighted, map_parts
from fedloom.weights import Update

FEWEST_SITES = 3  # in a masked sum: of two, each could subtract itself
_BLOCK_VALUES = 1 << 20


class Rule(Settings):
    gathers: ClassVar[bool] = True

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
    """The median of each coordinate (Yin et al. 2018). Every client counts once, whatever weight it claims."""

    def combine(self, *updates: Update) -> Update:
        return Update(_median([u.change for u in updates]), _median([u.statistics for u in updates]))


RULES: dict[str, type[Rule]] = {"mean": Mean, "median": Median}


def _median(values: Sequence[Weighted]) -> Weighted:
    counted = [value for value in values if value.weight]
    if not counted:
        return values[0]
    count, median = len(counted), torch.empty_like(counted[0].total)
    width = max(1, _BLOCK_VALUES // count)
    for start in range(0, len(median), width):
        block = torch.stack([value.total[start : start + width] / value.weight for value in counted], dim=1)
        ordered = torch.from_numpy(np.sort(block.numpy()))  # numpy's sort is vectorised; its partition is slower
        median[start : start + width] = ordered[:, (count - 1) // 2] / 2 + ordered[:, count // 2] / 2
    return Weighted(median, 1.0)
