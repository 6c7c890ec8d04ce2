"""Defaults that depend on the data, the model and the algorithm. docs/job.md explains them.

None depends on `rounds`, so a run that is continued to more rounds is the same job.
"""

import math
from collections.abc import Collection
from typing import Any

from fedloom.algorithms.base import Algorithm
from fedloom.engine import fine_tuning
from fedloom.job.schema import TEXT_TASKS, Data, Job, Train
from fedloom.job.settings import Part
from fedloom.models.pretrained import default_name
from fedloom.tasks.features import ImageFeatures
from fedloom.tasks.task import Task
from fedloom.tasks.text.base import TextTask
from fedloom.tasks.text.tokens import Subwords
from fedloom.training.optimizer import StepRule

_WORK = 3.2e12  # multiply-adds in the forward passes of a default run: about a minute on two cores
_SMALL_TABLE = 4000
_STEPS = 5


def stops_early(job: Job) -> bool:
    return job.stop.target is not None or job.stop.patience is not None


def algorithm(job: Job) -> Part:
    """Momentum on the server closes most of the gap to pooled training, but would multiply a rate set by hand."""
    if is_by_hand(job.train) or job.train.momentum or job.train.nesterov or job.privacy.dp:
        return Part(name="fedavg")
    if fine_tuning.applies(job):
        return Part(name="fedopt" if job.train.recipe == "fednlp" else "fedavg")
    return Part.model_validate({"name": "fedavgm", "beta": 0.9, "nesterov": True})


def held_out(job: Job, data: Data, given: Collection[str]) -> Data:
    """`given` names the splits that come from files of their own."""
    data = data.filled(split_seed=job.seed)
    data = data if "test" in given else data.filled(test_fraction=0.2)
    return data if "validation" in given else data.filled(validation_fraction=0.1 * stops_early(job))


def client_count(data: Data, rows: int) -> int:
    return max(2, min(4 if data.task in ("image-classification", *TEXT_TASKS) else 10, rows // 100))


def per_round(clients: int) -> int:
    return min(clients, max(20, min(100, clients // 10)))


def longest_image_side(model: Part | None, own: bool) -> int:
    return 224 if own or (model is not None and model.name.startswith(("resnet18", "resnet50", "hf:"))) else 48


def model(task: Task, rows: int) -> dict[str, Any]:
    if isinstance(task, TextTask):
        return {
            "name": default_name(task.name, task.features.is_foreign) if isinstance(task.features, Subwords) else "lstm"
        }
    shape = task.features.shape
    if task.name == "image-classification" and len(shape) == 3 and min(shape[1:]) >= 6:
        return {"name": "resnet8"}
    if rows > _SMALL_TABLE:
        return {"name": "mlp", "hidden": [128, 128], "dropout": 0.1}
    return {"name": "mlp", "hidden": [256], "dropout": 0.1 if task.name == "tabular-regression" else 0.5}


def with_own_training(job: Job, own: dict[str, Any]) -> Job:
    """`own` are an algorithm's defaults for [train]."""
    if is_by_hand(job.train):
        return job
    taken = ("epochs", "steps") if job.train.epochs or job.train.steps else ()
    train = job.train.filled(**{key: value for key, value in own.items() if key not in taken})
    return job.model_copy(update={"train": train})


def training(job: Job, task: Task, method: Algorithm, rows: int, products: int) -> Job:
    """Fills in [train], `rounds` and `eval_every`. `products` are the model's multiply-adds for one row."""
    train, clients, cohort = job.train, job.clients.count or 1, job.clients.per_round or 1
    images, regression = task.name == "image-classification", task.name == "tabular-regression"
    if not train.steps and (is_by_hand(train) or train.batch_size):
        train = train.filled(epochs=1)
    if is_by_hand(train):  # whoever names an optimiser or its rate means the plain one
        train = train.filled(momentum=0.9 * train.nesterov, weight_decay=0.0, clip_gradient=0.0, schedule="constant")
        train = train.filled(batch_size=32)
    train = train.filled(
        optimizer="sgd",
        steps=None if train.epochs else _STEPS,
        batch_size=16 if images and cohort > 8 else 32,
        momentum=0.9 if train.nesterov else method.client_momentum,
        weight_decay=2e-4 if images else min(0.05, float(f"{(7 if regression else 4) / rows:.2g}")),
        clip_gradient=2.0,
    )
    assert train.batch_size
    batch = min(train.batch_size, rows / clients)
    steps = train.steps or (train.epochs or 1) * math.ceil(rows / clients / train.batch_size)
    wanted = min(2500, max(400, 40 * rows / (cohort * batch))) if images else min(5000, max(600, rows))
    affordable = _WORK / (1 if images else 3) / max(1, products) / (cohort * batch)  # tables train in fp32
    planned = max(20, math.ceil(min(wanted, affordable) / steps))
    if train.schedule is None:
        train = train.filled(schedule="cosine", decay_rounds=planned)
    train = train.filled(
        lr=_rate(job, task, train, method, steps * (cohort if method.pools_rows else 1)),
        augment=_augmentation(task, epochs=planned * steps * cohort * batch / rows),
    )
    job = job.model_copy(update={"train": train}).filled(rounds=planned)
    return job.filled(eval_every=math.ceil((job.rounds or planned) / (5 if images else 10)))


def is_by_hand(train: Train) -> bool:
    return train.optimizer is not None or train.lr is not None


def _rate(job: Job, task: Task, train: Train, method: Algorithm, steps: int) -> float:
    """Chosen so that a gradient moves the model equally far, whatever momentum repeats it at client and server."""
    if train.optimizer != "sgd":
        return 1e-3
    name = job.model.name if job.model else ""
    if not train.clip_gradient:
        reach = 0.25
    elif name.startswith("resnet"):  # the mean of several clients' gradients is steadier, and bears a longer step
        reach = 1.75 * math.sqrt(min(4, job.clients.per_round or 1) if method.federated else 1)
    else:
        reach = 1.25 if name in ("mlp", "linear") and task.name != "image-classification" else 0.6
    reach /= 3 if task.name == "tabular-regression" else 1
    repeats = StepRule("sgd", 1, train.momentum or 0, train.nesterov).effective_steps(steps) / steps
    return float(f"{reach / max(4, repeats * method.server_gain()):.2g}")


def views(task: Task) -> tuple[str, str]:
    """The weak and the strong. Grey and tiny images are often symbols, which a mirror would change."""
    features = task.features
    if not isinstance(features, ImageFeatures) or min(features.shape[1:]) < 24:
        return "none", "none"
    return ("crop-flip", "strong-flip") if features.shape[0] == 3 else ("crop", "strong")


def _augmentation(task: Task, epochs: float) -> str:
    """Crops pay only in a long run."""
    return "none" if "flip" not in views(task)[0] else "crop-flip" if epochs >= 15 else "flip"
