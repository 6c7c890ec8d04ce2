"""The server's labels alone, trained as well as we can: what a method that uses them has to beat."""

import dataclasses
import math
from typing import Any, Self

from fedloom.algorithms.base import Algorithm, Server, Situation, State
from fedloom.job.schema import Count, NonNegative, Optimizer, Positive, Views
from fedloom.training.optimizer import StepRule
from fedloom.weights import Weights

_ROUNDS = 40
_STATISTICS_BATCHES, _STATISTICS_ROWS = 4, 250


class ServerTraining(Algorithm):
    """Base of the methods whose server trains on its labels in every round. [train] is for clients, and is not used."""

    steps: Count | None = None
    batch_size: Count = 32
    optimizer: Optimizer | None = None
    lr: Positive | None = None
    weight_decay: NonNegative | None = None
    turn: NonNegative | None = None
    augment: Views | None = None

    def suited(self, situation: Situation) -> Self:
        labels, has_views = max(1, situation.server_labels), situation.strong_views != "none"
        epoch = math.ceil(labels / self.batch_size)
        own = self.filled(optimizer="sgd" if situation.from_scratch else "adamw", augment=situation.strong_views)
        if own.optimizer != "sgd":
            return own.filled(steps=min(100, max(5, epoch)), lr=situation.adam_rate, weight_decay=0.0, turn=0.0)
        steps = min(300, max(100, 6 * epoch)) if has_views else min(300, max(15, epoch))
        # Orthogonalising enlarges whatever is steady in a gradient, so even a slight decay would cost points.
        decay = 0.0 if situation.task.name == "image-classification" else min(0.02, float(f"{2 / labels:.2g}"))
        return own.filled(steps=steps, lr=0.05, weight_decay=decay, turn=0.03)

    def train_defaults(self, situation: Situation) -> dict[str, Any]:
        return {"schedule": "cosine"}

    def planned_rounds(self) -> int | None:
        return _ROUNDS

    def train_on_labels(self, weights: Weights, server: Server) -> Weights:
        """The rate falls to zero within the round, from a start that falls over the rounds."""
        assert self.steps and self.optimizer and self.lr and self.weight_decay is not None and self.turn is not None
        rows, share = server.labeled, server.annealing
        rule = StepRule(self.optimizer, self.lr * share, weight_decay=self.weight_decay, clip=2.0)
        if self.optimizer == "sgd":
            rule = dataclasses.replace(rule, momentum=0.9, nesterov=True, turn=self.turn * share)
        held = rows.recipe.held
        trained = rows.take_steps(
            weights, rule, self.steps, self.batch_size, augment=self.augment, cosine=True, held=held
        )
        # The statistics of strong views would misfit the plain rows that the model is for.
        plain = rows.batches(
            min(_STATISTICS_BATCHES, math.ceil(len(rows) / _STATISTICS_ROWS)), _STATISTICS_ROWS, "none"
        )
        return server.learner.with_fresh_statistics(trained.weights, plain)


class ServerOnly(ServerTraining):
    federated = False
    asks_clients = False

    @property
    def needs_labels(self) -> bool:
        return True

    def round(self, state: State, server: Server) -> State:
        return State(self.train_on_labels(state.weights, server))
