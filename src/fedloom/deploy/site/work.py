"""What a site computes: it takes in briefings, and works out answers from its own rows."""

import copy
import dataclasses
import logging
import secrets
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fedloom.data.partitions import Population
from fedloom.data.roles import loosely
from fedloom.data.table import Array
from fedloom.deploy.protocol import Columns, Labels, Message, Score, Setup, Statistic, Step, fewest_to_score
from fedloom.deploy.site.allowance import Allowance
from fedloom.deploy.site.oddities import oddities
from fedloom.deploy.site.rows import Rows
from fedloom.deploy.terms import Terms, unsent_digest
from fedloom.engine.assembly import Plan, assemble
from fedloom.engine.dataset import Dataset, encode_tables
from fedloom.engine.identity import lasting_settings
from fedloom.engine.parts import Given, choose_parts
from fedloom.engine.splitting import Division
from fedloom.errors import FedloomError, printable
from fedloom.job.loading import LoadedJob, lookup
from fedloom.job.schema import Clients
from fedloom.models import hub
from fedloom.models.pretrained import DEFAULT_NAMES
from fedloom.runs.export import tensors_digest
from fedloom.runtimes.calls import NOT_FINITE, Call
from fedloom.runtimes.client_state import ClientStates
from fedloom.runtimes.host import Host, Steps
from fedloom.storage import writing
from fedloom.tasks.features import TableFeatures
from fedloom.tasks.holder import QUESTIONS, Holder
from fedloom.tasks.layout import Layout
from fedloom.tasks.learning import restore_task
from fedloom.training.network import Network
from fedloom.weights import Weights

log = logging.getLogger("fedloom")

_SPLITS = ("train", "test", "validation")


class Overreach(FedloomError):
    """The server asked for something that the site has not accepted."""

    def __init__(self, what: str) -> None:
        super().__init__(f"The server asked for {what}, which this site refuses. Tell the organiser.")


class OtherModel(FedloomError):
    pass


@dataclasses.dataclass(frozen=True)
class Outcome:
    content: Any = None
    wrote_state: bool = False
    fault: Any = None  # a cause of `Unusable`


class _AllRows(Population):
    """A site holds one client's rows, whatever number the server gives that client."""

    def rows(self, client: int) -> Array:
        return self.order


