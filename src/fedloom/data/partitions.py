"""Ways to deal training rows to clients. Each uses every row once and leaves no client empty."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from fedloom.data.splits import shuffled_ranks
from fedloom.data.table import Array
from fedloom.job.schema import Count, Name, NonNegative, Positive
from fedloom.job.settings import JobError, Settings

_GROUP = 10  # clients
_MOST_DRAWS = 1000
_NO_SHARE = 1e-12  # so that a class which no client asks for is dealt evenly


@dataclass(frozen=True)
class Population:
    """Which rows each client holds, in two arrays however many clients there are."""

    order: Array
    starts: Array

    @classmethod
    def from_owners(cls, owners: Array) -> Population:
        return cls(np.argsort(owners, kind="stable"), np.concatenate([[0], np.bincount(owners).cumsum()]))

    def __len__(self) -> int:
        return len(self.starts) - 1

    @property
    def sizes(self) -> Array:
        return np.diff(self.starts)

    def owners(self) -> Array:
        """Each row's client."""
        owners = np.empty(len(self.order), np.int64)
        owners[self.order] = np.repeat(np.arange(len(self)), self.sizes)
        return owners

    def rows(self, client: int) -> Array:
        return self.order[self.starts[client] : self.starts[client + 1]]


class Dealt(Settings):
    """A partition that makes up its clients."""

    def owners(self, labels: Array, count: int, rng: Generator) -> Array:
        """The client of each row."""
        raise NotImplementedError

    def least_rows(self) -> int:
        return 1

    def deal(self, labels: Array, count: int, rng: Generator) -> Population:
        if count * self.least_rows() > len(labels):
            raise JobError(
                f"clients.count = {count}: that many clients need {count * self.least_rows()} training rows or groups "
                f"under this partition, but there are {len(labels)}. "
                f"Lower it to {len(labels) // self.least_rows()} or less."
            )
        owners = self.owners(labels, count, rng)
        lacking = (self.least_rows() - np.bincount(owners, minlength=count)).clip(min=0)
        if lacking.any():  # drawing again until none is short might never end
            spare = np.flatnonzero(shuffled_ranks(owners, rng) >= self.least_rows())
            owners[rng.choice(spare, lacking.sum(), replace=False)] = np.repeat(np.arange(count), lacking)
        return Population.from_owners(owners)


class Iid(Dealt):
    """Equal, random shares."""

    def owners(self, labels: Array, count: int, rng: Generator) -> Array:
        return rng.permutation(len(labels)) % count


class Quantity(Dealt):
    """Random rows, with client sizes drawn from Dirichlet(alpha)."""

    alpha: Positive = 1.0
    min_rows: Count = 1

    def least_rows(self) -> int:
        return self.min_rows

    def owners(self, labels: Array, count: int, rng: Generator) -> Array:
        sizes = rng.multinomial(len(labels), _dirichlet(np.full(count, self.alpha), rng))
        return rng.permutation(np.repeat(np.arange(count), sizes))


class Dirichlet(Quantity):
    """Each class is divided among the clients in shares drawn from Dirichlet(alpha)."""

    alpha: Positive = 0.5

    def owners(self, labels: Array, count: int, rng: Generator) -> Array:
        owners = np.empty(len(labels), np.int64)
        by_class = Population.from_owners(labels)
        for label in range(len(by_class)):
            rows = by_class.rows(label)
            owners[rows] = super().owners(rows, count, rng)
        return owners


class EqualDirichlet(Dealt):
    """FedIC's split: Dirichlet(alpha) within groups of ten clients, then cut again into equal shares."""

    alpha: Positive = 0.1

    def owners(self, labels: Array, count: int, rng: Generator) -> Array:
        groups = np.array_split(np.arange(count), math.ceil(count / _GROUP))
        cuts = np.cumsum([len(group) for group in groups[:-1]], dtype=np.int64) * len(labels) // count
        line = []
        for group, rows in zip(groups, np.split(rng.permutation(len(labels)), cuts), strict=True):
            line.append(rows[np.lexsort((labels[rows], self._even_draw(labels[rows], len(group), rng)))])
        owners = np.empty(len(labels), np.int64)
        owners[np.concatenate(line)] = np.arange(len(labels)) * count // len(labels)
        return owners

    def _even_draw(self, labels: Array, count: int, rng: Generator) -> Array:
        """The first draw in which every client has half the mean size; failing that, the nearest to it."""
        by_class, best = Population.from_owners(labels), (-1, labels)
        for _ in range(_MOST_DRAWS):
            owners, sizes = np.empty(len(labels), np.int64), np.zeros(count, np.int64)
            for rows in filter(len, map(by_class.rows, range(len(by_class)))):
                has_room = np.flatnonzero(sizes < len(labels) / count)
                ends = (_dirichlet(np.full(len(has_room), self.alpha), rng).cumsum()[:-1] * len(rows)).astype(int)
                shares = np.diff([0, *ends, len(rows)])
                owners[rows] = np.repeat(has_room, shares)
                sizes[has_room] += shares
            best = (int(sizes.min()), owners) if sizes.min() > best[0] else best
            if best[0] >= len(labels) / count / 2:
                break
        return best[1]


