"""Decides which columns are the inputs, the label and the group, and which task they pose, where the job is silent."""

import logging
import re
import unicodedata

import numpy as np

from fedloom.data.memory import LABEL
from fedloom.data.reading import PEOPLE, Options, is_id_name
from fedloom.data.sources import HOLDER
from fedloom.data.table import Pictures, Table, Text, column_key, natural_order
from fedloom.errors import FedloomError, suggest
from fedloom.job.schema import Data, TaskName
from fedloom.job.settings import JobError

log = logging.getLogger("fedloom")

LABEL_NAMES = ("label", "labels", "y", "target", "class", "finelabel", "outcome")
_PLACES = "site|hospital|clinic|cent(er|re)|client|branch|institution|facility"
_NOT_PEOPLE = re.compile(rf"{_PLACES}|store|region|type|category|class|unnamed|index|idx|row")
_TRUTH = {"true": "1", "yes": "1", "false": "0", "no": "0"}
_FEW_CLASSES = 20
_FEWEST_GROUPS = 5


class UnknownLabel(JobError):
    """The job names no label, and no column has a label's usual name."""


def assign_roles(data: Data, table: Table, partition_column: str | None, keep_order: bool) -> Data:
    """The settings with `label`, `input`, `task` and `group` filled in, in the table's own spelling.

    Unless `keep_order`, inputs are sorted by name, so that the order of a file's columns does not change the model.
    """

    def found(key: str, name: str) -> str:
        if (spelling := table.find(name)) is None:
            known = [column for column in table.columns if column != HOLDER]
            raise JobError(f"{key}: {table.name} has no column {name!r}. {suggest(name, known, 'columns')}")
        return spelling

    names = {key: found(f"data.{key}", name) for key in ("label", "id", "group") if (name := getattr(data, key))}
    lists = {
        key: [found(f"data.{key}", n) for n in getattr(data, key)]
        for key in ("input", "categorical", "ignore")
        if getattr(data, key)
    }
    data = data.model_copy(update=names | lists)
    client_column = found("clients.partition.column", partition_column) if partition_column else None
    label = data.label or guess_label(table)
    if label in (data.input or []):
        raise JobError(f"data.input holds the label column {label!r}. Remove it there.")
    others = {label, data.id, data.group, client_column, HOLDER, *(data.ignore or [])}
    inputs = data.input or [
        n for n in table.columns if n not in others and (n in (data.categorical or []) or not is_id(table, n))
    ]
    if not (data.input or keep_order):
        by_key = {column_key(name): name for name in inputs}
        inputs = [by_key[key] for key in natural_order(list(by_key))]
    if not inputs:
        raise JobError(f"{table.name} has no column to learn from besides the label {label!r}.")
    images = [name for name in inputs if holds_images(table, name)]
    task = data.task or _guess_task(data, table, label, bool(images))
    if task == "image-classification":
        if len(images) != 1:
            raise JobError(f"{table.name} has {len(images)} image columns. Name one in data.input, or set data.task.")
        inputs = images
    group = _guess_group(data, table, label, client_column) if data.group is None else data.group
    return data.model_copy(update={"label": label, "input": inputs, "task": task, "group": group})


def is_id(table: Table, name: str) -> bool:
    """By its name, because it numbers the rows, or because it holds long numbers of one length."""
    column = table.columns[name]
    if is_id_name(name):
        return not isinstance(column, Pictures)
    if not isinstance(column, np.ndarray) or column.ndim > 1 or len(column) < 30 or column.dtype == bool:
        return False
    if not (column[:30] == column[:30].round()).all() or len(np.unique(column[:300])) < 15:
        return False
    if column.min() >= 1e8 and len(str(int(column.min()))) == len(str(int(min(column.max(), 1e30)))):
        return not re.search(r"(?i)time|date|epoch|created|updated|_at$|^ts$", name)
    in_order = (np.diff(column) == 1).mean() > 0.9
    return bool(in_order or (np.ptp(column) == len(column) - 1 and len(np.unique(column)) == len(column)))


def names_a_place(name: str) -> bool:
    return bool(re.fullmatch(rf"({_PLACES})(id|name|code|no)?", column_key(name)))


