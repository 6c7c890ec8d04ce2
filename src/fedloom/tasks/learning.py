"""From a layout and a survey to a task. A simulation and real sites take the same steps."""

import dataclasses
import logging
from collections import Counter
from collections.abc import Mapping
from typing import Any

from pydantic import TypeAdapter

from fedloom.data.images import is_lazy, pixels
from fedloom.data.limits import MOST_CLASSES
from fedloom.data.reading import Options
from fedloom.data.roles import loosely
from fedloom.data.table import Table, natural_order
from fedloom.errors import FedloomError
from fedloom.job.schema import TEXT_TASKS, Data
from fedloom.job.settings import JobError, Part
from fedloom.models import hub
from fedloom.tasks.declared import as_declared, with_range
from fedloom.tasks.features import Features, ImageFeatures, RawFeatures, TableFeatures
from fedloom.tasks.holder import COMMON
from fedloom.tasks.layout import Layout
from fedloom.tasks.own_task import OwnTarget
from fedloom.tasks.statistics import Survey
from fedloom.tasks.targets import Classes, Values
from fedloom.tasks.task import Task
from fedloom.tasks.text.learning import TEXT_TASK_TYPES, learn_text_task, tokenizer_of
from fedloom.tasks.text.tokens import Subwords

log = logging.getLogger("fedloom")

_KEYS_OF_SOME_TASKS = {
    "max_length": TEXT_TASKS,
    "max_target_length": ("seq2seq", "question-answering"),
    "prefix": ("seq2seq",),
    "beams": ("seq2seq",),
    "ranges": ("image-classification", "tabular-classification", "tabular-regression"),
    "categories": ("tabular-classification", "tabular-regression"),
    "own_task": ("text-classification", "image-classification", "tabular-classification", "tabular-regression"),
}


def learn_task(survey: Survey, data: Data, classes: Classes | None, model: Part, source: str) -> Task:
    """`source` names the rows in messages."""
    layout, scale = survey.layout, bool(data.scale)
    _check_keys(data, layout.task)
    target = OwnTarget.load(layout.label.name, data.own_task) if data.own_task else classes
    if layout.task in TEXT_TASKS:
        return learn_text_task(survey, data, target, model)
    features: Features
    if (first := layout.inputs[0]).is_raw:
        features = RawFeatures(first.name, list(first.shape), whole=first.kind == "raw-whole")
    elif first.is_image:
        features = ImageFeatures.learn(survey, scale, as_fractions=hub.is_pretrained(model.name))
    else:
        features = TableFeatures.learn(survey, Options(data).category_gaps, scale)
    if isinstance(features := as_declared(features, layout, data), TableFeatures):
        used = {category.name for category in features.categories}
        if unused := [field.name for field in layout.of_kind("category") if field.name not in used]:
            log.warning(f"Not used, since no value occurs {COMMON} times in the training rows: {', '.join(unused)}.")
        if features.shape == [0]:
            raise FedloomError(f"{source} has no column of numbers, dates or categories to learn from.")
    return Task(layout.task, features, target or with_range(Values.learn(survey, scale), layout.label.name, data))


def restore_task(config: Mapping[str, Any], model: Part | None, own_task: str | None) -> Task:
    """The tokenizer and the user's code are not in `config`. They come from where this machine has them."""
    task = TypeAdapter(TEXT_TASK_TYPES.get(config["name"], Task)).validate_python(config)
    if isinstance(features := task.features, Subwords):
        tokenizer = tokenizer_of(model or Part(name="auto"), task.name, features.is_foreign)
        task = dataclasses.replace(task, features=dataclasses.replace(features, tokenizer=tokenizer))
    return dataclasses.replace(task, target=OwnTarget.load(task.target.column, own_task)) if own_task else task


def _check_keys(data: Data, task: str) -> None:
    for key, tasks in _KEYS_OF_SOME_TASKS.items():
        if getattr(data, key) is not None and task not in tasks:
            raise JobError(
                f"data.{key} is for {', '.join(tasks)}, but the task is {task}. Remove it, or set data.task."
            )


def with_images_decoded(table: Table, layout: Layout) -> Table:
    first = layout.inputs[0]
    wanted = table, first.name, first.shape, first.kind == "deep"
    return table.replacing(first.name, pixels(*wanted)) if first.is_image and not is_lazy(*wanted) else table


def declared_classes(data: Data) -> list[str] | None:
    names = None if data.classes is None else [str(name) for name in data.classes]
    if names and len(set(names)) < len(names):
        raise JobError("data.classes names a class twice.")
    return names


def distinct_classes(counts: Mapping[str, int]) -> dict[str, int]:
    """Each class with its count, in natural order. Single letters aside, the commonest spelling stands for all."""
    spellings: dict[str, str] = {}
    merged = Counter[str]()
    for name in sorted(natural_order(list(counts)), key=lambda name: -counts[name]):
        first = spellings.setdefault(loosely(name), name)
        if is_same := first != name and max(len(name), len(first)) > 2:
            log.warning(f"The labels {first!r} and {name!r} are taken as one class.")
        merged[first if is_same else name] += counts[name]
    return {name: merged[name] for name in natural_order(list(merged))}


def checked_classes(label: str, names: list[str], source: str) -> Classes:
    if not 2 <= len(names) <= MOST_CLASSES:
        raise FedloomError(
            f"{source}: the label {label!r} has {len(names):,} classes, but needs 2 to {MOST_CLASSES:,}. "
            "Check data.label and data.task."
        )
    return Classes(label, names)