class Work:
    def __init__(
        self, terms: Terms, rows: Rows, localise: Callable[[Mapping[str, Any]], LoadedJob], given: Given, states: Path
    ) -> None:
        self.terms, self.rows, self.localise, self.given = terms, rows, localise, given
        self._states = ClientStates(states)
        self._layout: Layout | None = None
        self._holder: Holder | None = None
        self._stage = "classes"
        self._setup = ""
        self._host: Host | None = None
        self.plan: Plan | None = None
        self.allowance: Allowance | None = None  # needed under record-level DP

    @property
    def can_score(self) -> list[str]:
        if self.terms.dp_level:
            return []
        fewest = fewest_to_score(self.terms.is_secure)[1]
        return [name for name, table in self.rows.tables.items() if name != "train" and len(table) >= fewest]

    @property
    def host(self) -> Host:
        if self._host is None:
            raise Overreach("a step before the job was settled")
        return self._host

    def take(self, briefing: Message) -> None:
        takers: dict[type, Callable[[Any], None]] = {Columns: self._columns, Labels: self._labels, Setup: self._set_up}
        if type(briefing) not in takers:
            raise Overreach(type(briefing).__name__)
        takers[type(briefing)](briefing)

    def _columns(self, briefing: Columns) -> None:
        if not briefing.layout.is_sound():
            raise Overreach("impossible columns")
        self.rows.take_columns(briefing.layout)
        self._layout, self._holder, self._stage = briefing.layout, None, "classes"

    def _labels(self, briefing: Labels) -> None:
        self.rows.take_labels(briefing.names, briefing.counts)
        self._holder, self._stage = None, "preprocessing"

    def _set_up(self, briefing: Setup) -> None:
        if self._setup == repr(briefing):
            return
        filled = lasting_settings(briefing.job)
        for key, value in lasting_settings(self.terms.job).items():
            if filled.get(key) != value and (key, value) != ("model.name", "auto"):
                raise Overreach(f"another {key} than was accepted")
        loaded = self.localise(briefing.job)
        chosen = loaded.job.model.name if loaded.job.model else ""
        if (
            hub.is_pretrained(chosen)
            and lookup(self.terms.job, "model.name") in (None, "auto")
            and chosen not in DEFAULT_NAMES
        ):
            raise Overreach("a pretrained model that the accepted job does not name")
        task = restore_task(briefing.task, loaded.job.model, loaded.job.data.own_task)
        if self._layout is None or not task.columns <= {f.name for f in (*self._layout.inputs, self._layout.label)}:
            raise Overreach("other columns than were accepted")
        examples = encode_tables(task, self.rows.tables)
        if isinstance(task.features, TableFeatures):
            train = self.rows.tables["train"]
            for sign in (*task.features.surprises(train, examples["train"].inputs), *oddities(task.features, train)):
                log.warning(printable(sign))
        count = len(examples["train"])
        alone = Clients(count=1, per_round=1)
        division = Division(
            loaded.job.data,
            alone,
            None,
            _AllRows(np.arange(count), np.array([0, count])),
            np.empty(0),
            None,
            None,
            None,
        )
        self._host = self.plan = None
        plan = assemble(loaded, choose_parts(loaded, self.given), Dataset(division, task, examples), self._states)
        if unsent_digest(plan.work) != briefing.model:
            raise OtherModel(
                "This site's model differs from the server's in its layers or in its frozen weights, which are never "
                "sent. Check that the model's files, and those that its code loads, are the organiser's."
            )
        if plan.guarantee and plan.work.recipe.private:
            assert self.allowance and plan.job.privacy.dp
            self.allowance.check(plan.guarantee, plan.job.privacy.dp.rounds or 0)
        with writing(self._states.folder):
            self._states.folder.mkdir(exist_ok=True)
        torch.set_num_threads(plan.threads)
        # The host swaps layers for quicker ones, so the plan keeps an emptied copy to export.
        self._host = Host(plan.work, copy.deepcopy(plan.work.module))
        Network(plan.work.module).release()
        self.plan, self._setup = plan, repr(briefing)

    def label(self, question: Statistic | Step | Score) -> str:
        """Equal for questions whose sums must have the same sites."""
        if isinstance(question, Statistic):
            return self._stage
        if isinstance(question, Score):
            return f"{question.split} scores of model {tensors_digest(vars(question.weights))[:16]}"
        return f"round {question.call.round}, call {question.call.turn} ({question.call.step})"

    def answer(self, question: Statistic | Step | Score) -> Outcome:
        if isinstance(question, Statistic):
            return Outcome(self._statistic(question))
        if isinstance(question, Step):
            return self._step(question)
        if question.split not in self.can_score:
            raise Overreach("the scores of too few rows")
        return Outcome(self.host.score(question.weights, question.split))

    def personal_weights(self, shared: Weights) -> Weights:
        """From the state that the site wrote last."""
        client, version = self._states.newest()
        call = Call("personal_outcome", 0, 0, 0, False, (shared, True), {}, {client: version})
        replies = self.host.serve(Steps(call, [[client]])).replies
        return replies[0].content[0][1] if replies else shared

    def _statistic(self, question: Statistic) -> Any:
        if self._layout is None or question.name not in (*QUESTIONS, "sizes", "holds"):
            raise Overreach(f"the statistic {question.name!r}")
        if self.terms.dp_level:
            if (self.terms.dp_level, question.name) != ("record", "sizes"):
                raise Overreach(f"the statistic {question.name!r}, which gets no noise")
            return {"train": len(self.rows.tables["train"])}
        if question.name == "sizes":
            tables, layout = self.rows.tables, self._layout
            sizes = {split: len(tables[split]) if split in ("train", *self.can_score) else 0 for split in _SPLITS}
            has_classes = layout.task.endswith("-classification") and layout.has_names
            gaps = np.count_nonzero(tables["train"].text(layout.label.name).codes < 0) if has_classes else 0
            return sizes | {"unlabeled": int(gaps)}
        if question.name == "holds":  # random, so that the sum tells only whether anyone has the label
            own = {
                loosely(name)
                for name in self._layout.labels(self.rows.tables["train"]).text(self._layout.label.name).counts()
            }
            return np.array([(1 + secrets.randbits(40)) * (loosely(name) in own) for name in question.arguments[0]])
        self._holder = self._holder or Holder(self.rows.tables["train"], self._layout)
        return self._holder.answer(question.name, *question.arguments)

    def _step(self, step: Step) -> Outcome:
        host, call = self.host, step.call
        assert self.plan
        if call.step not in self.plan.client_steps:
            raise Overreach(f"the step {call.step!r}")
        if (call.clip is not None) != self.plan.job.privacy.hides_clients:
            raise Overreach("a step that does not fit the job's privacy.dp")
        if self.plan.guarantee and self.plan.work.recipe.private:
            assert self.allowance
            if not self.allowance.charge(self.plan.guarantee):
                log.warning(f"Round {call.round}: this site takes no part, since its privacy budget is spent.")
                return Outcome(fault="budget")
        answer = host.serve(Steps(call.replace(summed=False), [[step.client]]))
        if answer.left_out:
            log.warning(f"Round {call.round}: this site's update is not sent, because {answer.left_out[step.client]}.")
            return Outcome(fault="values" if answer.left_out[step.client] == NOT_FINITE else "shapes")
        if answer.wrote_state:
            self._states.keep_from(step.client, step.saved_version, call.number)
        return Outcome(answer.replies[0].content, bool(answer.wrote_state))
