"""Replies as unsigned integers that wrap around, which is what masks can hide, and their sum back as a reply.

Whole numbers take a 64-bit lane each. Floats take twelve, and add up without rounding. Only large float tensors are
rounded, each to a step that the cohort's own magnitudes set, so that nothing is ever clipped.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from fedloom.data.table import Array
from fedloom.errors import FedloomError
from fedloom.messages import Record, flatten, formed, unflatten

MOST_SITES = 1 << 14
_LIMB_UNITS = 2.0 ** (44 * np.arange(5, -7, -1))
_LARGEST_FLOAT = 2.0**256
_LARGEST_WHOLE = 2**63 // MOST_SITES
_EXACT_VALUES = {"single": 1 << 11, "double": 1 << 18}
_NARROW_SITES = 64  # up to here, 32 bits keep the mean within 5e-7 of the largest update
_BLOCK = 1 << 16


class OutOfRange(Exception):
    """A value is not finite, or is too large for any lane."""


class Slot(Record):
    holder: Literal["none", "number", "tensor", "array"]
    kind: Literal["whole", "single", "double"]
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return 0 if self.holder == "none" else math.prod(self.shape)

    @property
    def is_rounded(self) -> bool:
        return self.kind != "whole" and self.size > _EXACT_VALUES[self.kind]

    @property
    def takes_limbs(self) -> bool:
        """A plain number does even when it is whole, since another site's may not be."""
        return not self.is_rounded and (self.kind != "whole" or self.holder == "number")


class Form(Record):
    """A reply without its values."""

    skeleton: Any
    slots: list[Slot]

    def is_sound(self) -> bool:
        sized = all(
            min(slot.shape, default=0) >= 0 and (slot.holder != "number" or not slot.shape) for slot in self.slots
        )
        return sized and len(flatten(self.skeleton)[0]) == len(self.slots)

    def key(self) -> str:
        """Equal for replies that can be added."""
        slots = [slot.holder if slot.holder == "number" else slot for slot in self.slots]
        return repr((flatten(self.skeleton)[1], slots))

    def lane_counts(self) -> tuple[int, int]:
        """The exact lanes, and the rounded ones."""
        exact = sum(s.size * (len(_LIMB_UNITS) if s.takes_limbs else 1) for s in self.slots if not s.is_rounded)
        return exact, sum(slot.size for slot in self.slots if slot.is_rounded)

    def bound_lanes(self) -> int:
        return len(_LIMB_UNITS) * sum(slot.is_rounded for slot in self.slots)


class Scale(Record):
    """How the large tensors are rounded."""

    bounds: list[float]  # for each, no value of the sum can be larger
    wide: bool  # 64-bit lanes, not 32

    @classmethod
    def of(cls, form: Form, bound_lanes: Array, sites: int) -> Scale:
        doubles = any(slot.is_rounded and slot.kind == "double" for slot in form.slots)
        return cls(_from_limbs(bound_lanes).tolist(), doubles or sites > _NARROW_SITES)

    @property
    def dtype(self) -> Any:
        return np.uint64 if self.wide else np.uint32

    def factors(self) -> list[float]:
        """Powers of two. A spare bit takes the sites' rounding."""
        return [2.0 ** ((62 if self.wide else 30) - math.frexp(bound)[1]) for bound in self.bounds]


@dataclass(frozen=True)
class Summand:
    """One site's reply."""

    form: Form
    values: list[Array]

    @classmethod
    def of(cls, message: Any) -> Summand:
        leaves, outline = flatten(message)
        slots, values = zip(*(_slot_and_values(formed(leaf)) for leaf in leaves), strict=True)
        summand = cls(Form(unflatten([None] * len(leaves), outline), list(slots)), list(values))
        for slot, peak in zip(slots, summand._peaks, strict=True):
            if not peak < (_LARGEST_FLOAT if slot.takes_limbs or slot.is_rounded else _LARGEST_WHOLE):
                raise OutOfRange
        return summand

    def bound_lanes(self) -> Array:
        return _to_limbs(np.array(self._bounds))

    def lanes(self, scale: Scale) -> tuple[Array, Array]:
        if any(not own <= total for own, total in zip(self._bounds, scale.bounds, strict=True)):
            raise ValueError("a scale that would clip this site's values")
        pairs = list(zip(self.form.slots, self.values, strict=True))
        limbs = _to_limbs(np.concatenate([np.empty(0), *(values for slot, values in pairs if slot.takes_limbs)]))
        wholes = [values.astype(np.int64) for slot, values in pairs if not (slot.takes_limbs or slot.is_rounded)]
        rounded = rest = np.empty(self.form.lane_counts()[1], np.int64 if scale.wide else np.int32)
        for values, factor in zip((v for slot, v in pairs if slot.is_rounded), scale.factors(), strict=True):
            for start in range(0, len(values), _BLOCK):
                block = np.multiply(values[start : start + _BLOCK], factor, dtype=np.float64)
                rest[: len(block)], rest = np.rint(block, out=block), rest[len(block) :]
        return np.concatenate([limbs, *(whole.view(np.uint64) for whole in wholes)]), rounded.view(scale.dtype)

    @cached_property
    def _peaks(self) -> list[float]:
        return [max(float(values.max()), -float(values.min())) if len(values) else 0.0 for values in self.values]

    @cached_property
    def _bounds(self) -> list[float]:
        """Powers of 16, so that their sum tells only of orders of magnitude."""
        peaks = [peak for slot, peak in zip(self.form.slots, self._peaks, strict=True) if slot.is_rounded]
        return [peak and 16.0 ** max(-64, math.ceil(math.frexp(peak)[1] / 4)) for peak in peaks]


