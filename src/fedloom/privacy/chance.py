"""Randomness from the operating system, which no seed can repeat."""

import secrets

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_BITS = 52


def uniform(count: int) -> NDArray[np.float64]:
    """Above 0 and below 1."""
    whole = np.frombuffer(secrets.token_bytes(8 * count), np.uint64) >> np.uint64(64 - _BITS)
    return (whole + 0.5) / 2**_BITS


def normal(count: int) -> Tensor:
    """In doubles. A sum with it is rounded to float32 before it leaves, which hides the gaps between them."""
    return torch.special.ndtri(torch.from_numpy(uniform(count)))


def sample(count: int, rate: float) -> NDArray[np.int64]:
    """Each number below `count` with that chance, whatever becomes of the others."""
    return np.flatnonzero(uniform(count) < rate)
