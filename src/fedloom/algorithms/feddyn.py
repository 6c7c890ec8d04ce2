"""FedDyn (Acar et al. 2021). It uses nothing that a plug-in could not.

A client adds alpha * (w - w_global + d_k) to each gradient, where d_k is the sum of its changes so far. The server adds
the mean of all clients' d_k to the cohort's mean model. Clients count equally.
"""

from typing import Annotated, Any, ClassVar

import torch
from pydantic import Field

from fedloom.algorithms.base import Algorithm, Server, State
from fedloom.algorithms.client import Client
from fedloom.weights import Update, Weights


class DriftState(State):
    drift: torch.Tensor


class FedDyn(Algorithm):
    alpha: Annotated[float, Field(gt=0)] = 0.1

    needs_mean = True
    client_momentum = 0.0
    text_defaults: ClassVar[dict[str, Any]] = {"alpha": 0.001}

    def start(self, weights: Weights) -> DriftState:
        return DriftState(weights, torch.zeros_like(weights.parameters))

    def round(self, state: DriftState, server: Server) -> DriftState:
        update = server.sum(self.train, state.weights)
        drift = state.drift + update.change.total / server.client_count
        return DriftState(state.weights.updated(update, update.change.mean + drift), drift)

    async def train(self, client: Client, weights: Weights) -> Update:
        drift = torch.zeros_like(weights.parameters) if client.state is None else client.state
        trained = await client.train(weights, pull=self.alpha, shift=self.alpha * drift)
        client.state = drift + trained.change.tensor()
        return trained.update(weight=1)
