"""The server's view of one round: it draws the cohort, makes calls and keeps the accounts."""

import dataclasses
import math
from collections import ChainMap, Counter
from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np
from torch import Tensor

from fedloom import seeds
from fedloom.aggregation.total import add_up
from fedloom.algorithms.base import ClientStep, Scores, Split
from fedloom.algorithms.server_rows import ServerRows
from fedloom.allocator import returning_memory_after_long_work
from fedloom.engine.accounts import Accounts
from fedloom.engine.assembly import Plan
from fedloom.engine.class_balance import estimate_ratios
from fedloom.engine.faults import TRIGGERED
from fedloom.engine.guard import Guard
from fedloom.engine.private_runs import public_rows
from fedloom.engine.server_data import UNLABELED
from fedloom.errors import FedloomError
from fedloom.messages import NothingToAverage, flatten, payload_bytes
from fedloom.privacy import chance
from fedloom.runtimes.calls import WRONG_SHAPE, Call, Replies, Runtime
from fedloom.runtimes.host import annealing, update_shapes
from fedloom.runtimes.passage import Passage
from fedloom.tasks.task import ClientScores, scores_by_client
from fedloom.training.head import FeatureSums, feature_sums, with_fitted_head
from fedloom.training.learner import Learner
from fedloom.training.lesson import Trained
from fedloom.training.losses import Ratio
from fedloom.training.network import Network
from fedloom.weights import Update, Weights

_LISTED_CLIENTS = 100
_HEAD_ROWS = 30_000
_UNLABELED_BATCH = 128


