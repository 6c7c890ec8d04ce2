"""Defaults that depend on the data, the model and the algorithm.

None depends on `rounds`, so a run that is continued to more rounds is the same run.
"""

import math
from typing import Any

from fedloom.algorithms.base import Algorithm
from fedloom.job.schema import Data, Job
from fedloom.job.settings import Part
from fedloom.tasks.features import ImageFeatures
from fedloom.tasks.task import Task

_WORK = 4e12  # multiply-adds of the forward passes in a default run: a minute or two on two cores
_MOST_EPOCHS = 40
_MOST_EXAMPLES = 4_000_000


def stops_early(job: Job) -> bool:
    return job.stop.target is not None or job.stop.patience is not None


def client_count(data: Data, rows: int) -> int:
    return min(rows, max(2, min(4 if data.task == "image-classification" else 10, rows // 100)))


def per_round(clients: int) -> int:
    return min(clients, max(20, min(100, clients // 10)))


def longest_image_side(model: Part | None, own: bool) -> int:
    return 224 if own or (model is not None and model.name in ("resnet18", "resnet50")) else 48


def model(task: Task, rows: int) -> dict[str, Any]:
    shape = task.features.shape
    if task.name != "image-classification" or len(shape) != 3 or min(shape[1:]) < 6:
        return {"name": "mlp", "hidden": [128, 128]}
    return {"name": "resnet8"}


def training(job: Job, task: Task, algorithm: Algorithm, rows: int, products: int) -> Job:
    """Fills in [train], `rounds` and `eval_every`. `products` are the model's multiply-adds for one row."""
    train, clients, cohort = job.train, job.clients.count or 1, job.clients.per_round or 1
    images, features = task.name == "image-classification", task.features
    if train.optimizer or train.lr is not None:  # whoever names an optimiser or its rate means the plain one
        train = train.filled(momentum=0.9 if train.nesterov else 0.0, weight_decay=0.0, schedule="constant")
    if not train.steps and (train.optimizer or train.lr is not None or train.batch_size):
        train = train.filled(epochs=1)
    train = algorithm.training_defaults(train).filled(optimizer="sgd", momentum=0.9)
    photographs = isinstance(features, ImageFeatures) and features.shape[0] == 3 and min(features.shape[1:]) >= 24
    train = train.filled(
        batch_size=32,
        lr=1e-3 if train.optimizer != "sgd" else 0.05,
        weight_decay=5e-4,
        augment="crop-flip" if photographs else "none",
        steps=None if train.epochs else 10,
    )
    assert train.batch_size
    size = rows / clients
    in_a_round = cohort * (train.steps * min(train.batch_size, size) if train.steps else (train.epochs or 1) * size)
    budget = min(_MOST_EPOCHS * rows, _MOST_EXAMPLES, _WORK / max(1, products))
    planned = max(20, min(500, math.ceil(budget / in_a_round)))
    if train.schedule is None:
        train = train.filled(schedule="cosine", decay_rounds=planned)
    job = job.model_copy(update={"train": train}).filled(rounds=planned)
    return job.filled(eval_every=max(1, (job.rounds or planned) // (5 if images else 10)))
