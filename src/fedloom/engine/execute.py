"""A whole run: from a job to a finished run folder."""

import dataclasses
import logging
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from fedloom.engine import defaults, fine_tuning, hardware, private_runs
from fedloom.engine.assembly import Plan, assemble
from fedloom.engine.dataset import Dataset, load_dataset
from fedloom.engine.identity import difference, identity
from fedloom.engine.parts import Given, Parts, check_enough_to_mask
from fedloom.engine.rounds import Observer, Outcome, Progress, Rounds
from fedloom.engine.server_needs import check_named
from fedloom.engine.summary import measures_of, summary_of, with_measures
from fedloom.errors import FedloomError, missing_extra
from fedloom.job.loading import LoadedJob
from fedloom.job.schema import Reading
from fedloom.models.transformer import Adapter
from fedloom.runs.export import export_model, lasting_reading, load, predictor
from fedloom.runs.folder import MEASURES, RunFolder, as_json
from fedloom.runs.tensorboard import TensorBoardLog, require_tensorboard
from fedloom.runtimes.calls import Runtime
from fedloom.runtimes.client_state import ClientStates
from fedloom.runtimes.local import local_runtime
from fedloom.storage import safe_name, write_atomically
from fedloom.tasks.predictor import Predictor
from fedloom.training.network import Network

log = logging.getLogger("fedloom")

OpenRuntime = Callable[[Plan], AbstractContextManager[Runtime]]


@dataclass(frozen=True)
class Finished:
    model: Predictor
    history: list[dict[str, Any]]
    summary: dict[str, Any]


class DatasetCache:
    """Keeps the last data set, for runs that follow each other on the same files."""

    def __init__(self) -> None:
        self._kept: dict[str, Dataset] = {}

    def get(self, parts: Parts, given: Given) -> Dataset:
        job, own = parts.job, parts.model is not None
        split_seed = job.seed if job.data.split_seed is None else None
        key = repr(
            (
                job.data,
                job.server.row_settings,
                job.clients.model_copy(update={"faulty": None}),
                job.privacy.dp and job.privacy.hides_clients,
                split_seed,
                defaults.stops_early(job),
                own,
                parts.algorithm.keeps_unlabeled,
                parts.algorithm.takes_unlabeled,
                job.model if fine_tuning.applies(job) or job.data.task is None else None,
                defaults.longest_image_side(job.model, own),
            )
        )
        if key not in self._kept:
            self._kept.clear()
            self._kept[key] = load_dataset(parts, given)
        return self._kept[key]


def simulate(
    loaded: LoadedJob,
    parts: Parts,
    given: Given,
    folder: RunFolder,
    observer: Observer,
    datasets: DatasetCache | None = None,
    open_runtime: OpenRuntime | None = None,
    on_plan: Callable[[Plan], object] = lambda plan: None,
) -> Finished:
    open_runtime = open_runtime or runtime_named(parts.job.runtime.name, folder.private)
    check_start(parts, folder)
    dataset = (datasets or DatasetCache()).get(parts, given)
    check_enough_to_mask(parts.job, "the number of clients", dataset.division.clients.count)
    if parts.job.privacy.secure_aggregation:
        log.warning(
            'A simulation holds all the rows, so it masks nothing. runtime.name = "grpc" rehearses the masking.'
        )
    parts = dataclasses.replace(parts, job=private_runs.with_budget_of(parts.job, folder))
    plan = assemble(loaded, parts, dataset, ClientStates(folder.client_states))
    on_plan(plan)
    with folder.locked():
        return conduct(plan, folder, observer, open_runtime)


def check_start(parts: Parts, folder: RunFolder) -> None:
    """Refuses what can be refused before any data is read."""
    folder.check()
    check_named(parts)
    if parts.job.tensorboard and folder.is_kept:
        require_tensorboard()