class RoundServer:
    def __init__(
        self,
        plan: Plan,
        runtime: Runtime,
        round: int,
        calls: int,
        versions: Mapping[int, int],
        guard: Guard | None,
        clip: float | None,
    ) -> None:
        """`calls`, `versions` and `clip` are as the last round left them."""
        clients, population = plan.job.clients, plan.work.population
        assert clients.count and clients.per_round
        self._plan, self._runtime, self._first_call, self._earlier_versions = plan, runtime, calls, versions
        self.round, self.calls = round, calls
        self._guard, self.clip = guard, clip
        self.client_count, self.per_round = clients.count, clients.per_round
        self.row_count = public_rows(plan.job, plan.dataset.rows["train"])
        self.rng = seeds.stream(plan.job.seed, "server", round)
        self.unlabeled_batch_size = plan.job.server.unlabeled_batch_size or _UNLABELED_BATCH
        self.accounts = Accounts()
        self._ratios: Tensor | None = None
        self.new_versions: dict[int, int] = {}
        draw = self._draw = seeds.stream(plan.job.seed, "cohort", round)
        self.cohort = sorted(draw.choice(len(population), plan.cohort_size, replace=False).tolist())
        if guard:
            self.cohort = guard.cohort(self.cohort, len(population))
        dropout = clients.dropout if plan.parts.algorithm.federated else 0
        # Seeded drop-outs would depend on who else is in a secret cohort, and so tell of it.
        luck = chance.uniform(len(self.cohort)) if clip is not None else draw.random(len(self.cohort))
        self.dropped = set(np.compress(luck < dropout, self.cohort).tolist())

    def muster(self) -> None:
        drawn, self.cohort = self.cohort, self._runtime.muster(self.cohort, self._draw)
        self.dropped |= set(drawn) - set(self.cohort) if len(self.cohort) < len(drawn) else set()

    @property
    def listed(self) -> list[int]:
        rng = seeds.stream(self._plan.job.data.split_seed or 0, "listed")
        return sorted(rng.choice(self.client_count, min(self.client_count, _LISTED_CLIENTS), replace=False).tolist())

    @property
    def learner(self) -> Learner:
        return self._runtime.learner

    @property
    def threads(self) -> int:
        return self._plan.processes

    @property
    def annealing(self) -> float:
        return annealing(self.round, self._planned_rounds)

    @property
    def progress(self) -> float:
        return min(1.0, self.round / self._planned_rounds)

    @property
    def _planned_rounds(self) -> int:
        job = self._plan.job
        assert job.rounds
        return job.train.decay_rounds or job.rounds

    @property
    def has_labels(self) -> bool:
        return "server" in self._plan.work.examples

    @property
    def labeled(self) -> ServerRows:
        if not self.has_labels:
            raise FedloomError("The algorithm trains on the server, which has no rows. Set server.labels_per_class.")
        self.accounts.used_server_labels = True
        return self._own_rows("server")

    @property
    def unlabeled(self) -> ServerRows:
        if UNLABELED not in self._plan.work.examples:
            raise FedloomError(
                "The algorithm reads the server's unlabelled rows, which it lacks. Set server.unlabeled."
            )
        return self._own_rows(UNLABELED)

    def held_out(self, split: Split) -> ServerRows | None:
        return self._own_rows(split) if split in self._plan.work.examples else None

    def _own_rows(self, name: str) -> ServerRows:
        work = self._plan.work
        losses = self.accounts.losses if work.algorithm.keeps_unlabeled else []  # the clients may have no label
        return ServerRows(self.learner, work.examples[name], work.recipe_at(self.round), self.rng, losses)

    def sum(self, step: ClientStep, message: Any = None, clients: Sequence[int] | None = None) -> Any:
        if self._guard and self.clip is not None:
            return self._noisy_sum(self._guard, step, message, clients, self.clip)
        rule = self._plan.parts.rule
        replies = self._call(step, message, clients, {}, summed=not rule.gathers, one_form=True)
        if not replies:
            raise NothingToAverage
        contents = [reply.content[0] for reply in replies]
        return rule.reduce(contents) if rule.gathers else contents[0]

    def _noisy_sum(
        self, guard: Guard, step: ClientStep, message: Any, clients: Sequence[int] | None, clip: float
    ) -> Update:
        """The accounts are then those of an expected cohort, in which nothing went wrong."""
        if clients is not None or self.calls > self._first_call:
            raise FedloomError("Under client-level privacy.dp, an algorithm sums once in a round, over its cohort.")
        work, earlier = self._plan.work, dataclasses.replace(self.accounts, used=set(), left_out={})
        shapes = update_shapes(Network(work.module))
        replies = self._call(step, message, None, {}, summed=True, one_form=True)
        total = replies[0].content[0] if replies else Passage().blank(shapes)
        update, self.clip = guard.release(total, clip, self.round)
        sizes = (payload_bytes(flatten(own)[0]) * self.per_round for own in (work.passage.blank(shapes), message))
        self.accounts = dataclasses.replace(earlier, bytes_up=next(sizes), bytes_down=next(sizes), is_secret=True)
        return update

    def gather(
        self,
        step: ClientStep,
        message: Any = None,
        clients: Sequence[int] | None = None,
        *,
        each: Mapping[int, Any] | None = None,
    ) -> dict[int, Any]:
        if not self._plan.parts.algorithm.gathers:
            raise FedloomError("An algorithm that calls server.gather must say so: add `gathers = True` to its class.")
        own = {int(client): value for client, value in (each or {}).items()}
        replies = self._call(step, message, clients, own, summed=False, one_form=False)
        if not replies:
            raise NothingToAverage
        return {reply.clients[0]: reply.content[0] for reply in replies}

    def combine(self, replies: Sequence[Any]) -> Any:
        rule = self._plan.parts.rule
        return rule.reduce(list(replies)) if rule.gathers else add_up(replies)

    def bounded(self, update: Update) -> Update:
        for stage in self._plan.work.passage.stages:
            update = stage.prepare(update)
        return update

    def train(self, weights: Weights, **changes: Any) -> Trained:
        return self.labeled.train(weights, **changes)

    def prepare_loss(self, weights: Weights) -> None:
        if isinstance(self._plan.work.recipe.loss, Ratio) and self.round > 1:
            self._ratios = estimate_ratios(weights, self.labeled)

    def with_fitted_head(self, weights: Weights) -> Weights:
        work = self._plan.work
        parts = [self._feature_sums(weights)] if work.algorithm.asks_clients and self._plan.dataset.labels else []
        if work.algorithm.keeps_unlabeled and self.has_labels:
            parts.append(feature_sums(self.learner, weights, self.labeled.examples, np.arange(len(self.labeled))))
        sums = add_up(parts)
        return with_fitted_head(weights, Network(work.module), str(work.execution.last_layer), sums)

    def _feature_sums(self, weights: Weights) -> FeatureSums:
        """Asks all clients, or of very many rows a sample, since each may hold a class that no other has."""
        plan, count = self._plan, len(self._plan.work.population)
        wanted = min(count, max(len(self.cohort), math.ceil(count * _HEAD_ROWS / plan.dataset.labels)))
        clients = {*self.cohort, *seeds.stream(plan.job.seed, "head").choice(count, wanted, replace=False).tolist()}
        step = plan.parts.algorithm.feature_sums
        replies = self._call(step, weights, list(clients), {}, summed=True, one_form=True)
        if not replies:
            raise NothingToAverage
        self.accounts.used.clear()  # the round's clients are those that train
        return replies[0].content[0]

    def score(self, weights: Weights, split: Split) -> Scores:
        if split not in self._plan.dataset.rows:
            raise FedloomError(f"The algorithm scores {split} rows, but there are none. Set data.{split}_fraction.")
        target, sums = self._plan.work.task.target, self._runtime.score(weights, split)
        metrics = target.metrics(sums)
        if split == "test" and TRIGGERED in self._plan.work.examples:
            metrics["backdoor"] = target.metrics(self._runtime.score(weights, cast(Split, TRIGGERED)))["accuracy"]
        return Scores(metrics, target.details(sums))

    def personal_outcomes(self, weights: Weights, with_models: bool) -> tuple[ClientScores, dict[int, Weights]]:
        """Of a simulation's listed clients. Nothing of it would travel."""
        call = Call("personal_outcome", self.round, 0, 0, False, (weights, with_models), {}, self._earlier_versions)
        replies = {own.clients[0]: own.content[0] for own in self._runtime.run(call, self.listed).replies}
        scores = {client: own[client] for client, (own, _) in replies.items() if own}
        return scores, {client: model for client, (_, model) in replies.items() if model}

    def scores_by_client(self, weights: Weights, overall: Scores) -> ClientScores:
        work = self._plan.work
        if self._plan.job.runtime.has_sites:  # a site's own scores stay with it
            return {}
        examples = work.examples["test"]
        if work.test_owners is None:
            return dict.fromkeys(self.listed, (len(examples), overall.metrics))
        rows = np.flatnonzero(np.isin(work.test_owners, self.listed))
        if not len(rows):
            return {}
        return scores_by_client(
            work.task, self.learner.outputs(weights, examples, rows), work.test_owners[rows], self.listed
        )

    def _call(
        self,
        step: ClientStep,
        message: Any,
        clients: Sequence[int] | None,
        own: dict[int, Any],
        summed: bool,
        one_form: bool,
    ) -> list[Replies]:
        algorithm, accounts = self._plan.parts.algorithm, self.accounts
        if (name := getattr(step, "__name__", step)) not in self._plan.client_steps:
            raise FedloomError(f"{name} is not a client step. List it in the algorithm's `client_steps`.")
        asked = self.cohort if clients is None else sorted(set(map(int, clients)))
        if asked and not 0 <= asked[0] <= asked[-1] < max(len(self._plan.work.population), self.cohort[-1] + 1):
            raise FedloomError(
                f"The algorithm calls a client that does not exist. They are 0 to {self.client_count - 1}."
            )
        present = [client for client in asked if client not in self.dropped]
        versions = ChainMap(self.new_versions, cast(dict[int, int], self._earlier_versions))
        if self._guard and self.clip is None:
            self._guard.charge()
        self.calls += 1
        call = Call(
            str(name),
            self.round,
            self.calls - self._first_call,
            self.calls,
            summed,
            message,
            own,
            versions,
            self._ratios,
            self.clip,
        )
        with returning_memory_after_long_work():
            answer = self._runtime.run(call, present)

        replies = _commonest_form(answer.replies) if one_form else answer.replies
        used = {client for reply in replies for client in reply.clients}
        accounts.used |= used
        self.dropped |= set(answer.dropped)
        accounts.left_out |= {
            client: answer.left_out.get(client, WRONG_SHAPE)
            for client in present
            if client not in used and client not in self.dropped
        }
        accounts.losses += [reply.content[1:3] for reply in replies]
        accounts.guesses += [own for reply in replies for own in reply.content[3:]]
        if algorithm.federated:
            common = payload_bytes(flatten(message)[0])
            accounts.bytes_down += sum(payload_bytes(flatten(own[c])[0]) if c in own else common for c in asked)
            accounts.bytes_down += len(asked) * payload_bytes([self._ratios])
            accounts.bytes_up += answer.bytes_up
        self._plan.work.states.note_written(answer.wrote_state, call.number)
        self.new_versions |= {client: call.number for client in answer.wrote_state if client in used}
        return replies


def _commonest_form(replies: list[Replies]) -> list[Replies]:
    """Replies that cannot be added to those of most clients are taken to be the wrong ones."""
    votes: Counter[str] = Counter()
    for reply in replies:
        votes[reply.form] += len(reply.clients)
    form = max(votes, key=votes.__getitem__, default=None)
    return [reply for reply in replies if reply.form == form]
