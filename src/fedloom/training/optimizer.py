"""SGD, Adam and AdamW with torch.optim's arithmetic, and the gradient corrections that algorithms ask for.

torch.optim is not used because it imports torch's compiler, which costs more than a second at start-up, and because
the batched executor steps tensors whose first dimension shrinks as clients finish.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

_BETAS = (0.9, 0.999)
_EPSILON = 1e-8


@dataclass(frozen=True)
class StepRule:
    name: Literal["sgd", "adam", "adamw"]
    lr: float
    momentum: float = 0.0
    nesterov: bool = False
    weight_decay: float = 0.0
    clip: float = 0.0  # the largest norm of the loss's gradient; 0 for any
    pull: float = 0.0  # adds pull * (w - w_start) to each gradient

    def effective_steps(self, steps: int) -> float:
        """How far SGD moves under a constant gradient of 1, in units of lr (FedNova's a)."""
        rho = self.momentum
        total = (steps - rho * (1 - rho**steps) / (1 - rho)) / (1 - rho)
        return steps + rho * total if self.nesterov else total


class Optimizer:
    def __init__(
        self, rule: StepRule, tensors: Sequence[Tensor], shifts: Sequence[Tensor] | None, stacked: bool
    ) -> None:
        """`shifts` are added to the gradients at every step. If `stacked`, the first dimension is the client."""
        self._rule, self._stacked = rule, stacked
        self._steps = 0
        self._state = {"values": [tensor.detach() for tensor in tensors]}
        if rule.pull:
            self._state["starts"] = [tensor.detach().clone() for tensor in tensors]
        if shifts is not None:
            self._state["shifts"] = list(shifts)
        moments = ["first", "second"] if rule.name != "sgd" else ["first"] if rule.momentum else []
        self._state |= {name: [torch.zeros_like(tensor) for tensor in tensors] for name in moments}

    def keep_first(self, count: int) -> None:
        """From now on, steps only the first `count` entries of each tensor."""
        self._state = {name: [tensor[:count] for tensor in tensors] for name, tensors in self._state.items()}

    def step(self, all_gradients: Sequence[Tensor | None]) -> None:
        """A tensor without a gradient stays as it is. Gradients are not written to: autograd may share them."""
        rule, state = self._rule, self._state
        gradients: Sequence[Tensor] = [gradient for gradient in all_gradients if gradient is not None]
        if not gradients:
            return
        if len(gradients) < len(all_gradients):
            used = [index for index, gradient in enumerate(all_gradients) if gradient is not None]
            state = {name: [tensors[index] for index in used] for name, tensors in state.items()}
        values = state["values"]
        self._steps += 1
        if rule.clip:
            gradients = self._clipped(gradients)
        if "shifts" in state:
            gradients = torch._foreach_add(list(gradients), state["shifts"])
        if rule.pull:
            gradients = torch._foreach_add(
                list(gradients), torch._foreach_sub(values, state["starts"]), alpha=rule.pull
            )
        if rule.weight_decay and rule.name == "adamw":
            torch._foreach_mul_(values, 1 - rule.lr * rule.weight_decay)
        elif rule.weight_decay:
            gradients = torch._foreach_add(list(gradients), values, alpha=rule.weight_decay)
        if rule.name == "sgd":
            self._sgd(values, list(gradients), state.get("first"))
        else:
            self._adam(values, list(gradients), state["first"], state["second"])

    def _clipped(self, gradients: Sequence[Tensor]) -> list[Tensor]:
        count = len(gradients[0]) if self._stacked else 1
        norms = torch.stack([torch.linalg.vector_norm(gradient.reshape(count, -1), dim=1) for gradient in gradients])
        factors = (self._rule.clip / (torch.linalg.vector_norm(norms, dim=0) + 1e-6)).clamp(max=1)
        return [
            gradient * factors.view([count] * (gradient.ndim > 0) + [1] * (gradient.ndim - 1)) for gradient in gradients
        ]

    def _sgd(self, values: list[Tensor], gradients: list[Tensor], velocities: list[Tensor] | None) -> None:
        rule = self._rule
        if velocities is not None:
            torch._foreach_mul_(velocities, rule.momentum)
            torch._foreach_add_(velocities, gradients)
            torch._foreach_add_(values, velocities, alpha=-rule.lr * (rule.momentum if rule.nesterov else 1))
        if velocities is None or rule.nesterov:
            torch._foreach_add_(values, gradients, alpha=-rule.lr)

    def _adam(self, values: list[Tensor], gradients: list[Tensor], first: list[Tensor], second: list[Tensor]) -> None:
        beta1, beta2 = _BETAS
        torch._foreach_lerp_(first, gradients, 1 - beta1)
        torch._foreach_mul_(second, beta2)
        torch._foreach_addcmul_(second, gradients, gradients, 1 - beta2)
        correction = math.sqrt(1 - beta2**self._steps)
        divisors = torch._foreach_sqrt(second)
        torch._foreach_add_(divisors, _EPSILON * correction)
        torch._foreach_addcdiv_(values, first, divisors, -self._rule.lr * correction / (1 - beta1**self._steps))
