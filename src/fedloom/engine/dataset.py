"""From a job's data to encoded rows, split for scoring and dealt to clients."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedloom import seeds
from fedloom.aggregation.total import add_up
from fedloom.data import splits
from fedloom.data.files import files_digest, find_files, read_files
from fedloom.data.images import pixels
from fedloom.data.memory import CLIENT_COLUMN, from_memory, table_digest
from fedloom.data.partitions import ByColumn, Iid, Population
from fedloom.data.roles import LABEL_NAMES, assign_roles
from fedloom.data.table import Array, Table, Text, natural_order
from fedloom.engine import defaults
from fedloom.engine.parts import Given, Parts, described
from fedloom.errors import FedloomError
from fedloom.job.schema import Clients, Data, Job
from fedloom.job.settings import JobError
from fedloom.tasks.features import Features, ImageFeatures, RawFeatures, TableFeatures, holds_categories
from fedloom.tasks.statistics import Survey
from fedloom.tasks.targets import Classes, Target, Values
from fedloom.tasks.task import Examples, Task

MOST_CLASSES = 50_000
_SURVEY_ROWS = 1 << 16


@dataclass(frozen=True)
class Dataset:
    job: Job  # with [data] and [clients] filled in
    task: Task
    examples: dict[str, Examples]  # train, and those of test, validation and server that have rows
    population: Population
    strata: Array  # each training row's class, or for regression its tenth of the label's range
    digests: dict[str, str]


def load_dataset(parts: Parts, given: Given) -> Dataset:
    job = parts.job
    client_column = parts.partition.column if isinstance(parts.partition, ByColumn) else None
    tables, digests = _read(job.data, given, client_column)
    data = assign_roles(job.data, tables["train"], client_column)
    as_given = (
        parts.model is not None and given.train is not None and _is_plain_array(tables["train"], data.input or [])
    )
    data = data.filled(scale=not as_given, validation_fraction=0.1 if defaults.stops_early(job) else 0.0)
    data = data if "test" in tables else data.filled(test_fraction=0.2)
    assert data.label and data.task

    classes = None if data.task == "tabular-regression" else _classes(data, tables["train"], by_value=as_given)
    tables |= _split(job, data, tables["train"], classes)
    strata = _strata(tables["train"], data.label, classes)
    clients, population = _deal(parts, tables["train"], strata)

    features = _learn_features(data, tables)
    label_shape = [] if classes else list(tables["train"].numbers(data.label).shape[1:])
    target: Target = classes or Values.learn(_survey(tables["train"]), data.label, label_shape, bool(data.scale))
    task = Task(data.task, features, target)
    examples = {name: task.encode(table) for name, table in tables.items()}
    return Dataset(
        job.model_copy(update={"data": data, "clients": clients}), task, examples, population, strata, digests
    )


def _read(data: Data, given: Given, client_column: str | None) -> tuple[dict[str, Table], dict[str, str]]:
    if given.train is None and data.train is None:
        raise JobError('data.train is missing. Name the training rows, as in train = "rows.csv" under [data].')
    if data.test_fraction and (given.test is not None or data.test is not None):
        raise JobError("data.test_fraction holds out test rows, but data.test gives them. Remove one of the two.")
    sources = {"train": (given.train, data.train), "test": (given.test, data.test)}
    files = {
        k: find_files(f"data.{k}", paths)
        for k, (passed, paths) in sources.items()
        if passed is None and paths is not None
    }
    for path in set(files.get("train", [])) & set(files.get("test", [])):
        raise JobError(f"{path} is in both data.train and data.test, so scores would mislead. Narrow the patterns.")
    as_text = {name for name in (data.id, client_column, *(data.categorical or [])) if name}
    if data.task != "tabular-regression":
        as_text |= {data.label} if data.label else set(LABEL_NAMES)
    tables, digests = {}, {}
    for name, (passed, _) in sources.items():
        if passed is not None:
            tables[name] = from_memory(passed, name)
            digests[f"data.{name}"] = table_digest(tables[name])
        elif name in files:
            tables[name] = read_files(files[name], {column.lower() for column in as_text})
            digests[f"data.{name}"] = files_digest(files[name])
        as_text |= {key for key, column in tables["train"].columns.items() if isinstance(column, Text)}
    return tables, digests


def _is_plain_array(table: Table, inputs: list[str]) -> bool:
    column = table.columns[inputs[0]]
    return inputs == ["x"] and isinstance(column, np.ndarray) and column.ndim > 1 and column.dtype != np.uint8


def _classes(data: Data, table: Table, by_value: bool) -> Classes:
    """With `by_value`, labels that are small whole numbers keep their value as their output's index."""
    assert data.label
    text = table.text(data.label)
    if data.classes is not None:
        names = [str(name) for name in data.classes]
        if len(set(names)) < len(names):
            raise JobError("data.classes names a class twice.")
    else:
        names = text.names if text.declared else natural_order(list(text.counts()))
        if by_value and names and all(name.isdecimal() for name in names) and int(names[-1]) < MOST_CLASSES:
            names = [str(value) for value in range(int(names[-1]) + 1)]
    if not 2 <= len(names) <= MOST_CLASSES:
        raise FedloomError(
            f"{table.name}: the label {data.label!r} has {len(names)} classes, but 2 to {MOST_CLASSES:,} are needed. "
            "Check data.label and data.task."
        )
    return Classes(data.label, names)


