"""Refuses a job whose methods need rows that the server does not have."""

from collections.abc import Collection

import numpy as np

from fedloom.engine.parts import Parts
from fedloom.errors import listed
from fedloom.job.settings import JobError
from fedloom.tasks.examples import Examples
from fedloom.tasks.targets import Classes
from fedloom.tasks.task import Task
from fedloom.training.losses import CLASS_LOSSES


def check_named(parts: Parts) -> None:
    """Before any data is read."""
    job, server = parts.job, parts.job.server
    assert job.algorithm
    if not server.has_labels:
        for user in _needing_labels(parts):
            raise JobError(
                f"{user} needs labelled rows at the server. Name their file in server.labeled, "
                "or set some training rows aside with server.labels_per_class."
            )
    if parts.algorithm.needs_unlabeled and not (server.unlabeled or server.unlabeled_rows):
        raise JobError(
            f"{job.algorithm.name} needs unlabelled rows at the server. Name their file in server.unlabeled, "
            "or set some training rows aside with server.unlabeled_rows."
        )
    can_do_without = parts.algorithm.keeps_unlabeled and (parts.algorithm.takes_labels or parts.algorithm.needs_labels)
    if job.clients.kept_labels == 0 and not (can_do_without and server.has_labels):
        if not server.has_labels:
            raise JobError(
                "clients.labels_per_class = 0 hides every label, and the server has none. "
                "Raise it, or set server.labels_per_class."
            )
        raise JobError(
            f"{job.algorithm.name} trains on the clients' labels, which clients.labels_per_class = 0 hides. "
            'Use semi-supervised or server-only, or set it to "all".'
        )
    if server.rebalance and not parts.algorithm.shares_model:
        raise JobError(f"server.rebalance changes the shared model, but {job.algorithm.name} has none. Remove it.")


def check_task(parts: Parts, task: Task, labelled: Examples | None) -> None:
    job, algorithm, target = parts.job, parts.algorithm, task.target
    assert job.algorithm
    if not isinstance(target, Classes):
        users = [job.algorithm.name] * algorithm.needs_classes + _settings(parts, CLASS_LOSSES)
        for user in users:
            raise JobError(f"{user} needs one class for each row, but the task is {task.name}. Choose another.")
        return
    users = _needing_labels(parts) + [job.algorithm.name] * algorithm.takes_labels
    if users and labelled is not None:
        counts = np.bincount(labelled.targets, minlength=target.outputs)
        if lacking := [repr(name) for name, count in zip(target.names, counts, strict=True) if not count]:
            raise JobError(
                f"server.labeled has no row of the class{'es' * (len(lacking) > 1)} {listed(lacking)}, "
                f"which {users[0]} would then unlearn. Add rows of every class."
            )


def check_last_layer(parts: Parts, last_layer: str | None) -> None:
    assert parts.job.algorithm
    users = [parts.job.algorithm.name] * parts.algorithm.needs_last_layer
    for user in users + _settings(parts, ["ratio"]) if last_layer is None else ():
        raise JobError(
            f"{user} needs a model that ends in a trainable torch.nn.Linear with one output for each class. "
            "Change the model, or choose another method."
        )


def _needing_labels(parts: Parts) -> list[str]:
    assert parts.job.algorithm
    return [parts.job.algorithm.name] * parts.algorithm.needs_labels + _settings(parts, ["ratio"])


def _settings(parts: Parts, losses: Collection[str]) -> list[str]:
    """server.rebalance, and train.loss if it is one of `losses`, as the job has them."""
    rebalance, loss = parts.job.server.rebalance, parts.job.train.loss
    return [f'server.rebalance = "{rebalance}"'] * bool(rebalance) + [f'train.loss = "{loss}"'] * (loss in losses)
