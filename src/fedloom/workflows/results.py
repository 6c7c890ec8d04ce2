"""The results of a comparison, as numbers and tables."""

import itertools
import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from fedloom.job.loading import dotted
from fedloom.tasks.targets import LOWER_IS_BETTER
from fedloom.workflows.entries import Settings, described, shown

NOT_PRIVATE = (
    "A comparison is not private, and is not for sharing: its runs' budgets add up, and its bounds, its counts of rows "
    "and its scores by client have no noise."
)
_BOUNDS = {"local": "alone", "centralized": "pooled", "server-only": "server alone"}


def _figures(summary: dict[str, Any]) -> dict[str, float]:
    """The test scores, and whatever else the run has measured."""
    own, leaks = summary.get("own_rows", {}), summary.get("leaks", {})
    more = {"own_rows": own.get("mean"), "worst_tenth": own.get("worst_tenth"), "epsilon": summary.get("epsilon")}
    more |= {name: leaks.get(name) for name in ("membership_auc", "exposure")}
    return summary["test"] | {name: value for name, value in more.items() if value is not None}


@dataclass(frozen=True)
class Trial:
    seed: int
    choice: Settings
    folder: Path
    job: dict[str, Any]
    history: list[dict[str, Any]]
    summary: dict[str, Any] | None
    failure: str | None


@dataclass(frozen=True)
class Spread:
    mean: float
    std: float | None  # over seeds; None with one

    @classmethod
    def of(cls, values: Iterable[float | None]) -> Spread | None:
        found = [value for value in values if value is not None and math.isfinite(value)]
        return cls(statistics.fmean(found), statistics.stdev(found) if len(found) > 1 else None) if found else None

    def __str__(self) -> str:
        digits = 4 if abs(self.mean) < 100 else 1
        return f"{self.mean:.{digits}f}" + ("" if self.std is None else f" ± {self.std:.{digits}f}")


@dataclass(frozen=True)
class Row:
    """One entry at one point of the sweep. Seeds that diverged are named, and left out of the means."""

    name: str
    point: Settings
    trials: list[Trial]
    grid: list[Trial]

    @property
    def summaries(self) -> list[dict[str, Any]]:
        return [trial.summary for trial in self.trials if trial.summary]

    @property
    def diverged(self) -> list[int]:
        return [trial.seed for trial in self.trials if trial.failure]

    @property
    def role(self) -> str:
        return _BOUNDS.get(self.trials[0].job["algorithm"]["name"], "federated")

    @property
    def server_labels(self) -> int | None:
        """How many the method used. None where the server has none."""
        return next((own["server_labels"] for own in self.summaries if "server" in own["rows"]), None)

    def score(self, metric: str) -> Spread | None:
        return Spread.of(_figures(summary).get(metric) for summary in self.summaries)

    def client_score(self, client: int, metric: str) -> Spread | None:
        own: list[Any] = [
            next((c for c in s["details"].get("clients", []) if c["client"] == client), {}) for s in self.summaries
        ]
        return Spread.of(entry.get("scores", {}).get(metric) for entry in own)

    def mean_of(self, *keys: str) -> float | None:
        found = Spread.of(sum(summary[key] for key in keys) for summary in self.summaries)
        return found.mean if found else None


