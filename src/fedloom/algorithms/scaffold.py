"""SCAFFOLD (Karimireddy et al. 2020, option II): control variates cancel each client's drift.

Clients step along g - c_k + c, then set c_k' = c_k - c + (w - w_k) / (steps * lr). The server keeps c equal to the mean
of all clients' c_k. The paper counts clients equally. Here the model and c are both weighted by rows unless
`weighting` says otherwise, so that the optimum is that of the pooled rows, as under FedAvg.
"""

from typing import Literal

import torch
from torch import Tensor

from fedloom.algorithms.base import Algorithm, Server, State
from fedloom.algorithms.client import Client
from fedloom.job.schema import Positive
from fedloom.messages import Record
from fedloom.weights import Update, Weights


class ScaffoldState(State):
    control: Tensor


class ScaffoldReply(Record):
    update: Update
    control_change: Tensor


class Scaffold(Algorithm):
    lr: Positive = 1.0
    weighting: Literal["rows", "equal"] = "rows"

    needs_mean = True
    needs_sgd = True
    sends_more = True
    client_momentum = 0.0

    def start(self, weights: Weights) -> ScaffoldState:
        return ScaffoldState(weights, torch.zeros_like(weights.parameters))

    def round(self, state: ScaffoldState, server: Server) -> ScaffoldState:
        total = server.sum(self.train, state)
        everyone = server.row_count if self.weighting == "rows" else server.client_count
        weights = state.weights.updated(total.update, self.lr * total.update.change.mean)
        return ScaffoldState(weights, state.control + total.control_change / everyone)

    async def train(self, client: Client, message: ScaffoldState) -> ScaffoldReply:
        own = torch.zeros_like(message.control) if client.state is None else client.state
        trained = await client.train(message.weights, shift=message.control - own)
        distance = trained.effective_steps * trained.lr
        change = (trained.change / -distance).tensor() - message.control if distance else torch.zeros_like(own)
        client.state = own + change
        weight = client.rows if self.weighting == "rows" else 1
        return ScaffoldReply(trained.update(weight), weight * change)
