"""A vertical job, checked and with its defaults filled in."""

import json
import re
from dataclasses import dataclass
from typing import Any

from fedloom.engine.identity import lasting_settings
from fedloom.engine.parts import described
from fedloom.errors import listed
from fedloom.job.loading import LoadedJob, choose, dotted
from fedloom.job.schema import VERTICAL_ALGORITHMS, Data, Deploy, Job
from fedloom.job.settings import JobError, Part
from fedloom.vertical.method import Align, Method
from fedloom.vertical.post import COORDINATOR
from fedloom.vertical.regression import VerticalLinear, VerticalLogistic
from fedloom.vertical.secureboost import SecureBoost
from fedloom.vertical.transfer import Transfer

_KINDS: tuple[type[Method], ...] = VerticalLogistic, VerticalLinear, SecureBoost, Transfer, Align
METHODS = dict(zip(VERTICAL_ALGORITHMS, _KINDS, strict=True))
READING_KEYS = ("encoding", "delimiter", "header_row", "sheet", "decimal", "day_first", "missing", "id")
PARTY_KEYS = (*READING_KEYS, "label", "input", "ignore", "categorical")
_FILE_KEYS = ("train", "test")
_KEYS = {
    "seed",
    "rounds",
    *(f"data.{key}" for key in (*READING_KEYS, "task", "classes", "test_fraction", "overlap", "split_seed")),
    *(f"runtime.{key}" for key in ("name", "broker", "broker_tls")),
    *(f"deploy.{key}" for key in Deploy.model_fields if key in ("wait", "silence")),
}
_PARTY_NAME = re.compile(r"\w[\w-]{0,59}")
_MOST_PARTIES = 32
_THIRD_PARTY = (
    "The coordinator holds the key, so it must be a third organisation: with any party's messages it could read the "
    'labels. Without one, use algorithm.name = "secureboost", which needs no coordinator.'
)


@dataclass(frozen=True)
class Plan:
    job: Job
    method: Method
    parties: list[str]  # the label holder first

    @property
    def rounds(self) -> int:
        return self.job.rounds or 1

    @property
    def values(self) -> dict[str, Any]:
        return self.job.model_dump(exclude_defaults=True, exclude_none=True) | {"seed": self.job.seed}

    @property
    def shared_values(self) -> dict[str, Any]:
        """What all parties get to see: no paths, and nothing of where it runs."""
        values = {key: own for key, own in self.values.items() if key not in ("runtime", "deploy")}
        tables = values["parties"].items()
        return values | {"parties": {name: {k: own[k] for k in own if k not in _FILE_KEYS} for name, own in tables}}

    def identity(self, contents: dict[str, str]) -> dict[str, Any]:
        settings = lasting_settings(self.shared_values) | {"the parties": self.parties}
        return json.loads(json.dumps({"settings": settings, "contents": contents}))

    def data_of(self, name: str) -> Data:
        """The party's own settings go before those for all."""
        own = (self.job.parties or {})[name].model_dump(include=set(PARTY_KEYS), exclude_none=True)
        task = (self.job.data.task or self.method.task) if "label" in own else None
        return self.job.data.model_copy(update=own | {"task": task})

    def missing_invite(self, name: str) -> str:
        remedy = _THIRD_PARTY if self.method.needs_coordinator else "The party that runs the server joins it too."
        return f"{name} is a party of the job, but has no invite, and the server holds no rows. Invite it. {remedy}"


def plan_of(loaded: LoadedJob) -> Plan:
    job = loaded.job
    part = job.algorithm or Part(name="secureboost")
    method = loaded.configure("algorithm", part, choose("algorithm.name", part.name, METHODS))
    _check_keys(job)
    parties = _parties(job, method)
    tasks = [method.task] if method.task else ["tabular-classification", "tabular-regression"]
    if job.data.task not in (None, *tasks):
        raise JobError(f"{part.name} cannot learn data.task = {job.data.task!r}. Remove it, or choose another.")
    if job.data.overlap and job.data.test_fraction is not None:
        raise JobError("data.overlap scores on all other shared ids. Remove it, or data.test_fraction.")
    if job.runtime.name in ("ray", "mpi"):
        raise JobError(f'[parties] do not run under {job.runtime.name}. Use runtime.name = "local", "grpc" or "mqtt".')
    filled = {"algorithm": described(part.name, method), "runtime": job.runtime.filled(name="local")}
    return Plan(job.model_copy(update=filled).filled(rounds=method.usual_rounds), method, parties)


def _check_keys(job: Job) -> None:
    """A key that would be ignored is refused."""
    values = job.model_dump(exclude_defaults=True, exclude={"algorithm", "parties", "compare"})
    unused = [key for key, _ in dotted(values) if key not in _KEYS]
    for name, party in (job.parties or {}).items():
        own = party.model_dump(exclude_defaults=True)
        unused += [f"parties.{name}.{key}" for key in own if key not in (*PARTY_KEYS, *_FILE_KEYS)]
    if unused:
        of_party = unused[0].startswith("data.") and unused[0][5:] in (*PARTY_KEYS, *_FILE_KEYS)
        remedy = "Move it to the party's own table." if of_party else "Remove it."
        raise JobError(f"{unused[0]} has no meaning in a job with [parties]. {remedy}")


def _parties(job: Job, method: Method) -> list[str]:
    tables, name = job.parties or {}, job.algorithm.name if job.algorithm else ""
    if not 2 <= len(tables) <= (most := 2 if method.teaches else _MOST_PARTIES):
        wanted = "2" if most == 2 else f"2 to {most}"
        raise JobError(f"{name} needs {wanted} parties, but the job has {len(tables)}. Give each a [parties.NAME].")
    for own in tables:
        if not _PARTY_NAME.fullmatch(own) or [other.casefold() for other in tables].count(own.casefold()) > 1:
            raise JobError(f"{own!r} cannot name a party. Give each its own name of letters, digits or dashes.")
    coordinator = str(getattr(method, "coordinator", None) or "").strip().casefold()
    for own in (own for own in tables if own.casefold() in (COORDINATOR, "server", coordinator)):
        reason = _THIRD_PARTY if method.needs_coordinator else "Give it another name."
        raise JobError(f"the party {own} cannot also be the coordinator. {reason}")
    holders = [own for own, party in tables.items() if party.label]
    if len(holders) != 1 and (holders or method.trains):
        raise JobError(f"exactly one party needs a `label`, but {listed(holders) or 'none'} has one.")
    leader = (holders or list(tables))[0]
    return [leader, *sorted(tables.keys() - {leader})]
