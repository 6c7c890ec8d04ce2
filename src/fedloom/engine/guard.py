"""Holds a run's server to its privacy budget."""

from pathlib import Path

from fedloom.messages import NothingToAverage
from fedloom.privacy import chance
from fedloom.privacy.contribution import Contribution
from fedloom.privacy.guarantee import ClientLevel, Guarantee
from fedloom.weights import Update


class Guard:
    """At the record level it counts every call as one to all clients, so no client has spent more than it says."""

    def __init__(self, guarantee: Guarantee, private: Path) -> None:
        self._guarantee, self.budget = guarantee, guarantee.budget(private / "budget.json")

    @property
    def first_clip(self) -> float | None:
        return self._guarantee.first_clip if isinstance(self._guarantee, ClientLevel) else None

    @property
    def is_exhausted(self) -> bool:
        return not self.budget.allows(self._guarantee.mechanism, self._guarantee.releases)

    def cohort(self, seeded: list[int], clients: int) -> list[int]:
        """A secret one, where the accountant takes credit for that."""
        rate = self._guarantee.mechanism.rate
        return (
            chance.sample(clients, rate).tolist() if isinstance(self._guarantee, ClientLevel) and rate < 1 else seeded
        )

    def charge(self) -> None:
        if not self.budget.charge(self._guarantee.mechanism, self._guarantee.releases):
            raise NothingToAverage

    def release(self, total: Contribution, clip: float, round: int) -> tuple[Update, float]:
        assert isinstance(self._guarantee, ClientLevel)
        self.charge()
        return self._guarantee.release(total, clip, round)
