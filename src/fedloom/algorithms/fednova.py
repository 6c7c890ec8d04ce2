"""FedNova (Wang et al. 2020): clients that take more steps do not pull the model further their way.

With p_k a client's share of the rows and a_k its effective steps: w += (sum p_k a_k) * sum p_k (w_k - w) / a_k.
"""

from fedloom.algorithms.base import Algorithm, Server, State
from fedloom.algorithms.client import Client
from fedloom.messages import Record, Weighted
from fedloom.weights import Update, Weights


class NovaReply(Record):
    update: Update
    steps: Weighted


class FedNova(Algorithm):
    needs_mean = True
    needs_sgd = True
    sends_more = True

    def round(self, state: State, server: Server) -> State:
        total = server.sum(self.train, state.weights)
        step = total.steps.mean * total.update.change.total / total.steps.weight
        return State(state.weights.updated(total.update, step))

    async def train(self, client: Client, weights: Weights) -> NovaReply:
        trained = await client.train(weights)
        steps = trained.effective_steps
        return NovaReply(trained.update(weight=client.rows / steps), Weighted.of(steps, client.rows))
