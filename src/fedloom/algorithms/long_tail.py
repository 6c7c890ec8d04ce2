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
from fedloom.algorithms.server_only import ServerTraining
from fedloom.data.table import Array
from fedloom.job.schema import Fraction, NonNegative
from fedloom.messages import Weighted
from fedloom.training.lesson import Step
from fedloom.training.turning import can_turn, turn_
from fedloom.weights import Update, Weights

_EVEN_SHARE = 0.01  # of a client's prior, so that one with a single class still has something to learn
_MAIN_CLASS_WORTH = 0.2
_MOST_EPOCHS = 16


class LongTail(ServerTraining):
    retention: NonNegative = 1.0
    beta: Fraction | None = None
    mean_turn: NonNegative | None = None

    needs_classes = True
    takes_labels = True

    def suited(self, situation: Situation) -> Self:
        own = {"beta": 0.5, "mean_turn": 0.3} if situation.from_scratch else {"beta": 0.0, "mean_turn": 0.0}
        return super().suited(situation).filled(**own)

    def train_defaults(self, situation: Situation) -> dict[str, Any]:
        if not situation.from_scratch:
            return super().train_defaults(situation)
        is_images = situation.task.name == "image-classification"
        return super().train_defaults(situation) | {
            "steps": 100 if is_images else 20,
            "lr": 0.05 if is_images else 0.02,
            "momentum": 0.9,
            "weight_decay": 5e-4,
            "clip_gradient": 2.0,
            "augment": situation.weak_views,
        }

    def start(self, weights: Weights) -> MomentumState:
        return MomentumState(weights, torch.zeros_like(weights.parameters))

    def round(self, state: MomentumState, server: Server) -> MomentumState:
        update = server.sum(self.train, state.weights)
        velocity = update.change.mean.add(state.velocity, alpha=self.beta)
        weights = state.weights.updated(update, velocity)
        if self.mean_turn:
            network = server.learner.network
            parts = (network.split(flat, on_device=False).values() for flat in (weights.parameters, velocity))
            starts = network.split(state.weights.parameters, on_device=False).values()
            for weight, direction, start in zip(*parts, starts, strict=True):
                if can_turn(weight):
                    turn_(weight.copy_(start), direction, self.mean_turn * server.annealing)
        return MomentumState(self.train_on_labels(weights, server) if server.has_labels else weights, velocity)

    async def train(self, client: Client, weights: Weights) -> Update:
        recipe, targets = client.recipe, client.targets
        counts = np.bincount(targets, minlength=client.classes)
        chances = counts[targets] ** -0.5
        wanted = recipe.steps * recipe.batch_size if recipe.steps else client.rows * (recipe.epochs or 1)
        rows = client.rng.choice(client.rows, min(wanted, _MOST_EPOCHS * client.rows), p=chances / chances.sum())
        step = recipe.step or self._step(client, weights, log_prior(counts))
        trained = await client.train(weights, rows=rows, epochs=1, step=step)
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
