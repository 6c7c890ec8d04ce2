"""What a run has spent, kept on disk. A release is written down before it is made, so that no crash can undo it."""

import json
from collections import Counter
from pathlib import Path

from fedloom.errors import FedloomError
from fedloom.privacy.accounting import Mechanism, epsilon_of
from fedloom.storage import write_atomically


class Budget:
    def __init__(self, path: Path, epsilon: float, delta: float) -> None:
        self._path, self._epsilon, self._delta = path, epsilon, delta
        self.releases = read_releases(path)

    @property
    def spent(self) -> float:
        return epsilon_of(self.releases, self._delta)

    def allows(self, mechanism: Mechanism, count: int) -> bool:
        return epsilon_of(self.releases + Counter({mechanism: count}), self._delta) <= self._epsilon

    def charge(self, mechanism: Mechanism, count: int) -> bool:
        """False, with nothing spent, if that would pass the budget."""
        if not self.allows(mechanism, count):
            return False
        self.releases[mechanism] += count
        entries = [own._asdict() | {"releases": times} for own, times in self.releases.items()]
        write_atomically(self._path, [json.dumps(entries).encode()])
        return True


def read_releases(path: Path) -> Counter[Mechanism]:
    try:
        entries = json.loads(path.read_bytes()) if path.exists() else []
        return Counter({Mechanism(float(own["rate"]), float(own["noise"])): int(own["releases"]) for own in entries})
    except ValueError, KeyError, TypeError:
        raise FedloomError(f"{path} is damaged. It records the privacy that has been spent, so restore it.") from None