def _strata(table: Table, label: str, classes: Classes | None) -> Array:
    if classes:
        return classes.encode(table)
    values = table.numbers(label).reshape(len(table), -1)
    table.refuse(~np.isfinite(values), f"the label {label!r} is empty or infinite. Mend or remove the row.")
    return splits.quantile_bins(values[:, 0].astype(np.float64))


def _split(job: Job, data: Data, table: Table, classes: Classes | None) -> dict[str, Table]:
    assert data.label
    strata, rows = _strata(table, data.label, classes), np.arange(len(table))
    parts: dict[str, Array] = {}

    def set_aside(name: str, marked: Array) -> None:
        nonlocal rows
        if not marked.any() or marked.all():
            raise JobError(f"{table.name} has too few rows ({len(table)}) to set {name} rows aside. Lower their share.")
        parts[name], rows = rows[marked], rows[~marked]

    def hold_out(name: str, fraction: float | None) -> None:
        if fraction:
            groups = strata[rows] if classes else np.zeros(len(rows), np.int64)
            set_aside(name, splits.hold_out(groups, fraction, seeds.stream(job.seed, name)))

    if classes is None and (job.server.labels_per_class or data.imbalance > 1):
        raise JobError("data.imbalance and server.labels_per_class need classes, but the task is regression.")
    hold_out("test", data.test_fraction)
    if classes and (wanted := job.server.labels_per_class):
        counts = np.bincount(strata[rows], minlength=classes.outputs)
        if counts.min() < wanted:
            raise JobError(
                f"server.labels_per_class = {wanted}, but class {classes.names[counts.argmin()]!r} "
                f"has {counts.min()} training rows. Lower it."
            )
        set_aside("server", splits.shuffled_ranks(strata[rows], seeds.stream(job.seed, "server")) < wanted)
    if data.imbalance > 1:
        rows = rows[splits.long_tail(strata[rows], data.imbalance, seeds.stream(job.seed, "imbalance"))]
    hold_out("validation", data.validation_fraction)
    return {"train": table if len(rows) == len(table) else table.take(rows)} | {
        k: table.take(v) for k, v in parts.items()
    }


def _deal(parts: Parts, table: Table, strata: Array) -> tuple[Clients, Population]:
    clients, partition = parts.job.clients, parts.partition
    if partition is None:
        partition = ByColumn(column=CLIENT_COLUMN) if CLIENT_COLUMN in table.columns else Iid()
        clients = clients.filled(partition=described("iid" if isinstance(partition, Iid) else "column", partition))
    if isinstance(partition, ByColumn):
        population = partition.group(table)
        if clients.count not in (None, len(population)):
            raise JobError(f"clients.count = {clients.count}, but the data has {len(population)} clients. Remove it.")
    else:
        count = clients.count or max(clients.per_round or 1, defaults.client_count(len(table)))
        population = partition.deal(strata, count, seeds.stream(parts.job.seed, "partition"))
    if (clients.per_round or 0) > len(population):
        raise JobError(f"clients.per_round = {clients.per_round}, but there are {len(population)} clients. Lower it.")
    return clients.filled(count=len(population), per_round=defaults.per_round(len(population))), population


def _learn_features(data: Data, tables: dict[str, Table]) -> Features:
    """Decodes training images in place, so that it happens once."""
    assert data.input
    train, first = tables["train"], data.input[0]
    column = train.columns[first]
    if (
        not data.scale
        and len(data.input) == 1
        and isinstance(column, np.ndarray)
        and column.ndim > 1
        and column.dtype != np.uint8
    ):
        return RawFeatures(first, list(column.shape[1:]))
    if data.task == "image-classification":
        images = pixels(train, first, data.image_size)
        tables["train"] = train.replacing(first, images)
        return ImageFeatures.learn(_survey(tables["train"]), first, images, bool(data.scale))
    categories = [name for name in data.input if name in (data.categorical or []) or holds_categories(train, name)]
    numbers = [name for name in data.input if name not in categories]
    return TableFeatures.learn(_survey(train), numbers, categories, bool(data.scale))


def _survey(table: Table) -> Survey:
    """Answers add up over rows, so a simulation may ask slices of the table in place of its many clients."""

    def ask(question: Callable[[Table, Any], Any], argument: Any) -> Any:
        starts = range(0, len(table), _SURVEY_ROWS)
        return add_up(question(table.take(slice(start, start + _SURVEY_ROWS)), argument) for start in starts)

    return ask
