"""A running sum of messages."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedloom.errors import FedloomError
from fedloom.messages import LazyVector, Record, Vectors, flatten, unflatten

# Up to this size a tensor is summed in doubles, which makes the order of the terms all but invisible in float32.
_EXACT_VALUES = 1 << 24


class Subtotal(Record):
    """A sum that is still to be added to others."""

    message: Any
    singles: list[int]  # the leaves that go back to float32 at the end


class Total:
    """Adds messages of one form, leaf by leaf. Counters add by key."""

    def __init__(self) -> None:
        self._sums: list[Any] = []
        self._outline: Any = None
        self._singles: set[int] = set()
        self._lazy: dict[tuple[int, Vectors], list[LazyVector]] = defaultdict(list)

    @staticmethod
    def finished(subtotal: Subtotal) -> Any:
        leaves, outline = flatten(subtotal.message)
        return unflatten([s.float() if i in subtotal.singles else s for i, s in enumerate(leaves)], outline)

    def add(self, message: Any) -> None:
        self.add_leaves(*flatten(message))

    def add_leaves(self, leaves: Sequence[Any], outline: Any) -> None:
        if not self._sums:
            self._sums, self._outline = [None] * len(leaves), outline
        for index, leaf in enumerate(leaves):
            if isinstance(leaf, LazyVector):
                self._lazy[index, leaf.source].append(leaf)
            elif leaf is not None:
                self._accumulate(index, leaf)

    def merge(self, other: Subtotal) -> None:
        self._singles.update(other.singles)
        self.add(other.message)

    def settle(self) -> None:
        """Forms the lazy vectors, all those of one source in one product, and lets go of their sources."""
        for (index, source), vectors in self._lazy.items():
            self._accumulate(index, source.combine([v.member for v in vectors], [v.scale for v in vectors]))
        self._lazy.clear()

    def subtotal(self) -> Subtotal:
        self.settle()
        return Subtotal(unflatten(self._sums, self._outline), sorted(self._singles))

    def result(self) -> Any:
        return self.finished(self.subtotal())

    def _accumulate(self, index: int, leaf: Any) -> None:
        total = self._sums[index]
        if isinstance(leaf, Tensor):
            leaf = leaf.detach().cpu()
            if total is not None:
                total.add_(leaf)
            elif leaf.is_floating_point():
                exact = leaf.dtype == torch.float64 or leaf.numel() <= _EXACT_VALUES
                self._sums[index] = leaf.to(torch.float64 if exact else torch.float32, copy=True)
                self._singles.update([] if leaf.dtype == torch.float64 else [index])
            else:
                self._sums[index] = leaf.to(torch.int64, copy=True)
        elif isinstance(leaf, Counter):
            self._sums[index] = total or Counter()
            self._sums[index].update(leaf)
        elif isinstance(leaf, np.ndarray):
            wide = leaf.astype(np.float64 if leaf.dtype.kind == "f" else np.int64)
            self._sums[index] = wide if total is None else total + wide
        elif isinstance(leaf, int | float | np.generic):
            self._sums[index] = (total or 0) + (leaf.item() if isinstance(leaf, np.generic) else leaf)
        else:
            raise FedloomError(
                f"A reply that is summed cannot hold a {type(leaf).__name__}. Reply with numbers, tensors, "
                "dicts, tuples or records of these, or use server.gather."
            )


def is_summable(leaf: Any) -> bool:
    if isinstance(leaf, Counter):
        return all(isinstance(value, int | float) and is_summable(value) for value in leaf.values())
    return abs(leaf) < 2**63 if isinstance(leaf, int) else isinstance(leaf, Tensor | np.ndarray | float | None)


def add_up(messages: Iterable[Any]) -> Any:
    total = Total()
    for message in messages:
        total.add(message)
    return total.result()


def form_of(leaves: Sequence[Any], outline: Any) -> tuple[Any, ...]:
    """Equal for messages that can be added."""
    return outline, *map(shape_of, leaves)


def shape_of(leaf: Any) -> Any:
    if isinstance(leaf, LazyVector):
        return (leaf.source.size,)
    if isinstance(leaf, Tensor | np.ndarray):
        return tuple(leaf.shape)
    return "number" if isinstance(leaf, int | float | np.generic) else type(leaf).__name__


def is_finite(leaf: Any) -> bool:
    if isinstance(leaf, float | np.floating):
        return math.isfinite(leaf)
    if isinstance(leaf, LazyVector):
        return leaf.is_finite()
    if isinstance(leaf, Tensor) and leaf.is_floating_point() and leaf.numel():
        return all(map(math.isfinite, leaf.detach().aminmax()))
    if isinstance(leaf, Counter):
        return all(map(is_finite, leaf.values()))
    return not isinstance(leaf, np.ndarray) or leaf.dtype.kind != "f" or bool(np.isfinite(leaf).all())
