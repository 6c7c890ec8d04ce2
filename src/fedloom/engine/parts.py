"""Turns the names in a job into objects, and refuses unsound pairings. Reads no data."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from fedloom import plugins
from fedloom.aggregation.rules import FEWEST_SITES, RULES, Rule
from fedloom.aggregation.stages import Clip
from fedloom.algorithms.base import Algorithm
from fedloom.algorithms.catalog import ALGORITHMS
from fedloom.algorithms.personal import PERSONAL, Method
from fedloom.data.partitions import PARTITIONS, Partition
from fedloom.engine import defaults, fine_tuning, private_runs
from fedloom.engine.faults import FAULTS, Fault
from fedloom.errors import FedloomError, suggest
from fedloom.job.loading import LoadedJob, choose
from fedloom.job.schema import VERTICAL_ALGORITHMS, Job, Train
from fedloom.job.settings import JobError, Part, Settings
from fedloom.models.catalog import architecture_of
from fedloom.runtimes.passage import Passage
from fedloom.training.lesson import Loss, Step
from fedloom.training.losses import CLASS_LOSSES, Focal


@dataclass(frozen=True)
class Given:
    """Objects passed from Python. Each takes the place of the job's key for it."""

    train: Any = None
    test: Any = None
    model: Callable[..., nn.Module] | nn.Module | None = None
    algorithm: Algorithm | None = None
    loss: Loss | None = None
    step: Step | None = None


@dataclass(frozen=True)
class Parts:
    job: Job  # with each part's parameters filled in
    algorithm: Algorithm
    rule: Rule
    passage: Passage
    personal: Method | None
    fault: Fault | None
    partition: Partition | None
    model: Callable[..., nn.Module] | nn.Module | None  # the user's own
    loss: Loss | None
    step: Step | None
    code: dict[str, str]  # a digest of each piece of the user's code

    @property
    def model_part(self) -> Part:
        """What is known of the model before it is built."""
        return Part(name="python:") if self.model is not None else self.job.model or Part(name="auto")


def choose_parts(loaded: LoadedJob, given: Given) -> Parts:
    _refuse_vertical(loaded.job)
    job = loaded.job.filled(algorithm=defaults.algorithm(loaded.job) if given.algorithm is None else Part(name=""))
    runtime = job.runtime.filled(name="local")
    # A simulation leaves it unset: the job file that it writes may be deployed, and must not switch masking off.
    privacy = job.privacy.filled(secure_aggregation=runtime.has_sites or None)
    privacy = privacy.model_copy(update={"dp": privacy.dp and privacy.dp.filled(level="client")})
    job = job.model_copy(update={"runtime": runtime, "privacy": privacy})
    if given.loss is not None and job.train.loss in CLASS_LOSSES:
        job = job.model_copy(update={"train": job.train.model_copy(update={"loss": None, "gamma": None})})
    if job.train.loss == "focal":
        job = job.model_copy(update={"train": job.train.filled(gamma=Focal.gamma)})
    assert job.algorithm
    code: dict[str, str] = {}

    def own(key: str, passed: Any, reference: str | None) -> Any:
        if passed is not None:
            code[key] = plugins.code_digest(passed)
            return passed
        if reference is None:
            return None
        if not plugins.is_reference(reference):
            built_in = f" {suggest(reference, CLASS_LOSSES, 'built-in losses')}" * (key == "train.loss")
            raise JobError(f"{key} = {reference!r}: write FILE.py:FUNCTION.{built_in}")
        found = plugins.load(reference)
        code[key] = plugins.file_digest(reference)
        return found

    def plugged(part: Part | None) -> str | None:
        return part.name if part and plugins.is_reference(part.name) else None

    algorithm, algorithm_part = _algorithm(
        loaded, job.algorithm, own("algorithm", given.algorithm, plugged(job.algorithm))
    )
    model = own("model", given.model, plugged(job.model))
    if model is None and job.model is not None and job.model.name != "auto":
        loaded.configure("model", job.model, architecture_of(job.model.name))
    own("data.preprocess", None, job.data.preprocess)
    own("data.own_task", None, job.data.own_task)
    rule, rule_part = _chosen(loaded, "aggregation.rule", job.aggregation.rule, RULES)
    partition, partition_part = _chosen(loaded, "clients.partition", job.clients.partition, PARTITIONS)
    fault, fault_part = _chosen(loaded, "clients.faulty", job.clients.faulty, FAULTS)
    personal, personal_part = _chosen(loaded, "personal", job.personal, PERSONAL)
    clients = job.clients.model_copy(update={"partition": partition_part, "faulty": fault_part})
    filled = {
        "algorithm": algorithm_part,
        "clients": clients.filled(own_test_rows=True if personal and not runtime.has_sites else None),
        "aggregation": job.aggregation.model_copy(update={"rule": rule_part}),
        "personal": personal_part,
    }
    parts = Parts(
        job.model_copy(update=filled),
        algorithm,
        rule,
        Passage((Clip(job.aggregation.clip),) if job.aggregation.clip else (), job.aggregation.compress),
        personal,
        fault,
        partition,
        model,
        _class_loss(job.train) or own("train.loss", given.loss, job.train.loss),
        own("train.step", given.step, job.train.step),
        code,
    )
    _check_pairings(parts)
    # The bounds send nothing, so there is nothing for a rule or a stage to act on.
    bare: dict[str, Any] = {"rule": RULES["mean"](), "passage": Passage(), "personal": None, "fault": None}
    return parts if algorithm.federated else dataclasses.replace(parts, **bare)


