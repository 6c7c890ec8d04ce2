"""FedBE (Chen and Chao 2021): the mean model learns from an ensemble that is sampled around the clients' models.

The sampling is that of the authors' code, which differs from their paper's.
"""

from collections.abc import Sequence
from typing import Self

import numpy as np
import torch
from torch import Tensor

from fedloom.algorithms.base import Server, Situation, State
from fedloom.algorithms.distilling import gather_models, imitating
from fedloom.algorithms.finetune import ServerSteps
from fedloom.job.schema import Count, NonNegative
from fedloom.training.lesson import Objective
from fedloom.training.optimizer import Memory, StepRule
from fedloom.weights import Weights

_SNAPSHOT_STEPS = 25


class FedBE(ServerSteps):
    samples: Count = 10
    spread: NonNegative = 0.1
    with_clients: bool = True  # their own models teach too
    average_after: Count | None = None  # from this step on, the student's weights are averaged (SWA)

    gathers = True
    needs_classes = True

    @property
    def needs_unlabeled(self) -> bool:
        return True

    def suited(self, situation: Situation) -> Self:
        return self.filled(lr=1e-3)

    def round(self, state: State, server: Server) -> State:
        mean, models = gather_models(server, self.train, state.weights)
        start, sizes = state.weights.parameters, [own.numel() for own in server.learner.network.parameters.values()]
        changes = torch.stack([model.parameters - start for model in models])
        # Buffers are not sampled, since a variance could turn negative.
        sampled = [
            mean.replace(parameters=start + sampled_change(changes, sizes, self.spread, server.rng))
            for _ in range(self.samples)
        ]
        teachers = [server.learner.frozen(model) for model in (mean, *sampled, *models * self.with_clients)]
        objective = imitating(server, teachers, lambda outputs: sharpened(torch.stack(outputs)), self.steps)
        return State(self._distil(mean, objective, server))

    def _distil(self, weights: Weights, objective: Objective, server: Server) -> Weights:
        assert self.lr
        rows, size, rule = server.unlabeled, server.unlabeled_batch_size, StepRule("sgd", self.lr, momentum=0.9)
        stops = [*range(self.average_after or self.steps, self.steps, _SNAPSHOT_STEPS), self.steps]
        total = torch.zeros_like(weights.parameters)
        memory: Memory | None = Memory()
        for steps in np.diff([0, *stops]).tolist():
            trained = rows.minimise(weights, rule, objective, steps, memory)
            weights, memory, total = trained.weights, trained.memory, total + trained.weights.parameters
        if len(stops) == 1:
            return weights
        averaged = weights.replace(parameters=total / len(stops))
        return server.learner.with_fresh_statistics(averaged, rows.batches(_SNAPSHOT_STEPS, size))


def sampled_change(changes: Tensor, sizes: Sequence[int], spread: float, rng: np.random.Generator) -> Tensor:
    """For each tensor: a direction drawn around those of the clients' changes, at their mean length."""
    pieces = []
    for piece in changes.split(list(sizes), dim=1):
        lengths = piece.norm(dim=1, keepdim=True)
        directions = piece / lengths.clamp(min=1e-12)
        noise = torch.from_numpy(rng.standard_normal(piece.shape[1], np.float32))
        pieces.append(lengths.mean() * (directions.mean(0) + spread * directions.std(0, correction=0) * noise))
    return torch.cat(pieces)


def sharpened(logits: Tensor) -> Tensor:
    """The logits of the models' mean probability, squared and renormalised."""
    return 2 * logits.log_softmax(2).logsumexp(0)
