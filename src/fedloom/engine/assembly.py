"""Builds the model for a data set and fills in every remaining default."""

import dataclasses
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from fedloom import seeds
from fedloom.data.partitions import Population
from fedloom.engine import defaults, hardware, private_runs
from fedloom.engine.building import build_model
from fedloom.engine.dataset import Dataset
from fedloom.engine.leaks import Planted
from fedloom.engine.parts import Parts, check_cohort, for_task
from fedloom.engine.server_needs import check_last_layer, check_task
from fedloom.engine.training_settings import with_training
from fedloom.errors import suggest
from fedloom.job.loading import LoadedJob
from fedloom.job.schema import Job, Stop
from fedloom.job.settings import JobError
from fedloom.models.transformer import Adapter
from fedloom.privacy.guarantee import Guarantee, RecordLevel
from fedloom.runtimes.client_state import States
from fedloom.runtimes.host import Workload
from fedloom.tasks.own_task import OwnTarget
from fedloom.tasks.targets import LOWER_IS_BETTER, Classes
from fedloom.tasks.task import Task
from fedloom.tasks.text.base import TextTask
from fedloom.training.head import head_names
from fedloom.training.learner import Execution, seed_globals, training_loss
from fedloom.training.lesson import PrivateSteps, Recipe
from fedloom.training.network import Network
from fedloom.training.optimizer import StepRule
from fedloom.training.probe import find_last_layer
from fedloom.training.profile import check_fit, count_work, profile
from fedloom.training.trainer import group_size

_TRIAL_ROWS = 2
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Plan:
    job: Job  # every default filled in
    parts: Parts
    dataset: Dataset
    work: Workload
    processes: int
    threads: int
    guarantee: Guarantee | None
    planted: Planted | None

    def job_values(self) -> dict[str, Any]:
        return self.job.model_dump(exclude_none=True, exclude={"compare"})

    @property
    def client_steps(self) -> tuple[str, ...]:
        return self.parts.algorithm.client_steps + ("feature_sums",) * self.work.fits_head

    @property
    def cohort_size(self) -> int:
        return min(self.job.clients.per_round or 1, len(self.work.population))


