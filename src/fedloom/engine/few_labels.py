"""Clients' rows that have no label, or whose label a simulation hides."""

import logging
from collections.abc import Callable

import numpy as np

from fedloom import seeds
from fedloom.data import roles, splits
from fedloom.data.table import Array, Table, Text
from fedloom.errors import listed
from fedloom.job.schema import Data, Job
from fedloom.job.settings import JobError
from fedloom.tasks.targets import Classes

log = logging.getLogger("fedloom")

NO_LABEL = (
    "no row has a label, neither at the clients nor at the server. Label some rows of every class "
    "(images need a folder for each), or name such a file in server.labeled."
)


def with_empty_labels(data: Data, table: Table, usual_name: Callable[[], str | None]) -> tuple[Data, Table]:
    """Rows that have no column of labels get an empty one, under the name that the other owners use."""
    try:
        roles.assign_roles(data.model_copy(update={"group": False}), table, None, keep_order=True)
        return data, table
    except JobError:
        name = data.label or usual_name()
    if name is None or table.find(name):
        return data, table
    log.warning(f"{table.name} has no column {name!r}, so all its rows count as unlabelled.")
    return data.filled(label=name), table.replacing(name, Text(np.full(len(table), -1, np.int32), []))


def rows_left_labelled(job: Job, data: Data, classes: Classes, labels: Array, owners: Array) -> Array:
    """Marks clients.labels_per_class random rows of each class at each client, or all that it has."""
    wanted, clients = job.clients.kept_labels, owners.max() + 1
    assert wanted is not None
    counts = np.bincount(labels[labels >= 0], minlength=classes.outputs)
    if counts.min() < wanted * clients:
        raise JobError(
            f"clients.labels_per_class = {wanted} at {clients:,} clients needs {wanted * clients:,} rows of each "
            f"class, but {classes.names[counts.argmin()]!r} has {counts.min():,}. Lower it, or clients.count."
        )
    cells = np.unique(owners * (classes.outputs + 1) + labels, return_inverse=True)[1]
    return (splits.shuffled_ranks(cells, seeds.stream(data.split_seed or 0, "labels")) < wanted) & (labels >= 0)


def without_labels(table: Table, label: str, is_hidden: Array) -> Table:
    text = table.text(label)
    return table.replacing(label, Text(np.where(is_hidden, -1, text.codes), text.names, text.declared))


def check_every_class(names: list[str], is_labelled: Array) -> None:
    """Pseudo-labels can only spread what some label has taught."""
    if not is_labelled.any():
        raise JobError(NO_LABEL)
    if lacking := [repr(name) for name, has_label in zip(names, is_labelled, strict=True) if not has_label]:
        raise JobError(
            f"no training row has the label {listed(lacking)}, so the model cannot learn it. "
            "Label some, or leave the class out of data.classes."
        )
