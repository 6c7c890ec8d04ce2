"""The server's half of our own recipes. It needs only the mean change."""

from typing import Self

import torch

from fedloom.algorithms.base import Server, Situation
from fedloom.algorithms.fedavgm import MomentumState
from fedloom.algorithms.server_only import ServerTraining
from fedloom.job.schema import Fraction, NonNegative
from fedloom.training.turning import can_turn, turn_
from fedloom.weights import Update, Weights


class TurningMean(ServerTraining):
    beta: Fraction | None = None
    mean_turn: NonNegative | None = None

    needs_classes = True
    takes_labels = True

    def suited(self, situation: Situation) -> Self:
        return super().suited(situation).filled(beta=0.0, mean_turn=0.0)

    def start(self, weights: Weights) -> MomentumState:
        return MomentumState(weights, torch.zeros_like(weights.parameters))

    def moved(self, state: MomentumState, update: Update, server: Server, pace: float = 1.0) -> MomentumState:
        """Each convolution turns along the orthogonalised momentum. The server then trains on its labels, if any."""
        velocity = update.change.mean.add(state.velocity, alpha=self.beta)
        weights = state.weights.updated(update, velocity)
        if self.mean_turn and pace:
            network = server.learner.network
            flats = weights.parameters, velocity, state.weights.parameters
            for weight, direction, start in zip(*(network.split(own, False).values() for own in flats), strict=True):
                if can_turn(weight):
                    turn_(weight.copy_(start), direction, self.mean_turn * pace * server.annealing)
        weights = self.train_on_labels(weights, server) if server.has_labels else weights
        return state.replace(weights=weights, velocity=velocity)