@dataclass(frozen=True)
class Comparison:
    rows: list[Row]

    @property
    def metric(self) -> str:
        return self.rows[0].trials[0].job["stop"]["metric"]

    @property
    def caveat(self) -> str | None:
        return NOT_PRIVATE if any("dp" in row.trials[0].job.get("privacy", {}) for row in self.rows) else None

    @cached_property
    def metrics(self) -> list[str]:
        return list(dict.fromkeys(name for row in self.rows for summary in row.summaries for name in _figures(summary)))

    @cached_property
    def points(self) -> list[list[Row]]:
        return [list(rows) for _, rows in itertools.groupby(self.rows, lambda row: described(row.point))]

    @property
    def _has_server_labels(self) -> bool:
        return any(row.server_labels is not None for row in self.rows)

    def differences(self, row: Row) -> Settings:
        """The row's settings that are not those of every entry beside it."""
        peers = [dict(dotted(peer.trials[0].job)) for peer in self.rows if peer.point == row.point]
        own = dict(dotted(row.trials[0].job))
        keys = [key for key in own if key in row.trials[0].choice or any(peer.get(key) != own[key] for peer in peers)]
        if own["algorithm.name"].rpartition(":")[2] == row.name:
            keys = [key for key in keys if key != "algorithm.name"]
        return {k: Path(own[k]).name if isinstance(own[k], str) else own[k] for k in keys if k not in row.point}

    def records(self) -> list[dict[str, Any]]:
        """The lines of results.csv."""
        records = []
        for row in self.rows:
            record: dict[str, Any] = {
                "entry": row.name,
                **{key: shown(v) if isinstance(v, list | dict) else v for key, v in row.point.items()},
            }
            for metric in self.metrics:
                spread = row.score(metric)
                record |= {metric: spread and spread.mean, f"{metric}_std": spread and spread.std}
            records.append(
                record
                | ({"server_labels": row.server_labels} if self._has_server_labels else {})
                | {"seeds": len(row.summaries), "diverged_seeds": " ".join(map(str, row.diverged))}
                | {key: row.mean_of(key) for key in ("rounds", "seconds", "bytes_up", "bytes_down")}
                | {"settings": described(self.differences(row))}
            )
        return records

    def table(self, metrics: list[str] | None = None) -> tuple[list[str], list[list[str]]]:
        metrics = self.metrics if metrics is None else metrics
        any_diverged = any(row.diverged for row in self.rows)
        header = [
            "entry",
            *self.rows[0].point,
            *metrics,
            *["server labels"] * self._has_server_labels,
            "seconds",
            "MB",
            *["diverged seeds"] * any_diverged,
            "settings",
        ]
        lines = []
        for row in self.rows:
            seconds, sent = row.mean_of("seconds"), row.mean_of("bytes_up", "bytes_down")
            lines.append(
                [row.name, *map(shown, row.point.values())]
                + [str(row.score(metric) or "-") for metric in metrics]
                + [{None: "-", 0: "no"}.get(row.server_labels) or f"{row.server_labels:,}"] * self._has_server_labels
                + (["-", "-"] if seconds is None or sent is None else [f"{seconds:.1f}", f"{sent / 1e6:,.1f}"])
                + [" ".join(map(str, row.diverged))] * any_diverged
                + [described(self.differences(row))]
            )
        return header, lines

    def client_table(self, rows: list[Row]) -> dict[str, Any] | None:
        """For each client: alone, federated and pooled."""
        ordered = sorted(rows, key=lambda row: ["alone", "server alone", "federated", "pooled"].index(row.role))
        listed = {
            c["client"]: c
            for row in reversed(ordered)
            for s in row.summaries[:1]
            for c in s["details"].get("clients", [])
        }
        if not listed:
            return None
        sign = -1 if self.metric in LOWER_IS_BETTER else 1
        # The gain is the first federated entry's: picking each client's best would flatter.
        roles = [row.role for row in ordered]
        lines = []
        for client, entry in sorted(listed.items()):
            scores = [row.client_score(client, self.metric) for row in ordered]
            alone, federated = (scores[roles.index(role)] if role in roles else None for role in ("alone", "federated"))
            gain = sign * (federated.mean - alone.mean) if alone and federated else None
            lines.append(entry | {"scores": scores, "gain": gain})
        gains = np.array([line["gain"] for line in lines if line["gain"] is not None]).round(9)
        verdict = len(gains) and (
            f"{ordered[roles.index('federated')].name} beats training alone for "
            f"{(gains > 0).sum()} of {len(gains)} clients, ties for {(gains == 0).sum()} and loses for "
            f"{(gains < 0).sum()}, by test {self.metric}."
        )
        return {
            "columns": [row.name if row.role == "federated" else row.role for row in ordered],
            "lines": lines,
            "verdict": verdict,
            "own_rows": any(line["own_rows"] for line in lines),
        }
