"""MOON (Li et al. 2021), without a projection head. It uses nothing that a plug-in could not.

A client draws each row's features towards those of the global model, and away from those of its own last model.
"""

import math
from typing import Annotated

import torch
from pydantic import Field
from torch.nn import functional

from fedloom.algorithms.client import Client
from fedloom.algorithms.fedavg import FedAvg
from fedloom.weights import Update, Weights


class Moon(FedAvg):
    mu: Annotated[float, Field(ge=0)] = 1.0
    temperature: Annotated[float, Field(gt=0)] = 0.5

    needs_classes = True

    @property
    def needs_last_layer(self) -> bool:
        return True

    async def train(self, client: Client, weights: Weights) -> Update:
        others = [client.frozen(own) for own in (weights, client.state)] if client.state else []
        loss = client.loss_function

        def step(model: torch.nn.Module, inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
            outputs, features = client.features(model, inputs)
            near, far = (client.features(own, inputs)[1] for own in others)
            # Less its value for equal models, so that the loss compares with the first round's.
            return loss(outputs, targets) + self.mu * (contrast(features, near, far, self.temperature) - math.log(2))

        trained = await (client.train(weights, step=step) if others else client.train(weights))
        client.state = trained.weights
        return trained.update()


def contrast(features: torch.Tensor, near: torch.Tensor, far: torch.Tensor, temperature: float) -> torch.Tensor:
    margins = functional.cosine_similarity(features, far) - functional.cosine_similarity(features, near)
    return functional.softplus(margins / temperature).mean()
