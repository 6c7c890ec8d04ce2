"""Fills in [train] and the algorithm's parameters, from all that has defaults for them."""

from typing import get_args

from torch import nn

from fedloom.algorithms.base import Algorithm, Situation
from fedloom.engine import defaults, fine_tuning, private_defaults, private_runs
from fedloom.engine.dataset import Dataset
from fedloom.engine.parts import described
from fedloom.job.schema import Job, Views
from fedloom.job.settings import JobError
from fedloom.tasks.corruption import SHARES
from fedloom.tasks.task import Task
from fedloom.tasks.text.base import TextTask


def with_training(
    job: Job, algorithm: Algorithm, dataset: Dataset, module: nn.Module, products: int
) -> tuple[Job, Algorithm]:
    """`products` are the model's multiply-adds for one row."""
    task, rows = dataset.task, private_runs.public_rows(job, dataset.rows["train"])
    if job.privacy.hides_rows:
        job = private_defaults.record_level(job, task.name, rows, algorithm.server_gain())
    elif job.privacy.dp:
        job = private_defaults.client_level(job)
    job, algorithm = _suited(job, algorithm, dataset, module)
    if fine_tuning.applies(job):
        job = fine_tuning.training(job, task, algorithm, rows, module)
    else:
        job = defaults.training(job, task, algorithm, rows, products)
    _check_fit(job, task)
    return job, algorithm


def _suited(job: Job, algorithm: Algorithm, dataset: Dataset, module: nn.Module) -> tuple[Job, Algorithm]:
    """Fills in the defaults that the algorithm has for itself and for [train]."""
    assert job.algorithm
    task, rows, from_scratch = dataset.task, dataset.rows, not fine_tuning.applies(job)
    rate = 1e-3 if from_scratch else fine_tuning.adam_rate(job, module)
    labels, every = (private_runs.public_rows(job, own) for own in (dataset.labels, rows["train"]))
    sizes = rows.get("server", 0), labels, every / (job.clients.count or 1)
    situation = Situation(task, *sizes, rate, from_scratch, *defaults.views(task))
    algorithm = algorithm.suited(situation)
    job = job.model_copy(update={"algorithm": described(job.algorithm.name, algorithm)}).filled(
        rounds=algorithm.planned_rounds()
    )
    return defaults.with_own_training(job, algorithm.train_defaults(situation)), algorithm


def _check_fit(job: Job, task: Task) -> None:
    train = job.train
    for key, views in (
        ("train", train.augment),
        ("algorithm", job.algorithm and job.algorithm.parameters.get("augment")),
    ):
        if views in get_args(Views) and views not in task.views:
            kinds = "images" if len(task.views) > 1 or views not in SHARES else "images, tables and text classes"
            known = " or ".join(f'"{own}"' for own in task.views)
            raise JobError(f"{key}.augment = {views!r} is for {kinds}, but the task is {task.name}. Use {known}.")
    if train.by_length and not isinstance(task, TextTask):
        raise JobError(f"train.by_length is for text, but the task is {task.name}. Remove it.")
