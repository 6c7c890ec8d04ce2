"""Steps that move a convolution's weight equally far in each of their directions, as in Muon (Jordan 2024)."""

import torch
from torch import Tensor

# Of a polynomial that quickly brings singular values near to 1, without letting them converge.
_LINEAR, _CUBIC, _QUINTIC = 3.4445, -4.775, 2.0315
_ITERATIONS = 4


def can_turn(weight: Tensor) -> bool:
    return weight.ndim > 2 and min(len(weight), weight[0].numel()) > 1


def turn_(weight: Tensor, direction: Tensor, share: float) -> None:
    """Moves `weight` by that share of its norm, and keeps the norm. One that starts at zero takes the plain step."""
    length, step = weight.norm(), orthogonalised(direction.flatten(1)).view(weight.shape)
    turned = weight + step * (share * length / step.norm().clamp(min=1e-12))
    weight.copy_(torch.where(length > 0, turned * (length / turned.norm()), share * direction))


def orthogonalised(matrix: Tensor) -> Tensor:
    """By Newton-Schulz iteration."""
    is_tall = len(matrix) > matrix.shape[1]
    x = (matrix.T if is_tall else matrix) / matrix.norm().clamp(min=1e-12)
    for _ in range(_ITERATIONS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=_CUBIC, alpha=_QUINTIC), x, beta=_LINEAR)
    return x.T.contiguous() if is_tall else x