def conduct(plan: Plan, folder: RunFolder, observer: Observer, open_runtime: OpenRuntime) -> Finished:
    """Runs what is left of the plan in a folder that the caller has locked."""
    job = plan.job_values()
    if (progress := stored_progress(plan, folder)) is None:
        # An exported Hugging Face model has its LoRA merged in, so it does not fit the module that trains.
        own = None if isinstance(plan.work.module, Adapter) else plan.work.module
        is_trusted = job["model"].get("trust_remote_code", False)
        return Finished(
            load(folder.model, model=own, trust_code=is_trusted), folder.read_metrics(), folder.read_summary()
        )
    plan.work.states.restore(progress.versions or {})
    folder.begin(identity(plan), job, progress.metrics_bytes)
    began, observers = time.perf_counter(), [observer]
    with ExitStack() as stack:
        if plan.job.tensorboard and folder.is_kept:
            observers.append(stack.enter_context(closing(TensorBoardLog(folder.path / "tensorboard"))))
        runtime = stack.enter_context(open_runtime(plan))
        rounds = Rounds(plan, runtime, folder, progress, began)
        del progress  # it would keep the weights of the round that the run resumed from
        outcome = rounds.run(observers)
        del rounds
    return _finish(plan, job, outcome, folder, runtime.processes)


def predictor_of(plan: Plan) -> Predictor:
    reading = Reading(**lasting_reading(plan.job.data), preprocess=plan.job.data.preprocess)
    return predictor(plan.work.module, plan.work.task, reading, plan.job.data.id)


def runtime_named(name: str | None, scratch: Path) -> OpenRuntime:
    if name != "ray":
        return partial(_local, scratch)
    with missing_extra("ray", "The ray runtime"):
        from fedloom.runtimes.ray_pool import ray_runtime
    return lambda plan: ray_runtime(plan.work, plan.job.runtime, plan.cohort_size)


def _local(scratch: Path, plan: Plan) -> AbstractContextManager[Runtime]:
    return local_runtime(plan.work, hardware.local_devices(plan.job.runtime, plan.processes), plan.threads, scratch)


def stored_progress(plan: Plan, folder: RunFolder) -> Progress | None:
    """None if exactly this job has finished. Refuses a folder that holds another."""
    if not folder.has_progress():
        return Progress()
    job, current = plan.job_values(), identity(plan)
    if changed := difference(folder.read_identity(), current, job):
        raise FedloomError(f"Cannot resume {folder.path}: {changed}. Undo that, or choose another --out.")
    if folder.summary_of(job):
        return None
    progress: Progress = folder.read_checkpoint()
    if progress.round > job["rounds"]:
        raise FedloomError(
            f"{folder.path} has already run {progress.round} rounds, more than rounds = {job['rounds']}. "
            "Raise rounds, or choose another --out."
        )
    return progress


def _finish(plan: Plan, job: dict[str, Any], outcome: Outcome, folder: RunFolder, processes: int) -> Finished:
    work, division, history = plan.work, plan.dataset.division, folder.read_metrics()
    network = Network(work.module).allocate()
    assert plan.job.model
    for client, weights in outcome.personal_models.items():
        network.load(weights)
        place = folder.private / "personal" / safe_name(division.client_name(client))
        export_model(place, work.module, work.task, plan.job.model, plan.job.data)
    network.load(outcome.weights)
    summary, measures = summary_of(plan, outcome, history, processes), measures_of(plan, outcome)
    if not plan.guarantee:
        summary = with_measures(summary, measures)
    elif measures.keys() & {"own_rows", "leaks"}:
        write_atomically(folder.private / MEASURES, [as_json(measures, indent=1)])
    if folder.is_kept:
        from fedloom.report.page import Split, run_page  # matplotlib is slow to import

        export_model(folder.model, work.module, work.task, plan.job.model, plan.job.data)
        shows_split = len(division.strata) and not plan.guarantee
        split = Split.of(division.population, division.strata, division.strata_names) if shows_split else None
        folder.finish(run_page(job, summary, history, split), summary)
    return Finished(predictor_of(plan), history, summary)
