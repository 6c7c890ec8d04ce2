"""The simulated runtime: deals clients to a pool of hosts, wherever those run, and adds up what they return."""

import copy
import traceback
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from fedloom.aggregation.total import Subtotal, Total
from fedloom.algorithms.base import Split
from fedloom.errors import FedloomError
from fedloom.messages import Record
from fedloom.runtimes.calls import Answer, Call, Replies
from fedloom.runtimes.host import Host, Scoring, Steps, Workload, scoring_spans
from fedloom.runtimes.placement import assign, form_groups
from fedloom.tasks.targets import Sums
from fedloom.training.learner import Learner
from fedloom.training.network import Network
from fedloom.weights import Weights

_CLIENT_OVERHEAD_ROWS = 8


class Pool(Protocol):
    count: int
    shares_disk: bool  # else clients' states travel with the call and come back with the answer

    def map(self, requests: Sequence[Steps | Scoring]) -> Iterator[Any]:
        """Gives each host one request. Results come in an order that depends on the requests alone, maybe folded."""


class Failure(Record):
    """An exception in a worker."""

    message: str
    trace: str
    expected: bool

    @classmethod
    def of(cls, error: Exception) -> Failure:
        return cls(str(error), "".join(traceback.format_exception(error)), isinstance(error, FedloomError))


def unless_failed(result: Any) -> Any:
    if isinstance(result, Failure):
        error = FedloomError(result.message) if result.expected else RuntimeError(result.message)
        error.add_note(f"In a worker process:\n{result.trace}")
        raise error
    return result


class PoolRuntime:
    def __init__(self, work: Workload, pool: Pool | None) -> None:
        """Without a pool, this process does the work."""
        self._work, self._pool, self.processes = work, pool, pool.count if pool else 1
        self._costs = work.recipe.rows_seen(work.population.sizes) + _CLIENT_OVERHEAD_ROWS

    @cached_property
    def _host(self) -> Host:
        return Host(self._work, Network(copy.deepcopy(self._work.module)).allocate().module)

    @property
    def learner(self) -> Learner:
        return self._host.learner

    def muster(self, drawn: list[int], rng: np.random.Generator) -> list[int]:
        return drawn

    def run(self, call: Call, clients: list[int]) -> Answer:
        numbers, costs, states = np.array(clients, np.int64), self._costs[clients], self._work.states
        groups = form_groups(costs, self._work.group_size, self.processes)
        carries = self._pool is not None and not self._pool.shares_disk
        requests = []
        for share in assign([costs[group].sum() for group in groups], self.processes):
            members = [numbers[groups[index]].tolist() for index in share]
            part = call.for_clients([client for group in members for client in group])
            carried = {c: states.read(c, version) for c, version in part.state_versions.items()} if carries else None
            requests.append(Steps(part, members, carried))
        answer = fold_answers(self._map(requests))
        for client, state in (answer.states or {}).items():
            states.write(client, call.number, state)
        replies = [r.replace(content=Total.finished(r.content)) if call.summed else r for r in answer.replies]
        return answer.replace(replies=sorted(replies, key=lambda own: own.clients[0]), states=None)

    def score(self, weights: Weights, split: Split) -> Sums:
        spans = scoring_spans(len(self._work.examples[split]))
        shares = assign([stop - start for start, stop in spans], self.processes)
        requests = [Scoring(weights, split, [spans[index] for index in share]) for share in shares]
        return Total.finished(fold_subtotals(self._map(requests)))

    def _map(self, requests: Sequence[Steps | Scoring]) -> Iterator[Any]:
        return self._pool.map(requests) if self._pool else map(self._host.serve, requests)


def fold_subtotals(subtotals: Iterable[Subtotal]) -> Subtotal:
    total = Total()
    for subtotal in subtotals:
        total.merge(subtotal)
    return total.subtotal()


def fold_answers(answers: Iterable[Answer]) -> Answer:
    sums: dict[str, tuple[Total, list[int]]] = {}
    singles: list[Replies] = []
    left_out: dict[int, str] = {}
    states: dict[int, Any] = {}
    wrote_state: list[int] = []
    bytes_up = 0
    for answer in answers:
        left_out |= answer.left_out
        states |= answer.states or {}
        wrote_state += answer.wrote_state
        bytes_up += answer.bytes_up
        for replies in answer.replies:
            if isinstance(replies.content, Subtotal):
                total, clients = sums.setdefault(replies.form, (Total(), []))
                total.merge(replies.content)
                clients += replies.clients
            else:
                singles.append(replies)
    folded = [Replies(form, sorted(clients), total.subtotal()) for form, (total, clients) in sums.items()]
    return Answer(folded + singles, left_out, wrote_state, bytes_up, states)
