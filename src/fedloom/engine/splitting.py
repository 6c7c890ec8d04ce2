"""Reads a job's rows, sets some aside for scoring and for the server, and deals the rest to clients."""

import dataclasses
import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fedloom import seeds
from fedloom.data import roles, splits
from fedloom.data.labels import split_by_label, with_gaps
from fedloom.data.limits import MOST_CLASSES
from fedloom.data.partitions import (
    ByColumn,
    ByFile,
    Cluster,
    Dealt,
    Dirichlet,
    EqualDirichlet,
    Iid,
    LabelMix,
    Partition,
    Population,
    Rotated,
    Shards,
    Stored,
)
from fedloom.data.reading import Options, is_id_name
from fedloom.data.sources import Loaded
from fedloom.data.strata import stand_in_classes
from fedloom.data.table import HOLDER, Array, Table, natural_order
from fedloom.engine import defaults
from fedloom.engine.few_labels import NO_LABEL, check_every_class, rows_left_labelled, without_labels
from fedloom.engine.gathering import gather, key_of
from fedloom.engine.holding_out import hold_out, people_of
from fedloom.engine.own_rows import deal_like
from fedloom.engine.parts import Given, Parts, described
from fedloom.engine.public_rows import public_classes, public_table, without_scores_at_clients
from fedloom.engine.server_data import UNLABELED, fitted_to
from fedloom.engine.topics import topics_of
from fedloom.job.schema import Clients, Data, Job
from fedloom.job.settings import JobError
from fedloom.tasks.learning import checked_classes, declared_classes, distinct_classes
from fedloom.tasks.targets import Classes

log = logging.getLogger("fedloom")

_MOST_NAMED_CLIENTS = 200
_UNLABELLED_HINT = ' The algorithm "semi-supervised" learns from unlabelled rows.'
_BY_CLASS = Dirichlet, EqualDirichlet, LabelMix, Shards, Rotated


@dataclass(frozen=True)
class Division:
    """Who holds which rows."""

    data: Data  # filled in
    clients: Clients  # filled in
    classes: Classes | None
    population: Population
    strata: Array  # each training row's class, or what stands in for one: a cluster, a set of entities, a range
    client_names: list[str] | None  # where the data gives names that are safe to show
    test_owners: Array | None  # each test row's client or -1, where the data says
    unlabeled_owners: Array | None
    strata_names: list[str] | None = None  # None where the strata are ranges of a number
    hidden: Array | None = None  # each training row's class, or -1, where the job hides labels

    def client_name(self, client: int) -> str:
        return self.client_names[client] if self.client_names else str(client)


