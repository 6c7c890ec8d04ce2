"""Trains a model whose every weight is the sum of two parts, sigma and psi, which take their steps apart."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fedloom.training.learner import Learner, with_gradients
from fedloom.training.lesson import Recipe
from fedloom.training.network import join
from fedloom.training.optimizer import Optimizer
from fedloom.weights import Weights


class Decomposed:
    def __init__(self, learner: Learner, recipe: Recipe, start: Weights, sigma: Tensor, psi: Tensor) -> None:
        """`start` gives the buffers."""
        network = learner.network
        self.module = learner.model(start.replace(parameters=sigma + psi))
        self._views = [network.split(flat.to(network.device, copy=True)) for flat in (sigma, psi)]
        names = [name for name in network.parameters if name not in recipe.held]
        self._weights: list[Tensor] = [network.parameters[name] for name in names]
        self._sigma, self._psi = ([views[name] for name in names] for views in self._views)
        # Adam's step does not depend on the scale of its loss, so there a loss's weight must scale the rate.
        self._is_adam = recipe.rule.name != "sgd"
        gains = learner.gains(recipe.rule, names)
        self._optimizers = [Optimizer(recipe.rule, own, None, False, gains) for own in (self._sigma, self._psi)]

    def step_sigma(self, loss: Tensor, weight: float, rate_share: float) -> None:
        gradients = with_gradients(weight * loss, self._weights)[1]
        self._step(self._optimizers[0], gradients, rate_share * (weight if self._is_adam else 1))

    def step_psi(self, loss: Tensor, weight: float, l1: float, l2: float, rate_share: float) -> None:
        """On weight * loss + l2 * sum((sigma - psi)^2) + l1 * sum(|psi|)."""
        gradients = with_gradients(weight * loss, self._weights)[1]
        pairs = zip(self._sigma, self._psi, gradients, strict=True)
        totals = [penalty_gradient(sigma, psi, l1, l2).add_(0 if own is None else own) for sigma, psi, own in pairs]
        self._step(self._optimizers[1], totals, rate_share * (weight if self._is_adam else 1))

    def parts(self) -> list[Tensor]:
        """Sigma and psi, flat."""
        return [join(list(views.values()), torch.float32) for views in self._views]

    @torch.no_grad()
    def _step(self, optimizer: Optimizer, gradients: Sequence[Tensor | None], rate_share: float) -> None:
        optimizer.step(gradients, rate_share)
        if self._weights:
            torch._foreach_copy_(self._weights, self._sigma)
            torch._foreach_add_(self._weights, self._psi)


def penalty_gradient(sigma: Tensor, psi: Tensor, l1: float, l2: float) -> Tensor:
    return (psi - sigma).mul_(2 * l2).add_(psi.sign(), alpha=l1)