class LabelMix(Dealt):
    """Equal sizes; each client's mix of classes is drawn from Dirichlet(alpha x class frequencies), as in FedNLP."""

    alpha: Positive = 1.0

    def owners(self, labels: Array, count: int, rng: Generator) -> Array:
        labels = np.unique(labels, return_inverse=True)[1]
        left = np.bincount(labels)
        concentration = self.alpha * left / len(labels)
        dealt = []
        for client in range(count):
            size = len(labels) // count + (client < len(labels) % count)
            taken = np.minimum(rng.multinomial(size, _dirichlet(concentration, rng)), left)
            if shortfall := size - taken.sum():  # a class ran dry: the others fill in, by what they have left
                taken += rng.multivariate_hypergeometric(left - taken, int(shortfall))
            left -= taken
            dealt.append(np.repeat(np.arange(len(left)), taken))
        clients = np.repeat(np.arange(count), [len(part) for part in dealt])
        owners = np.empty(len(labels), np.int64)
        owners[_by_label(labels, rng)] = clients[np.argsort(np.concatenate(dealt), kind="stable")]
        return owners


class Cluster(LabelMix):
    """A mix of topics, which k-means finds among sentence embeddings. With alpha = 0, each client is one cluster."""

    alpha: NonNegative = 1.0
    clusters: Count | None = None
    model: str = "hf:sentence-transformers/all-MiniLM-L6-v2"

    def owners(self, labels: Array, count: int, rng: Generator) -> Array:
        return super().owners(labels, count, rng) if self.alpha else labels.astype(np.int64)


class Shards(Dealt):
    """Rows are sorted by label and cut into equal shards; each client draws `per_client` of them."""

    per_client: Count = 2

    def least_rows(self) -> int:
        return self.per_client

    def owners(self, labels: Array, count: int, rng: Generator) -> Array:
        shards = count * self.per_client
        owners = np.empty(len(labels), np.int64)
        owners[_by_label(labels, rng)] = (rng.permutation(shards) % count)[
            np.arange(len(labels)) * shards // len(labels)
        ]
        return owners


class Rotated(Dealt):
    """FedMatch's skew: client k takes each class by the share that stands k places before it in one list."""

    shares: list[NonNegative] | None = None

    def owners(self, labels: Array, count: int, rng: Generator) -> Array:
        by_class = Population.from_owners(labels)
        classes = len(by_class)
        if self.shares is not None and (len(self.shares) != classes or not sum(self.shares)):
            raise JobError(f"clients.partition.shares needs a share for each of the {classes} classes, not all 0.")
        shares = np.array(self.shares or _rotated_shares(classes)) + _NO_SHARE
        owners = np.empty(len(labels), np.int64)
        for label in range(classes):
            rows, wanted = rng.permutation(by_class.rows(label)), shares[(label - np.arange(count)) % classes]
            owners[rows] = np.searchsorted(wanted.cumsum(), (np.arange(len(rows)) + 0.5) / len(rows) * wanted.sum())
        return owners


def _rotated_shares(classes: int) -> list[float]:
    """The paper's, for ten classes. For any other number the main class and its neighbours keep theirs."""
    if classes == 10:
        return [0.5, 0.15, 0.03, 0.03, 0.03, 0.02, 0.03, 0.03, 0.03, 0.15]
    return [0.5, 0.15, *[0.2 / max(1, classes - 3)] * (classes - 3), 0.15][:classes]


class ByColumn(Settings):
    """One client for each value of a column."""

    column: Name


class ByFile(Settings):
    """One client for each file or folder."""


class Stored(Settings):
    """The clients that one of FedNLP's partition files lists."""

    file: str
    method: str | None = None


Partition = Dealt | ByColumn | ByFile | Stored
PARTITIONS: dict[str, type[Partition]] = {
    "iid": Iid,
    "dirichlet": Dirichlet,
    "equal-dirichlet": EqualDirichlet,
    "label-mix": LabelMix,
    "quantity": Quantity,
    "shards": Shards,
    "rotated": Rotated,
    "cluster": Cluster,
    "column": ByColumn,
    "file": ByFile,
    "stored": Stored,
}


def _by_label(labels: Array, rng: Generator) -> Array:
    return np.lexsort((rng.random(len(labels)), labels))


def _dirichlet(alphas: Array, rng: Generator) -> Array:
    """Drawn in logarithms, since gamma draws for a tiny alpha all underflow to zero."""
    logs = np.log(rng.gamma(alphas + 1)) - rng.exponential(size=len(alphas)) / np.maximum(alphas, 1e-300)
    shares = np.exp(logs - logs.max())
    return shares / shares.sum()
