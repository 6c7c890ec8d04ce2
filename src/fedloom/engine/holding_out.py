"""Sets rows aside for scoring and for the server."""

import numpy as np

from fedloom import seeds
from fedloom.data import splits
from fedloom.data.table import HOLDER, Array, Table
from fedloom.data.values import text_of
from fedloom.engine.server_data import UNLABELED
from fedloom.job.schema import Data, Server
from fedloom.job.settings import JobError
from fedloom.tasks.targets import Classes

_MOST_SEPARATE_FILES = 200


def hold_out(
    data: Data, table: Table, classes: Classes | None, owner_column: str | None = None, server: Server | None = None
) -> dict[str, Table]:
    """The tables train, and those for scoring and for the server that the job sets aside from the labelled rows."""
    server_labels = server.labels_per_class if server else 0
    strata = classes.encode(table) if classes else np.zeros(len(table), np.int8)
    people = people_of(table, data)
    rows, unlabelled = (np.flatnonzero(own).astype(np.int32) for own in (strata >= 0, strata < 0))
    ties = _ties(table, data)
    # Every client gives up its share of every class, so that each has held-out rows of its own.
    owners = table.text(owner_column).codes.astype(np.int64) + 1 if owner_column else np.zeros(len(table), np.int8)
    cells = owners * (strata.max() + 1) + strata if classes else owners
    separate = owner_column == HOLDER and _could_be_sites(owners, people)
    aside: dict[str, Array] = {}

    def rng(purpose: str) -> np.random.Generator:
        return seeds.stream(data.split_seed or 0, purpose)

    def set_aside(name: str, marked: Array) -> None:
        nonlocal rows
        if not marked.any() or marked.all():
            raise TooFewRows(
                f"{table.name} has too few rows ({len(table)}) to set {name.replace('_', ' ')} rows aside. "
                "Lower their share."
            )
        aside[name], rows = rows[marked], rows[~marked]

    def set_share_aside(name: str, fraction: float | None) -> None:
        if fraction and len(rows):
            # Files are split one by one, as the sites that hold them will do it.
            blocks = np.split(rows, np.flatnonzero(np.diff(owners[rows])) + 1) if separate else [rows]
            units = [splits.joined_groups(people[own], [tie[own] for tie in ties]) for own in blocks]
            shares = [_share(cells[own], unit, fraction, rng(name)) for own, unit in zip(blocks, units, strict=True)]
            set_aside(name, np.concatenate(shares))

    if classes is None and (server_labels or data.imbalance > 1 or data.shots):
        raise JobError(
            "data.imbalance, data.shots and server.labels_per_class need classes, "
            f"but {data.own_task or data.task} has none. Remove them."
        )
    set_share_aside("test", data.test_fraction)
    if classes and server_labels:
        counts = np.bincount(strata[rows], minlength=classes.outputs)
        if counts.min() < server_labels:
            raise JobError(
                f"server.labels_per_class = {server_labels}, but class {classes.names[counts.argmin()]!r} "
                f"has {counts.min()} training rows. Lower it."
            )
        chosen = splits.shuffled_ranks(strata[rows], rng("server")) < server_labels
        set_aside("server", np.isin(people[rows], people[rows][chosen]))
    if data.imbalance > 1 and len(rows):
        rows = rows[splits.long_tail(strata[rows], data.imbalance, rng("imbalance"))]
    if server and server.unlabeled_rows and not server.unlabeled:
        chosen = rng(UNLABELED).permutation(len(rows)) < server.unlabeled_rows
        set_aside(UNLABELED, np.isin(people[rows], people[rows][chosen]))
    set_share_aside("validation", data.validation_fraction)
    if len(unlabelled):  # but not those of people who are scored
        scored = np.concatenate([aside.get(name, rows[:0]) for name in ("test", "validation")])
        rows = np.union1d(rows, unlabelled[~np.isin(people[unlabelled], people[scored])])
    train = table if len(rows) == len(table) else table.take(rows)
    return {"train": train} | {name: table.take(own) for name, own in aside.items()}


class TooFewRows(JobError):
    """Every class would lose its last row."""


def people_of(table: Table, data: Data) -> Array:
    """A number for each row that is shared by the rows of one group."""
    return _apart_where_empty(table.text(data.group).codes if data.group else np.full(len(table), -1))


def _ties(table: Table, data: Data) -> list[Array]:
    """Other numbers that rows share if the model would be scored on what it had seen, were they split."""
    ties = [table.text(data.dialogue).codes] if data.dialogue and table.find(data.dialogue) else []
    if data.task in ("seq2seq", "question-answering") and data.input:
        names = data.input if data.task == "seq2seq" else data.input[-1:]
        ties.append(text_of(["\0".join(parts) for parts in zip(*map(table.texts, names), strict=True)]).codes)
    return list(map(_apart_where_empty, ties))


def _apart_where_empty(codes: Array) -> Array:
    return np.where(codes < 0, codes.max() + 1 + np.arange(len(codes)), codes)


def _share(cells: Array, people: Array, fraction: float, rng: np.random.Generator) -> Array:
    first, person = splits.groups_of(people)
    return splits.hold_out(np.unique(cells[first], return_inverse=True)[1], fraction, rng)[person]


def _could_be_sites(owners: Array, people: Array) -> bool:
    """There are few files, and nobody has rows in two of them."""
    home = np.empty(people.max() + 1, owners.dtype)
    home[people] = owners
    return bool(owners.max() <= _MOST_SEPARATE_FILES and (home[people] == owners).all())
