"""Settles privacy.dp for a job: its defaults, its noise, and what it cannot be combined with."""

import copy
import logging
import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

from fedloom.algorithms.base import Algorithm
from fedloom.job.loading import lookup
from fedloom.job.schema import Job
from fedloom.job.settings import JobError
from fedloom.privacy.accounting import calibrated
from fedloom.privacy.guarantee import ClientLevel, Guarantee, RecordLevel
from fedloom.runs.folder import RunFolder
from fedloom.tasks.examples import Batch
from fedloom.tasks.task import Task
from fedloom.training.network import Network

log = logging.getLogger("fedloom")

NOMINAL_ROWS = 100  # of a client, in place of a count that would tell of the data
_LEAST_SIGNAL = 8.0  # over the noise, along one direction and through the whole run
_MUCH_NOISE, _MOST_NOISE = 2.0, 10.0  # the length of all the run's noise, over that of all its steps
_WEIGHT_NOISE, _LEAST_WEIGHT = 2.0, 0.02  # the most that a run adds to each weight, over their size at the start
_RECORD_LEVEL = 'privacy.dp.level = "record" protects single rows instead, and suits a few sites'


def check_pairings(job: Job, algorithm: Algorithm, rule_gathers: bool) -> None:
    """Before any data is read."""
    assert job.algorithm
    if (dp := job.privacy.dp) is None:
        return
    name = job.algorithm.name
    if not algorithm.federated:
        raise JobError(f"{name} is a bound, which trains without noise. Remove privacy.dp, or choose another.")
    if job.model and job.model.parameters.get("head") in ("fixed", "fitted"):
        raise JobError('model.head is fitted to sums that get no noise. Under privacy.dp, set it to "random".')
    if job.data.shots:
        raise JobError("data.shots counts the clients' classes, which privacy.dp keeps secret. Remove it.")
    if dp.level == "record":
        _check_record_level(job, algorithm, name)
    elif algorithm.gathers or rule_gathers:
        user = name if algorithm.gathers else f'aggregation.rule = "{job.aggregation.rule.name}"'
        raise JobError(f"{user} needs single updates, but client-level noise covers only their sum. {_RECORD_LEVEL}.")
    elif algorithm.sends_more:
        raise JobError(
            f"{name} sends more than its change, and only that gets client-level noise. Use fedavg, fedavgm or fedopt."
        )
    elif dp.rate is not None:
        raise JobError("privacy.dp.rate is for the record level. Remove it, and set clients.per_round.")


def _check_record_level(job: Job, algorithm: Algorithm, name: str) -> None:
    if algorithm.reads_rows or algorithm.takes_unlabeled:
        raise JobError(
            f"{name} looks at a client's rows outside the steps that get record-level noise. Use fedavg or fedprox."
        )
    if job.train.loss == "balanced-softmax" or job.train.stream:
        key = "train.stream" if job.train.stream else 'train.loss = "balanced-softmax"'
        raise JobError(f"under {key}, one row changes how the others count, which record-level noise does not cover.")


def with_budget_of(job: Job, folder: RunFolder) -> Job:
    """A run that is continued keeps the noise that it began with, and so ends where its budget does."""
    if job.privacy.dp is None or not folder.has_progress():
        return job
    return _with_dp(job, rounds=lookup(folder.read_job(), "privacy.dp.rounds"))


def public_rows(job: Job, rows: int) -> int:
    """The count that defaults may depend on."""
    return NOMINAL_ROWS * (job.clients.count or 1) if job.privacy.hides_clients else rows