def divide(
    parts: Parts,
    given: Given,
    on_read: Callable[[str, Loaded], object] = lambda key, source: None,
    keeps_hidden: bool = False,
) -> tuple[Division, dict[str, Table]]:
    """The tables are train, and those of test, validation, unlabeled and the server's two that have rows.

    Rows without a label stay in train if the algorithm keeps them, or if the job hides labels and `keeps_hidden`.
    """
    job = parts.job
    client_column = parts.partition.column if isinstance(parts.partition, ByColumn) else None
    data, sources, options = gather(parts, given)
    tables = {name: source.table for name, source in sources.items()}
    for name, source in sources.items():
        on_read(key_of(name), source)
    assert data.label and data.input
    as_given = parts.model is not None and given.train is not None and _is_plain_array(tables["train"], data.input)
    partition = parts.partition or _default_partition(job.clients, sources["train"])
    if job.privacy.hides_clients and not isinstance(partition, Dealt):
        data = without_scores_at_clients(data, tables.keys())
    data = defaults.held_out(job, data.filled(scale=not as_given), tables.keys())

    keeps = parts.algorithm.keeps_unlabeled or (keeps_hidden and job.clients.kept_labels is not None)
    tables = set_unlabelled_aside(data, fitted_to(data, tables, job.server), options, keeps)
    classes = _classes(parts, data, tables, as_given) if data.has_classes else None
    if keeps and classes and (classes.encode(tables["train"]) < 0).all():
        data = _without_held_out_shares(data, tables)
    owner_column = client_column or (HOLDER if isinstance(partition, ByFile | Stored) else None)
    _warn_of_shared_groups(data, tables)
    tables |= hold_out(data, tables["train"], classes, owner_column, job.server)

    train = tables["train"]
    strata_names: list[str] | None
    if classes:
        strata, strata_names = classes.encode(train), classes.names
        sizes = np.bincount(strata[strata >= 0], minlength=classes.outputs)
        classes = classes if job.privacy.dp else classes.grouped(sizes, data.shots)
    else:
        strata, strata_names = stand_in_classes(train, data, by_file=not owner_column and sources["train"].are_clients)
    if classes and not isinstance(partition, Stored):
        _warn_of_unshared_classes(train, strata)
    names = test_owners = unlabeled_owners = None
    unlabeled = tables.get("unlabeled")
    if isinstance(partition, Dealt):
        owners, strata, strata_names = _dealt(partition, job.clients, data, train, strata, strata_names, bool(classes))
        population = Population.from_owners(owners)
        unlabeled_owners = _follow_groups(data, train, owners, unlabeled) if unlabeled else None
    else:
        assert owner_column
        names, population = _by_owner(train, owner_column, job.clients)
        unlabeled_owners = unlabeled.text(owner_column).positions_in(names) if unlabeled else None
        held = tables.get("test")
        test_owners = held.text(owner_column).positions_in(names) if held and held.find(owner_column) else None
        is_private = client_column and (is_id_name(client_column) or len(names) > _MOST_NAMED_CLIENTS)
        names = None if is_private and not roles.names_a_place(owner_column) else names
    if (job.clients.per_round or 0) > len(population):
        raise JobError(
            f"clients.per_round = {job.clients.per_round}, but there are {len(population)} clients. Lower it."
        )
    default = described("file" if isinstance(partition, ByFile) else "iid", partition)
    clients = job.clients.filled(
        count=len(population), per_round=defaults.per_round(len(population)), partition=default
    )
    if test_owners is not None and test_owners.max() < 0:
        test_owners = None
    if job.clients.own_test_rows and test_owners is None and "test" in tables:
        if isinstance(partition, Dealt):
            test_owners = _dealt_test_rows(data, partition, classes, tables, population)
        else:
            log.warning("The test rows are no client's own, so none is scored alone. To score them, remove data.test.")
    if strata_names and strata.min() < 0:
        strata, strata_names = strata % (len(strata_names) + 1), [*strata_names, "no label"]
    division = Division(data, clients, classes, population, strata, names, test_owners, unlabeled_owners, strata_names)
    if job.clients.kept_labels is not None:
        division, tables["train"] = _with_labels_hidden(job, division, train, keeps)
    if classes and parts.algorithm.takes_unlabeled:
        sources_of_labels = ["train", "server"] if parts.algorithm.takes_labels else ["train"]
        labels = np.concatenate([classes.encode(tables[name]) for name in sources_of_labels if name in tables])
        check_every_class(classes.names, np.isin(np.arange(classes.outputs), labels))
    return division, tables


