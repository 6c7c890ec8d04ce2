"""The label holder's arithmetic for one boosted tree, whose leaves have a value for each output.

A tree is complete: node k has the children 2k + 1 and 2k + 2, and a node without a split sends all rows left.
"""

from dataclasses import dataclass

import numpy as np

from fedloom.data.table import Array

_GRADIENT_BITS, _WEIGHT_BITS = 23, 24  # of a sum over all rows, so that both share one slot, with the gradient's sign


@dataclass(frozen=True)
class Moments:
    """Each row's gradient and second derivative as whole numbers, whose sums over any rows are exact in float32."""

    values: Array  # rows x (gradient, weight) x outputs
    units: Array

    @classmethod
    def of(cls, gradients: Array, weights: Array) -> Moments:
        values = np.stack([gradients, weights], axis=1)
        room = np.array([[2**_GRADIENT_BITS], [2**_WEIGHT_BITS]]) - len(values)
        units = np.maximum(abs(values).sum(0), 1e-30) / room
        return cls(np.rint(values / units).astype(np.int64), units)

    @property
    def outputs(self) -> int:
        return self.units.shape[1]

    def packed(self, is_in_node: Array) -> Array:
        """Outputs x rows."""
        return (((self.values[:, 0] << _WEIGHT_BITS + 1) + self.values[:, 1]) * is_in_node[:, None]).T

    def sums(self, sides: Array, is_in_node: Array) -> Array:
        """For each split, over the node's rows that go left."""
        own = self.values[is_in_node].reshape(-1, self.units.size).astype(np.float32)
        return (sides[is_in_node].T.astype(np.float32) @ own).astype(np.int64).reshape(-1, *self.units.shape)


def unpacked(sums: Array) -> Array:
    """From outputs x splits, to the form of `Moments.sums`."""
    return np.stack(np.divmod(sums.T, 2 << _WEIGHT_BITS), axis=1)


def best_split(left: Array, whole: Array, l2: float, least_weight: float) -> int | None:
    def merit(sums: Array) -> Array:
        return (np.square(sums[..., 0, :]) / (sums[..., 1, :] + l2)).sum(-1)

    gains = merit(left) + merit(whole - left) - merit(whole)
    gains[np.minimum(left[:, 1].sum(1), (whole - left)[:, 1].sum(1)) < least_weight] = 0
    return int(gains.argmax()) if len(gains) and gains.max() > 1e-9 else None


def leaf_values(leaves: Array, count: int, gradients: Array, weights: Array, l2: float) -> Array:
    def sums(values: Array) -> Array:
        return np.stack([np.bincount(leaves, own, count) for own in values.T], axis=1)

    return -sums(gradients) / (sums(weights) + l2)


def leaves_of(nodes: Array, sides: list[Array]) -> Array:
    """`nodes` has each node's party, or -1, and that party's number for the split. `sides` are by party."""
    places = np.zeros(len(sides[0]), np.int64)
    for node, (party, split) in enumerate(nodes):
        here = np.flatnonzero(places == node)
        places[here] = 2 * node + 1 + (~sides[party][here, split] if party >= 0 else 0)
    return places - len(nodes)


def derivatives(margins: Array, targets: Array, has_classes: bool) -> tuple[Array, Array, float]:
    """Each row's gradient and second derivative, and the mean loss."""
    if not has_classes:
        return margins - targets, np.ones_like(margins), float(np.square(margins - targets).mean())
    logits = as_logits(margins)
    chances = np.exp(logits - (total := np.logaddexp.reduce(logits, axis=1, keepdims=True)))[:, -margins.shape[1] :]
    return chances - targets, chances * (1 - chances), float((total[:, 0] - (margins * targets).sum(1)).mean())


def as_logits(margins: Array) -> Array:
    """Of two classes, only the second has a margin."""
    return np.pad(margins, ((0, 0), (int(margins.shape[1] == 1), 0)))
