"""Random views of a batch of table rows, or of texts."""

import numpy as np

from fedloom.data.table import Array

SHARES = {"weak": 0.05, "strong": 0.3}  # of the columns or the tokens that a view changes


def with_swapped_columns(rows: Array, widths: list[int], kind: str, rng: np.random.Generator) -> Array:
    """A changed column takes the value of another row in the batch (Bahri et al. 2022). Each spans `widths` inputs."""
    count = len(rows)
    is_changed = rng.random((count, len(widths))) < SHARES[kind]
    steps = rng.integers(1, max(2, count), is_changed.shape) * is_changed
    donors = np.repeat((np.arange(count)[:, None] + steps) % count, widths, axis=1)
    return np.take_along_axis(rows.reshape(count, -1), donors, axis=0).reshape(rows.shape)


def with_tokens_dropped(ids: Array, is_plain: Array, padding: int, kind: str, rng: np.random.Generator) -> Array:
    """Takes padded rows. Only plain tokens go, and one of them always stays."""
    draws = np.where(is_plain, rng.random(ids.shape), -1)
    is_dropped = is_plain & (draws < np.minimum(SHARES[kind], draws.max(axis=1, keepdims=True)))
    is_gone = is_dropped | (ids == padding)
    closed_up = np.take_along_axis(np.where(is_gone, padding, ids), is_gone.argsort(axis=1, kind="stable"), axis=1)
    return np.ascontiguousarray(closed_up[:, : (~is_gone).sum(axis=1).max()])