def assemble(loaded: LoadedJob, parts: Parts, dataset: Dataset, states: States) -> Plan:
    parts = for_task(loaded, parts, dataset.task.name)
    division, task, algorithm = dataset.division, dataset.task, parts.algorithm
    clients = division.clients.model_copy(update={"faulty": parts.job.clients.faulty})
    job = parts.job.model_copy(update={"data": division.data, "clients": clients})
    assert job.clients.per_round
    check_task(parts, task, dataset.examples.get("server"))
    device = hardware.choose_device(job.runtime)
    seed_globals(int(seeds.stream(job.seed, "model").integers(2**63)), _CPU)
    is_site = job.runtime.has_sites and "train" in dataset.examples
    check_cohort(parts, None if is_site else job.clients.per_round)
    rows = private_runs.public_rows(job, dataset.rows["train"])
    module, model = build_model(loaded, dataclasses.replace(parts, job=job), task, rows)
    is_text, is_pretrained = isinstance(task, TextTask), isinstance(module, Adapter)
    sample = (not (is_text or job.privacy.dp) and dataset.examples.get("train")) or task.blank(_TRIAL_ROWS)
    trial = task.batch(sample, np.arange(_TRIAL_ROWS) % len(sample), _CPU)
    has_gaps = "labeled" in dataset.rows
    trial = trial._replace(targets=trial.targets.clamp(min=0)) if has_gaps else trial
    check_fit(module, trial, task)
    if job.privacy.dp:
        private_runs.check_model(module, task, trial)
    job = job.model_copy(update={"model": model, "stop": _stop(job, task)})
    last_layer = find_last_layer(module, trial, task) if isinstance(task.target, Classes) else None
    check_last_layer(parts, last_layer)
    counted = count_work(module, trial, task)
    job, algorithm = with_training(job, algorithm, dataset, module, counted[0])
    parts = dataclasses.replace(parts, algorithm=algorithm)
    guarantee = None
    if job.privacy.dp:
        start = None if is_site else Network(module).read().parameters
        job, guarantee = private_runs.settled(job, task.name, rows, start, algorithm.server_gain())
    train = job.train
    head = model.parameters["head"] if is_pretrained and algorithm.shares_model else "random"
    if head != "random" and last_layer is None:
        raise JobError(
            'the model\'s last layer is frozen or not linear, so it cannot be fitted. Set model.head = "random".'
        )
    recipe = _recipe(job, parts, guarantee, held=head_names(module, str(last_layer)) if head == "fixed" else ())

    # Tables keep full precision unless asked: bf16 would round their features to three digits.
    bf16_wanted = job.runtime.precision == "bf16" or (
        job.runtime.precision == "auto"
        and (task.name == "image-classification" or is_pretrained)
        and hardware.has_fast_bf16(device)
        and not recipe.private
    )
    costs = profile(module, trial, counted, partial(training_loss, task, recipe), bf16_wanted)
    if job.runtime.precision == "bf16" and not costs.takes_bf16:
        raise JobError('runtime.precision = "bf16", but the model fails in it. Use "auto" or "fp32".')

    population = Population.from_owners(np.zeros(rows, np.int64)) if algorithm.pools_rows else division.population
    examples, boosts = dataset.examples, dict[int, float]()
    if parts.fault:
        examples, boosts = parts.fault.applied(task, examples, population, job.data.split_seed or 0)
    if planted := Planted.of(job, task):
        examples, population = planted.among(examples, population)
    if job.privacy.audit and "test" not in examples:
        raise JobError("privacy.audit sets the training rows against test rows, but there are none. Set data.test.")
    personal = parts.personal.for_model(module, recipe, last_layer) if parts.personal else None
    sizes = np.full(1, private_runs.NOMINAL_ROWS) if job.privacy.hides_clients else population.sizes
    per_round, largest = min(job.clients.per_round or 1, len(population)), int(sizes.max())
    together = job.runtime.batch_clients and per_round > 1 and not (job.runtime.has_sites or is_text or is_pretrained)
    group = group_size(module, trial.inputs, costs, recipe, sizes) if together else 1
    step_products = costs.products * min(recipe.batch_size, largest) * max(1, min(group, per_round // 2))
    bf16 = costs.takes_bf16 and (job.runtime.precision == "bf16" or hardware.bf16_pays(step_products))
    steady = not (job.clients.dropout or guarantee) and largest == sizes.min()
    work = Workload(
        algorithm=algorithm,
        passage=dataclasses.replace(
            parts.passage, stages=(*(personal.stages if personal else ()), *parts.passage.stages)
        ),
        module=module,
        task=task,
        examples=examples,
        population=population,
        recipe=recipe,
        cosine_rounds=(train.decay_rounds or job.rounds) if train.schedule == "cosine" else None,
        test_owners=division.test_owners,
        execution=Execution(device, bf16, costs, steady, bool(parts.code) or is_pretrained, last_layer),
        group_size=group,
        sample=trial.inputs.contiguous(),
        seed=job.seed,
        states=states,
        fits_head=head != "random",
        has_gaps=has_gaps,
        stream=train.stream,
        personal=personal,
        is_private=guarantee is not None,
        boosts=boosts,
        is_site=is_site,
    )
    # Weights, what was received, the sum, gradients, two moments, and about as much again for activations.
    worker_bytes = sum(own.nbytes * (10 if own.requires_grad else 2) for own in module.parameters()) * is_pretrained
    return Plan(
        job,
        parts,
        dataset,
        work,
        *hardware.processes_and_threads(job.runtime, device, per_round, step_products, worker_bytes),
        guarantee,
        planted,
    )


def _recipe(job: Job, parts: Parts, guarantee: Guarantee | None, held: tuple[str, ...]) -> Recipe:
    train = job.train
    assert train.optimizer and train.batch_size and train.augment and train.lr is not None
    rule = StepRule(
        train.optimizer,
        train.lr,
        train.momentum or 0.0,
        train.nesterov,
        train.weight_decay or 0.0,
        train.clip_gradient or 0.0,
        eps=train.eps or 1e-8,
        embedding_gain=train.embedding_gain or 1.0,
    )
    return Recipe(
        rule,
        train.batch_size,
        train.epochs,
        train.steps,
        train.augment,
        parts.loss,
        parts.step,
        train.warmup,
        bool(train.by_length),
        held,
        private=PrivateSteps(guarantee.releases, *guarantee.mechanism, guarantee.clip)
        if isinstance(guarantee, RecordLevel)
        else None,
    )


def _stop(job: Job, task: Task) -> Stop:
    stop, known = job.stop.filled(metric=task.target.main_metric), task.target.metric_names
    if stop.metric not in known:
        raise JobError(f"stop.metric = {stop.metric!r} is not a score of this task. {suggest(str(stop.metric), known)}")
    if defaults.stops_early(job) and not (job.data.validation_fraction or job.data.validation):
        raise JobError("stopping is judged on validation rows, but data.validation_fraction is 0. Raise or remove it.")
    if stop.metric not in LOWER_IS_BETTER and not isinstance(task.target, OwnTarget) and (stop.target or 0) > 1:
        raise JobError(f"stop.target = {stop.target}, but {stop.metric} is a fraction. Write 0.9 for 90%.")
    return stop
