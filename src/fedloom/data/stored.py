"""FedNLP's partition files, which list each client's training and test examples."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from fedloom.data.fednlp import EXAMPLE, opened, read_members
from fedloom.data.partitions import Stored
from fedloom.data.table import HOLDER, Table, Text, natural_order
from fedloom.errors import FedloomError, listed
from fedloom.job.settings import JobError


def split_as_stored(table: Table, partition: Stored) -> dict[str, Table]:
    """The tables train and test, where the file lists rows for them, with each row's client as its holder."""
    path = Path(partition.file)
    if not path.is_file():
        raise JobError(f"clients.partition.file: there is no file {path}. Paths are relative to the job file.")
    if EXAMPLE not in table.columns or len(table.sources) > 1:
        raise JobError(f"{path.name} lists the examples of one FedNLP data file. Name that file in data.train.")
    numbers = [list(map(int, own)) for own in table.lists(EXAMPLE)]
    # A question that the file repeats for each answer goes where its first example does.
    row_of = {number: -1 if place else row for row, own in enumerate(numbers) for place, number in enumerate(own)}
    with opened(path) as file:
        method = _method(path, file, partition.method)
        lists = _lists(path, file[method])
    tables = {}
    for split, clients in lists.items():
        try:
            rows = np.array([row_of[number] for own in clients for number in own], np.int64)
        except KeyError as error:
            raise FedloomError(
                f"{path}: {method} lists example {error}, which {table.name} does not have. "
                "Use the partition file that was made for that data file."
            ) from None
        owners = np.repeat(np.arange(len(clients)), list(map(len, clients)))[rows >= 0]
        if len(owners):
            holders = Text(owners, [f"client {number}" for number in range(len(clients))], declared=True)
            tables[split] = table.take(rows[rows >= 0]).replacing(HOLDER, holders)
    if "train" not in tables:
        raise FedloomError(f"{path}: {method} gives no client a training row. Choose another clients.partition.method.")
    return tables


def _method(path: Path, file: Any, wanted: str | None) -> str:
    names = natural_order([name for name in file if hasattr(file[name], "keys") and "partition_data" in file[name]])
    if not names:
        raise JobError(f"clients.partition.file: {path} holds no partition. Name the file that ends in _partition.h5.")
    alike = [name for name in names if name == wanted] or [n for n in names if _by_value(n) == _by_value(wanted or n)]
    if len(alike) == 1 or (alike and wanted):
        return alike[0]
    problem = f" = {wanted!r} is not in {path.name}" if wanted else " is missing"
    raise JobError(f"clients.partition.method{problem}. Set it to one of: {listed(names, 60)}.")


def _by_value(name: str) -> str:
    """alpha=1 and alpha=1.0 have both been written."""
    return re.sub(r"\d+(\.\d*)?(e-?\d+)?", lambda number: repr(float(number[0])), name)


def _lists(path: Path, method: Any) -> dict[str, list[list[int]]]:
    group = method["partition_data"]
    clients = natural_order(list(group))
    lists = {
        split: [list(map(int, own)) for own in read_members(path, group, [f"{client}/{split}" for client in clients])]
        for split in ("train", "test")
    }
    if not any(lists["train"]) and "client_assignment" in method:  # k-means on a file that has no split
        assigned = np.asarray(method["client_assignment"], np.int64)
        lists["train"] = [np.flatnonzero(assigned == client).tolist() for client in np.unique(assigned)]
    return lists
