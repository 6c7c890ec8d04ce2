"""The cohorts that a site has helped to unmask.

A site's answer to a question is repeatable. Two sums of the same answers, one with a site and one without, would give
that site away. So each sum is unmasked for one cohort, however often it is asked for and whatever restarts.
"""

import json
import os
from collections.abc import Iterable
from pathlib import Path

from fedloom.errors import FedloomError
from fedloom.storage import make_durable, writing


class Ledger:
    def __init__(self, folder: Path, job: str) -> None:
        """`job` is the digest of the terms. A new run of the same job has the same sums."""
        self._path = folder / f"unmasked-{job[:32]}.jsonl"
        lines = self._path.read_bytes().splitlines(keepends=True) if self._path.exists() else []
        if lines and not lines[-1].endswith(b"\n"):  # cut short by a crash, and so never acted on
            os.truncate(self._path, sum(map(len, lines[:-1])))
            lines.pop()
        try:
            self._cohorts: dict[str, list[str]] = {entry["sum"]: entry["sites"] for entry in map(json.loads, lines)}
        except ValueError, KeyError, TypeError:
            raise FedloomError(f"{self._path} is damaged. It guards the other sites' privacy, so restore it.") from None

    def cohort(self, label: str) -> list[str]:
        """Empty if that sum has never been unmasked."""
        return self._cohorts.get(label, [])

    def commit(self, label: str, sites: Iterable[str]) -> None:
        """Returns only once the record would survive a power cut."""
        cohort = sorted(set(sites))
        if label in self._cohorts:
            if cohort != self._cohorts[label]:
                raise ValueError(f"the unmasking of {label} for other sites than before")
            return
        with writing(self._path):
            self._path.touch(0o600)
            with self._path.open("a", encoding="utf-8") as file:
                file.write(json.dumps({"sum": label, "sites": cohort}) + "\n")
            make_durable(self._path)
            make_durable(self._path.parent)
        self._cohorts[label] = cohort
