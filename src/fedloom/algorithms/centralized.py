"""The upper bound: training on the pooled rows, with as many examples in a round as a federated round has."""

from fedloom.algorithms.base import Algorithm, Server, State
from fedloom.algorithms.client import Client
from fedloom.weights import Update, Weights


class Centralized(Algorithm):
    federated = False
    pools_rows = True

    def round(self, state: State, server: Server) -> State:
        update = server.sum(self.train, (state.weights, server.per_round, server.client_count))
        return State(state.weights.updated(update))

    async def train(self, client: Client, message: tuple[Weights, int, int]) -> Update:
        weights, per_round, client_count = message
        if client.recipe.steps:
            trained = await client.train(weights, steps=client.recipe.steps * per_round)
        elif per_round < client_count:
            share = max(1, round(client.rows * per_round / client_count))
            trained = await client.train(weights, rows=client.rng.choice(client.rows, share, replace=False))
        else:
            trained = await client.train(weights)
        return trained.update()
