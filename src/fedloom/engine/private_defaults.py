"""Defaults under privacy.dp, whose noise grows with the steps and the weights. docs/privacy.md explains them."""

import math
from typing import Any

from fedloom.engine import defaults, fine_tuning
from fedloom.job.schema import Job
from fedloom.privacy.accounting import calibrated

_ROUNDS, _CLIENT_ROUNDS = 20, 50
_MANY_CLIENTS, _MANY_ROWS = 1000, 4000
_MOST_BATCH, _MOST_TEXTS = 256, 64
_WEIGHT_NOISE = 0.2  # that the whole run would add to each weight, if its rate did not fall
_MOST_RATE = 1.5


def table_model(job: Job, rows: int) -> dict[str, Any]:
    has_many = (job.clients.count or 1) >= _MANY_CLIENTS if job.privacy.hides_clients else rows > _MANY_ROWS
    return {"name": "mlp", "hidden": [128]} if has_many else {"name": "linear"}


def client_level(job: Job) -> Job:
    if fine_tuning.applies(job):
        return job
    job = job.filled(rounds=_CLIENT_ROUNDS)
    if defaults.is_by_hand(job.train) or job.train.schedule:
        return job
    train = job.train.filled(schedule="cosine", decay_rounds=(job.privacy.dp and job.privacy.dp.rounds) or job.rounds)
    return job.model_copy(update={"train": train})


def record_level(job: Job, task: str, rows: int, server_gain: float) -> Job:
    """Fills in privacy.dp, `rounds`, and the keys of [train] in which such a run differs from others."""
    train, clients, is_tuning = job.train, job.clients.count or 1, fine_tuning.applies(job)
    share = rows / clients
    train = train.filled(batch_size=min(_MOST_TEXTS if is_tuning else _MOST_BATCH, math.ceil(share / 4)))
    job = job.filled(rounds=_ROUNDS)
    rate = min(1.0, float(f"{(train.batch_size or 1) / share:.3g}"))
    assert job.privacy.dp
    dp = job.privacy.dp.filled(rounds=job.rounds, clip=1.0, rate=rate)
    assert dp.rate and dp.rounds and dp.clip
    train = train if train.epochs else train.filled(steps=min(25, max(5, round(1 / dp.rate))))
    if not (is_tuning or defaults.is_by_hand(train)):
        steps = dp.rounds * (train.steps or (train.epochs or 1) * round(1 / dp.rate))
        noise = calibrated(dp.rate, steps, dp.epsilon, dp.delta).noise * math.sqrt(steps / clients) / (dp.rate * share)
        repeats = server_gain / (1 - (train.momentum or 0.9 * train.nesterov))
        lr = min(_MOST_RATE / (3 if task == "tabular-regression" else 1), _WEIGHT_NOISE / noise) / dp.clip / repeats
        train = train.filled(lr=float(f"{lr:.2g}"), schedule="cosine", decay_rounds=dp.rounds, augment="none")
    return job.model_copy(update={"train": train, "privacy": job.privacy.model_copy(update={"dp": dp})})
