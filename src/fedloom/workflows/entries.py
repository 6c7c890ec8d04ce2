"""What a comparison is to run: its entries, their grids, and the points of its sweep."""

import itertools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fedloom import plugins
from fedloom.algorithms.catalog import ALGORITHMS
from fedloom.errors import FedloomError
from fedloom.job.loading import dotted, parse_value
from fedloom.job.schema import Job, Server
from fedloom.job.settings import JobError

Settings = dict[str, Any]
_SPLIT_KEYS = ("seed", "data.", "clients.count", "clients.partition", "clients.own_test_rows", "stop.metric")
_SERVER_ROW_KEYS = {f"server.{key}" for key in Server().row_settings}


@dataclass(frozen=True)
class Entry:
    name: str
    settings: Settings
    grid: list[Settings]  # one empty choice if it has no grid


def entries_of(job: Job, names: Sequence[str] | None) -> list[Entry]:
    """Each name is a table under [compare], or an algorithm. By default: the job's own, between the two bounds."""
    assert job.algorithm
    if names is None:
        alone = "server-only" if job.clients.kept_labels == 0 else "local"
        names = list(dict.fromkeys([alone, *(job.compare or [job.algorithm.name]), "centralized"]))
    if isinstance(names, str) or not all(isinstance(name, str) for name in names):
        raise FedloomError('algorithms should be a list of names, such as ["fedavg", "own.py:Own"].')
    if not names or len(set(names)) < len(names):
        raise FedloomError("--algorithms should name each entry once, with commas between.")
    shown = [name.rpartition(":")[2] if plugins.is_reference(name) else name for name in names]
    shown = shown if len(set(shown)) == len(shown) else list(names)
    return [_entry(job, name, label) for name, label in zip(names, shown, strict=True)]


def parse_sweep(text: str) -> tuple[str, list[Any]]:
    key, _, values = (piece.strip() for piece in text.partition("="))
    if not (key and values):
        raise FedloomError(f"--sweep {text}: write KEY=V1,V2, such as clients.partition.alpha=0.1,1.")
    parsed = parse_value(f"[{values}]")
    return key, parsed if isinstance(parsed, list) else [parse_value(value.strip()) for value in values.split(",")]


def combinations(choices: Mapping[str, Sequence[Any]]) -> list[Settings]:
    for key, values in choices.items():
        if not isinstance(values, list | tuple) or not values:
            raise JobError(f"{key} should have a list of values to try.")
    return [dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())]


def full_key(job: Job, key: str) -> str:
    """Lets `alpha` stand for `clients.partition.alpha`, where the job has one such key."""
    known = [name for name, _ in dotted(job.model_dump(exclude={"compare"})) if name.endswith(f".{key}")]
    return known[0] if len(known) == 1 and key.split(".")[0] not in Job.model_fields else key


def described(settings: Settings, separator: str = ", ") -> str:
    return separator.join(f"{key}={shown(value)}" for key, value in settings.items())


def shown(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _entry(job: Job, name: str, label: str) -> Entry:
    table = dict(job.compare.get(name, {}))
    grid = table.pop("grid", {})
    if not isinstance(grid, dict):
        raise JobError(f'compare.{name}.grid should be a table, such as {{ "train.lr" = [0.01, 0.1] }}.')
    algorithm = table.pop("algorithm", {})
    # A table that names no algorithm varies the job's own.
    is_variant = name in job.compare and name not in ALGORITHMS and not plugins.is_reference(name)
    usual = job.algorithm.name if is_variant and job.algorithm else name
    algorithm = {"name": algorithm} if isinstance(algorithm, str) else {"name": usual} | algorithm
    if job.algorithm and algorithm["name"] == job.algorithm.name:  # only then do the job's own parameters belong to it
        algorithm = job.algorithm.model_dump() | algorithm
    settings: Settings = {"algorithm": algorithm} | dict(dotted(table))
    if name == "centralized" and job.clients.kept_labels == 0:  # else it would have nothing to train on
        settings.setdefault("clients.labels_per_class", "all")
    if job.privacy.dp and not getattr(ALGORITHMS.get(algorithm["name"]), "federated", True):
        settings.setdefault("privacy.dp", None)  # a bound sends nothing
    for key in (*settings, *dict(dotted(grid))):
        if key.startswith(_SPLIT_KEYS) or key in _SERVER_ROW_KEYS:
            raise JobError(f"compare.{name} sets {key}, but all entries share one split. Use --sweep or --set for it.")
    return Entry(label, settings, combinations(dict(dotted(grid))))
