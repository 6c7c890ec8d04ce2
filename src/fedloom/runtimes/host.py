"""Runs client steps and scoring in this process. Every runtime ends in a host."""

import dataclasses
import inspect
from collections.abc import Coroutine, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedloom.aggregation.total import Subtotal, Total, form_of, is_finite, shape_of
from fedloom.algorithms.base import Algorithm
from fedloom.algorithms.client import Client, Pending, Personalising, Setting
from fedloom.data.partitions import Population
from fedloom.data.table import Array
from fedloom.errors import FedloomError, blaming_user_code
from fedloom.job.schema import Stream
from fedloom.messages import LazyVector, Record, Weighted, flatten, formed, map_parts, payload_bytes
from fedloom.runtimes.calls import NOT_FINITE, WRONG_SHAPE, Answer, Call, Replies
from fedloom.runtimes.client_state import States
from fedloom.runtimes.passage import Passage
from fedloom.sparse import Sparse, SparseUpdate
from fedloom.tasks.examples import Examples
from fedloom.tasks.targets import Sums
from fedloom.tasks.task import Task
from fedloom.training.learner import Execution
from fedloom.training.lesson import Lesson, Recipe, Trained, adjusted
from fedloom.training.losses import Ratio
from fedloom.training.network import Network
from fedloom.training.optimizer import cosine_share
from fedloom.training.trainer import Trainer
from fedloom.weights import Update, Weights

_RATE_AFTER_DECAY = 0.1
_SCORING_SPAN = 512


@dataclass(frozen=True)
class Workload:
    """All that a host needs. It is placed once and never changes."""

    algorithm: Algorithm
    passage: Passage
    module: nn.Module
    task: Task
    examples: dict[str, Examples]
    population: Population
    recipe: Recipe
    cosine_rounds: int | None
    test_owners: Array | None
    execution: Execution
    group_size: int
    sample: Tensor
    seed: int
    states: States
    fits_head: bool = False  # before the first round
    has_gaps: bool = False  # some training rows have no label
    stream: Stream | None = None
    personal: Personalising | None = None
    is_private: bool = False
    boosts: Mapping[int, float] = field(default_factory=dict)  # on the changes of simulated faulty clients
    is_site: bool = False  # its replies stay as they are sent

    def on(self, device: str) -> Workload:
        return dataclasses.replace(self, execution=dataclasses.replace(self.execution, device=torch.device(device)))

    def recipe_at(self, round: int, ratios: Tensor | None = None) -> Recipe:
        recipe = self.recipe if ratios is None else dataclasses.replace(self.recipe, loss=Ratio(ratios))
        if self.cosine_rounds is None:
            return recipe
        return adjusted(recipe, {"lr": recipe.rule.lr * annealing(round, self.cosine_rounds)})


def annealing(round: int, rounds: int) -> float:
    return cosine_share(round - 1, rounds) if round <= rounds else _RATE_AFTER_DECAY


class Steps(Record):
    call: Call
    groups: list[list[int]]  # clients that may share training steps
    states: dict[int, Any] | None = None  # for a host that cannot read them itself


class Scoring(Record):
    weights: Weights
    split: str
    spans: list[tuple[int, int]]


