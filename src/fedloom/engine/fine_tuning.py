"""Defaults for text and for pretrained models, which learn with Adam. docs/text.md explains them."""

import math
from typing import Any

from torch import nn

from fedloom.algorithms.base import Algorithm
from fedloom.job.schema import TEXT_TASKS, Job, Train
from fedloom.job.settings import JobError, Part
from fedloom.models import hub
from fedloom.models.pretrained import Pretrained, fitting_config
from fedloom.models.transformer import Adapter
from fedloom.tasks.targets import Classes
from fedloom.tasks.task import Task
from fedloom.tasks.text.base import TextTask
from fedloom.tasks.text.next_word import NextWord
from fedloom.training.lookup import word_table_name

_LEAST_SGD_RATE = 0.02  # Adam would diverge at such a rate, so whoever sets it means SGD
_MOST_STEPS = 256  # of a client in a round
_FEW_ROWS = 5000
_MOST_ROUNDS = 300
# Below a clipped gradient's usual entry. With Adam's own, a client that has learnt its rows would take full steps.
_EPSILON = 2e-5
_DEEP = 6  # blocks
_MOST_GAIN = 50
_FEDNLP_BATCHES = {"text-classification": 32, "sequence-tagging": 16, "question-answering": 16, "seq2seq": 4}
_FEDNLP_ALGORITHMS: dict[str, dict[str, Any]] = {"fedopt": {"optimizer": "sgd"}, "fedprox": {"mu": 0.5}}


def applies(job: Job) -> bool:
    name = job.model.name if job.model else ""
    return job.data.task in TEXT_TASKS or name == "lstm" or hub.is_pretrained(name) or job.train.recipe == "fednlp"


def algorithm_defaults(job: Job, part: Part, kind: type[Algorithm]) -> dict[str, Any]:
    if not applies(job) or "optimizer" in part.parameters:
        return {}
    return _FEDNLP_ALGORITHMS.get(part.name, {}) if job.train.recipe == "fednlp" else kind.text_defaults


def suited(name: str, model: Pretrained, job: Job, task: Task, method: Algorithm, rows: int) -> Pretrained:
    has_classes = isinstance(task.target, Classes)
    if model.head not in (None, "random") and not has_classes:
        raise JobError(f'model.head = "{model.head}" needs one class for each row. Remove it.')
    if job.train.recipe == "fednlp":
        return model.filled(head="random")
    if task.name == "question-answering" and not model.lora:  # it has the longest texts, and little use for these
        depth = getattr(fitting_config(name, task.name, model.trust_remote_code), "num_hidden_layers", 0)
        model = model.filled(freeze=["embeddings", *range(depth // 3)] if depth >= _DEEP else None)
    head = "fixed" if has_classes and method.shares_model and not job.privacy.dp else "random"
    return model.filled(head=head, dropout=0.1 if rows < _FEW_ROWS and not model.lora else 0.0)


def training(job: Job, task: Task, method: Algorithm, rows: int, module: nn.Module) -> Job:
    """Fills in [train], `rounds` and `eval_every`."""
    train, clients, cohort = job.train, job.clients.count or 1, job.clients.per_round or 1
    windows = task.features.mean_length / task.features.max_length if isinstance(task, NextWord) else 1
    share = rows * max(1, windows) / clients
    is_tagging = task.name == "sequence-tagging"
    if train.recipe == "fednlp":
        train = _fednlp(job, task, method)
    wants_sgd = method.needs_sgd or train.momentum or train.nesterov or (train.lr or 0) >= _LEAST_SGD_RATE
    train = train.filled(optimizer="sgd" if wants_sgd else "adamw", batch_size=8 if share < 200 else 16)
    assert train.batch_size
    epoch = math.ceil(share / train.batch_size)
    if not (train.epochs or train.steps):
        train = train.filled(epochs=1) if epoch <= _MOST_STEPS else train.filled(steps=_MOST_STEPS)
    steps = train.steps or (train.epochs or 1) * epoch
    passes, least_steps = (
        (20, 800) if not isinstance(module, Adapter) else (12, 400) if _width(module) < 400 else (4, 200)
    )
    least_steps *= 2 if is_tagging and isinstance(module, Adapter) else 1  # entities are rare among words
    planned = min(_MOST_ROUNDS, max(4, math.ceil(max(passes * epoch * clients / cohort, least_steps) / steps)))
    if train.schedule is None:
        train = train.filled(schedule="cosine", decay_rounds=planned)
    train = train.filled(
        lr=float(f"{_rate(job, train.optimizer == 'sgd', method.federated, module):.2g}"),
        embedding_gain=_embedding_gain(task, module),
        eps=_EPSILON if train.optimizer != "sgd" and isinstance(module, Adapter) and not module.has_lora else None,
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
        warmup=None if method.needs_sgd else 0.06,
        embedding_gain=1.0,
        eps=1e-8,
        by_length=False,
    )


def _width(module: Any) -> int:
    return getattr(module.plain.config, "hidden_size", 768)


def adam_rate(job: Job, module: nn.Module) -> float:
    """For training in one place."""
    return float(f"{_rate(job, False, False, module):.2g}")


def _rate(job: Job, is_sgd: bool, is_federated: bool, module: nn.Module) -> float:
    """An Adam step moves each weight by about the rate, and so a layer's output by the rate times its width."""
    if not isinstance(module, Adapter):
        return 0.5 if is_sgd else 2e-3 if job.data.task == "language-modeling" else 5e-3
    assert job.model
    lora = Pretrained(**job.model.parameters).lora
    if is_sgd:
        return 0.3 if lora else 0.03
    width: float = _width(module)
    if lora:
        width = min(width, lora.rank * lora.scale * (1 if lora.average == "exact" else 4))
    rate = 0.04 / max(4, width) * (5 if "t5" in module.plain.config.model_type else 1)  # T5's weights are larger
    # The mean of several clients' changes is steadier, and bears longer steps.
    return min(1e-2, rate * (1 if not is_federated else 2.5 if job.data.task == "sequence-tagging" else 1.5))


def _embedding_gain(task: Task, module: nn.Module) -> float:
    """A word is with few clients, and is one of many in a long text, so at the common rate it would hardly move."""
    if not isinstance(task, TextTask) or word_table_name(module) is None:
        return 1.0
    if not isinstance(module, Adapter):
        return 2.0
    length = min(task.features.mean_length, task.features.max_length)
    return float(max(2, min(_MOST_GAIN, length // 5))) if task.name == "text-classification" else 1.0