def _chosen(loaded: LoadedJob, key: str, part: Part | None, catalog: Mapping[str, Any]) -> tuple[Any, Part | None]:
    """The part as an object, and as the job has it with its parameters filled in."""
    if part is None:
        return None, None
    own = loaded.configure(key, part, choose(f"{key}.name", part.name, catalog))
    return own, described(part.name, own)


def _class_loss(train: Train) -> Loss | None:
    if train.loss not in CLASS_LOSSES:
        return None
    return CLASS_LOSSES[train.loss]() if train.gamma is None else Focal(train.gamma)


def for_task(loaded: LoadedJob, parts: Parts, task: str | None) -> Parts:
    """Only the rows may have shown that the task is one of text, for which the algorithm has other defaults."""
    told = loaded.job.model_copy(update={"data": loaded.job.data.model_copy(update={"task": task})})
    assert parts.job.algorithm
    if fine_tuning.applies(loaded.job) == fine_tuning.applies(told) or parts.job.algorithm.name.startswith("python:"):
        return parts
    part = told.algorithm or defaults.algorithm(told)
    own = plugins.load(part.name) if plugins.is_reference(part.name) else None
    algorithm, part = _algorithm(dataclasses.replace(loaded, job=told), part, own)
    return dataclasses.replace(parts, job=parts.job.model_copy(update={"algorithm": part}), algorithm=algorithm)


def _refuse_vertical(job: Job) -> None:
    if job.parties is not None:
        raise JobError("this command is not for a job with [parties]. The report of fedloom run has its comparison.")
    if job.data.overlap or (job.algorithm and job.algorithm.name in VERTICAL_ALGORITHMS):
        key = "data.overlap" if job.data.overlap else f"algorithm.name = {job.algorithm and job.algorithm.name!r}"
        raise JobError(f"{key} is for parties that hold different columns. Give each a [parties.NAME] with its file.")


def described(name: str, settings: Settings) -> Part:
    return Part(name=name, **settings.model_dump(exclude_none=True))


def _algorithm(loaded: LoadedJob, part: Part, own: Any) -> tuple[Algorithm, Part]:
    if isinstance(own, Algorithm):
        return own, described(f"python:{type(own).__name__}", own)
    if own is None and part.name in RULES:
        raise JobError(f'{part.name} is a rule that works with any algorithm. Set aggregation.rule = "{part.name}".')
    kind = own or choose("algorithm.name", part.name, ALGORITHMS)
    if not (inspect.isclass(kind) and issubclass(kind, Algorithm)):
        raise FedloomError(f"The algorithm {part.name} should be a subclass of fedloom.Algorithm or fedloom.FedAvg.")
    suited = Part(name=part.name, **fine_tuning.algorithm_defaults(loaded.job, part, kind) | part.parameters)
    algorithm = loaded.configure("algorithm", suited, kind)
    passed = own is not None and not plugins.is_reference(part.name)
    return algorithm, described(f"python:{kind.__name__}" if passed else part.name, algorithm)


