"""`fedloom run` with grpc or mqtt: the job's clients as sites, in processes on this machine.

They are invited, enrol, and answer as real sites do. Only the reading and splitting of the rows is the simulation's.
"""

import dataclasses
import math
import threading
from collections.abc import Callable
from concurrent.futures import Future, as_completed
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fedloom import plugins
from fedloom.data.table import Array, Table
from fedloom.deploy.invite import Invite
from fedloom.deploy.loopback import (
    HOST,
    SILENCE,
    WAIT_SECONDS,
    check_broker,
    enrolled,
    invite_texts,
    rehearsal_keys,
    silently,
    start_sites,
)
from fedloom.deploy.protocol import Final, Message, fewest_to_score
from fedloom.deploy.server.premises import Premises
from fedloom.deploy.server.serving import Serving
from fedloom.deploy.site.allowance import Allowance
from fedloom.deploy.site.ledger import Ledger
from fedloom.deploy.site.participant import Participant
from fedloom.deploy.site.responder import Responder
from fedloom.deploy.site.results import export_personal_model
from fedloom.deploy.site.rows import Rows
from fedloom.deploy.site.work import Work
from fedloom.deploy.terms import at_site
from fedloom.engine.dataset import classes_of, layout_of, with_layout
from fedloom.engine.execute import Finished, check_start
from fedloom.engine.parts import Given, Parts, for_task
from fedloom.engine.rounds import Narrator
from fedloom.engine.splitting import Division, divide
from fedloom.job.loading import CODE_KEYS, LoadedJob, lookup
from fedloom.job.schema import Job
from fedloom.models import hub
from fedloom.runs.folder import RunFolder
from fedloom.tasks.layout import Layout

_OWN_PROCESSES = 12  # beyond so many, and beyond the cores, sites share processes
_MOST_SCORING_SITES = 50


@dataclass(frozen=True)
class _Stage:
    """What the sites' processes start from."""

    tables: list[dict[str, Table]]  # for each site
    layout: Layout
    given: Given
    code: list[Path]
    settings: dict[str, Any]  # a site's own
    folder: Path

    def start(self, index: int) -> Callable[[dict[int, str]], None]:
        return self._play_all

    def _play_all(self, invites: dict[int, str]) -> None:
        outcomes: list[Future[None]] = [Future() for _ in invites]
        for outcome, (client, text) in zip(outcomes, invites.items(), strict=True):
            threading.Thread(target=_settle, args=(outcome, partial(self._play, client, text)), daemon=True).start()
        for outcome in as_completed(outcomes):
            outcome.result()

    def _play(self, client: int, text: str) -> None:
        invite = Invite.parse(text)
        connection, sent = enrolled(invite, folder := self.folder / invite.site)
        terms = invite.terms
        localise = partial(at_site, code=terms.code, files=self.code, own=self.settings, given=self.given)
        work = Work(terms, Rows(self.tables[client], self.layout), localise, self.given, folder / "state")
        work.allowance = Allowance(folder / "budget", "rehearsal", np.zeros(0, np.int64), math.inf)
        responder = Responder(invite.site, work, Ledger(folder, terms.digest))

        def on_briefing(briefing: Message) -> None:
            if isinstance(briefing, Final):
                export_personal_model(work, briefing.weights, folder)

        Participant(work, responder, connection, sent, silently).run(WAIT_SECONDS, silently, on_briefing)


def rehearse(loaded: LoadedJob, parts: Parts, given: Given, folder: RunFolder, narrator: Narrator) -> Finished:
    runtime = parts.job.runtime
    check_broker(runtime)
    check_start(parts, folder)
    digests: dict[str, str] = {}
    division, tables = divide(parts, given, lambda key, source: digests.update({key: source.digest()}))
    parts = for_task(loaded, parts, division.data.task)
    layout = layout_of(parts, division.data, tables["train"])
    job = parts.job.model_copy(update={"data": with_layout(division.data, layout), "clients": division.clients})
    job = job.model_copy(update={"deploy": job.deploy.filled(silence=SILENCE)})
    shares, own = _dealt(job, division, tables)
    classes = classes_of(parts, division, layout, tables)
    premises = Premises(
        loaded, dataclasses.replace(parts, job=job), own, digests, layout, division, classes.names if classes else None
    )
    names = [f"site-{client}" for client in range(len(shares))]
    code = [
        Path(name.rpartition(":")[0])
        for key in CODE_KEYS
        if plugins.is_reference(name := lookup(job.model_dump(), key) or "")
    ]
    objects = dataclasses.replace(given, train=None, test=None)
    settings = {"runtime.workers": 1, "runtime.device": runtime.device}
    if job.model and hub.is_pretrained(job.model.name):
        settings |= {
            "model.name": job.model.name,
            "model.trust_remote_code": job.model.parameters.get("trust_remote_code", False),
        }
    stage = _Stage(shares, layout, objects, code, settings, folder.private.absolute() / "sites")
    with folder.locked():
        keys, route = rehearsal_keys(runtime, folder)
        serving = Serving(premises, keys, folder, narrator, len(names), lambda paused: workers.check(all_needed=paused))
        if serving.has_nothing_left:
            return serving.run()
        count = _process_count(runtime.workers, len(names))
        workers = start_sites(stage.start, count, route, folder)
        with closing(workers), serving.open(route, [HOST]) as port:
            texts = list(enumerate(invite_texts(keys, names, route, port, premises.terms)))
            workers.hand_out([dict(texts[index::count]) for index in range(count)])
            return serving.run()


def _dealt(job: Job, division: Division, tables: dict[str, Table]) -> tuple[list[dict[str, Table]], dict[str, Table]]:
    """Each site's tables, and the server's. Sites get the held-out rows unless they would have too few to score."""
    count = len(division.population)
    shares = [{"train": tables["train"].take(division.population.rows(client))} for client in range(count)]
    own = {name: table for name, table in tables.items() if name not in ("train", "unlabeled")}
    sites, rows = fewest_to_score(bool(job.privacy.secure_aggregation))
    for split in [split for split in ("test", "validation") if getattr(job.data, f"{split}_fraction")]:
        known: Array | None = division.test_owners if split == "test" else None
        owners = np.arange(len(own[split])) % count if known is None else known
        if (
            sites <= count <= _MOST_SCORING_SITES
            and not job.privacy.dp
            and owners.min() >= 0
            and np.bincount(owners, minlength=count).min() >= rows
        ):
            table = own.pop(split)
            for client, share in enumerate(shares):
                share[split] = table.take(np.flatnonzero(owners == client))
    return shares, own


def _process_count(workers: int | None, sites: int) -> int:
    from loky import cpu_count

    return min(sites, workers or max(_OWN_PROCESSES, cpu_count()))


def _settle(outcome: Future[None], task: Callable[[], None]) -> None:
    try:
        task()
        outcome.set_result(None)
    except Exception as error:
        outcome.set_exception(error)
