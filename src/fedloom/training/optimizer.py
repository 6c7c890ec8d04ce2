"""SGD, Adam and AdamW with torch.optim's arithmetic, and the gradient corrections that algorithms ask for.

torch.optim is not used because it imports torch's compiler, which costs more than a second at start-up, and because
the batched executor steps tensors whose first dimension shrinks as clients finish.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from fedloom.messages import Record
from fedloom.training.turning import can_turn, turn_

_ADAM: dict[str, Any] = {
    "beta1": 0.9,
    "beta2": 0.999,
    "weight_decay": 0.0,
    "amsgrad": False,
    "maximize": False,
}


@dataclass(frozen=True)
class StepRule:
    name: Literal["sgd", "adam", "adamw"]
    lr: float
    momentum: float = 0.0
    nesterov: bool = False
    weight_decay: float = 0.0
    clip: float = 0.0  # the largest norm of the loss's gradient; 0 for any
    pull: float = 0.0  # adds pull * (w - w_start) to each gradient
    eps: float = 1e-8  # Adam's
    embedding_gain: float = 1.0  # the table of words takes so many times the rate
    turn: float = 0.0  # under SGD with momentum: a convolution's step is orthogonalised, to this share of its norm

    def effective_steps(self, steps: int) -> float:
        """How far SGD moves under a constant gradient of 1, in units of lr (FedNova's a)."""
        rho = self.momentum
        total = (steps - rho * (1 - rho**steps) / (1 - rho)) / (1 - rho)
        return steps + rho * total if self.nesterov else total


class Memory(Record):
    """What an optimiser has gathered, for one that is to go on from there."""

    steps: int = 0
    moments: dict[str, list[Tensor]] | None = None


def cosine_share(step: int, steps: int) -> float:
    return (1 + math.cos(math.pi * step / steps)) / 2


class Optimizer:
    def __init__(
        self,
        rule: StepRule,
        tensors: Sequence[Tensor],
        shifts: Sequence[Tensor] | None,
        stacked: bool,
        gains: Sequence[float] | None = None,
        memory: Memory | None = None,
    ) -> None:
        """`shifts` are added to the gradients at every step. If `stacked`, the first dimension is the client.

        `gains` multiply the rate, one for each tensor.
        """
        self._gains = list(gains or [1] * len(tensors))
        self._rule, self._stacked = rule, stacked
        self._steps = memory.steps if memory else 0
        self._state = {"values": [tensor.detach() for tensor in tensors]}
        if rule.pull:
            self._state["starts"] = [tensor.detach().clone() for tensor in tensors]
        if shifts is not None:
            # Shifts are worked out from changes, in which the gain is counted already.
            self._state["shifts"] = [
                own if gain == 1 else own / gain for own, gain in zip(shifts, self._gains, strict=True)
            ]
        moments = ["first", "second"] if rule.name != "sgd" else ["first"] if rule.momentum else []
        self._state |= {name: [torch.zeros_like(tensor) for tensor in tensors] for name in moments}
        for name, kept in ((memory and memory.moments) or {}).items():
            torch._foreach_copy_(self._state[name], [own.to(tensors[0].device) for own in kept])

    def memory(self) -> Memory:
        kept = [name for name in ("first", "second") if name in self._state]
        return Memory(self._steps, {name: [own.cpu().contiguous() for own in self._state[name]] for name in kept})

    def keep_first(self, count: int) -> None:
        """From now on, steps only the first `count` entries of each tensor."""
        self._state = {name: [tensor[:count] for tensor in tensors] for name, tensors in self._state.items()}

    def step(self, all_gradients: Sequence[Tensor | None], rate_share: float = 1.0) -> None:
        """A tensor without a gradient stays as it is. Gradients may be written to, unless autograd shares them."""
        used = {index: gradient for index, gradient in enumerate(all_gradients) if gradient is not None}
        if not used:
            return
        self._steps += 1
        if self._rule.clip:
            used = dict(zip(used, self._clipped(list(used.values())), strict=True))
        for gain in set(self._gains):
            if alike := [index for index in used if self._gains[index] == gain]:
                state = {name: [tensors[index] for index in alike] for name, tensors in self._state.items()}
                self._move(state, [used[index] for index in alike], self._rule.lr * gain * rate_share)

    def _move(self, state: dict[str, list[Tensor]], gradients: list[Tensor], lr: float) -> None:
        rule, values = self._rule, state["values"]
        if "shifts" in state:
            gradients = list(torch._foreach_add(gradients, state["shifts"]))
        if rule.pull:
            gradients = list(
                torch._foreach_add(gradients, torch._foreach_sub(values, state["starts"]), alpha=rule.pull)
            )
        if rule.weight_decay and rule.name == "adamw":
            torch._foreach_mul_(values, 1 - lr * rule.weight_decay)
        elif rule.weight_decay:
            gradients = list(torch._foreach_add(gradients, values, alpha=rule.weight_decay))
        if rule.name == "sgd":
            self._sgd(values, gradients, state.get("first"), lr)
        else:
            self._adam(values, gradients, state["first"], state["second"], lr)

    def _clipped(self, gradients: Sequence[Tensor]) -> list[Tensor]:
        count = len(gradients[0]) if self._stacked else 1
        norms = torch.stack([torch.linalg.vector_norm(gradient.reshape(count, -1), dim=1) for gradient in gradients])
        factors = (self._rule.clip / (torch.linalg.vector_norm(norms, dim=0) + 1e-6)).clamp(max=1)
        places = {gradient.data_ptr() for gradient in gradients if gradient.is_contiguous()}
        if not self._stacked and len(places) == len(gradients):  # none is shared, so a copy of the model is spared
            torch._foreach_mul_(list(gradients), factors[0])
            return list(gradients)
        return [
            gradient * factors.view([count] * (gradient.ndim > 0) + [1] * (gradient.ndim - 1)) for gradient in gradients
        ]

    def _sgd(self, values: list[Tensor], gradients: list[Tensor], velocities: list[Tensor] | None, lr: float) -> None:
        rule = self._rule
        if velocities is not None:
            torch._foreach_mul_(velocities, rule.momentum)
            torch._foreach_add_(velocities, gradients)
            if rule.turn:
                values, gradients, velocities = self._turn(values, gradients, velocities, rule.turn * lr / rule.lr)
            if not values:
                return
            torch._foreach_add_(values, velocities, alpha=-lr * (rule.momentum if rule.nesterov else 1))
        if velocities is None or rule.nesterov:
            torch._foreach_add_(values, gradients, alpha=-lr)

    def _turn(
        self, values: list[Tensor], gradients: list[Tensor], velocities: list[Tensor], share: float
    ) -> list[list[Tensor]]:
        """Steps the convolutions, and returns the three lists without them."""
        for value, gradient, velocity in zip(values, gradients, velocities, strict=True):
            if can_turn(value):
                turn_(value, gradient.add(velocity, alpha=self._rule.momentum).neg_(), share)
        others = [index for index, value in enumerate(values) if not can_turn(value)]
        return [[tensors[index] for index in others] for tensors in (values, gradients, velocities)]

    def _adam(
        self, values: list[Tensor], gradients: list[Tensor], first: list[Tensor], second: list[Tensor], lr: float
    ) -> None:
        # The fused kernel walks memory in order, so a gradient must lie as its tensor does.
        alike = [
            g if g.stride() == v.stride() else torch.empty_like(v).copy_(g)
            for g, v in zip(gradients, values, strict=True)
        ]
        steps = [torch.tensor(float(self._steps), device=values[0].device)] * len(values)
        torch._fused_adam_(values, alike, first, second, [], steps, lr=lr, eps=self._rule.eps, **_ADAM)