def _check_pairings(parts: Parts) -> None:
    job, algorithm = parts.job, parts.algorithm
    assert job.algorithm
    name, rule = job.algorithm.name, job.aggregation.rule.name
    if parts.loss and parts.step:
        raise JobError("give a loss or a step, not both: a step computes its own loss.")
    if algorithm.needs_sgd and job.train.optimizer not in (None, "sgd"):
        raise JobError(f'{name} corrects for steps of SGD, not {job.train.optimizer}. Set train.optimizer = "sgd".')
    if algorithm.needs_sgd and job.train.warmup is not None:
        raise JobError(f"{name} counts steps of one length, which train.warmup would vary. Remove it.")
    if algorithm.needs_mean and parts.rule.gathers:
        raise JobError(
            f'{name} relies on the mean, so aggregation.rule = "{rule}" would be wrong. Use fedavg or fedopt.'
        )
    if job.runtime.has_sites and not algorithm.federated:
        raise JobError(f'{name} is a bound that only a simulation can compute. Run it with runtime.name = "local".')
    if job.privacy.secure_aggregation and (algorithm.gathers or parts.rule.gathers):
        raise JobError(
            f"{name if algorithm.gathers else rule} needs single updates, which secure aggregation hides. "
            "Set privacy.secure_aggregation = false."
        )
    _check_stages(parts)
    private_runs.check_pairings(job, algorithm, parts.rule.gathers)
    check_cohort(parts, job.clients.per_round)
    check_enough_to_mask(job, "clients.per_round", job.clients.per_round)
    check_enough_to_mask(job, "deploy.quorum", job.deploy.quorum)


def _check_stages(parts: Parts) -> None:
    job, privacy, withholds = parts.job, parts.job.privacy, parts.personal and parts.personal.withholds
    assert job.algorithm
    if job.aggregation.compress and privacy.secure_aggregation:
        raise JobError(
            "a masked update looks random, so aggregation.compress cannot make it smaller. Remove it, or set "
            "privacy.secure_aggregation = false."
        )
    is_in_rounds = job.personal is not None and job.personal.name != "fine-tune"
    if not parts.algorithm.sends_updates and (job.aggregation.compress or is_in_rounds):
        key = "aggregation.compress" if job.aggregation.compress else 'any personal but "fine-tune"'
        raise JobError(f"{job.algorithm.name} trains and sends in a way of its own, so it cannot take {key}.")
    if withholds and defaults.stops_early(job):
        raise JobError("[stop] judges the shared model, which lacks the layers that personal keeps local. Remove one.")
    simulated = {"clients.faulty": parts.fault, "privacy.audit": privacy.audit, "privacy.canaries": privacy.canaries}
    for key in filter(simulated.get, simulated if job.runtime.has_sites else ()):
        instead = " A site can run fedloom audit on the finished model." * key.startswith("privacy")
        raise JobError(f'{key} is for a simulation. Remove it, or set runtime.name = "local".{instead}')


def check_cohort(parts: Parts, count: int | None) -> None:
    if count is not None and count < (fewest := parts.rule.fewest_clients()):
        raise JobError(
            f'aggregation.rule = "{parts.job.aggregation.rule.name}" needs {fewest} clients in a round to leave its '
            f'share out, but there are {count}. Raise clients.per_round, change the rule\'s share, or use "median".'
        )


def check_enough_to_mask(job: Job, what: str, count: int | None) -> None:
    if job.privacy.secure_aggregation and count is not None and count < FEWEST_SITES:
        raise JobError(
            f"{what} is {count}, but secure aggregation needs {FEWEST_SITES} sites: of two, each could subtract "
            "itself. Raise it, or set privacy.secure_aggregation = false, which shows the server each site's update."
        )
