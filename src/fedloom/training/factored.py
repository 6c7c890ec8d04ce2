"""A linear layer's weight for many clients, without forming any client's weight.

Under SGD, with or without momentum, decay, a pull or a shift S, a client's weight is always

    W = a * W0 + b * S + sum over past steps t of c_t * G_t^T A_t

where A_t holds the step's inputs and G_t the gradients of its outputs. So the optimiser need only step the vector
(a, b, c_0, c_1, ...), for which step t's gradient is 1 at c_t. All clients share one large product with W0, and their
weighted sum is one more.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_START, _SHIFT, _STEPS = 0, 1, 2


class Coefficients:
    """(a, b, c_0, c_1, ...) for each client; all factored layers share them."""

    def __init__(self, clients: int, widths: Sequence[int], decays: bool, device: torch.device) -> None:
        """`widths` are the rows of each step."""
        self.decays = decays  # else a stays 1
        self.values = torch.zeros(clients, _STEPS + len(widths), device=device)
        self.values[:, _START] = 1
        self._columns = torch.arange(len(widths), device=device).repeat_interleave(torch.tensor(widths, device=device))
        self._columns += _STEPS
        self.rows = sum(widths)
        self.anchor = torch.zeros((), device=device, requires_grad=True)  # draws the backward pass through every layer

    def gradient(self, step: int, clients: int) -> Tensor:
        return self._unit(_STEPS + step, clients)

    def shift(self) -> Tensor:
        return self._unit(_SHIFT, len(self.values))

    def by_row(self, members: slice | Tensor, rows: int) -> Tensor:
        return self.values[members].index_select(1, self._columns[:rows])

    def _unit(self, column: int, clients: int) -> Tensor:
        unit = torch.zeros_like(self.values[:clients])
        unit[:, column] = 1
        return unit


class FactoredWeight:
    """While training, a layer; afterwards, a block of changes."""

    def __init__(
        self, start: Tensor, shifts: Tensor | None, coefficients: Coefficients, dtype: torch.dtype, shared: torch.dtype
    ) -> None:
        """The large products that all clients share are done in `shared`, and the rest in `dtype`."""
        clients, (outputs, inputs) = len(coefficients.values), start.shape
        self._start, self._shifts, self._coefficients = start, shifts, coefficients
        self._cast_start = start.to(shared)
        self._cast_shifts = None if shifts is None else shifts.to(dtype)
        self._inputs = torch.empty(clients, coefficients.rows, inputs, dtype=dtype, device=start.device)
        self._gradients = torch.empty(clients, coefficients.rows, outputs, dtype=dtype, device=start.device)
        self._rows = 0
        self.size = start.numel()

    def apply(self, x: Tensor) -> Tensor:
        """x W^T for the first clients; x is clients x rows x inputs. The backward pass records the step."""
        return _FactoredProduct.apply(x, self._coefficients.anchor, self)

    def history(self, clients: int) -> tuple[Tensor, Tensor]:
        # Batched products are quick only on contiguous tensors, and copy others in a slow order.
        return self._inputs[:clients, : self._rows].contiguous(), self._gradients[:clients, : self._rows].contiguous()

    def multiply(self, x: Tensor, history: tuple[Tensor, Tensor], forward: bool) -> Tensor:
        """x W^T going forward, and x W going back."""
        clients, values = len(x), self._coefficients.values
        start = self._cast_start.T if forward else self._cast_start
        if start.dtype == x.dtype:
            y = x @ start
        else:
            y = (
                (_padded(x.flatten(0, 1), start.dtype) @ start)[: x.shape[:2].numel()]
                .to(x.dtype)
                .view(*x.shape[:2], -1)
            )
        if not self._rows:
            return y
        if self._coefficients.decays:
            y.addcmul_(y, (values[:clients, _START, None, None] - 1).to(y.dtype))
        if (shifts := self._cast_shifts) is not None:
            scaled = x * values[:clients, _SHIFT, None, None].to(x.dtype)
            y.baddbmm_(scaled, shifts[:clients].mT if forward else shifts[:clients])
        near, far = history if forward else history[::-1]
        overlaps = (near @ x.mT).mul_(self._coefficients.by_row(slice(clients), self._rows)[..., None])
        return y.baddbmm_(overlaps.mT, far)

    def record(self, x: Tensor, output_gradients: Tensor) -> None:
        clients, rows, _ = x.shape
        for store, values in ((self._inputs, x), (self._gradients, output_gradients)):
            store[:clients, self._rows : self._rows + rows] = values
            if clients < len(store):
                store[clients:, self._rows : self._rows + rows] = 0
        self._rows += rows

    def combine(self, members: slice | Tensor, scales: Tensor) -> Tensor:
        values = self._coefficients.values[members]
        factors = self._coefficients.by_row(members, self._rows) * scales[:, None]
        unit = factors.abs().max().clamp(min=1e-30)  # kept out of bf16, where rounding it would bias every step
        gradients = self._gradients[members] * (factors / unit).to(self._inputs.dtype)[..., None]
        left, right = gradients.flatten(0, 1), self._inputs[members].flatten(0, 1)
        if (shared := self._cast_start.dtype) != left.dtype:
            taken = factors.flatten().nonzero().flatten()
            left, right = _padded(left[taken], shared), _padded(right[taken], shared)
        total = (left.T @ right).float().mul_(unit)
        if self._coefficients.decays:
            total += ((values[:, _START] - 1) @ scales) * self._start
        if self._shifts is not None:
            total += ((values[:, _SHIFT] * scales) @ self._shifts[members].flatten(1)).view_as(total)
        return total

    def squared_norms(self) -> Tensor:
        count = len(self._inputs)
        if self._coefficients.decays or self._shifts is not None:
            one = torch.ones(1, device=self._start.device)
            return torch.stack([self.combine(slice(k, k + 1), one).double().square().sum() for k in range(count)])
        # |G^T A|^2 is the sum of (G G^T) * (A A^T). Doubles, since a diverging client's squares overflow.
        gradients = self._gradients.double() * self._coefficients.by_row(slice(count), self._rows)[..., None]
        inputs = self._inputs.float()
        return ((gradients @ gradients.mT) * (inputs @ inputs.mT)).sum((1, 2)).clamp(min=0)

    def magnitudes(self) -> Tensor:
        # Sums of squares would be a firmer bound, but cost more than the layer's products.
        bound = self._inputs.flatten(1).sum(1).float() * self._gradients.abs().flatten(1).sum(1).float()
        bound = bound * self._coefficients.values.abs().sum(1)
        return bound if self._shifts is None else bound + self._shifts.flatten(1).sum(1)


def _padded(rows: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast, with zero rows up to one of a few sizes."""
    step = 1 << max(3, len(rows).bit_length() - 3)
    padded = rows.new_empty((len(rows) // step + 1) * step, rows.shape[1], dtype=dtype)
    padded[: len(rows)] = rows
    padded[len(rows) :] = 0
    return padded


class _FactoredProduct(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, anchor: Tensor, weight: FactoredWeight) -> Tensor:
        context.weight, context.history = weight, weight.history(len(x))
        context.save_for_backward(x)
        return weight.multiply(x, context.history, forward=True)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, None, None]:
        weight, gradient = context.weight, gradient.contiguous()
        passed = weight.multiply(gradient, context.history, forward=False) if context.needs_input_grad[0] else None
        weight.record(*context.saved_tensors, gradient)
        return passed, None, None
