"""From a job's divided rows to encoded examples, through the federated preprocessing step."""

import dataclasses
import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fedloom.aggregation.total import add_up
from fedloom.allocator import return_freed_memory
from fedloom.data.images import is_faint, pixels, usual_shape
from fedloom.data.reading import Options
from fedloom.data.table import Dates, Table, Text
from fedloom.data.units import unit_of
from fedloom.engine import defaults
from fedloom.engine.parts import Given, Parts
from fedloom.engine.splitting import Division, divide
from fedloom.errors import FedloomError
from fedloom.job.schema import Data
from fedloom.tasks.features import Features, ImageFeatures, RawFeatures, TableFeatures
from fedloom.tasks.statistics import COMMON, Survey
from fedloom.tasks.targets import Values
from fedloom.tasks.task import Examples, Task

log = logging.getLogger("fedloom")

_SURVEY_VALUES = 1 << 20


@dataclass(frozen=True)
class Dataset:
    division: Division
    task: Task
    examples: dict[str, Examples]  # by the name of the table
    digests: dict[str, str] = field(default_factory=dict)  # of the content, by the job's key


def load_dataset(parts: Parts, given: Given) -> Dataset:
    with ThreadPoolExecutor(1) as pool:  # hashing the files uses a core that splitting and encoding leave idle
        digests: dict[str, Future[str]] = {}
        divided = divide(parts, given, lambda key, source: digests.update({key: pool.submit(source.digest)}))
        return dataclasses.replace(encode(parts, *divided), digests={key: own.result() for key, own in digests.items()})


def encode(parts: Parts, division: Division, tables: dict[str, Table]) -> Dataset:
    data, train = division.data, tables["train"]
    assert data.label and data.input and data.task
    first = data.input[0]
    column = train.column(first) if len(data.input) == 1 else None
    features: Features
    if not data.scale and isinstance(column, np.ndarray) and column.ndim > 1 and column.dtype != np.uint8:
        features = RawFeatures(first, list(column.shape[1:]))
        if (bad := ~np.isfinite(column).reshape(len(column), -1).all(axis=1)).any():
            log.warning(
                f"{train.error_at(int(bad.argmax()), 'the input holds NaN or infinity')}; the model gets it so."
            )
    elif data.task == "image-classification":
        shape = usual_shape(train, first, defaults.longest_image_side(parts.job.model, own=parts.model is not None))
        shape = [shape[0], *(data.image_size or shape[1:])]
        data = data.filled(image_size=shape[1:])
        deep = is_faint(train, first)
        train = train.replacing(first, images := pixels(train, first, shape, deep))  # decoded once
        features = ImageFeatures.learn(_survey(train), first, images, bool(data.scale), deep)
    else:
        features = _table_features(data, train)
    assert data.label and data.task
    target = division.classes or Values.learn(
        _survey(train), data.label, list(train.numbers(data.label).shape[1:]), bool(data.scale)
    )
    task = Task(data.task, features, target)
    return_freed_memory()
    examples = {
        name: task.encode(table, labelled=name != "unlabeled") for name, table in (tables | {"train": train}).items()
    }
    return Dataset(dataclasses.replace(division, data=data), task, examples)


def _table_features(data: Data, table: Table) -> TableFeatures:
    assert data.input
    glance = table.take(slice(1)).columns
    categories = [
        name
        for name in data.input
        if name in (data.categorical or []) or (isinstance(column := glance[name], Text) and not column.problem)
    ]
    numbers = [name for name in data.input if name not in categories]
    dates = [name for name in numbers if isinstance(glance[name], Dates)]
    features = TableFeatures.learn(
        _survey(table),
        {name: unit_of(table, name) for name in numbers},
        dates,
        categories,
        Options(data).category_gaps,
        bool(data.scale),
    )
    if unused := [name for name in categories if name not in {category.name for category in features.categories}]:
        log.warning(f"Not used, since no value occurs {COMMON} times in the training rows: {', '.join(unused)}.")
    if features.shape == [0]:
        raise FedloomError(f"{table.name} has no column of numbers, dates or categories to learn from.")
    return features


def _survey(table: Table) -> Survey:
    """Answers add up over rows, so a simulation may ask slices of the table in place of its many clients."""

    def ask(question: Callable[[Table, Any], Any], argument: Any) -> Any:
        return add_up(question(piece, argument) for piece in table.slices(_SURVEY_VALUES))

    return ask
