"""Our recipe for long tails. It needs only sums. docs/long-tails.md gives the reasons for its parts."""

import math
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fedloom.algorithms.base import Server, Situation
from fedloom.algorithms.client import Client
from fedloom.algorithms.distilling import divergence
from fedloom.algorithms.fedavgm import MomentumState
from fedloom.algorithms.turning_mean import TurningMean
from fedloom.data.table import Array
from fedloom.job.schema import NonNegative
from fedloom.messages import Weighted
from fedloom.training.lesson import Step
from fedloom.weights import Update, Weights

_EVEN_SHARE = 0.01  # of a client's prior, so that one with a single class still has something to learn
_MAIN_CLASS_WORTH = 0.2
_MOST_EPOCHS = 16
_STEPS_BY_WORTH = 2


class LongTail(TurningMean):
    retention: NonNegative = 1.0

    reads_rows = True

    def suited(self, situation: Situation) -> Self:
        own = self.filled(beta=0.5, mean_turn=0.3) if situation.from_scratch else self
        return TurningMean.suited(own, situation)

    def train_defaults(self, situation: Situation) -> dict[str, Any]:
        if not situation.from_scratch:
            return super().train_defaults(situation)
        is_images = situation.task.name == "image-classification"
        return super().train_defaults(situation) | {
            "steps": 80 if is_images else 20,
            "lr": 0.05 if is_images else 0.02,
            "momentum": 0.9,
            "weight_decay": 0.0 if is_images else 5e-4,
            "clip_gradient": 2.0,
            "augment": situation.weak_views,
        }

    def round(self, state: MomentumState, server: Server) -> MomentumState:
        return self.moved(state, server.sum(self.train, state.weights), server)

    async def train(self, client: Client, weights: Weights) -> Update:
        recipe, targets = client.recipe, client.targets
        counts = np.bincount(targets, minlength=client.classes)
        chances = counts[targets] ** -0.5
        steps = min(recipe.steps or 0, math.ceil(_STEPS_BY_WORTH * worth(counts)))
        wanted = steps * recipe.batch_size or client.rows * (recipe.epochs or 1)
        rows = client.rng.choice(client.rows, min(wanted, _MOST_EPOCHS * client.rows), p=chances / chances.sum())
        step = recipe.step or self._step(client, weights, log_prior(counts))
        trained = await client.train(weights, rows=rows, epochs=1, step=step, nesterov=recipe.rule.momentum > 0)
        return Update(*(Weighted.of(part, worth(counts)) for part in (trained.change, trained.statistics)))

    def _step(self, client: Client, weights: Weights, prior: Tensor) -> Step:
        loss = client.recipe.loss or functional.cross_entropy
        teacher = client.frozen(weights) if self.retention else None

        def step(model: nn.Module, inputs: Tensor, targets: Tensor) -> Tensor:
            outputs = model(inputs).float()[:, : len(prior)]
            own = loss(outputs + prior.to(outputs.device), targets)
            if teacher is None:
                return own
            return own + self.retention * forgetting(teacher(inputs)[:, : len(prior)], outputs, targets)

        return step


def log_prior(counts: Array) -> Tensor:
    """Of the rows as they are drawn: each class by the root of its count."""
    shares = np.sqrt(counts) / np.sqrt(counts).sum()
    return torch.from_numpy(np.log((1 - _EVEN_SHARE) * shares + _EVEN_SHARE / len(counts))).float()


def worth(counts: Array) -> float:
    """A client's weight in the mean. Its commonest class teaches little by itself."""
    return float(np.sqrt(counts).sum() - (1 - _MAIN_CLASS_WORTH) * math.sqrt(counts.max()))


def forgetting(before: Tensor, now: Tensor, targets: Tensor) -> Tensor:
    """How far the odds among each row's wrong classes have moved (Lee et al. 2022)."""
    before, now = (own.float().scatter(1, targets[:, None], -1e4) for own in (before, now))
    return divergence(before, now)
