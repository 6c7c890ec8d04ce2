"""A whole run with sites: opening the door, preparing, the rounds, and handing out the model."""

import dataclasses
import logging
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import numpy as np

from fedloom import codec
from fedloom.aggregation.lanes import MOST_SITES
from fedloom.aggregation.rules import FEWEST_SITES
from fedloom.data.partitions import Population
from fedloom.deploy.protocol import Columns, Final, Labels, Offer, Setup
from fedloom.deploy.route import Route
from fedloom.deploy.server.door import Door
from fedloom.deploy.server.hub import Alarm, Hub, MissingSites
from fedloom.deploy.server.keys import KeyFolder
from fedloom.deploy.server.premises import Premises, own_tables
from fedloom.deploy.server.preparation import Agreement, prepare
from fedloom.deploy.server.reception import Reception
from fedloom.deploy.server.runtime import SiteRuntime
from fedloom.deploy.terms import Terms, shared_part, unsent_digest
from fedloom.engine import defaults, private_runs
from fedloom.engine.assembly import Plan, assemble
from fedloom.engine.dataset import Dataset, encode_tables, with_layout
from fedloom.engine.execute import Finished, conduct, stored_progress
from fedloom.engine.identity import difference, lasting_settings
from fedloom.engine.parts import check_enough_to_mask
from fedloom.engine.rounds import Narrator, Progress
from fedloom.engine.splitting import Division
from fedloom.errors import DivergedError, FedloomError
from fedloom.job.schema import Deploy, Job
from fedloom.job.settings import JobError
from fedloom.runs.folder import RunFolder
from fedloom.runtimes.client_state import StatesElsewhere
from fedloom.storage import write_atomically
from fedloom.tasks.learning import restore_task
from fedloom.training.network import Network

log = logging.getLogger("fedloom")

_LAST_CALL_SECONDS = 10.0
_SHARED_SUMMARY = ("rounds", "seconds", "model_sha256", "test", "stopped", "parameters", "epsilon")


def deploy_settings(job: Job, sites: int) -> Deploy:
    """Refuses a job that so many sites cannot run."""
    check_enough_to_mask(job, "the number of sites", sites)
    cohort = min(job.clients.per_round or sites, sites)
    if not 0 < sites <= MOST_SITES:
        raise FedloomError(f"{sites:,} sites are invited, but a run needs 1 to {MOST_SITES:,}.")
    if (job.deploy.quorum or 0) > cohort:
        raise JobError(f"deploy.quorum = {job.deploy.quorum}, but a round has {cohort} sites. Lower it.")
    return job.deploy.filled(quorum=FEWEST_SITES if job.privacy.secure_aggregation else min(2, cohort))


