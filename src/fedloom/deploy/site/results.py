"""A site's run folder: the final model, and a private report that sets it beside training alone."""

import dataclasses
import logging
import tempfile
from pathlib import Path
from typing import Any

from fedloom.algorithms.base import Scores
from fedloom.deploy.protocol import Final
from fedloom.deploy.site.sent_log import SentLog
from fedloom.deploy.site.work import OtherModel, Work
from fedloom.engine.assembly import Plan, assemble
from fedloom.engine.execute import conduct, runtime_named
from fedloom.engine.parts import choose_parts
from fedloom.engine.rounds import Observer
from fedloom.errors import DivergedError
from fedloom.job.schema import Aggregation, Privacy
from fedloom.job.settings import Part
from fedloom.runs.export import export_model, tensors_digest
from fedloom.runs.folder import RunFolder
from fedloom.runtimes.client_state import ClientStates
from fedloom.training.network import Network
from fedloom.version import __version__
from fedloom.weights import Weights

log = logging.getLogger("fedloom")


def export_personal_model(work: Work, shared: Weights, private: Path) -> Weights | None:
    plan = work.plan
    assert plan and plan.job.model
    if plan.work.personal is None:
        return None
    Network(plan.work.module).allocate().load(own := work.personal_weights(shared))
    export_model(private / "personal", plan.work.module, plan.work.task, plan.job.model, plan.job.data)
    return own


class Results:
    def __init__(self, site: str, work: Work, folder: RunFolder, sent: SentLog) -> None:
        self._site, self._work, self._folder, self._sent = site, work, folder, sent
        self.summary = folder.read_summary() if folder.has_summary else {}

    def store(self, final: Final, run: str) -> None:
        """Everything but the comparison, which takes time, so that the server need not wait for it."""
        plan, folder = self._plan, self._folder
        assert plan.job.model
        own, personal = self._scores(final.weights), export_personal_model(self._work, final.weights, folder.private)
        Network(module := plan.work.module).allocate().load(final.weights)
        if (digest := tensors_digest(module.state_dict())) != final.summary.get("model_sha256"):
            raise OtherModel("The final model is not the one that the server has. Tell the organiser.")
        folder.begin({"run": run}, self._job, 0)
        for line in final.history:
            folder.append_metrics(line)
        export_model(folder.model, module, plan.work.task, plan.job.model, plan.job.data)
        self.summary = {key: final.summary.get(key) for key in ("rounds", "seconds", "stopped", "parameters")} | {
            "site": self._site,
            "model_sha256": digest,
            "test": own.metrics if own else {},
            "all_sites": final.summary.get("test", {}),
            "rows": plan.dataset.rows,
            "secure_aggregation": self._work.terms.is_secure,
            "details": own.details if own else {},
            "fedloom": __version__,
        }
        if personal and (scores := self._scores(personal)):
            self.summary["personal"] = scores.metrics
        if plan.guarantee and (allowance := self._work.allowance):
            self.summary["epsilon"] = allowance.spent(plan.guarantee.delta, in_others=False)
            self.summary["epsilon_of_all_runs"] = allowance.spent(plan.guarantee.delta)
        elif plan.guarantee:
            self.summary["epsilon"] = final.summary.get("epsilon")
        self._write()

    def add_alone(self, observer: Observer) -> None:
        """Trains the same model on this site's rows only, as the job would if this were its only site."""
        plan, work = self._plan, self._work
        if "test" not in plan.work.examples or not plan.dataset.labels:
            return
        loaded = work.localise(work.terms.job)
        train = loaded.job.train
        changes = {
            "model": plan.job.model,
            "algorithm": Part(name="centralized"),
            "aggregation": Aggregation(),
            "train": train.model_copy(update={"loss": None}) if train.loss == "ratio" else train,  # it needs the server
            "privacy": Privacy(),
            "personal": None,
            "runtime": loaded.job.runtime.model_copy(update={"name": "local"}),
        }
        loaded = dataclasses.replace(loaded, job=loaded.job.model_copy(update=changes))
        with tempfile.TemporaryDirectory(dir=self._folder.private) as scratch:
            folder = RunFolder(Path(scratch), is_kept=False)
            parts = choose_parts(loaded, dataclasses.replace(work.given, algorithm=None))
            try:
                with folder.locked():
                    alone = assemble(loaded, parts, plan.dataset, ClientStates(folder.client_states))
                    summary = conduct(alone, folder, observer, runtime_named("local", folder.private)).summary
            except DivergedError:
                log.warning("Training alone diverged, so the report has nothing to compare with.")
                summary = {"test": {}, "details": {}}
        self.summary |= {"alone": summary["test"], "alone_details": summary["details"] | {"clients": []}}
        self._write()

    @property
    def _job(self) -> dict[str, Any]:
        return self._plan.job.model_dump(exclude_none=True, exclude={"compare", "clients", "server", "deploy", "stop"})

    @property
    def _plan(self) -> Plan:
        assert self._work.plan
        return self._work.plan

    def _scores(self, weights: Weights) -> Scores | None:
        if "test" not in self._plan.work.examples:
            return None
        target, sums = self._plan.work.task.target, self._work.host.score(weights, "test")
        return Scores(target.metrics(sums), target.details(sums))

    def _write(self) -> None:
        from fedloom.report.page import site_page  # matplotlib is slow to import

        self._folder.finish(site_page(self._job, self.summary, self._sent.totals()), self.summary)
