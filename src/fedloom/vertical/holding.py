"""A party's rows: reading them, and telling its ids, inputs and label apart."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedloom.data.labels import split_by_label, with_gaps
from fedloom.data.reading import Options, is_id_name
from fedloom.data.roles import guess_task, in_natural_order, is_id
from fedloom.data.sources import load_files, load_objects
from fedloom.data.table import HOLDER, Table, Text
from fedloom.engine.gathering import text_columns
from fedloom.errors import FedloomError, listed
from fedloom.job.schema import Data
from fedloom.tasks.learning import checked_classes, declared_classes, distinct_classes
from fedloom.tasks.targets import Classes, Values
from fedloom.vertical.ids import read_ids

log = logging.getLogger("fedloom")

Target = Classes | Values
_ROWS_OF_A_CLASS = 5  # on average
_FAR_LABEL = 100  # times the range of the middle nine tenths
_LARGEST_LABEL = np.float64(1e100)


@dataclass(frozen=True)
class Holding:
    data: Data  # with its roles filled in
    table: Table
    ids: list[str]
    digest: Callable[[], str]

    @classmethod
    def read(cls, key: str, source: Any, data: Data, needs_ids: bool = True) -> Holding:
        """`source` is a data frame, or names files. `key` stands for it in messages."""
        options = Options(data, text_columns(data, None))
        paths = [source] if isinstance(source, str | os.PathLike) else source
        is_files = isinstance(paths, list) and all(isinstance(path, str | os.PathLike) for path in paths)
        loaded = load_files(key, list(map(str, paths)), options) if is_files else load_objects(key, source, options)
        if not needs_ids:
            ids = loaded.table.texts(name) if (name := loaded.table.find(data.id or "")) else []
            return cls(data, loaded.table, ids, loaded.digest)
        data = _with_roles(data, loaded.table)
        return cls(data, loaded.table, read_ids(loaded.table, str(data.id)), loaded.digest)

    def labelled(self, keeps_all: bool) -> Holding:
        """With its labels checked. Rows without one are set aside, unless it `keeps_all`."""
        data, options = self.data, Options(self.data)
        if not data.has_classes and isinstance(text := self.table.column(str(data.label)), Text) and not text.problem:
            raise FedloomError(f"{self.table.name}: the label holds names. Use vertical-logistic or secureboost.")
        if keeps_all:
            table = with_gaps(self.table, data, options) if data.has_classes else self.table
        else:
            table = split_by_label(self.table, data, options)[0]
        ids = self.ids if len(table) == len(self.ids) else read_ids(table, str(data.id))
        return Holding(data, table, ids, self.digest)


def learn_target(data: Data, table: Table, training: Table) -> Target:
    """The classes are those of the whole table. A number is scaled by the `training` rows alone."""
    assert data.label
    if data.has_classes:
        names = declared_classes(data) or list(distinct_classes(table.text(data.label).counts()))
        if data.classes is None and len(names) > max(2, len(table) / _ROWS_OF_A_CLASS):
            raise FedloomError(
                f"{table.name}: the label {data.label!r} has {len(names):,} values in {len(table):,} rows. As classes, "
                "all parties would get to see them. For a number, use vertical-linear, or set data.task = "
                '"tabular-regression"; if they are classes, list them in data.classes.'
            )
        return checked_classes(data.label, names, table.name)
    table.refuse(abs(table.numbers(data.label)) > _LARGEST_LABEL, "the label is too large. Correct it.")
    values = training.numbers(data.label).astype(np.float64).reshape(len(training), -1)
    if values.shape[1] > 1:
        raise FedloomError(f"{table.name}: the label {data.label!r} should be one number in each row.")
    return Values(data.label, [float(np.nanmean(values))], [float(np.nanstd(values)) or 1.0], [])


def warn_of_far_labels(data: Data, table: Table) -> None:
    values = table.numbers(str(data.label)).astype(np.float64).ravel()
    low, high = np.nanquantile(values, [0.05, 0.95])
    if high > low and (is_far := abs(values - low) > _FAR_LABEL * (high - low)).any():
        log.warning(table.error_at(int(is_far.argmax()), "the label is so far from most that it will sway the model."))


def _with_roles(data: Data, table: Table) -> Data:
    names = [name for name in table.columns if name != HOLDER]
    if data.id is None:
        if len(found := [name for name in names if is_id_name(name)]) != 1:
            choices = listed(found or names)
            raise FedloomError(
                f"Cannot tell which column of {table.name} holds the ids. "
                f"Set data.id, or `id` in this party's own table, to one of: {choices}."
            )
        data = data.filled(id=found[0])
    if data.label and table.find(data.label) and table.find(data.label) == table.find(str(data.id)):
        raise FedloomError(f"{table.name}: {data.label!r} is named as both the id and the label. Correct one.")
    named = [own for own in (data.id, data.label, *(data.ignore or ())) if own]
    for name in (data.id, *(data.input or ()), *(data.categorical or ())):
        table.column(str(name))  # says so, if there is none
    taken, categorical = set(map(table.find, named)), set(map(table.find, data.categorical or ()))
    if data.input is None:
        for name in named:
            table.column(name)
        free = [name for name in names if name not in taken and (name in categorical or not is_id(table, name))]
        data = data.filled(input=in_natural_order(free))
    elif clash := [name for name in data.input if table.find(name) in taken]:
        raise FedloomError(f"{table.name}: input names {clash[0]!r}, which is the id or the label, or is ignored.")
    if data.label and data.task is None:
        table.column(data.label)
        data = data.filled(task=guess_task(data, table, str(table.find(data.label)), has_images=False))
    return data