class Serving:
    """The caller has locked the folder."""

    def __init__(
        self,
        premises: Premises,
        keys: KeyFolder,
        folder: RunFolder,
        narrator: Narrator,
        sites: int,
        alarm: Alarm | None = None,
    ) -> None:
        self._premises, self._keys, self._folder, self._narrator = premises, keys, folder, narrator
        self._agreed, self._delivered = folder.private / "agreement", folder.private / "delivered"
        self._agreement = self._stored_agreement()
        self._plan = self._planned(self._agreement) if self._agreement else None
        progress = stored_progress(self._plan, folder) if self._plan else Progress()
        self._was_finished = progress is None
        deploy = deploy_settings(premises.parts.job, self._agreement.founders if self._agreement else sites)
        if progress and self._plan and progress.round == self._plan.job.rounds:
            deploy = deploy.model_copy(update={"quorum": 0})  # the model can be written, whoever is missing
        self._is_rehearsal = premises.division is not None
        self._grace = deploy.wait if self._is_rehearsal else deploy.grace
        self._hub = Hub(keys, deploy, narrator.say, alarm)
        self._run = self._agreement.run if self._agreement else secrets.token_hex(8)
        self._reception = Reception(self._hub)
        self._door = Door(keys, Offer(premises.terms, self._run, deploy.wait), self._reception.host)

    @property
    def has_nothing_left(self) -> bool:
        return self._was_finished and (self._is_rehearsal or not self._lacking_model())

    @contextmanager
    def open(self, route: Route, hosts: list[str]) -> Iterator[int | None]:
        """Gives the port. If the run fails, sites are told to stop; if it is only interrupted, they wait."""
        hub = self._hub
        with route.listening(self._keys.server_credentials(hosts), hosts, hub.deploy.silence, self._door.enter) as port:
            try:
                self._narrator.watch(hub.statuses)
                yield port
            except Exception as error:
                told = (
                    f": {error}"
                    if isinstance(error, DivergedError | MissingSites)
                    else ", and its operator has the details"
                )
                hub.dismiss_all(f"the server has stopped the run{told.rstrip('.')}")
                self._door.let_go()
                raise
            finally:
                self._reception.is_closing = True

    def run(self) -> Finished:
        hub, agreement, plan = self._hub, self._agreement, self._plan
        if agreement is None or plan is None:
            agreement = self._agreement = prepare(hub, self._premises, self._run, self._grace)
            plan = self._planned(agreement)
            self._save_agreement()
        else:
            hub.brief(Columns(agreement.layout), "checking its columns")
            hub.brief(Labels(agreement.classes), "checking its labels")
        hub.brief(Setup(shared_part(plan.job), agreement.task, unsent_digest(plan.work)), "building the model")
        if not self._was_finished:
            self._delivered.unlink(missing_ok=True)
            hub.assemble(self._enrolled() if self._plan else (), self._grace)
        takes_all = self._premises.parts.job.clients.per_round is None and plan.cohort_size == agreement.founders
        runtime = SiteRuntime(plan, hub, agreement.sites, takes_all, self._save_agreement)
        finished = conduct(plan, self._folder, self._narrator, lambda _: nullcontext(runtime))
        if not self.has_nothing_left:
            self._hand_out(finished)
        return finished

    def _hand_out(self, finished: Finished) -> None:
        hub, summary = self._hub, {key: value for key, value in finished.summary.items() if key in _SHARED_SUMMARY}
        self._reception.is_closing = True
        hub.brief(Final(Network(finished.model.network).read(), finished.history, summary), "storing the model")
        seconds = hub.deploy.grace if self._was_finished else min(hub.deploy.grace, _LAST_CALL_SECONDS)
        owed = self._lacking_model()
        hub.wait(
            lambda: owed - hub.briefed - hub.seats().keys(),
            0 if self._is_rehearsal else seconds,
            "with the model",
        )
        hub.await_briefed()
        write_atomically(self._delivered, codec.encode(sorted(hub.briefed | self._have_model())))
        if (lacking := self._lacking_model()) and not self._is_rehearsal:
            log.warning(f"Without the final model: {hub.described(lacking)}. Run the same command when they are back.")

    def _enrolled(self) -> set[str]:
        return {name for name, entry in self._keys.roster().sites.items() if entry.key and not entry.is_revoked}

    def _have_model(self) -> set[str]:
        return set(codec.read(self._delivered)) if self._delivered.exists() else set()

    def _lacking_model(self) -> set[str]:
        return self._enrolled() - self._have_model()

    def _save_agreement(self) -> None:
        write_atomically(self._agreed, codec.encode(self._agreement))

    def _stored_agreement(self) -> Agreement | None:
        if not self._folder.has_progress():
            return None
        changed = "it holds a simulation"
        if self._agreed.exists():
            agreement: Agreement = codec.read(self._agreed)
            if not (changed := difference(_identity(agreement.terms), _identity(self._premises.terms), {}) or ""):
                return agreement
        raise FedloomError(f"Cannot resume {self._folder.path}: {changed}. Undo that, or choose another --out.")

    def _planned(self, agreement: Agreement) -> Plan:
        premises, job, count = self._premises, self._premises.parts.job, agreement.founders
        task = restore_task(agreement.task, job.model, job.data.own_task)
        data = with_layout(job.data, agreement.layout)
        per_round = min(job.clients.per_round or max(defaults.per_round(count), job.deploy.quorum or 0), count)
        clients = job.clients.model_copy(update={"count": count, "per_round": per_round})
        nobody = Population(np.empty(0, np.int64), np.zeros(count + 1, np.int64))
        division = premises.division or Division(data, clients, None, nobody, np.empty(0), None, None, None)
        division = dataclasses.replace(division, data=data, client_names=agreement.sites)
        examples = encode_tables(task, own_tables(premises, agreement.layout))
        if defaults.stops_early(job) and "validation" not in agreement.rows | examples:
            if job.privacy.dp:
                raise JobError("under privacy.dp no site sends scores, so stopping needs a file in data.validation.")
            raise JobError("stopping is judged on validation rows, but the sites hold too few. Raise their share.")
        dataset = Dataset(division, task, examples, premises.digests, agreement.rows)
        parts = dataclasses.replace(premises.parts, job=private_runs.with_budget_of(job, self._folder))
        return assemble(premises.loaded, parts, dataset, StatesElsewhere())


def _identity(terms: Terms) -> dict[str, object]:
    return {"settings": lasting_settings(terms.job), "contents": terms.code}
