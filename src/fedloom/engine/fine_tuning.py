"""Defaults for text and for pretrained models, which learn with Adam. docs/text.md explains them."""

import math
from typing import Any

from torch import nn

from fedloom.algorithms.base import Algorithm
from fedloom.job.schema import TEXT_TASKS, Job, Train
from fedloom.job.settings import JobError, Part
from fedloom.models import hub
from fedloom.models.pretrained import Pretrained
from fedloom.models.transformer import Adapter
from fedloom.tasks.targets import Classes
from fedloom.tasks.task import Task
from fedloom.tasks.text.next_word import NextWord

_LEAST_SGD_RATE = 0.02  # Adam would diverge at such a rate, so whoever sets it means SGD
_LONGEST_EPOCH, _STEPS = 64, 40
_MOST_ROUNDS = 300
_FEDNLP_BATCHES = {"text-classification": 32, "sequence-tagging": 16, "question-answering": 16, "seq2seq": 4}
_FEDNLP_ALGORITHMS: dict[str, dict[str, Any]] = {"fedopt": {"optimizer": "sgd"}, "fedprox": {"mu": 0.5}}


def applies(job: Job) -> bool:
    name = job.model.name if job.model else ""
    return job.data.task in TEXT_TASKS or name == "lstm" or hub.is_pretrained(name) or job.train.recipe == "fednlp"


def algorithm_defaults(job: Job, part: Part, kind: type[Algorithm]) -> dict[str, Any]:
    if not applies(job) or "optimizer" in part.parameters:
        return {}
    return _FEDNLP_ALGORITHMS.get(part.name, {}) if job.train.recipe == "fednlp" else kind.text_defaults


def suited(model: Pretrained, job: Job, task: Task, method: Algorithm) -> Pretrained:
    has_classes = isinstance(task.target, Classes)
    if model.head not in (None, "random") and not has_classes:
        raise JobError(f'model.head = "{model.head}" needs one class for each row. Remove it.')
    if job.train.recipe == "fednlp":
        return model.filled(head="random")
    return model.filled(head="fixed" if has_classes and method.shares_model else "random", dropout=0.0)


def training(job: Job, task: Task, method: Algorithm, rows: int, module: nn.Module) -> Job:
    """Fills in [train], `rounds` and `eval_every`."""
    train, clients, cohort = job.train, job.clients.count or 1, job.clients.per_round or 1
    windows = task.features.mean_length / task.features.max_length if isinstance(task, NextWord) else 1
    share = rows * max(1, windows) / clients
    is_pretrained, by_token = isinstance(module, Adapter), task.name == "language-modeling"
    if train.recipe == "fednlp":
        train = _fednlp(job, task, method)
    wants_sgd = method.needs_sgd or train.momentum or train.nesterov or (train.lr or 0) >= _LEAST_SGD_RATE
    train = train.filled(optimizer="sgd" if wants_sgd else "adamw", batch_size=8 if share < 200 else 16)
    assert train.batch_size
    epoch = math.ceil(share / train.batch_size)
    if not (train.epochs or train.steps):
        train = train.filled(epochs=1) if epoch <= _LONGEST_EPOCH else train.filled(steps=_STEPS)
    steps = train.steps or (train.epochs or 1) * epoch
    is_small = not is_pretrained or _width(module) < 400
    passes, least_steps = (15, 1500) if by_token and not is_pretrained else (6, 400) if is_small else (4, 150)
    planned = max(passes * epoch * clients / cohort, least_steps) / steps
    planned = min(_MOST_ROUNDS, max(5, math.ceil(planned)))
    if train.schedule is None:
        train = train.filled(schedule="cosine", decay_rounds=planned)
    train = train.filled(
        lr=float(f"{_rate(job, train, method, module):.2g}"),
        embedding_gain=_embedding_gain(train, task, is_pretrained),
        momentum=0.9 * train.nesterov,
        weight_decay=0.0,
        clip_gradient=1.0,
        augment="none",
        by_length=task.name in TEXT_TASKS,
    )
    job = job.model_copy(update={"train": train}).filled(rounds=planned)
    return job.filled(eval_every=0 if task.name == "seq2seq" else math.ceil((job.rounds or planned) / 4))


def _fednlp(job: Job, task: Task, method: Algorithm) -> Train:
    assert job.algorithm
    has_adam = job.algorithm.name == "fedopt" or not method.federated
    train = job.train.filled(optimizer="adamw" if has_adam else "sgd", epochs=None if job.train.steps else 1)
    return train.filled(
        lr=0.1 if train.optimizer == "sgd" else 5e-5,
        batch_size=_FEDNLP_BATCHES.get(task.name, 32),
        schedule="constant",
        warmup=0.06,
        embedding_gain=1.0,
        by_length=False,
    )


def _width(module: Any) -> int:
    return getattr(module.plain.config, "hidden_size", 768)


def _rate(job: Job, train: Train, method: Algorithm, module: nn.Module) -> float:
    """An Adam step moves each weight by about the rate, and so a layer's output by the rate times its width."""
    if not isinstance(module, Adapter):
        return 0.5 if train.optimizer == "sgd" else 3e-3
    assert job.model
    lora = Pretrained(**job.model.parameters).lora
    if train.optimizer == "sgd":
        return 0.3 if lora else 0.03
    width: float = _width(module)
    if lora:
        width = min(width, lora.rank * lora.scale * (1 if lora.average == "exact" else 4))
    rate = 0.04 / max(4, width) * (5 if "t5" in module.plain.config.model_type else 1)  # T5's weights are larger
    # The mean of several clients' changes is steadier, and bears longer steps.
    return min(1e-2, rate * (1.5 if method.federated else 1))


def _embedding_gain(train: Train, task: Task, is_pretrained: bool) -> float:
    """A word is in few batches and with few clients, so at the common rate its vector would hardly move."""
    if train.optimizer == "sgd":
        return 100.0 if is_pretrained and task.name == "text-classification" else 1.0
    return 40.0 if is_pretrained and task.name == "text-classification" else 1.0