def _dealt(
    partition: Dealt,
    clients: Clients,
    data: Data,
    train: Table,
    strata: Array,
    strata_names: list[str] | None,
    has_classes: bool,
) -> tuple[Array, Array, list[str] | None]:
    """Each row's client, and the strata that it was dealt by, with their names."""
    # Labelled rows are dealt alike whatever the algorithm does with the others, unless they are too few.
    is_dealt = (strata >= 0) | (np.count_nonzero(strata >= 0) < (clients.count or 2))
    dealt = train if is_dealt.all() else train.take(np.flatnonzero(is_dealt))
    first, person = splits.groups_of(people_of(dealt, data))
    count = _client_count(partition, clients, data, len(dealt), len(first))
    if isinstance(partition, Cluster):
        strata = topics_of(train, data, partition.clusters if partition.alpha else count, partition.model)
        strata_names = [f"cluster {number + 1}" for number in range(strata.max() + 1)]
    elif isinstance(partition, _BY_CLASS) and not (strata >= 0 if has_classes else strata).any():
        raise JobError(
            f"clients.partition deals rows by their class, but nothing in {train.name} stands in for one. "
            'To give clients different topics, use the partition "cluster"; for different sizes, "quantity".'
        )
    by_class = strata[is_dealt][first] % (strata.max() + 2)  # rows without a label are a class of their own
    owners = np.empty(len(train), np.int64)
    owners[is_dealt] = own = partition.deal(by_class, count, _stream(data, "partition")).owners()[person]
    if not is_dealt.all():
        owners[~is_dealt] = _follow_groups(data, dealt, own, train.take(np.flatnonzero(~is_dealt)))
    return owners, strata, strata_names


def _dealt_test_rows(
    data: Data, partition: Partition, classes: Classes | None, tables: dict[str, Table], population: Population
) -> Array:
    if isinstance(partition, Cluster) or (classes is None and isinstance(partition, _BY_CLASS)):
        raise JobError(
            "clients.own_test_rows deals the test rows by class, but these clients differ in another way. Write them "
            "to files with fedloom partition, and leave data.test out, so that each holds out rows of its own."
        )
    labels = [classes.encode(tables[own]) if classes else np.zeros(len(tables[own])) for own in ("test", "train")]
    return deal_like(labels[0], labels[1], population.owners(), _stream(data, "test owners"))


def _stream(data: Data, purpose: str) -> np.random.Generator:
    return seeds.stream(data.split_seed or 0, purpose)


def _without_held_out_shares(data: Data, tables: dict[str, Table]) -> Data:
    if "test" not in tables:
        log.warning("No client has a label, so the model is not scored. Name labelled rows for that in data.test.")
    return data.model_copy(update={f"{name}_fraction": 0.0 for name in ("test", "validation") if name not in tables})


def _with_labels_hidden(job: Job, division: Division, train: Table, keeps: bool) -> tuple[Division, Table]:
    """Unless the run `keeps` them, the rows whose label is hidden leave it."""
    if (classes := division.classes) is None:
        raise JobError(f"clients.labels_per_class needs classes, but {division.data.task} has none. Remove it.")
    labels, owners = classes.encode(train), division.population.owners()
    is_labelled = rows_left_labelled(job, division.data, classes, labels, owners)
    if keeps:
        return dataclasses.replace(division, hidden=labels), without_labels(train, classes.column, ~is_labelled)
    left = {"population": Population.from_owners(owners[is_labelled]), "strata": division.strata[is_labelled]}
    return dataclasses.replace(division, **left), train.take(np.flatnonzero(is_labelled))  # type: ignore[arg-type]


def _is_plain_array(table: Table, inputs: list[str]) -> bool:
    column = table.columns[inputs[0]]
    return inputs == ["x"] and isinstance(column, np.ndarray) and column.ndim > 1 and column.dtype != np.uint8


def set_unlabelled_aside(
    data: Data, tables: dict[str, Table], options: Options, keeps: bool = False
) -> dict[str, Table]:
    """If the run `keeps` the clients' rows that have no class, they stay in train."""
    result = dict(tables)
    for name in [name for name in tables if name != UNLABELED]:
        table = tables[name]
        if name == "train" and keeps and data.has_classes:
            result[name] = with_gaps(table, data, options)
            continue
        result[name], rest = split_by_label(
            table, data, options, _UNLABELLED_HINT * (name == "train" and data.has_classes)
        )
        if rest is not None and name == "train":
            result["unlabeled"] = rest
    return result


