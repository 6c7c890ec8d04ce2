"""The loop over rounds."""

import contextlib
import logging
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from fedloom.aggregation.total import is_finite
from fedloom.algorithms.base import Scores, State
from fedloom.allocator import returning_memory_after_long_work
from fedloom.engine import stopping
from fedloom.engine.assembly import Plan
from fedloom.engine.class_balance import rebalanced
from fedloom.engine.guard import Guard
from fedloom.engine.health import Health
from fedloom.engine.server import RoundServer
from fedloom.engine.stopping import Best
from fedloom.errors import DivergedError, FedloomError, blaming_user_code
from fedloom.messages import CohortLost, NothingToAverage, Record
from fedloom.models.transformer import Adapter
from fedloom.runs.folder import RunFolder
from fedloom.runtimes.calls import Runtime
from fedloom.tasks.task import ClientScores
from fedloom.training.learner import seed_globals
from fedloom.training.network import Network
from fedloom.weights import Weights

log = logging.getLogger("fedloom")

_CHECKPOINT_SECONDS = 2.0
_MOST_WARNINGS = 5


class Progress(Record):
    """Everything that the next round depends on. This is the checkpoint."""

    round: int = 0
    state: Any = None
    calls: int = 0
    versions: dict[int, int] | None = None  # of each client's state
    best: Best | None = None
    health: Health = Health()
    warnings: tuple[str, ...] = ()
    metrics_bytes: int = 0
    seconds: float = 0.0
    attendance: Counter[int] | None = None  # between sites: the rounds in which each was summed
    used_server_labels: bool = False
    clip: float | None = None  # under client-level DP


class Outcome(Record):
    progress: Progress
    weights: Weights  # of the model to export
    kept: Best | None
    test: Scores | None
    client_scores: ClientScores
    stopped: str
    epsilon: float | None
    personal_scores: ClientScores
    personal_models: dict[int, Weights]


class Observer(Protocol):
    def started(self, plan: Plan, done: int, processes: int) -> None: ...

    def round_ended(self, line: dict[str, Any]) -> None: ...


class Narrator(Observer, Protocol):
    def say(self, text: str) -> None: ...

    def watch(self, statuses: Callable[[], Mapping[str, str]]) -> None:
        """`statuses` tells what each site is doing."""


