"""Checks each row's label for its task, and sets aside the rows that have none."""

import logging
import re

import numpy as np

from fedloom.data.answers import gold_answers
from fedloom.data.reading import Options
from fedloom.data.table import Answers, Array, Lists, Table
from fedloom.errors import FedloomError
from fedloom.job.schema import Data

log = logging.getLogger("fedloom")


def split_by_label(table: Table, data: Data, options: Options, hint: str = "") -> tuple[Table, Table | None]:
    """The rows with a label, and those without. `hint` goes with any word of the latter."""
    assert data.label
    table.column(data.label)  # says so, if there is none
    if data.own_task or data.task == "language-modeling":
        return table, None
    table, present = _checked(table, data, data.label, options)
    if present.all():
        return table, None
    if not present.any():
        remedy = "Images need a folder for each class." if data.task == "image-classification" else "Check data.label."
        raise FedloomError(f"{table.name}: no row has a label in {data.label!r}. {remedy}{hint}")
    first = table.error_at(int(present.argmin()), "no label")
    log.warning(
        f"{first}. In all, {(~present).sum():,} of {len(table):,} rows have none; they are not trained on or scored."
        + hint
    )
    return table.take(np.flatnonzero(present)), table.take(np.flatnonzero(~present))


def with_gaps(table: Table, data: Data, options: Options) -> Table:
    """All rows, for a task with classes. Those without a label have a gap."""
    return _checked(table, data, str(data.label), options)[0]


def without_zero_fraction(name: str) -> str:
    """1.0 as 1: pandas writes whole numbers so once a column has a gap."""
    return found[1] if name.endswith("0") and (found := re.fullmatch(r"(-?\d+)[.,]0", name)) else name


def _checked(table: Table, data: Data, label: str, options: Options) -> tuple[Table, Array]:
    """The table with its labels in the form that the task reads, and which rows have one."""
    classes = [str(name) for name in data.classes or []]
    if data.task == "tabular-regression":
        return table, np.isnan(table.numbers(label).reshape(len(table), -1)).sum(axis=1) == 0
    if data.task == "seq2seq":
        return table, np.array([bool(text.strip()) for text in table.texts(label)])
    if data.task == "sequence-tagging":
        assert data.input
        tags = _tags(table, data.input[0], label, classes)
        return table.replacing(label, tags), np.array(list(map(bool, tags.rows)))
    if data.task == "question-answering":
        assert data.input
        return table.replacing(label, _answers(table, data.input[-1], label)), np.ones(len(table), bool)
    table = _with_clean_classes(table, label, options, classes)
    return table, table.text(label).codes >= 0


def _with_clean_classes(table: Table, label: str, options: Options, classes: list[str]) -> Table:
    """Makes class labels text, and the usual spellings of "missing" gaps, unless they are among `classes`."""
    text = table.text(label)
    if text.declared:
        return table
    present = [name for name in text.names if name.lower() not in options.category_gaps]
    numeric = all(re.fullmatch(r"-?\d+([.,]\d+)?", name) for name in present)
    gaps = set(options.number_gaps if numeric and len(present) > 1 else options.label_gaps)
    gaps |= set() if "+" in text.names else {"-"}
    clean = text.renamed(lambda n: None if n.lower() in gaps and n not in classes else without_zero_fraction(n))
    return table.replacing(label, clean)


def _tags(table: Table, words: str, label: str, classes: list[str]) -> Lists:
    """Tags that are numbers become the names that data.classes lists."""
    rows = table.lists(label)
    for row, (own, tags) in enumerate(zip(table.lists(words), rows, strict=True)):
        if tags and len(own) != len(tags):
            raise table.error_at(
                row, f"it has {len(own)} words in {words!r} but {len(tags)} tags in {label!r}. Give each word one tag."
            )
        if not all(map(str.strip, tags)):
            raise table.error_at(row, f"a word has no tag in {label!r}. Give each word one, such as O.")
    numbered = {str(index): name for index, name in enumerate(classes)}
    if numbered.keys().isdisjoint(classes) and all(tag in numbered for tags in rows for tag in tags):
        return Lists.of([numbered[tag] for tag in tags] for tags in rows)
    return Lists.of(rows)


def _answers(table: Table, context: str, label: str) -> Answers:
    rows = gold_answers(table, context, label)
    if lost := [row for row, pairs in enumerate(rows) if pairs and pairs[0][1] < 0]:
        first = table.error_at(lost[0], f"the answer {rows[lost[0]][0][0][:60]!r} is not in the context")
        if len(lost) == sum(map(bool, rows)):
            raise FedloomError(f'{first}, nor is any other. For answers in free words, set data.task = "seq2seq".')
        log.warning(f"{first}. In all, {len(lost):,} of {len(rows):,} questions have no answer that can be pointed to.")
    return Answers.placed(rows)
