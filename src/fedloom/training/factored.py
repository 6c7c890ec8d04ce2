"""A linear layer's weight for many clients, without forming any client's weight.

Under SGD, with or without momentum, decay, a pull or a shift S, a client's weight is always

    W = a * W0 + b * S + sum over past steps t of c_t * G_t^T A_t

where A_t holds the step's inputs and G_t the gradients of its outputs. So the optimiser need only step the vector
(a, b, c_0, c_1, ...), for which step t's gradient is 1 at c_t. All clients share one large product with W0, and their
weighted sum is one more.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

_START, _SHIFT, _STEPS = 0, 1, 2


def factoring_pays(outputs: int, inputs: int, rows: int) -> bool:
    """Whether a history of this many rows is less to go through than the weight."""
    return rows * (inputs + outputs) < inputs * outputs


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

    def __init__(self, start: Tensor, shifts: Tensor | None, coefficients: Coefficients, dtype: torch.dtype) -> None:
        clients, (outputs, inputs) = len(coefficients.values), start.shape
        self._start, self._shifts, self._coefficients = start, shifts, coefficients
        self._cast_start = start.to(dtype)
        self._cast_shifts = None if shifts is None else shifts.to(dtype)
        self._inputs = torch.zeros(clients, coefficients.rows, inputs, dtype=dtype, device=start.device)
        self._gradients = torch.zeros(clients, coefficients.rows, outputs, dtype=dtype, device=start.device)
        self._rows = 0
        self.size = start.numel()

    def apply(self, x: Tensor) -> Tensor:
        """x W^T for the first clients; x is clients x rows x inputs."""
        clients, values = len(x), self._coefficients.values
        y = x @ self._cast_start.T
        if self._coefficients.decays:
            y = y + y * (values[:clients, _START, None, None] - 1).to(y.dtype)
        if self._cast_shifts is not None and self._rows:
            y = y + (self._cast_shifts[:clients] @ x.mT).mT * values[:clients, _SHIFT, None, None].to(y.dtype)
        if self._rows:
            overlaps = self._inputs[:clients, : self._rows] @ x.mT
            weighted = (overlaps * self._coefficients.by_row(slice(clients), self._rows)[..., None]).to(y.dtype)
            y = y + weighted.mT @ self._gradients[:clients, : self._rows]
        return y

    def record(self, x: Tensor, output_gradients: Tensor) -> None:
        clients, rows, _ = x.shape
        self._inputs[:clients, self._rows : self._rows + rows] = x
        self._gradients[:clients, self._rows : self._rows + rows] = output_gradients
        self._rows += rows

    def combine(self, members: slice | Tensor, scales: Tensor) -> Tensor:
        values = self._coefficients.values[members]
        factors = self._coefficients.by_row(members, self._rows) * scales[:, None]
        gradients = (self._gradients[members] * factors[..., None]).to(self._inputs.dtype)
        total = (gradients.flatten(0, 1).T @ self._inputs[members].flatten(0, 1)).float()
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
