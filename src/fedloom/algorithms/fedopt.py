"""FedOpt (Reddi et al. 2021): the server treats the mean change D as a gradient.

m = beta1 * m + (1 - beta1) * D, then w += lr * m / (sqrt(v) + eps), with no bias correction; SGD has no divisor.
"""

from typing import Any, ClassVar, Literal, Self

import torch
from pydantic import model_validator
from torch import Tensor

from fedloom.algorithms.base import Server, State
from fedloom.algorithms.fedavg import FedAvg
from fedloom.job.schema import Fraction, Positive
from fedloom.weights import Weights

_DEFAULTS = {
    "sgd": {"lr": 1.0, "beta1": 0.0},
    "adagrad": {"lr": 0.1, "beta1": 0.0, "eps": 1e-3},
    "adam": {"lr": 0.01, "beta1": 0.9, "beta2": 0.99, "eps": 1e-3},
    "yogi": {"lr": 0.01, "beta1": 0.9, "beta2": 0.99, "eps": 1e-3},
}


class MomentsState(State):
    first: Tensor
    second: Tensor


class FedOpt(FedAvg):
    optimizer: Literal["sgd", "adagrad", "adam", "yogi"] = "adam"
    lr: Positive
    beta1: Fraction
    beta2: Fraction | None = None
    eps: Positive | None = None

    # Clients that use Adam have scaled their steps already, so the server only adds momentum.
    text_defaults: ClassVar[dict[str, Any]] = {"optimizer": "sgd", "lr": 1.3, "beta1": 0.3}

    @model_validator(mode="before")
    @classmethod
    def _defaults_of_the_optimizer(cls, values: dict[str, Any]) -> dict[str, Any]:
        return _DEFAULTS.get(str(values.get("optimizer")), _DEFAULTS["adam"]) | values

    @model_validator(mode="after")
    def _no_idle_parameter(self) -> Self:
        for key in ("beta2", "eps"):
            if getattr(self, key) is not None and key not in _DEFAULTS[self.optimizer]:
                raise ValueError(f"{self.optimizer} does not use {key}. Remove it.")
        return self

    def start(self, weights: Weights) -> MomentsState:
        zeros = torch.zeros_like(weights.parameters)
        return MomentsState(weights, zeros, torch.empty(0) if self.eps is None else zeros + self.eps**2)

    def round(self, state: MomentsState, server: Server) -> MomentsState:
        update = server.sum(self.train, state.weights)
        change = update.change.mean
        first = state.first.lerp(change, 1 - self.beta1)
        second = state.second if self.eps is None else self._second_moment(state.second, change.square())
        step = change.copy_(first) if self.eps is None else torch.div(first, second.sqrt().add_(self.eps), out=change)
        return MomentsState(state.weights.updated(update, step.mul_(self.lr)), first, second)

    def _second_moment(self, second: Tensor, squared: Tensor) -> Tensor:
        if self.beta2 is None:
            return second + squared
        if self.optimizer == "adam":
            return second.lerp(squared, 1 - self.beta2)
        return second - (1 - self.beta2) * squared * (second - squared).sign()
