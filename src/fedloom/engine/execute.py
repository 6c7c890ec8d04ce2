"""A whole run: from a job to a finished run folder."""

import time
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import nn

from fedloom.engine.assembly import Plan, assemble
from fedloom.engine.dataset import load_dataset
from fedloom.engine.identity import difference, identity
from fedloom.engine.parts import Given, choose_parts
from fedloom.engine.rounds import Observer, Outcome, Progress, Rounds
from fedloom.errors import FedloomError
from fedloom.job.loading import LoadedJob
from fedloom.runs.export import export_model, tensors_digest
from fedloom.runs.folder import RunFolder
from fedloom.runtimes.local import local_runtime
from fedloom.runtimes.process import repeatable
from fedloom.tasks.task import Task
from fedloom.training.network import Network
from fedloom.version import __version__


@dataclass(frozen=True)
class Finished:
    network: nn.Module
    task: Task
    history: list[dict[str, Any]]
    summary: dict[str, Any]


def execute(loaded: LoadedJob, given: Given, folder: RunFolder, observer: Observer) -> Finished:
    began = time.perf_counter()
    with repeatable():
        parts = choose_parts(loaded, given)
        folder.check()
        plan = assemble(loaded, parts, load_dataset(parts, given), folder.client_states)
        with folder.locked():
            progress = _resume(plan, folder)
            with local_runtime(plan.work, plan.processes, plan.threads, folder.private) as runtime:
                outcome = Rounds(plan, runtime, folder, progress, began).run(observer)
            return _finish(plan, outcome, folder)


def _resume(plan: Plan, folder: RunFolder) -> Progress:
    job, current = plan.job.model_dump(exclude_none=True), identity(plan)
    progress = Progress()
    if folder.has_progress():
        if changed := difference(folder.read_identity(), current, job):
            raise FedloomError(f"Cannot resume {folder.path}: {changed}. Undo that, or choose another --out.")
        progress = folder.read_checkpoint()
        if progress.round > job["rounds"]:
            raise FedloomError(
                f"{folder.path} has already run {progress.round} rounds, more than rounds = {job['rounds']}. "
                "Raise rounds, or choose another --out."
            )
    plan.work.states.restore(progress.versions or {})
    folder.begin(current, job, progress.metrics_bytes)
    return progress


def _finish(plan: Plan, outcome: Outcome, folder: RunFolder) -> Finished:
    work, progress, kept = plan.work, outcome.progress, outcome.kept
    Network(work.module).load((kept or progress.state).weights)
    history = folder.read_metrics()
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
        "details": outcome.test.details if outcome.test else {},
        "fedloom": __version__,
    }
    if folder.is_kept:
        from fedloom.report.page import Split, run_page  # matplotlib is slow to import

        job, dataset = plan.job.model_dump(exclude_none=True), plan.dataset
        export_model(folder.model, work.module, work.task, job["model"])
        owners = np.repeat(np.arange(len(dataset.population)), dataset.population.sizes)
        split = Split(owners, dataset.strata[dataset.population.order], getattr(work.task.target, "names", None))
        folder.finish(run_page(job, summary, history, split), summary)
    return Finished(work.module.eval(), work.task, history, summary)
