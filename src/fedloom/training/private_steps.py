"""DP-SGD (Abadi et al. 2016): the gradient of a step in which no single row can be made out."""

import logging
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedloom.data.table import Array
from fedloom.errors import missing_extra
from fedloom.privacy import chance
from fedloom.weights import squared_norms

with missing_extra("privacy", "Record-level differential privacy"):
    # Opacus would set up the root logger, unless that has a handler.
    logging.root.addHandler(_placeholder := logging.NullHandler())
    try:
        from opacus.grad_sample import GradSampleModuleExpandedWeights
    finally:
        logging.root.removeHandler(_placeholder)

MeanLoss = Callable[[nn.Module, Array], Tensor]  # of the model on those rows
_GRADIENT_VALUES = 1 << 24  # of all rows whose gradients are held at once


class RowGradients:
    """Through Opacus where that gives each row's own gradient; else one row at a time, which serves any model."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._fits_opacus: bool | None = None

    def clipped_sum(
        self, loss: MeanLoss, rows: Array, tensors: Sequence[Tensor], clip: float, is_rowwise: bool
    ) -> list[Tensor]:
        """Unless the loss `is_rowwise`, a plain mean over rows, it sees one row at a time."""
        totals = [torch.zeros_like(own) for own in tensors]
        if is_rowwise and self._fits_opacus is None and len(rows) > 1:
            self._fits_opacus = self._agrees(loss, rows[:3], tensors)
        is_quick = is_rowwise and self._fits_opacus
        size = max(1, _GRADIENT_VALUES // sum(own.numel() for own in tensors)) if is_quick else 1
        for part in (rows[start : start + size] for start in range(0, len(rows), size)):
            each = self._together(loss, part, tensors) if len(part) > 1 else self._alone(loss, part, tensors)
            norms = torch.stack([squared_norms(own) for own in each]).sum(0).sqrt()
            # A row whose gradient is not finite adds nothing, since a failure would give it away.
            factors = (clip / (norms + 1e-6)).clamp(max=1).nan_to_num(0).float()
            for total, own in zip(totals, each, strict=True):
                total += (factors @ (own if factors.all() else own.nan_to_num(0, 0, 0))).view(total.shape)
        return totals

    def _alone(self, loss: MeanLoss, row: Array, tensors: Sequence[Tensor]) -> list[Tensor]:
        gradients = torch.autograd.grad(loss(self._module, row), tensors, materialize_grads=True)
        return [own.reshape(1, -1) for own in gradients]

    def _together(self, loss: MeanLoss, rows: Array, tensors: Sequence[Any]) -> list[Tensor]:
        model = GradSampleModuleExpandedWeights(self._module, loss_reduction="mean")
        try:
            with warnings.catch_warnings(action="ignore"):
                loss(model, rows).backward()
            return [own.grad_sample.reshape(len(rows), -1) for own in tensors]
        finally:
            model.zero_grad(set_to_none=True)

    def _agrees(self, loss: MeanLoss, rows: Array, tensors: Sequence[Tensor]) -> bool:
        """Not where Opacus lacks a layer, or where the model mixes rows."""
        was_training = self._module.training
        self._module.eval()
        try:
            together = torch.cat(self._together(loss, rows, tensors), 1)
            alone = torch.cat([torch.cat(self._alone(loss, row, tensors), 1) for row in rows[:, None]])
            return bool((together - alone).norm() < 1e-4 * alone.norm())
        except Exception:
            return False
        finally:
            self._module.train(was_training)


def with_noise(totals: Sequence[Tensor], deviation: float, divisor: float) -> list[Tensor]:
    sizes = [own.numel() for own in totals]
    noises = chance.normal(int(np.sum(sizes))).mul_(deviation).split(sizes)
    pairs = zip(totals, noises, strict=True)
    return [own.copy_(noise.view(own.shape).to(own.device).add_(own).div_(divisor)) for own, noise in pairs]