def _classes(parts: Parts, data: Data, tables: dict[str, Table], by_value: bool) -> Classes:
    """With `by_value`, labels that are small whole numbers keep their value as their output's index."""
    assert data.label
    table, has_few_labels = tables["train"], parts.algorithm.takes_unlabeled
    if parts.job.privacy.dp:
        public = public_table(data, parts.job.server, tables)
        if data.classes or public is None:
            return public_classes(data, data.label, None)
        table = public
    text, names = table.text(data.label), declared_classes(data)
    counts = Counter(text.counts())
    if "server" in tables and (has_few_labels or not counts):
        own = tables["server"].text(data.label)
        text = text if counts else own
        counts.update(own.counts())
    if not counts:
        raise JobError(NO_LABEL)
    if names is None:
        names = text.names if text.declared else list(distinct_classes(counts))
        if by_value and all(name.isdecimal() for name in names) and int(names[-1]) < MOST_CLASSES:
            names = [str(value) for value in range(int(names[-1]) + 1)]
    return checked_classes(data.label, names, table.name)


def _warn_of_shared_groups(data: Data, tables: dict[str, Table]) -> None:
    for name in ("test", "validation") if data.group else ():
        if name in tables and tables[name].find(group := str(data.group)):
            shared = tables[name].text(group).counts().keys() & tables["train"].text(group).counts().keys()
            if shared:
                log.warning(
                    f"{len(shared):,} values of {group!r} are in both the training and the {name} files. "
                    "If they are the same people, the scores will be too good."
                )


def _warn_of_unshared_classes(table: Table, strata: Array) -> None:
    holders = table.text(HOLDER)
    if 1 < len(holders.names) <= _MOST_NAMED_CLIENTS:
        own = [set(strata[holders.codes == index].tolist()) - {-1} for index in range(len(holders.names))]
        for index, name in enumerate(holders.names):
            others = set().union(*own[:index], *own[index + 1 :])
            if len(own[index]) > 1 and others and not own[index] & others:
                log.warning(f"No label of {name} occurs in any other file. Check that the files spell them alike.")
                return


def _default_partition(clients: Clients, train: Loaded) -> Partition:
    holders = len(train.table.text(HOLDER).names)
    if train.are_clients and (clients.count in (None, holders) or not train.files):
        return ByFile()
    return Iid()


def _client_count(partition: Dealt, clients: Clients, data: Data, rows: int, groups: int) -> int:
    if isinstance(partition, Cluster) and partition.clusters and not partition.alpha:
        if clients.count not in (None, partition.clusters):
            raise JobError(
                f"with alpha = 0 each cluster is a client, but there are {partition.clusters} clusters and "
                f"clients.count = {clients.count}. Remove one of the two."
            )
        return partition.clusters
    return clients.count or max(clients.per_round or 1, min(groups, defaults.client_count(data, rows)))


def _follow_groups(data: Data, train: Table, homes: Array, unlabeled: Table) -> Array:
    """An unlabelled row goes to its group's client, or else to a random one. `homes` are the clients of `train`."""
    first, person = splits.groups_of(people_of(unlabeled, data))
    owners = _stream(data, "unlabeled").integers(homes.max() + 1, size=len(first))[person]
    if not data.group:
        return owners
    known = train.text(data.group)
    home = np.full(len(known.names) + 1, -1)
    home[known.codes[known.codes >= 0]] = homes[known.codes >= 0]
    found = home[unlabeled.text(data.group).positions_in(known.names)]
    return np.where(found >= 0, found, owners)


def _by_owner(table: Table, column: str, clients: Clients) -> tuple[list[str], Population]:
    text = table.text(column)
    table.refuse(text.codes < 0, f"column {column!r} is empty, so the row has no client. Fill it in.")
    present = text.counts()
    names = [name for name in text.names if name in present] if text.declared else natural_order(list(present))
    if column == HOLDER and (idle := [name for name in text.names if name not in present]):
        log.warning(f"{idle[0]} has no labelled training row, so it is not a client.")
    if clients.count not in (None, len(names)):
        raise JobError(f"clients.count = {clients.count}, but the data has {len(names)} clients. Remove it.")
    return names, Population.from_owners(text.positions_in(names))
