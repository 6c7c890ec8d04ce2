"""A whole run: from a job to a finished run folder."""

import time
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

from fedloom.engine import defaults
from fedloom.engine.assembly import Plan, assemble
from fedloom.engine.dataset import Dataset, load_dataset
from fedloom.engine.identity import difference, identity
from fedloom.engine.parts import Given, Parts, choose_parts
from fedloom.engine.rounds import Observer, Outcome, Progress, Rounds
from fedloom.errors import FedloomError
from fedloom.job.loading import LoadedJob
from fedloom.job.schema import Reading
from fedloom.runs.export import export_model, lasting_reading, load, tensors_digest
from fedloom.runs.folder import RunFolder
from fedloom.runs.tensorboard import TensorBoardLog
from fedloom.runtimes.local import local_runtime
from fedloom.runtimes.process import repeatable
from fedloom.tasks.predictor import Predictor
from fedloom.training.network import Network
from fedloom.version import __version__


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
                job.server,
                job.clients,
                split_seed,
                defaults.stops_early(job),
                own,
                defaults.longest_image_side(job.model, own),
            )
        )
        if key not in self._kept:
            self._kept.clear()
            self._kept[key] = load_dataset(parts, given)
        return self._kept[key]


def execute(
    loaded: LoadedJob, given: Given, folder: RunFolder, observer: Observer, datasets: DatasetCache | None = None
) -> Finished:
    with repeatable(), ExitStack() as stack:
        parts = choose_parts(loaded, given)
        folder.check()
        observers = [observer]
        if parts.job.tensorboard and folder.is_kept:
            observers.append(stack.enter_context(closing(TensorBoardLog(folder.path / "tensorboard"))))
        plan = assemble(loaded, parts, (datasets or DatasetCache()).get(parts, given), folder.client_states)
        stack.enter_context(folder.locked())
        job, current = plan.job.model_dump(exclude_none=True, exclude={"compare"}), identity(plan)
        progress = _stored_progress(folder, job, current)
        if summary := folder.summary_of(job):
            return Finished(load(folder.model, model=plan.work.module), folder.read_metrics(), summary)
        plan.work.states.restore(progress.versions or {})
        folder.begin(current, job, progress.metrics_bytes)
        began = time.perf_counter()
        with local_runtime(plan.work, plan.processes, plan.threads, folder.private) as runtime:
            outcome = Rounds(plan, runtime, folder, progress, began).run(observers)
        return _finish(plan, job, outcome, folder)


def _stored_progress(folder: RunFolder, job: dict[str, Any], current: dict[str, Any]) -> Progress:
    if not folder.has_progress():
        return Progress()
    if changed := difference(folder.read_identity(), current, job):
        raise FedloomError(f"Cannot resume {folder.path}: {changed}. Undo that, or choose another --out.")
    progress: Progress = folder.read_checkpoint()
    if progress.round > job["rounds"]:
        raise FedloomError(
            f"{folder.path} has already run {progress.round} rounds, more than rounds = {job['rounds']}. "
            "Raise rounds, or choose another --out."
        )
    return progress


def _finish(plan: Plan, job: dict[str, Any], outcome: Outcome, folder: RunFolder) -> Finished:
    work, division, progress, kept = plan.work, plan.dataset.division, outcome.progress, outcome.kept
    Network(work.module).load((kept or progress.state).weights)
    history, details = folder.read_metrics(), dict(outcome.test.details if outcome.test else {})
    if outcome.test:
        details["clients"] = [
            {
                "client": client,
                "name": division.client_names[client] if division.client_names else str(client),
                "rows": len(division.population.rows(client)),
                "own_rows": division.test_owners is not None,
                "test_rows": rows,
                "scores": scores,
            }
            for client, (rows, scores) in sorted(outcome.client_scores.items())
        ]
    summary = {
        "rounds": progress.round,
        "seconds": round(progress.seconds, 3),
        "model_sha256": tensors_digest(work.module.state_dict()),
        "test": outcome.test.metrics if outcome.test else {},
        **({"best_round": kept.round, "validation": kept.validation} if kept else {}),
        "stopped": outcome.stopped,
        **{key: sum(line[key] for line in history) for key in ("bytes_up", "bytes_down", "left_out")},
        "rows": {name: len(examples) for name, examples in work.examples.items()},
        "parameters": len(progress.state.weights.parameters),
        "runtime": {
            "device": str(work.execution.device),
            "precision": "bf16" if work.execution.bf16 else "fp32",
            "processes": plan.processes,
            "threads": plan.threads,
            "clients_in_a_step": work.group_size,
        },
        "warnings": list(progress.warnings),
        "details": details,
        "fedloom": __version__,
    }
    data = plan.job.data
    if folder.is_kept:
        from fedloom.report.page import Split, run_page  # matplotlib is slow to import

        assert plan.job.model
        export_model(folder.model, work.module, work.task, plan.job.model, data)
        split = Split.of(division.population, division.strata, division.class_names)
        folder.finish(run_page(job, summary, history, split), summary)
    return Finished(Predictor(work.module, work.task, Reading(**lasting_reading(data)), data.id), history, summary)
