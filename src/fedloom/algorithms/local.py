"""The lower bound: each client trains its own model, in the rounds for which it is drawn, and shares nothing."""

import statistics
from typing import Any

from fedloom.aggregation.total import add_up
from fedloom.algorithms.base import Algorithm, Scores, Server, Split, State
from fedloom.algorithms.client import Client, Training
from fedloom.weights import Weights


class LocalState(State):
    """`weights` is the model of the largest client that has trained; it is the one exported."""

    initial: Weights
    largest: tuple[int, int]  # that client's rows and number


class Local(Algorithm):
    client_steps = ("train", "own_model", "own_scores")
    gathers = True
    federated = False
    shares_model = False

    def start(self, weights: Weights) -> LocalState:
        return LocalState(weights, weights, (0, 0))

    def round(self, state: Any, server: Server) -> State:
        sizes = server.gather(self.train, (state.initial, server.progress))
        largest = max(state.largest, *((rows, client) for client, rows in sizes.items()))
        return LocalState(server.gather(self.own_model, clients=[largest[1]])[largest[1]], state.initial, largest)

    def score(self, state: LocalState, server: Server, split: Split) -> Scores:
        """The plain mean, over listed clients that have trained, of each one's scores on all held-out rows."""
        replies = [reply for reply in server.gather(self.own_scores, split, server.listed).values() if reply]
        if not replies:
            return server.score(state.weights, split)
        target = server.learner.task.target
        each = [target.metrics(sums) for sums, _ in replies]
        means = {name: statistics.fmean(own[name] for own in each) for name in each[0]}
        details = target.details(add_up(sums for sums, _ in replies)) | {"models": len(each)}
        return Scores(means, details, {client: scores for _, own in replies for client, scores in own.items()})

    async def train(self, client: Client, message: tuple[Weights, float]) -> Any:
        trained = await self.own_lesson(client, client.state or message[0], message[1])
        if not trained.change.is_finite():
            return float("nan")  # so that the client is reported, and keeps its last model
        client.state = trained.weights
        return client.rows

    def own_lesson(self, client: Client, weights: Weights, progress: float) -> Training:
        return client.train(weights)

    def own_model(self, client: Client, _: None) -> Weights:
        return client.state

    def own_scores(self, client: Client, split: Split) -> Any:
        return client.state and client.score(client.state, split)
