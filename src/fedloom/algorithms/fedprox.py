"""FedProx (Li et al. 2020): clients add (mu / 2) * |w - w_global|^2 to their loss."""

from typing import Any, ClassVar

from fedloom.algorithms.client import Client
from fedloom.algorithms.fedavg import FedAvg
from fedloom.job.schema import NonNegative
from fedloom.weights import Update, Weights


class FedProx(FedAvg):
    mu: NonNegative = 0.01

    # Adam enlarges a small pull, which then drags each word back between the batches that hold it.
    text_defaults: ClassVar[dict[str, Any]] = {"mu": 0.001}

    async def train(self, client: Client, weights: Weights) -> Update:
        trained = await client.train(weights, pull=self.mu)
        return trained.update()
