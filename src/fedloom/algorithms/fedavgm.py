"""FedAvgM (Hsu et al. 2019): momentum on the server. With D the mean change: v = beta * v + D; w += lr * v."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from fedloom.algorithms.base import Server, State
from fedloom.algorithms.fedavg import FedAvg
from fedloom.job.schema import Fraction, Positive
from fedloom.weights import Weights


class MomentumState(State):
    velocity: Tensor


class FedAvgM(FedAvg):
    beta: Fraction = 0.9
    lr: Positive = 1.0
    nesterov: bool = False

    client_momentum = 0.0  # the two would multiply
    text_defaults: ClassVar[dict[str, Any]] = {"beta": 0.5, "nesterov": True}  # such runs have few rounds

    def server_gain(self) -> float:
        return 1 / (1 - self.beta)

    def start(self, weights: Weights) -> MomentumState:
        return MomentumState(weights, torch.zeros_like(weights.parameters))

    def round(self, state: MomentumState, server: Server) -> MomentumState:
        update = server.sum(self.train, state.weights)
        change = update.change.mean
        velocity = change.add(state.velocity, alpha=self.beta)
        step = change.add_(velocity, alpha=self.beta) if self.nesterov else change.copy_(velocity)
        return MomentumState(state.weights.updated(update, step.mul_(self.lr)), velocity)
