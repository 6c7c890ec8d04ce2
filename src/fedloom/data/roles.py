"""Decides which columns are the inputs, the label and the group, and which task they pose, where the job is silent."""

import re
import unicodedata

import numpy as np

from fedloom.data.labels import without_zero_fraction
from fedloom.data.reading import LABEL, LABEL_NAMES, PEOPLE, PLACES, is_id_name
from fedloom.data.table import HOLDER, Lists, Pictures, Table, Text, Unusable, column_key, natural_order
from fedloom.data.text_roles import TextColumns
from fedloom.errors import suggest
from fedloom.job.schema import TEXT_TASKS, Data, TaskName
from fedloom.job.settings import JobError

_NOT_PEOPLE = re.compile(rf"{PLACES}|store|region|type|category|class|unnamed|index|idx|row")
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

    single = ("label", "id", "group", "dialogue")
    names = {key: found(f"data.{key}", name) for key in single if (name := getattr(data, key))}
    lists = {
        key: [found(f"data.{key}", n) for n in getattr(data, key)]
        for key in ("input", "categorical", "ignore")
        if getattr(data, key)
    }
    data = data.model_copy(update=names | lists)
    client_column = found("clients.partition.column", partition_column) if partition_column else None
    others = {data.label, data.id, data.group, data.dialogue, client_column, HOLDER, *(data.ignore or [])}
    free = [n for n in table.columns if n not in others and (n in (data.categorical or []) or not is_id(table, n))]
    task, inputs, label = _text_roles(data, table, free) or _table_roles(data, table, free, keep_order)
    if label in inputs and task != "language-modeling":
        raise JobError(f"data.input holds the label column {label!r}. Remove it there.")
    if data.dialogue and task != "seq2seq":
        raise JobError(f"data.dialogue gives earlier turns to seq2seq, but the task is {task}. Remove it.")
    group = data.dialogue or _guess_group(data, table, label, client_column) if data.group is None else data.group
    return data.model_copy(update={"label": label, "input": inputs, "task": task, "group": group})


def _text_roles(data: Data, table: Table, free: list[str]) -> tuple[TaskName, list[str], str] | None:
    if data.task not in TEXT_TASKS and (data.task or any(holds_images(table, name) for name in data.input or free)):
        return None
    columns = TextColumns(data, table, free)
    if (task := data.task or columns.guess_task()) is None:
        return None
    inputs, label = columns.roles(task)
    label = label or guess_label(table)
    if not data.task and task == "text-classification" and guess_task(data, table, label, False).endswith("regression"):
        return None
    if not any(any(table.texts(name)) for name in inputs):
        raise JobError(f"{table.name}: column {inputs[-1]!r} is empty. Name the column of texts in data.input.")
    return task, inputs, label


def _table_roles(data: Data, table: Table, free: list[str], keep_order: bool) -> tuple[TaskName, list[str], str]:
    label = data.label or guess_label(table)
    inputs = data.input or [name for name in free if name != label]
    inputs = inputs if data.input or keep_order else in_natural_order(inputs)
    if not inputs:
        raise JobError(f"{table.name} has no column to learn from besides the label {label!r}.")
    images = [name for name in inputs if holds_images(table, name)]
    task = data.task or guess_task(data, table, label, bool(images))
    if task == "image-classification":
        if len(images) != 1:
            raise JobError(f"{table.name} has {len(images)} image columns. Name one in data.input, or set data.task.")
        inputs = images
    return task, inputs, label


def in_natural_order(columns: list[str]) -> list[str]:
    by_key = {column_key(name): name for name in columns}
    return [by_key[key] for key in natural_order(list(by_key))]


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
    return bool(re.fullmatch(rf"({PLACES})(id|name|code|no)?", column_key(name)))


def loosely(name: str) -> str:
    """Equal for spellings of one name that differ in letter case, in character width, or by a closing full stop."""
    plain = without_zero_fraction(unicodedata.normalize("NFKC", name).casefold().removesuffix(".") or name)
    return _TRUTH.get(plain, plain)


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
        and not isinstance(table.columns[n], Lists | Unusable)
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


def guess_task(data: Data, table: Table, label: str, has_images: bool) -> TaskName:
    is_open = not data.own_task and data.classes is None and label not in (data.categorical or [])
    if is_open and _is_quantity(table, label, has_images):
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
        return len(distinct) > 10 and bool(span > len(distinct))
    return not (distinct[0] in (0, 1) and span == len(distinct) and len(values) >= 5 * len(distinct))