def split_by_label(table: Table, label: str, options: Options, classes: list[str] | None) -> tuple[Table, Table | None]:
    """The rows with a label, and those without. `classes` are the known ones, or None if the label is a number."""
    if classes is None:
        present = ~np.isnan(table.numbers(label).reshape(len(table), -1)).any(axis=1)
    else:
        table = _with_clean_labels(table, label, options, classes)
        present = table.text(label).codes >= 0
    if present.all():
        return table, None
    if not present.any():
        raise FedloomError(f"{table.name}: no row has a label in {label!r}. Images need a folder for each class.")
    first = table.error_at(int(present.argmin()), "no label")
    log.warning(
        f"{first}. In all, {(~present).sum():,} of {len(table):,} rows have none; they are not trained on or scored."
    )
    return table.take(np.flatnonzero(present)), table.take(np.flatnonzero(~present))


def _with_clean_labels(table: Table, label: str, options: Options, classes: list[str]) -> Table:
    """Makes class labels text, and the usual spellings of "missing" gaps, unless they are among `classes`."""
    text = table.text(label)
    if text.declared:
        return table
    present = [name for name in text.names if name.lower() not in options.category_gaps]
    numeric = all(re.fullmatch(r"-?\d+([.,]\d+)?", name) for name in present)
    gaps = set(options.number_gaps if numeric and len(present) > 1 else options.label_gaps)
    gaps |= set() if "+" in text.names else {"-"}
    clean = text.renamed(lambda name: None if name.lower() in gaps and name not in classes else _whole(name))
    return table.replacing(label, clean)


def loosely(name: str) -> str:
    """Equal for spellings of one name that differ in letter case, in character width, or by a closing full stop."""
    plain = _whole(unicodedata.normalize("NFKC", name).casefold().removesuffix(".") or name)
    return _TRUTH.get(plain, plain)


def _whole(name: str) -> str:
    """1.0 as 1: pandas writes whole numbers so once a column has a gap."""
    return found[1] if name.endswith("0") and (found := re.fullmatch(r"(-?\d+)[.,]0", name)) else name


def guess_label(table: Table) -> str:
    found = [LABEL] if LABEL in table.columns else [name for name in table.columns if column_key(name) in LABEL_NAMES]
    if len(found) == 1:
        return found[0]
    columns = ", ".join((found or [name for name in table.columns if name != HOLDER])[:30])
    raise UnknownLabel(f"cannot tell which column of {table.name} is the label. Set data.label to one of: {columns}.")


def _guess_group(data: Data, table: Table, label: str, client_column: str | None) -> str | None:
    guessed = [
        n
        for n in table.columns
        if n not in (data.input or [])
        and n != label
        and is_id(table, n)
        and not _NOT_PEOPLE.search(column_key(n))
        and not holds_images(table, n)
    ]
    repeated = {}
    for name in dict.fromkeys([data.id, *guessed] if data.id else guessed):
        column = table.columns[name]
        if isinstance(column, np.ndarray) and column.ndim == 1:
            ids = np.sort(column[column == column])
        else:
            ids = np.sort((codes := table.text(name).codes)[codes >= 0])
        count = 1 + np.count_nonzero(ids[1:] != ids[:-1])
        if (
            name != client_column
            and (is_id_name(name) or name == data.id or ids[0] >= 1e8)
            and _FEWEST_GROUPS <= count < len(ids)
        ):
            repeated[name] = (name == data.id, bool(re.search(PEOPLE, column_key(name))), count)
    return max(repeated, key=repeated.__getitem__, default=None)


def holds_images(table: Table, name: str) -> bool:
    column = table.columns[name]
    return isinstance(column, Pictures) or (isinstance(column, np.ndarray) and column.ndim in (3, 4))


def _guess_task(data: Data, table: Table, label: str, has_images: bool) -> TaskName:
    if data.classes is None and label not in (data.categorical or []) and _is_quantity(table, label, has_images):
        return "tabular-regression"
    return "image-classification" if has_images else "tabular-classification"


def _is_quantity(table: Table, label: str, has_images: bool) -> bool:
    column = table.columns[label]
    if isinstance(column, Text):
        return column.problem is not None and len(column.names) > _FEW_CLASSES
    values = table.numbers(label)
    if values.size != len(values):
        if np.isin(values, (0, 1)).all() and (values.sum(axis=-1) == 1).all():
            raise JobError('the labels look one-hot. Pass labels.argmax(1), or set data.task = "tabular-regression".')
        return True
    distinct = np.unique(values[np.isfinite(values)]).astype(np.float64)
    if (distinct != distinct.round()).any():
        return len(distinct) > 2
    if has_images or len(distinct) <= 2:
        return False
    span = distinct[-1] - distinct[0] + 1
    if len(distinct) <= _FEW_CLASSES:  # codes run without holes; a grade or a count usually has some
        return len(distinct) > 10 and span > len(distinct)
    return not (distinct[0] in (0, 1) and span == len(distinct) and len(values) >= 5 * len(distinct))
