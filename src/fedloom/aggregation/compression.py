"""Smaller updates: only the largest entries, fewer bits for each, or both."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from fedloom.job.schema import Compress
from fedloom.messages import Record
from fedloom.sparse import Sparse

_BLOCK = 256  # values that share a scale


class Quantised(Record):
    count: int
    bits: int
    codes: Tensor
    steps: Tensor  # for each block

    @classmethod
    def of(cls, values: Tensor, bits: int, rng: np.random.Generator) -> Quantised:
        """Rounds up or down at random, so that the mean is kept."""
        reach = 2 ** (bits - 1) - 1
        width = min(_BLOCK, 8 * math.ceil(len(values) / 8))
        blocks = functional.pad(values, (0, -len(values) % width)).view(-1, width)
        steps = torch.maximum(blocks.amax(1), -blocks.amin(1)) / reach
        dither = torch.from_numpy(rng.bit_generator.random_raw(blocks.numel() // 8).view(np.uint8)).view_as(blocks)
        levels = dither.float().mul_(1 / 256).add_(reach + 1 / 512)
        codes = levels.addcdiv_(blocks, steps.clamp(min=1e-30)[:, None]).to(torch.int32).to(torch.uint8)
        return cls(
            len(values), bits, codes if bits == 8 else codes[:, : width // 2] + 16 * codes[:, width // 2 :], steps
        )

    def values(self) -> Tensor:
        codes = self.codes if self.bits == 8 else torch.cat([self.codes & 15, self.codes >> 4], 1)
        return codes.float().sub_(2 ** (self.bits - 1) - 1).mul_(self.steps[:, None]).view(-1)[: self.count]


class Packed(Record):
    """A `Sparse` vector whose values may be quantised."""

    size: int
    places: NDArray[np.uint8 | np.int32]
    values: Tensor | Quantised

    @classmethod
    def of(cls, vector: Tensor, settings: Compress, rng: np.random.Generator) -> Packed:
        kept = Sparse(len(vector), np.empty(0, np.int32), vector)
        if settings.top:
            marks, count = np.zeros(len(vector), bool), math.ceil(settings.top * len(vector))
            marks[np.argpartition(vector.abs().numpy(), -count)[-count:]] = True
            kept = Sparse.of(vector, torch.from_numpy(marks))
        values = Quantised.of(kept.values, settings.bits, rng) if settings.bits else kept.values
        return cls(kept.size, kept.places, values)

    def vector(self, size: int) -> Tensor:
        """Raises ValueError if this, which may have come from elsewhere, is no vector of that size."""
        try:
            values = self.values.values() if isinstance(self.values, Quantised) else self.values
            if (kept := Sparse(self.size, self.places, values)).fits(size):
                return values.float() if len(values) == size else kept.dense()
        except AttributeError, IndexError, RuntimeError, TypeError:
            pass
        raise ValueError("a packed vector of the wrong form")
