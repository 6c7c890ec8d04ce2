"""A site's own privacy budget under record-level DP. It follows the rows from run to run, whatever the server asks."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import filelock
import numpy as np

from fedloom import codec
from fedloom.data.reading import is_id_name
from fedloom.data.table import HOLDER, Array, Column, Dates, Pictures, Table, Text
from fedloom.errors import FedloomError
from fedloom.privacy.accounting import Mechanism, epsilon_of
from fedloom.privacy.budget import read_releases
from fedloom.privacy.guarantee import Guarantee
from fedloom.storage import write_atomically, writing

_VARIED = 20  # different values


@dataclass(frozen=True)
class Allowance:
    """`folder` has two files for each run: marks of its rows, and its releases. Runs that share a mark add up."""

    folder: Path
    run: str
    marks: Array
    limit: float  # on epsilon over all runs

    def check(self, guarantee: Guarantee, rounds: int) -> None:
        """Refuses a run that the budget would cut short."""
        earlier, limit = self._of_other_runs(), self.limit
        total = epsilon_of(earlier + Counter({guarantee.mechanism: guarantee.releases * rounds}), guarantee.delta)
        if total > limit:
            raise FedloomError(
                f"These rows have spent epsilon {epsilon_of(earlier, guarantee.delta):.3g} in other runs. With this "
                f"one that would be {total:.3g}, above this site's budget of {limit:g}. Ask for a job with a smaller "
                f"epsilon, or allow more with --budget {np.ceil(10 * total) / 10:g}."
            )

    def charge(self, guarantee: Guarantee) -> bool:
        """For one round. False if that would pass this run's budget, or the site's."""
        with writing(self.folder):
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
        with filelock.FileLock(self.folder / "lock"):
            budget, more = guarantee.budget(self._path("json")), Counter({guarantee.mechanism: guarantee.releases})
            total = epsilon_of(self._of_other_runs() + budget.releases + more, guarantee.delta)
            if not self._path("rows").exists():
                write_atomically(self._path("rows"), codec.encode(self.marks), secret=True)
            is_allowed = total <= self.limit
            return is_allowed and budget.charge(guarantee.mechanism, guarantee.releases)

    def spent(self, delta: float, in_this_run: bool = True, in_others: bool = True) -> float:
        own = read_releases(self._path("json")) if in_this_run else Counter()
        return epsilon_of(own + self._of_other_runs() if in_others else own, delta)

    def _of_other_runs(self) -> Counter[Mechanism]:
        others = (path for path in self.folder.glob("*.rows") if path != self._path("rows"))
        shared = (path for path in others if np.isin(codec.read(path), self.marks).any())
        return sum((read_releases(path.with_suffix(".json")) for path in shared), Counter())

    def _path(self, suffix: str) -> Path:
        """The server names the run, so the name alone must not merge the spending on other rows."""
        return self.folder / f"{hashlib.sha256(self.run.encode() + self.marks.tobytes()).hexdigest()[:32]}.{suffix}"


def marks_of(table: Table, inputs: Sequence[str]) -> Array:
    """Hashes of which some outlast a new export: of whole rows, of their inputs, of ids, and of varied columns."""
    cells = {name: own for name in table.columns if name != HOLDER and (own := _cells(table.column(name)))}
    choices = cells.values(), [cells[str(table.find(name))] for name in inputs]
    texts = [b"\0".join(sorted(row)) for columns in choices for row in zip(*columns, strict=True)]
    numbering = set(map(str, range(len(table) + 1)))
    for name, own in cells.items():
        if not is_id_name(name):
            texts += [b"\0".join(sorted(own))] * (len(set(own)) >= _VARIED)
        elif not numbering.issuperset(ids := table.text(name).counts()):
            texts += [f"id {one}".encode() for one in ids]
    digests = b"".join(hashlib.blake2b(text, digest_size=8).digest() for text in texts)
    return np.unique(np.frombuffer(digests, np.int64))


def _cells(column: Column) -> list[bytes]:
    if isinstance(column, Pictures):
        return [hashlib.sha256(own.read_bytes() if isinstance(own, Path) else own).digest() for own in column.files]
    if isinstance(values := column.seconds if isinstance(column, Dates) else column, np.ndarray):
        return [row.astype(np.float32).tobytes() for row in values.reshape(len(values), -1)]
    return [
        repr(own).encode() for own in (column.values() if isinstance(column, Text) else getattr(column, "rows", ()))
    ]
