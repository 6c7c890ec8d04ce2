"""Defaults that depend on the data, the model and the algorithm."""

import math

from fedloom.algorithms.base import Algorithm
from fedloom.job.schema import Job, Train
from fedloom.tasks.features import ImageFeatures
from fedloom.tasks.task import Task


def stops_early(job: Job) -> bool:
    return job.stop.target is not None or job.stop.patience is not None


def client_count(rows: int) -> int:
    return max(1, min(10, rows // 30))


def per_round(clients: int) -> int:
    return min(clients, max(20, min(100, clients // 10)))


def model_name(task: Task) -> str:
    shape = task.features.shape
    if task.name != "image-classification" or len(shape) != 3 or min(shape[1:]) < 6:
        return "mlp"
    return "cnn" if max(shape[1:]) <= 32 else "resnet8"


def training(job: Job, task: Task, algorithm: Algorithm, rows_per_client: float) -> Train:
    train = job.train
    if train.optimizer or train.lr is not None:  # whoever names an optimiser or its rate means the plain one
        train = train.filled(momentum=0.9 if train.nesterov else 0.0)
    train = algorithm.training_defaults(train).filled(optimizer="sgd", momentum=0.9)
    lr = 1e-3 if train.optimizer != "sgd" else 0.05 if not train.momentum else 0.02
    if task.name == "tabular-regression" and train.optimizer == "sgd":
        lr /= 4  # squared error is steeper than cross-entropy
    features = task.features
    photographs = isinstance(features, ImageFeatures) and features.shape[0] == 3 and min(features.shape[1:]) >= 24
    return train.filled(
        epochs=None if train.steps else 1,
        batch_size=min(32, max(8, math.ceil(rows_per_client / 8))),
        lr=lr,
        augment="crop-flip" if photographs else "none",
    )


def rounds(job: Job) -> Job:
    job = job.filled(rounds=50)
    assert job.rounds
    return job.filled(eval_every=max(1, job.rounds // 10))
