"""The mechanisms that keep a run within its budget. docs/privacy.md has the formulas."""

import math
from dataclasses import dataclass
from pathlib import Path

from fedloom.messages import Weighted
from fedloom.privacy import chance
from fedloom.privacy.accounting import Mechanism
from fedloom.privacy.budget import Budget
from fedloom.privacy.contribution import Contribution
from fedloom.weights import Update

_FIRST_CLIP = 0.3
_MOST_SHARE = 0.1  # of the budget, for finding the clip
_LEAST_RATE, _EARLY_RATE, _MOST_JITTER = 0.2, 2.0, 0.1


@dataclass(frozen=True)
class Guarantee:
    epsilon: float
    delta: float
    mechanism: Mechanism
    releases: int  # in a round
    clip: float | None  # None where it adapts

    def budget(self, path: Path) -> Budget:
        return Budget(path, self.epsilon, self.delta)


@dataclass(frozen=True)
class RecordLevel(Guarantee):
    """Each step of a client is a release."""

    clip: float


@dataclass(frozen=True)
class ClientLevel(Guarantee):
    """Each round's sum is a release (McMahan et al. 2018). The clip follows the median norm (Andrew et al. 2021)."""

    cohort: int  # the expected size
    most_clip: float  # without a limit, noise would lengthen the changes, and they the clip and so the noise

    @property
    def first_clip(self) -> float:
        return self.clip or min(_FIRST_CLIP, self.most_clip)

    @property
    def _vote_share(self) -> float:
        return 0.0 if self.clip else min(_MOST_SHARE, (10 * self.mechanism.noise / self.cohort) ** 2)

    def release(self, total: Contribution, clip: float, round: int) -> tuple[Update, float]:
        """The noisy sum, whose weight is the expected cohort, and the next round's clip."""
        noise, change = self.mechanism.noise, total.update.change.total
        noisy = chance.normal(len(change)).mul_(clip * noise / math.sqrt(1 - self._vote_share)).add_(change).float()
        update = Update(Weighted(noisy, float(self.cohort)), Weighted(total.update.statistics.total * 0, 1.0))
        if self.clip:
            return update, clip
        jitter = noise / (2 * math.sqrt(self._vote_share)) / self.cohort
        excess = total.vote / self.cohort + jitter * float(chance.normal(1))
        # Quickly at first, since the first clip is a guess.
        rate = min(_MOST_JITTER / jitter, max(_LEAST_RATE, _EARLY_RATE / round**0.7))
        return update, min(self.most_clip, clip * math.exp(-rate * excess))