class Host:
    def __init__(self, work: Workload, module: nn.Module) -> None:
        """Takes over `module`, a copy of the workload's."""
        self._work = work
        self._trainer = Trainer(module, work.task, work.execution, work.sample if work.group_size > 1 else None)
        self.learner = self._trainer.learner
        self._update_shapes = update_shapes(self.learner.network)

    def serve(self, request: Steps | Scoring) -> Any:
        with blaming_user_code():
            return self._steps(request) if isinstance(request, Steps) else self._score(request)

    def score(self, weights: Weights, split: str) -> Sums:
        """On all rows of the split."""
        return Total.finished(self.serve(Scoring(weights, split, scoring_spans(len(self._work.examples[split])))))

    def _score(self, request: Scoring) -> Subtotal:
        total = Total()
        for span in request.spans:
            total.add(self.learner.score(request.weights, self._work.examples[request.split], np.arange(*span)))
        return total.subtotal()

    def _steps(self, request: Steps) -> Answer:
        call, work = request.call, self._work
        setting = Setting(
            self.learner,
            work.examples,
            work.test_owners,
            work.recipe_at(call.round, call.ratios),
            work.seed,
            call.round,
            call.turn,
            work.has_gaps,
            work.algorithm.takes_unlabeled,
            work.stream,
            work.personal,
            work.is_private,
        )
        sums: dict[Any, tuple[Total, list[int]]] = {}
        singles: list[Replies] = []
        left_out: dict[int, str] = {}
        wrote_state: list[int] = []
        bytes_up = 0
        carried, written = request.states, dict[int, Any]()

        def state_of(client: int) -> Any:
            return (
                work.states.read(client, call.state_versions.get(client, 0)) if carried is None else carried.get(client)
            )

        for numbers in request.groups:
            clients = [Client(n, work.population.rows(n), setting, partial(state_of, n)) for n in numbers]
            for client, reply in zip(clients, self._replies(call, clients), strict=True):
                if client.number in work.boosts:
                    reply = map_parts((Update, Sparse), partial(_boosted, work.boosts[client.number]), reply)
                envelope = reply, *client.accounts()
                leaves, outline = flatten(envelope)
                fault = fault_in(envelope, leaves, self._update_shapes)
                if not fault and work.passage.acts_on(call):
                    leaves, outline = flatten(envelope := (work.passage.sent(reply, call, client), *envelope[1:]))
                bytes_up += payload_bytes(leaves)
                if fault:
                    left_out[client.number] = fault
                    continue
                if work.passage.compress and work.passage.acts_on(call) and not work.is_site:
                    reply = work.passage.received(envelope[0], call, self.learner.network.size)
                    leaves, outline = flatten(envelope := (reply, *envelope[1:]))
                form = form_of(leaves, outline)
                if call.summed:
                    total, members = sums.get(form) or sums.setdefault(form, (Total(), []))
                    total.add_leaves(leaves, outline)
                    members.append(client.number)
                else:
                    content = map_parts((LazyVector, Tensor), _detached, envelope)
                    singles.append(Replies(repr(form), [client.number], content))
                if client.state_changed:
                    if carried is None:
                        work.states.write(client.number, call.number, client.kept)
                    else:
                        written[client.number] = map_parts((LazyVector, Tensor), _detached, client.kept)
                    wrote_state.append(client.number)
            del reply, envelope, leaves  # or the last change would stay while the next group trains
            for total, _ in sums.values():
                total.settle()
        summed = [Replies(repr(form), members, total.subtotal()) for form, (total, members) in sums.items()]
        return Answer(summed + singles, left_out, wrote_state, bytes_up, written)

    def _replies(self, call: Call, clients: Sequence[Client]) -> list[Any]:
        """Runs each step until it awaits training, trains all that wait, and goes on until every step has replied."""
        step = getattr(self._work.algorithm, call.step)
        replies: dict[Client, Any] = {}
        waiting: dict[Client, tuple[Coroutine[Lesson, Any, Any], Lesson]] = {}

        def advance(client: Client, coroutine: Coroutine[Lesson, Any, Any], trained: Trained | None) -> None:
            try:
                lesson = coroutine.send(trained)
            except StopIteration as stop:
                replies[client] = stop.value
                return
            if not isinstance(lesson, Lesson):
                raise FedloomError("A client step can await nothing but client.train(...).")
            waiting[client] = coroutine, lesson

        for client in clients:
            self.learner.draw_from(client.rng)
            reply = step(client, call.own_messages.get(client.number, call.message))
            if inspect.iscoroutine(reply):
                advance(client, reply, None)
            else:
                replies[client] = reply
        while waiting:
            running, waiting = waiting, {}
            results = self._trainer.train([lesson for _, lesson in running.values()])
            for (client, (coroutine, lesson)), trained in zip(running.items(), results, strict=True):
                # The first lesson is the one that starts from the server's model.
                if not (client.loss.weight or lesson.recipe.objective):
                    client.loss = Weighted.of(trained.loss, trained.rows)
                    client.first_loss = Weighted.of(trained.first_loss, trained.rows)
                self.learner.draw_from(client.rng)
                advance(client, coroutine, trained)
        if any(isinstance(reply, Pending | Trained) for reply in replies.values()):
            raise FedloomError("A client step should `await client.train(...)`, then return `trained.update()`.")
        return [replies[client] for client in clients]


def scoring_spans(rows: int) -> list[tuple[int, int]]:
    return [(start, min(rows, start + _SCORING_SPAN)) for start in range(0, rows, _SCORING_SPAN)]


def update_shapes(network: Network) -> tuple[Any, Any]:
    return (network.size,), (
        sum(network.module.get_buffer(n).numel() for n in network.buffer_names + network.counter_names),
    )


def fault_in(envelope: Any, leaves: list[Any], wanted_shapes: tuple[Any, Any]) -> str | None:
    """Why this reply cannot be used."""
    fits: list[bool] = []
    map_parts((Update, SparseUpdate, Sparse), lambda part: fits.append(_fits(part, wanted_shapes)), envelope)
    if not all(fits):
        return WRONG_SHAPE
    if all(map(is_finite, leaves)):
        return None
    # Whole weights may rightly hold infinity, in a buffer that is a mask.
    bounded = map_parts(Weights, lambda weights: weights.replace(buffers=weights.buffers.clamp(-1, 1)), envelope)
    return None if all(map(is_finite, flatten(bounded)[0])) else NOT_FINITE


def _fits(part: Update | SparseUpdate | Sparse, wanted_shapes: tuple[Any, Any]) -> bool:
    if isinstance(part, Update):
        return (shape_of(part.change.total), shape_of(part.statistics.total)) == wanted_shapes
    if isinstance(part, SparseUpdate):
        return _fits(part.change, wanted_shapes) and shape_of(part.statistics) == wanted_shapes[1]
    return part.fits(*wanted_shapes[0])


def _boosted(factor: float, part: Update | Sparse) -> Update | Sparse:
    if isinstance(part, Sparse):
        return part.replace(values=part.values * factor)
    return part.replace(change=part.change.replace(total=part.change.total * factor))


def _detached(value: LazyVector | Tensor) -> Tensor:
    """A reply may be a view of the shared module, which the next client overwrites."""
    return value.detach().to("cpu", copy=True) if isinstance(value, Tensor) else formed(value)