def read_sum(form: Form, scale: Scale, exact: Array, rounded: Array) -> Any:
    """The sum that these lanes hold, in the types that a plain sum has."""
    limb_count = len(_LIMB_UNITS) * sum(slot.size for slot in form.slots if slot.takes_limbs)
    floats = _Reader(_from_limbs(exact[:limb_count]))
    wholes = _Reader(exact[limb_count:].view(np.int64))
    steps, factors = _Reader(rounded.view(np.int64 if scale.wide else np.int32)), iter(scale.factors())
    leaves: list[Any] = []
    for slot in form.slots:
        dtype = np.float32 if (slot.holder, slot.kind) == ("tensor", "single") else np.float64
        with np.errstate(over="ignore"):
            if slot.is_rounded:
                values = np.multiply(steps.take(slot.size), 1 / next(factors), out=np.empty(slot.size, dtype))
            else:
                values = floats.take(slot.size).astype(dtype) if slot.takes_limbs else wholes.take(slot.size).copy()
        if slot.holder == "number":
            leaves.append(int(values[0]) if slot.kind == "whole" and values[0].is_integer() else float(values[0]))
        elif slot.holder == "none":
            leaves.append(None)
        else:
            leaves.append(
                torch.from_numpy(values).view(slot.shape) if slot.holder == "tensor" else values.reshape(slot.shape)
            )
    return unflatten(leaves, flatten(form.skeleton)[1])


class _Reader:
    def __init__(self, values: Array) -> None:
        self._rest = values

    def take(self, count: int) -> Array:
        taken, self._rest = self._rest[:count], self._rest[count:]
        return taken


def _slot_and_values(leaf: Any) -> tuple[Slot, Array]:
    if leaf is None:
        return Slot("none", "whole", ()), np.empty(0, np.int64)
    if isinstance(leaf, int | float | np.number | np.bool_):
        return Slot("number", "double" if isinstance(leaf, float | np.floating) else "whole", ()), np.array(
            [float(leaf)]
        )
    values = leaf
    if isinstance(leaf, Tensor):
        values = (leaf.float() if leaf.dtype == torch.bfloat16 else leaf).numpy(force=True)
    if not isinstance(values, np.ndarray) or values.dtype.kind not in "biuf":
        raise FedloomError(
            f"A masked sum cannot hold a {type(leaf).__name__}. Reply with numbers and tensors of fixed shapes, "
            "or set privacy.secure_aggregation = false."
        )
    kind: Any = "whole" if values.dtype.kind != "f" else "double" if values.itemsize == 8 else "single"
    return Slot("tensor" if isinstance(leaf, Tensor) else "array", kind, values.shape), values.reshape(-1)


def _to_limbs(values: Array) -> Array:
    rest, limbs = values.astype(np.float64), np.empty((len(_LIMB_UNITS), len(values)), np.int64)
    for limb, unit in zip(limbs, _LIMB_UNITS, strict=True):
        limb[:] = digits = np.trunc(rest / unit)
        rest -= digits * unit
    return limbs.reshape(-1).view(np.uint64)


def _from_limbs(lanes: Array) -> Array:
    limbs: Sequence[Array] = lanes.view(np.int64).reshape(len(_LIMB_UNITS), -1)  # type: ignore[assignment]
    # From the top, so that limbs of opposite signs cancel before anything is rounded.
    return sum((limb * unit for limb, unit in zip(limbs, _LIMB_UNITS, strict=True)), np.zeros(len(limbs[0])))
