"""FedAvg (McMahan et al. 2017): the mean of the clients' changes, weighted by their rows."""

from typing import Any

from fedloom.algorithms.base import Algorithm, Server, State
from fedloom.algorithms.client import Client
from fedloom.weights import Weights


class FedAvg(Algorithm):
    def round(self, state: Any, server: Server) -> State:
        update = server.sum(self.train, state.weights)
        return state.replace(weights=state.weights.updated(update))

    async def train(self, client: Client, weights: Weights) -> Any:
        trained = await client.train(weights)
        return trained.update()
