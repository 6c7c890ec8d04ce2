"""Reads the rows that a job names, or that a caller passes, and settles the roles of their columns."""

import dataclasses
from functools import partial
from pathlib import Path

from fedloom.data import roles
from fedloom.data.fednlp import holds_test_rows
from fedloom.data.files import Holding, files_digest
from fedloom.data.partitions import ByColumn, Stored
from fedloom.data.reading import LABEL_NAMES, Options
from fedloom.data.sources import Loaded, load_files, load_objects
from fedloom.data.stored import split_as_stored
from fedloom.data.table import Lists, Table, Text, column_key
from fedloom.engine.few_labels import with_empty_labels
from fedloom.engine.parts import Given, Parts
from fedloom.engine.server_data import KEYS, UNLABELED
from fedloom.job.schema import TEXT_TASKS, Data
from fedloom.job.settings import JobError


def text_columns(data: Data, client_column: str | None) -> frozenset[str]:
    is_class = data.has_classes or (data.classes is not None and not data.own_task)
    labels = ([data.label] if data.label else LABEL_NAMES) if is_class else []
    names = (data.id, data.group, data.dialogue, client_column, *(data.categorical or []), *labels)
    return frozenset(column_key(name) for name in names if name)


def columns_of_names(table: Table) -> set[str]:
    return {column_key(n) for n, column in table.columns.items() if isinstance(column, Text) and not column.problem}


def gather(parts: Parts, given: Given) -> tuple[Data, dict[str, Loaded], Options]:
    """The settings with the roles filled in, the sources by the name of their table, and how they were read."""
    job, data = parts.job, parts.job.data
    wanted = {
        "train": ("data.train", given.train, data.train, None),
        "test": ("data.test", given.test, data.test, data.test_fraction and "data.test_fraction"),
        "validation": (
            "data.validation",
            None,
            data.validation,
            data.validation_fraction and "data.validation_fraction",
        ),
        "server": (
            "server.labeled",
            None,
            job.server.labeled,
            job.server.labels_per_class and "server.labels_per_class",
        ),
        UNLABELED: ("server.unlabeled", None, job.server.unlabeled, None),
    }
    wanted = {name: entry for name, entry in wanted.items() if entry[1] is not None or entry[2] is not None}
    if "train" not in wanted:
        raise JobError('data.train is missing. Name the training rows, as in train = "rows.csv" under [data].')
    for key, _, _, rival in wanted.values():
        if rival:
            raise JobError(f"{rival} sets rows aside, but {key} gives them. Remove one of the two.")
    stored = parts.partition if isinstance(parts.partition, Stored) else None
    client_column = parts.partition.column if isinstance(parts.partition, ByColumn) else None

    def load(name: str, options: Options) -> Loaded:
        key, passed, paths, _ = wanted[name]
        return load_files(key, paths or [], options) if passed is None else load_objects(name, passed, options)

    options = Options(data, text_columns(data, client_column), "all" if stored else "train")

    def load_train(options: Options) -> tuple[Data, Loaded]:
        source = load("train", options)
        if not (parts.algorithm.keeps_unlabeled and "server" in wanted):
            return data, source
        own, table = with_empty_labels(data, source.table, lambda: roles.guess_label(load("server", options).table))
        return own, dataclasses.replace(source, table=table)

    data, train = load_train(options)
    data = roles.assign_roles(data, train.table, client_column, keep_order=parts.model is not None)
    if _was_altered(data, train.table, options):
        _, train = load_train(Options(data, text_columns(data, client_column), options.split))
    # What is a name in the training rows is one in the others too.
    options = Options(data, text_columns(data, client_column) | columns_of_names(train.table))
    # FedNLP's files hold their own test rows, which serve unless the job says otherwise.
    wants_own_test = data.test == data.train if "test" in wanted else data.test_fraction is None
    sources = {"train": train}
    if stored:
        sources = _as_stored(train, stored, wants_own_test and given.test is None)
    elif "test" not in wanted and wants_own_test and train.files and all(map(holds_test_rows, train.files)):
        wanted["test"] = ("data.test", None, data.train, None)
    for name in [name for name in wanted if name not in sources]:
        source = load(name, options)
        for other, earlier in sources.items():
            for path in source.files & earlier.files:
                if stored or other != "train" or name in KEYS or not holds_test_rows(path):
                    raise JobError(
                        f"{path} is in both {key_of(other)} and {key_of(name)}, so scores would mislead. "
                        "Name them apart."
                    )
        sources[name] = source
    return data, sources, options


def key_of(name: str) -> str:
    return KEYS.get(name, f"data.{name}")


def _was_altered(data: Data, table: Table, options: Options) -> bool:
    """Whether a column that has turned out to be free text was tidied, or read as numbers."""
    if options.task or data.task not in TEXT_TASKS or table.sources[0].task:
        return False
    names = [*(data.input or []), *([] if data.task == "text-classification" else [str(data.label)])]
    texts = [name for name in names if not isinstance(table.columns[name], Lists)]
    return not all(options.is_free_text(name, partial(table.texts, name)) for name in texts)


def _as_stored(source: Loaded, partition: Stored, with_test: bool) -> dict[str, Loaded]:
    path = Path(partition.file)

    def digest() -> str:
        return source.digest() + files_digest([Holding(path, [path])], [])

    tables = split_as_stored(source.table, partition)
    names = [name for name in tables if name == "train" or with_test]
    return {name: dataclasses.replace(source, table=tables[name], digest=digest) for name in names}
