"""summary.json of a finished run."""

import math
import statistics
from collections import Counter
from typing import Any

from fedloom.engine import leaks
from fedloom.engine.assembly import Plan
from fedloom.engine.own_rows import over_clients
from fedloom.engine.rounds import Outcome
from fedloom.runs.export import tensors_digest
from fedloom.version import __version__

_CLIENTS_ROWS = ("train", "labeled", "unlabeled")


def summary_of(plan: Plan, outcome: Outcome, history: list[dict[str, Any]], processes: int) -> dict[str, Any]:
    """The plan's module holds the final weights."""
    job, work, progress, kept = plan.job, plan.work, outcome.progress, outcome.kept
    secret = _CLIENTS_ROWS if job.privacy.hides_clients else _CLIENTS_ROWS[1:] if plan.guarantee else ()
    cut = {name: own.cut_short for name, own in work.examples.items() if not (plan.guarantee and name in _CLIENTS_ROWS)}
    optional = {
        "pseudo_labels": _last_pseudo_labels(history),
        "cut_short": {name: count for name, count in cut.items() if count},
        "sites": _attendance(plan, progress.attendance)
        if job.runtime.has_sites and not job.privacy.hides_clients
        else {},
    }
    return {
        "rounds": progress.round,
        "seconds": round(progress.seconds, 3),
        "model_sha256": tensors_digest(work.module.state_dict()),
        "test": outcome.test.metrics if outcome.test else {},
        **({"epsilon": outcome.epsilon, "noise": plan.guarantee.mechanism._asdict()} if plan.guarantee else {}),
        **({"best_round": kept.round, "validation": kept.validation} if kept else {}),
        "stopped": outcome.stopped,
        **{key: sum(line[key] for line in history) for key in ("bytes_up", "bytes_down")},
        **({} if job.privacy.hides_clients else {"left_out": sum(line["left_out"] for line in history)}),
        "rows": {name: count for name, count in plan.dataset.rows.items() if name not in secret},
        "server_labels": plan.dataset.rows["server"] if progress.used_server_labels or job.server.rebalance else 0,
        **{
            key: own
            for key, own in optional.items()
            if own or (key == "pseudo_labels" and work.algorithm.takes_unlabeled)
        },
        "parameters": len(progress.state.weights.parameters),
        "runtime": {
            "name": job.runtime.name,
            "device": str(work.execution.device),
            "precision": "bf16" if work.execution.bf16 else "fp32",
            "processes": processes,
            "threads": plan.threads,
            "clients_in_a_step": work.group_size,
        },
        "secure_aggregation": bool(job.runtime.has_sites and job.privacy.secure_aggregation),
        "warnings": list(progress.warnings),
        "details": dict(outcome.test.details if outcome.test else {}),
        "fedloom": __version__,
    }


def measures_of(plan: Plan, outcome: Outcome) -> dict[str, Any]:
    """The part that a simulation takes from the clients' own rows, without noise."""
    work, division, metric = plan.work, plan.dataset.division, str(plan.job.stop.metric)
    scores, measures = outcome.client_scores | outcome.personal_scores, dict[str, Any]()
    if outcome.test:
        clients = [
            {
                "client": client,
                "name": division.client_name(client),
                "rows": len(division.population.rows(client)),
                "own_rows": division.test_owners is not None,
                "test_rows": rows,
                "scores": own,
            }
            | ({"shared_scores": outcome.client_scores[client][1]} if client in outcome.personal_scores else {})
            for client, (rows, own) in sorted(scores.items())
        ]
        measures["details"] = {"clients": clients}
    if division.test_owners is not None and (own_rows := over_clients(scores, metric)):
        shared = {"shared": over_clients(outcome.client_scores, metric)} if outcome.personal_scores else {}
        measures["own_rows"] = {"metric": metric, **own_rows, **shared}
    found = plan.planted.exposure(work.module) if plan.planted else {}
    if plan.job.privacy.audit:
        found |= leaks.membership(work.module, work.task, plan.dataset.examples["train"], work.examples["test"])
    return measures | ({"leaks": found} if found else {})


def with_measures(summary: dict[str, Any], measures: dict[str, Any]) -> dict[str, Any]:
    return summary | measures | {"details": summary["details"] | measures.get("details", {})}


def _attendance(plan: Plan, counts: Counter[int] | None) -> dict[str, int]:
    return {name: (counts or Counter())[client] for client, name in enumerate(plan.dataset.division.client_names or [])}


def _last_pseudo_labels(history: list[dict[str, Any]]) -> dict[str, float]:
    """The means over the last tenth of the rounds."""
    lines = [line.get("pseudo_labels", {}) for line in history[-math.ceil(len(history) / 10) :]]
    values = {name: [line[name] for line in lines if name in line] for name in ("share", "right")}
    return {name: statistics.fmean(own) for name, own in values.items() if own}
