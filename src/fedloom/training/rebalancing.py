"""Mends a trained classifier's last layer on balanced rows (Kang et al. 2020)."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fedloom.training.optimizer import Optimizer, StepRule, cosine_share

_STEPS, _BATCH = 500, 512
_TAUS = np.linspace(0, 2, 21).tolist()


@dataclass(frozen=True)
class Head:
    weight: Tensor
    bias: Tensor | None

    def __call__(self, features: Tensor) -> Tensor:
        return functional.linear(features, self.weight, self.bias)

    def scaled(self, factors: Tensor) -> Head:
        return Head(self.weight * factors[:, None], None if self.bias is None else self.bias * factors)


def crt(head: Head, features: Tensor, targets: Tensor, rng: np.random.Generator) -> Head:
    """Trains the layer anew. The features are standardised meanwhile, so that one rate suits every model."""
    centre = features.mean(0) * (head.bias is not None)
    scale = (features - centre).square().mean().sqrt().clamp(min=1e-12)
    standard = (features - centre) / scale
    weight, bias = torch.zeros_like(head.weight), torch.zeros(len(head.weight))
    rule = StepRule("adam", 0.2 / math.sqrt(features.shape[1]), weight_decay=5e-4)
    fresh = Head(weight, None if head.bias is None else bias)
    _descend(rule, [weight, bias], lambda rows: fresh(standard[rows]), targets, rng)
    return Head(weight / scale, None if head.bias is None else bias - weight @ centre / scale)


def lws(head: Head, features: Tensor, targets: Tensor, rng: np.random.Generator) -> Head:
    """Learns one factor for each class's logit."""
    logits, factors = head(features), torch.ones(len(head.weight))
    _descend(StepRule("adam", 0.02), [factors], lambda rows: logits[rows] * factors, targets, rng)
    return head.scaled(factors)


def tau_norm(head: Head, features: Tensor, targets: Tensor, rng: np.random.Generator) -> Head:
    """Drops the bias, and divides each class's row by its norm to the power that scores best on these rows."""
    plain = Head(head.weight, None if head.bias is None else torch.zeros_like(head.bias))
    norms, logits, shares = head.weight.norm(dim=1).clamp(min=1e-12), plain(features), _balancing(targets)
    tau = max(_TAUS, key=lambda tau: float(shares[(logits / norms**tau).argmax(1) == targets].sum()))
    return plain.scaled(norms**-tau)


REBALANCERS = {"crt": crt, "lws": lws, "tau-norm": tau_norm}


def _balancing(targets: Tensor) -> Tensor:
    """Each row's share, where every class counts the same."""
    shares = 1 / targets.bincount()[targets].double()
    return shares / shares.sum()


def _descend(
    rule: StepRule, tensors: list[Tensor], logits: Callable[[Tensor], Tensor], targets: Tensor, rng: np.random.Generator
) -> None:
    optimizer = Optimizer(rule, tensors, None, stacked=False)
    draws = torch.from_numpy(rng.choice(len(targets), (_STEPS, _BATCH), p=_balancing(targets).numpy()))
    for tensor in tensors:
        tensor.requires_grad_()
    for step, rows in enumerate(draws):
        loss = functional.cross_entropy(logits(rows), targets[rows])
        optimizer.step(torch.autograd.grad(loss, tensors, allow_unused=True), cosine_share(step, _STEPS))
    for tensor in tensors:
        tensor.requires_grad_(False)