def check_model(module: nn.Module, task: Task, trial: Batch) -> None:
    for name, layer in module.named_modules():
        if isinstance(layer, _BatchNorm) or (isinstance(layer, _NormBase) and layer.track_running_stats):
            raise JobError(
                f"the model's layer {name!r} is a {type(layer).__name__}, whose statistics get no noise under "
                'privacy.dp. Use GroupNorm or LayerNorm; in a built-in model, set model.norm = "group" or "layer".'
            )
    if (
        names := (network := Network(module)).buffer_names + network.counter_names
    ) and trial.inputs.is_floating_point():
        used = copy.deepcopy(module).train()
        task.outputs(used, trial.inputs.contiguous() + 1, trial.targets)
        for name in (name for name in names if not torch.equal(module.get_buffer(name), used.get_buffer(name))):
            raise JobError(
                f"the model's buffer {name!r} changes in training, but gets no noise under privacy.dp. "
                "Make it a parameter or a constant."
            )


def settled(job: Job, task: str, rows: int, weights: Tensor | None, server_gain: float) -> tuple[Job, Guarantee]:
    """`job` has its other defaults. `rows` are those of all clients here. A site gives no starting `weights`."""
    clients, cohort, train = job.clients.count or 1, job.clients.per_round or 1, job.train
    job = _with_dp(job, rounds=job.rounds)
    if job.privacy.hides_rows and task.startswith("tabular") and train.augment != "none":
        raise JobError("a table's views mix rows, which record-level noise does not cover. Remove train.augment.")
    dp = job.privacy.dp
    assert dp and dp.rounds
    if dp.rate and dp.clip:
        steps = train.steps or (train.epochs or 1) * round(1 / dp.rate)
        _check_delta(dp.delta, math.ceil(rows / clients), "rows at a client")
        mechanism = calibrated(dp.rate, steps * dp.rounds, dp.epsilon, dp.delta)
        if (
            weights is not None
            and dp.rate * rows * math.sqrt(steps * dp.rounds / clients) < _LEAST_SIGNAL * mechanism.noise
        ):
            raise JobError(
                f"privacy.dp.epsilon = {dp.epsilon:g} is too small to learn from {rows:,} rows "
                f"at privacy.dp.rate = {dp.rate:g}. Raise either, or add rows."
            )
        return job, RecordLevel(dp.epsilon, dp.delta, mechanism, steps, dp.clip)
    _check_delta(dp.delta, clients, "clients")
    # The server of real sites knows who takes part, and the sites can tell.
    mechanism = calibrated(1.0 if job.runtime.has_sites else cohort / clients, dp.rounds, dp.epsilon, dp.delta)
    most_clip = math.inf
    if weights is not None:
        _check_can_learn(job, mechanism.noise, len(weights))
        size = max(_LEAST_WEIGHT, float(weights.square().mean().sqrt()))
        most_clip = _WEIGHT_NOISE * size * cohort / (mechanism.noise * math.sqrt(dp.rounds) * server_gain)
    return job, ClientLevel(dp.epsilon, dp.delta, mechanism, 1, dp.clip, cohort, most_clip)


def _check_can_learn(job: Job, noise: float, parameters: int) -> None:
    dp, cohort = job.privacy.dp, job.clients.per_round or 1
    assert dp and dp.rounds
    signal = cohort * math.sqrt(dp.rounds) / noise
    drift = math.sqrt(parameters) / signal
    facts = f"privacy.dp.epsilon = {dp.epsilon:g} with {cohort:,} clients a round and {parameters:,} parameters"
    remedy = f"Raise it or clients.per_round, or use a smaller model; {_RECORD_LEVEL}."
    if signal < _LEAST_SIGNAL or drift > _MOST_NOISE:
        raise JobError(f"{facts} leaves too much noise to learn. {remedy}")
    if drift > _MUCH_NOISE:
        log.warning(f"{facts} leaves much noise. {remedy}")


def _check_delta(delta: float, population: int, units: str) -> None:
    if delta * population >= 1:
        raise JobError(
            f"privacy.dp.delta = {delta:g} is too large for {population:,} {units}: it would allow one to be given "
            f"away whole. Set it to {10 ** -math.ceil(math.log10(10 * population)):g} or less."
        )


def _with_dp(job: Job, **defaults: Any) -> Job:
    assert job.privacy.dp
    privacy = job.privacy.model_copy(update={"dp": job.privacy.dp.filled(**defaults)})
    return job.model_copy(update={"privacy": privacy})
