"""The runtime whose clients are real sites."""

import copy
import logging
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np

from fedloom.aggregation.rules import FEWEST_SITES
from fedloom.aggregation.total import form_of
from fedloom.algorithms.base import Split
from fedloom.algorithms.client import blank_accounts
from fedloom.data.table import natural_order
from fedloom.deploy.protocol import Score, Step, fewest_to_score
from fedloom.deploy.server.hub import Hub
from fedloom.deploy.server.polling import take_poll
from fedloom.deploy.server.tally import Poll, fault_unless_finite
from fedloom.engine.assembly import Plan
from fedloom.errors import FedloomError
from fedloom.messages import CohortLost, NothingToAverage, flatten, payload_bytes
from fedloom.runtimes.calls import WRONG_SHAPE, Answer, Call, Replies
from fedloom.runtimes.client_state import StatesElsewhere
from fedloom.runtimes.host import Host, fault_in, update_shapes
from fedloom.tasks.targets import Sums
from fedloom.training.learner import Learner
from fedloom.training.network import Network
from fedloom.weights import Weights

log = logging.getLogger("fedloom")

_SPARE_BYTES = 256 << 20
_MODELS_IN_A_REPLY = 8


class SiteRuntime:
    def __init__(
        self, plan: Plan, hub: Hub, sites: list[str], takes_all: bool, on_newcomer: Callable[[], None]
    ) -> None:
        """`sites` is in the order of the clients' numbers. Those invited later are appended to it."""
        self._plan, self._hub, self._sites, self._takes_all, self._on_newcomer = (
            plan,
            hub,
            sites,
            takes_all,
            on_newcomer,
        )
        self._masked = bool(plan.job.privacy.secure_aggregation)
        self._shapes = update_shapes(Network(plan.work.module))
        self._cohort: list[int] = []
        self.processes = len(sites)

    @cached_property
    def _host(self) -> Host:
        return Host(self._plan.work, Network(copy.deepcopy(self._plan.work.module)).allocate().module)

    @property
    def learner(self) -> Learner:
        self._host.learner.network.allocate()
        return self._host.learner

    def muster(self, drawn: list[int], rng: np.random.Generator) -> list[int]:
        ready = self._hub.await_quorum()
        if newcomers := natural_order(list(ready - set(self._sites))):
            self._sites += newcomers
            self._on_newcomer()
        present = [client for client, site in enumerate(self._sites) if site in ready]
        cohort = sorted(set(drawn) & set(present))
        stand_ins = rng.permutation(sorted(set(present) - set(drawn))).tolist()
        self._cohort = sorted(cohort + stand_ins[: None if self._takes_all else len(drawn) - len(cohort)])
        return self._cohort

    def run(self, call: Call, clients: list[int]) -> Answer:
        if self._masked and len(clients) < FEWEST_SITES:
            if not self._plan.job.clients.dropout and call.turn == 1:
                raise FedloomError(
                    f"The algorithm sums over {len(clients)} clients, but secure aggregation needs {FEWEST_SITES}. "
                    "Set privacy.secure_aggregation = false."
                )
            log.warning(f"Round {call.round} is skipped: fewer than {FEWEST_SITES} of its sites are left.")
            return Answer([], {}, [], 0, dropped=tuple(clients))
        numbers, states = {site: client for client, site in enumerate(self._sites)}, self._plan.work.states
        assert isinstance(states, StatesElsewhere)

        def step(site: str) -> Step:
            return Step(call.for_clients([numbers[site]]), numbers[site], states.saved.get(numbers[site], 0))

        poll = Poll(
            step,
            [self._sites[client] for client in clients],
            min(self._hub.quorum, len(clients)),
            f"round {call.round}: {call.step}",
            _SPARE_BYTES + _MODELS_IN_A_REPLY * max(4 * self._shapes[0][0], payload_bytes(flatten(call.message)[0])),
            self._fault,
            call.summed,
            opened=partial(self._opened, call),
        )
        tally = take_poll(self._hub, poll, self._masked)
        replies = [Replies(form, [numbers[site] for site in sites], content) for form, sites, content in tally.replies]
        left_out = {numbers[site]: reason for site, reason in tally.left_out.items()}
        if self._masked and replies and (fault := self._fault(replies[0].content)):
            replies, left_out = [], left_out | dict.fromkeys(replies[0].clients, fault)
        if clients and not replies and not left_out:
            if call.turn == 1 and clients == self._cohort:
                raise CohortLost
            log.warning(f"Round {call.round} is skipped: too few of its sites replied.")
        heard = left_out.keys() | {client for own in replies for client in own.clients}
        wrote_state = [numbers[site] for site in tally.wrote_state]
        return Answer(replies, left_out, wrote_state, tally.bytes_up, dropped=tuple(set(clients) - heard))

    def score(self, weights: Weights, split: Split) -> Sums:
        if split in self._plan.work.examples:
            network, sums = self.learner.network, self._host.score(weights, split)
            network.release()  # between scores, a large model would only take up room
            return sums
        self._hub.await_quorum()
        fewest, rows = fewest_to_score(self._masked)
        sites = natural_order([site for site, seat in self._hub.seats().items() if split in seat.can_score])
        poll = Poll(
            lambda _: Score(weights, split), sites, fewest, "scoring", _SPARE_BYTES, self._odd_sums, can_wait=False
        )
        replies = [own for own in take_poll(self._hub, poll, self._masked).replies if not self._odd_sums(own[2])]
        _, scorers, sums = max(replies, key=lambda own: len(own[1]), default=("", [], {}))
        if len(scorers) < fewest:
            log.warning(f"No {split} score: it needs {fewest} sites, each with {rows} held-out rows or more.")
            raise NothingToAverage
        return sums

    def _opened(self, call: Call, envelope: Any) -> Any:
        passage = self._plan.work.passage
        try:
            return (
                (passage.received(envelope[0], call, *self._shapes[0]), *envelope[1:])
                if passage.acts_on(call)
                else envelope
            )
        except (AttributeError, LookupError, RuntimeError, TypeError) as error:  # it holds other things than it should
            raise ValueError from error

    def _fault(self, envelope: Any) -> str | None:
        accounts = blank_accounts(self._plan.parts.algorithm.takes_unlabeled)
        if type(envelope) is not tuple or form_of(*flatten(envelope[1:])) != form_of(*flatten(accounts)):
            return WRONG_SHAPE
        try:
            return fault_in(envelope, flatten(envelope)[0], self._shapes)
        except AttributeError:  # a record that holds something other than it should
            return WRONG_SHAPE

    def _odd_sums(self, sums: Any) -> str | None:
        return fault_unless_finite(sums) if form_of(*flatten(sums)) == self._sums_form else WRONG_SHAPE

    @cached_property
    def _sums_form(self) -> Any:
        return form_of(*flatten(self._plan.work.task.target.blank_sums()))
