"""The directions in which a party trains a linear model: few enough to expose no row, and uncorrelated.

A gradient is one equation in the rows' labels for each direction. With as many directions as rows it would give them
all away, and so would a direction that rests on a single row.
"""

from collections.abc import Iterator, Mapping

import numpy as np

from fedloom.data.table import Array
from fedloom.tasks.holder import COMMON

Tensors = dict[str, Array]
_MOST_LEVERAGE = 1 / 3
_STEERING_REACH = 5.0  # outliers count only this far in choosing principal components
_LEAST_VARIANCE = 1e-9
_BLOCK_VALUES = 1 << 20


def learn_basis(shared: Array, own: Array, rows_per_direction: int, l2: float) -> Tensors:
    """`shared` are the training rows, and `own` all of the party's but the test rows.

    The mean squared error plus l2 / rows times the squared weights has the identity as its curvature in this basis, and
    `ridge` is the penalty's share of that. Rows in `muted` must count as the mean row.
    """
    flagged = np.flatnonzero(np.isnan(own).sum(0) >= COMMON)
    rows, room = len(shared), max(1, len(shared) // rows_per_direction)
    is_compressed = shared.shape[1] + len(flagged) > room
    if is_compressed:
        steering = (block.clip(-_STEERING_REACH, _STEERING_REACH) for block in _filled(own, flagged))
        chosen = np.linalg.eigh(_moments(steering)[1])[1][:, -room:]
    else:
        unusual = sum((block != 0).sum(0) for block in _filled(shared, flagged))
        usual = sum((block != 1).sum(0) for block in _filled(shared, flagged))
        chosen = np.eye(shared.shape[1] + len(flagged))[:, np.minimum(unusual, usual) >= COMMON]
    muted = np.zeros(rows, bool)
    while True:
        centre, covariance = _moments(_filled(shared[~muted] if muted.any() else shared, flagged))
        variances, axes = np.linalg.eigh(chosen.T @ covariance @ chosen * (1 - muted.mean()))
        is_kept = variances > _LEAST_VARIANCE
        variances, axes = variances[is_kept], chosen @ axes[:, is_kept]
        axes *= np.sign(axes[abs(axes).argmax(0), range(len(variances))]) if len(variances) else 1
        basis = {"flagged": flagged, "centre": centre, "axes": axes / np.sqrt(variances + l2 / rows)}
        lengths = np.square(projected(basis, shared)) @ (1 + l2 / rows / variances).astype(np.float32)
        if not (is_exposed := (lengths > _MOST_LEVERAGE * rows) & ~muted).any():
            ridge = l2 / rows / (variances + l2 / rows)
            return basis | {"ridge": ridge, "muted": np.flatnonzero(muted), "compressed": np.array([is_compressed])}
        muted |= is_exposed


def projected(basis: Mapping[str, Array], inputs: Array) -> Array:
    result, start = np.empty((len(inputs), basis["axes"].shape[1]), np.float32), 0
    for block in _filled(inputs, basis["flagged"]):
        result[start : (start := start + len(block))] = (block - basis["centre"]) @ basis["axes"]
    return result


def training_rows(basis: Mapping[str, Array], shared: Array) -> Array:
    result = projected(basis, shared)
    result[basis["muted"]] = 0
    return result


def linear_model(basis: Mapping[str, Array], weights: Array) -> Tensors:
    """With weights for the inputs themselves, and then for the flags of their gaps."""
    return {"flagged": basis["flagged"], "centre": basis["centre"], "weights": basis["axes"] @ weights}


def linear_scores(model: Mapping[str, Array], inputs: Array) -> Array:
    blocks = [(block - model["centre"]) @ model["weights"] for block in _filled(inputs, model["flagged"])]
    return np.concatenate([np.zeros((0, model["weights"].shape[1])), *blocks])


def _filled(inputs: Array, flagged: Array) -> Iterator[Array]:
    """Blocks of rows in double precision. A gap becomes the median, and sets its column's flag if that has one."""
    size = _BLOCK_VALUES // max(1, inputs.shape[1])
    for start in range(0, len(inputs), size):
        gaps = np.isnan(block := inputs[start : start + size])
        yield np.concatenate([np.where(gaps, 0, block), gaps[:, flagged]], axis=1, dtype=np.float64)


def _moments(blocks: Iterator[Array]) -> tuple[Array, Array]:
    rows, total, products = 0, np.zeros(()), np.zeros(())
    for block in blocks:
        rows, total, products = rows + len(block), total + block.sum(0), products + block.T @ block
    return total / rows, products / rows - np.outer(total, total) / rows**2