class Rounds:
    def __init__(self, plan: Plan, runtime: Runtime, folder: RunFolder, progress: Progress, began: float) -> None:
        assert plan.job.rounds
        self._plan, self._runtime, self._folder = plan, runtime, folder
        self._algorithm, self._job, self._last = plan.parts.algorithm, plan.job, plan.job.rounds
        self._origin = began - progress.seconds
        self._saved = progress
        # Sites unmask a round for one cohort only, so between them no finished round may be lost.
        # Under DP, a lost round would have to be paid for again.
        self._interval = 0.0 if plan.job.runtime.has_sites or plan.guarantee else _CHECKPOINT_SECONDS
        self._guard = Guard(plan.guarantee, folder.private) if plan.guarantee else None
        if self._guard:
            progress = progress.replace(clip=progress.clip or self._guard.first_clip)
        self._saved_at = time.perf_counter() - self._interval
        if progress.state is None:
            with blaming_user_code():
                progress = progress.replace(state=self._algorithm.start(Network(plan.work.module).read()))
        # The server's memory is then its state and one sum. Forked workers may share this copy, and so it stays.
        if plan.job.runtime.has_sites or (runtime.processes == 1 and isinstance(plan.work.module, Adapter)):
            Network(plan.work.module).release()
        self._progress = self._good = progress
        self._delivered: tuple[int, Weights] | None = None
        self._test: tuple[int, Scores | None] | None = None

    def run(self, observers: Sequence[Observer]) -> Outcome:
        for observer in observers:
            observer.started(self._plan, self._progress.round, self._runtime.processes)
        mark = time.perf_counter()
        while self._progress.round < self._last and not self._reason_to_stop():
            with returning_memory_after_long_work():
                line = self._train(mark)
            self._score(line)
            mark = time.perf_counter()
            self._record(line)
            for observer in observers:
                observer.round_ended(line)
        self._save(self._progress)
        return self._outcome()

    def _train(self, mark: float) -> dict[str, Any]:
        before = self._progress
        server, state, versions = self._attempt()
        if not isinstance(state, State):
            raise FedloomError(f"The algorithm's round() returned {type(state).__name__}. Return a fedloom.State.")
        accounts = server.accounts
        health = before.health.after(accounts)
        self._progress = before.replace(
            round=server.round,
            state=state,
            calls=server.calls,
            versions=versions,
            health=health,
            clip=server.clip,
            used_server_labels=before.used_server_labels or accounts.used_server_labels,
        )
        if self._job.runtime.has_sites:
            self._progress = self._progress.replace(
                attendance=Counter(accounts.used) + (before.attendance or Counter())
            )
        for reason, count in Counter(accounts.left_out.values()).items():
            client = min(client for client, own in accounts.left_out.items() if own == reason)
            others = f", and so were {count - 1} more" if count > 1 else ""
            name = (
                self._plan.dataset.division.client_name(client) if self._job.runtime.has_sites else f"client {client}"
            )
            self._warn(f"Round {server.round}: {name}'s update was left out because {reason}{others}.")
        if not is_finite(state.weights.parameters):
            raise self._diverged("the model's weights became NaN or infinite")
        if health.has_diverged(len(self._plan.work.population), server.round == self._last):
            raise self._diverged(health.symptom)
        if health.good_rounds > before.health.good_rounds and (stall := health.stall(server.round == self._last)):
            self._warn(stall, always=True)
        if server.round == self._last and not health.good_rounds:
            self._warn("No client replied in any round, so the model is untrained. Lower clients.dropout.", always=True)
        line: dict[str, Any] = {
            "round": server.round,
            "seconds": round(time.perf_counter() - mark, 6),
            "bytes_up": accounts.bytes_up,
            "bytes_down": accounts.bytes_down,
        }
        if before.clip is None:
            line["clients"] = len(accounts.used - accounts.left_out.keys())
            line |= {"dropped": len(server.dropped), "left_out": len(accounts.left_out)}
        else:
            line["clip"] = before.clip
        line |= {"epsilon": self._guard.budget.spent} if self._guard else {}
        line |= {"pseudo_labels": shares} if (shares := accounts.pseudo_labels()) else {}
        return line | ({"train_loss": losses[0]} if (losses := accounts.mean_losses()) else {})

    def _attempt(self) -> tuple[RoundServer, Any, dict[int, int] | None]:
        """The next round's server, and the state and versions that it leaves."""
        before = self._progress
        while True:
            server = self._server(before.round + 1)
            server.muster()
            if self._plan.work.execution.user_code:
                seed_globals(int(server.rng.integers(2**63)), self._plan.work.execution.device)
            try:
                with blaming_user_code(passing=NothingToAverage):
                    state = before.state
                    if self._plan.work.fits_head and not before.health.good_rounds:
                        state = self._algorithm.start(server.with_fitted_head(state.weights))
                    server.prepare_loss(state.weights)
                    state = self._algorithm.round(state, server)
            except CohortLost:
                continue
            except NothingToAverage:
                return server, before.state, before.versions
            return (
                server,
                state,
                (before.versions or {}) | server.new_versions if server.new_versions else before.versions,
            )

    def _score(self, line: dict[str, Any]) -> None:
        number, every, began = self._progress.round, self._job.eval_every, time.perf_counter()
        if "validation" in self._plan.dataset.rows and number % self._job.stop.every == 0:
            metrics, best = self._validate()
            line |= {"validation": metrics} if metrics else {}
            self._progress = self._progress.replace(best=best)
        if (every and number % every == 0) or number == self._last or self._reason_to_stop():
            line |= {"test": test.metrics} if (test := self._current_test()) else {}
        if "test" in line or "validation" in line:
            line["scoring_seconds"] = round(time.perf_counter() - began, 6)

    def _record(self, line: dict[str, Any]) -> None:
        size = self._folder.append_metrics(line)
        self._progress = self._progress.replace(metrics_bytes=size, seconds=time.perf_counter() - self._origin)
        if not self._progress.health.bad_rounds:
            self._good = self._progress
            self._plan.work.states.drop_outdated(self._progress.versions or {})
            if time.perf_counter() - self._saved_at >= self._interval:
                self._save(self._progress)

    def _save(self, progress: Progress) -> None:
        if progress.round > self._saved.round and self._folder.is_kept:
            states = self._plan.work.states
            states.before_checkpoint()
            self._folder.write_checkpoint(progress)
            states.after_checkpoint(progress.versions or {})
            self._saved, self._saved_at = progress, time.perf_counter()

    def _validate(self) -> tuple[dict[str, float], Best | None]:
        progress = self._progress
        if (scores := self._scores("validation")) is None:
            return {}, progress.best
        metrics = scores.metrics
        best = stopping.improved(self._job.stop, progress.best, progress.round, self._current_weights(), metrics)
        if best is not None and not self._algorithm.shares_model:
            best = best.replace(test=self._current_test())
        return metrics, best or progress.best

    def _current_weights(self) -> Weights:
        """The model that is scored and exported. Training goes on from the state's own weights."""
        progress, method = self._progress, self._job.server.rebalance
        if not method:
            return progress.state.weights
        if self._delivered is None or self._delivered[0] != progress.round:
            self._delivered = (
                progress.round,
                rebalanced(progress.state.weights, method, self._server(progress.round).labeled),
            )
        return self._delivered[1]

    def _current_test(self) -> Scores | None:
        if "test" not in self._plan.dataset.rows:
            return None
        if self._test is None or self._test[0] != self._progress.round:
            self._test = self._progress.round, self._scores("test")
        return self._test[1]

    def _scores(self, split: Any, weights: Weights | None = None) -> Scores | None:
        """Of the current state, unless `weights` are given. None if too few sites can score."""
        server = self._server(self._progress.round)
        with contextlib.suppress(NothingToAverage), blaming_user_code(passing=NothingToAverage):
            if weights:
                return server.score(weights, split)
            return self._algorithm.score(self._progress.state.replace(weights=self._current_weights()), server, split)
        return None

    def _outcome(self) -> Outcome:
        progress, best = self._progress, self._progress.best
        if "validation" in self._plan.dataset.rows and progress.round % self._job.stop.every:
            _, best = self._validate()  # not saved, so that a longer run goes on as if it had never stopped
        if best is None or best.round == progress.round or "test" not in self._plan.dataset.rows:
            test = self._current_test()
        else:
            test = best.test or self._scores("test", best.weights)
        weights, by_client = best.weights if best else self._current_weights(), test.by_client if test else {}
        if test and by_client is None:
            by_client = self._server(progress.round).scores_by_client(weights, test)
        personal: tuple[ClientScores, dict[int, Weights]] = {}, {}
        if self._plan.work.personal and not self._job.runtime.has_sites:
            names = self._plan.dataset.division.client_names
            with blaming_user_code():
                personal = self._server(progress.round).personal_outcomes(weights, bool(names and self._folder.is_kept))
        spent = self._guard.budget.spent if self._guard else None
        return Outcome(
            progress, weights, best, test, by_client or {}, self._reason_to_stop() or "rounds", spent, *personal
        )

    def _server(self, number: int) -> RoundServer:
        last = self._progress
        return RoundServer(self._plan, self._runtime, number, last.calls, last.versions or {}, self._guard, last.clip)

    def _reason_to_stop(self) -> str | None:
        if self._guard and self._progress.round < self._last and self._guard.is_exhausted:
            return "budget"
        return stopping.reason_to_stop(self._job.stop, self._progress.best, self._progress.round)

    def _warn(self, message: str, always: bool = False) -> None:
        """Past a few warnings, only the counts in the metrics go on."""
        if always or len(self._progress.warnings) < _MOST_WARNINGS:
            log.warning(message)
            self._progress = self._progress.replace(warnings=(*self._progress.warnings, message))

    def _diverged(self, symptom: str) -> DivergedError:
        self._save(self._good)
        kept = f" The checkpoint of round {self._good.round} is kept." if self._saved.round else ""
        rates = "train.lr" + (" or algorithm.lr" if hasattr(self._algorithm, "lr") else "")
        return DivergedError(
            f"Training diverged in round {self._progress.round}: {symptom}.{kept} "
            f"Lower {rates}, or set aggregation.clip."
        )
