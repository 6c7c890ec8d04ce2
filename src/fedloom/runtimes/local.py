"""The runtime for one machine: a single-threaded worker for each core, or this process alone."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fedloom.aggregation.total import Total
from fedloom.algorithms.base import Split
from fedloom.allocator import keeping_freed_memory
from fedloom.runtimes.calls import Answer, Call, Replies
from fedloom.runtimes.host import Host, Scoring, Steps, Workload
from fedloom.runtimes.placement import assign, form_groups
from fedloom.runtimes.workers import Workers
from fedloom.tasks.targets import Sums
from fedloom.training.learner import Learner
from fedloom.weights import Weights

_CLIENT_OVERHEAD_ROWS = 8
_SCORING_SPAN = 512


class LocalRuntime:
    def __init__(self, work: Workload, workers: Workers | None, count: int) -> None:
        self._work, self._workers, self._count = work, workers, count
        self._costs = work.recipe.rows_seen(work.population.sizes) + _CLIENT_OVERHEAD_ROWS

    @cached_property
    def _host(self) -> Host:
        return Host(self._work, copy.deepcopy(self._work.module))

    @property
    def learner(self) -> Learner:
        return self._host.learner

    def run(self, call: Call, clients: list[int]) -> Answer:
        numbers, costs = np.array(clients, np.int64), self._costs[clients]
        groups = form_groups(costs, self._work.group_size, self._count)
        requests = []
        for share in assign([costs[group].sum() for group in groups], self._count):
            members = [numbers[groups[index]].tolist() for index in share]
            own = [client for group in members for client in group]
            part = call.replace(
                own_messages={client: call.own_messages[client] for client in own if client in call.own_messages},
                state_versions={client: call.state_versions[client] for client in own if client in call.state_versions},
            )
            requests.append(Steps(part, members))
        return _merged(self._map(requests), call.summed)

    def score(self, weights: Weights, split: Split) -> Sums:
        rows = len(self._work.examples[split])
        spans = [(start, min(rows, start + _SCORING_SPAN)) for start in range(0, rows, _SCORING_SPAN)]
        shares = assign([stop - start for start, stop in spans], self._count)
        total = Total()
        for subtotal in self._map([Scoring(weights, split, [spans[index] for index in share]) for share in shares]):
            total.merge(subtotal)
        return total.result()

    def _map(self, requests: Sequence[Steps | Scoring]) -> Iterator[Any]:
        return self._workers.map(requests) if self._workers else map(self._host.serve, requests)


@contextmanager
def local_runtime(work: Workload, processes: int, threads: int, scratch: Path) -> Iterator[LocalRuntime]:
    with ExitStack() as stack:
        stack.enter_context(keeping_freed_memory())
        workers = stack.enter_context(closing(Workers(work, processes, threads, scratch))) if processes > 1 else None
        if workers is None:
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(threads)
        yield LocalRuntime(work, workers, processes)


def _merged(answers: Iterator[Answer], summed: bool) -> Answer:
    sums: dict[str, tuple[Total, list[int]]] = {}
    singles: list[Replies] = []
    left_out: dict[int, str] = {}
    wrote_state: list[int] = []
    bytes_up = 0
    for answer in answers:
        left_out |= answer.left_out
        wrote_state += answer.wrote_state
        bytes_up += answer.bytes_up
        if not summed:
            singles += answer.replies
            continue
        for replies in answer.replies:
            total, clients = sums.setdefault(replies.form, (Total(), []))
            total.merge(replies.content)
            clients += replies.clients
    folded = [Replies(form, sorted(clients), total.result()) for form, (total, clients) in sums.items()]
    return Answer(sorted(folded + singles, key=lambda replies: replies.clients[0]), left_out, wrote_state, bytes_up)
