"""The lower bound: each client trains its own model, in the rounds for which it is drawn, and shares nothing."""

import statistics
from typing import Any

import numpy as np

from fedloom.aggregation.total import add_up
from fedloom.algorithms.base import Algorithm, Scores, Server, Split, State
from fedloom.algorithms.client import Client
from fedloom.tasks.targets import Sums
from fedloom.weights import Weights

_SCORED_CLIENTS = 100


class LocalState(State):
    """`weights` is the model of the largest client that has trained; it is the one exported."""

    initial: Weights
    largest: tuple[int, int]  # that client's rows and number
    scored: list[int]  # the first clients to be drawn, which are a fair sample


class Local(Algorithm):
    client_steps = ("train", "own_model", "own_scores")
    gathers = True
    federated = False
    shares_model = False

    def start(self, weights: Weights) -> LocalState:
        return LocalState(weights, weights, (0, 0), [])

    def round(self, state: LocalState, server: Server) -> LocalState:
        sizes = server.gather(self.train, state.initial)
        largest = max(state.largest, *((rows, client) for client, rows in sizes.items()))
        weights = server.gather(self.own_model, clients=[largest[1]]).get(largest[1]) or state.weights
        newcomers = server.rng.permutation(np.setdiff1d(list(sizes), state.scored)).tolist()
        return LocalState(weights, state.initial, largest, (state.scored + newcomers)[:_SCORED_CLIENTS])

    def score(self, state: LocalState, server: Server, split: Split) -> Scores:
        """The plain mean over clients of each one's scores on the common held-out rows."""
        if not state.scored:
            return server.score(state.weights, split)
        sums, target = server.gather(self.own_scores, split, state.scored), server.learner.task.target
        each = [target.metrics(own) for own in sums.values()]
        means = {name: statistics.fmean(own[name] for own in each) for name in each[0]}
        return Scores(means, target.details(add_up(sums.values())) | {"models": len(each)})

    async def train(self, client: Client, initial: Weights) -> Any:
        trained = await client.train(client.state or initial)
        if not trained.change.is_finite():
            return float("nan")  # so that the client is reported, and keeps its last model
        client.state = trained.weights
        return client.rows

    def own_model(self, client: Client, _: None) -> Weights:
        return client.state

    def own_scores(self, client: Client, split: Split) -> Sums:
        return client.score(client.state, split)
