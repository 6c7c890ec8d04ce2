"""Vertical regression with a coordinator that holds the key (Hardy et al. 2017).

The logistic loss is replaced by its second-order expansion, so both kinds are least squares. Each party first makes
its own inputs uncorrelated, and conjugate gradients then need only a few full-batch steps.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from fedloom.crypto import bfv
from fedloom.data.table import Array
from fedloom.job.schema import NonNegative
from fedloom.vertical.basis import Tensors, linear_model, training_rows
from fedloom.vertical.fixed_point import Scaling
from fedloom.vertical.letters import Count, Decrypt, Encrypted, Key, MaskedSums, Products
from fedloom.vertical.linear import CALIBRATION_ROWS, Linear, standardised
from fedloom.vertical.method import Round, Study
from fedloom.vertical.post import COORDINATOR, Post

Correlate = Callable[[Array], Array]  # from this party's share of some vectors, to its inputs' means with their sum
_SUM_ERROR = 1e-11  # of a number that was summed over parties


class Regression(Linear):
    tolerance: NonNegative = 1e-5
    coordinator: str | None = None

    usual_rounds = 40
    needs_coordinator = True
    leader_learns = (
        "its own gradients, three numbers a round, and the sum of the others' scores for each test row and "
        f"for up to {CALIBRATION_ROWS:,} training rows"
    )
    helper_learns = "its own gradients, three numbers a round, and the number of classes"

    def rounds(self, post: Post, study: Study, state: Tensors, done: int) -> Iterator[Round]:
        state = state or self.basis(study.shared, study.own)
        inputs = training_rows(state, study.shared)
        correlate = _encrypted(post, inputs) if post.helpers else partial(_plain, inputs)
        if not done:
            state = state | _start(post, study, correlate)
        while True:
            state = state | _step(post, state, inputs, correlate)
            is_last = (state["squares"] <= self.tolerance**2 * state["first_squares"] + _SUM_ERROR).all()
            yield Round(state, float(state["loss"].mean()), bool(is_last))

    def model(self, post: Post, study: Study, state: Tensors) -> Tensors:
        model = linear_model(state, state["weights"])
        return model | self.calibration(post, study, model)


class VerticalLogistic(Regression):
    task = "tabular-classification"


class VerticalLinear(Regression):
    task = "tabular-regression"


def _start(post: Post, study: Study, correlate: Correlate) -> Tensors:
    labels = study.labels
    outputs = post.announce(lambda: Count(labels.outputs if labels else 0), Count).count
    descent = correlate(
        standardised(labels.columns(labels.shared)) if labels else np.zeros((len(study.shared), outputs))
    )
    squares = post.sum_for_all(np.square(descent).sum(0))
    state = {"weights": np.zeros_like(descent), "descent": descent, "direction": descent, "loss": np.ones(outputs)}
    return state | {"squares": squares, "first_squares": squares, "reach": np.sqrt(squares + _SUM_ERROR)}


def _step(post: Post, state: Tensors, inputs: Array, correlate: Correlate) -> Tensors:
    """`reach` bounds the length of all parties' directions together, and so keeps each share within its bounds."""
    unit = state["direction"] / state["reach"]
    bent = correlate(inputs @ unit.astype(np.float32)) + state["ridge"][:, None] * unit
    slope, curvature = post.sum_for_all(np.stack([(unit * own).sum(0) for own in (state["descent"], bent)]))
    length = np.divide(slope, curvature, out=np.zeros_like(slope), where=curvature > _SUM_ERROR)
    descent = state["descent"] - length * bent
    squares = post.sum_for_all(np.square(descent).sum(0))
    memory = squares / np.maximum(state["squares"], _SUM_ERROR)
    return {
        "weights": state["weights"] + length * unit,
        "descent": descent,
        "direction": descent + memory * state["direction"],
        "squares": squares,
        "reach": np.sqrt(squares + _SUM_ERROR) + memory * state["reach"],
        "loss": state["loss"] - length * slope,
    }


def _plain(inputs: Array, vectors: Array) -> Array:
    return np.einsum("ij,ik->jk", inputs, vectors, dtype=np.float64) / len(inputs)


def _encrypted(post: Post, inputs: Array) -> Correlate:
    rows, widths = len(inputs), [inputs.shape[1]]
    if post.leads:
        widths += [letter.count for letter in post.gather(Count).values()]
    else:
        post.send(post.leader, Count(inputs.shape[1]))
    repeats = post.announce(lambda: Count(bfv.best_repeats(rows, sum(widths))), Count).count
    scaling, key = Scaling(rows, len(post.parties), repeats), bfv.PublicKey(post.receive(COORDINATOR, Key).key)
    matrix = scaling.matrix(inputs)

    def correlate(share: Array) -> Array:
        if post.leads:
            post.send(COORDINATOR, Decrypt(repeats, share.shape[1] * math.ceil(max(widths) / repeats)))
        else:
            post.send(post.leader, Encrypted(scaling.encrypt(key, share)))

        def total() -> Encrypted:
            return Encrypted(scaling.encrypt(key, share, [own.vectors for own in post.gather(Encrypted).values()]))

        vectors = post.announce(total, Encrypted).vectors
        products, offsets = zip(*(matrix.times(own, key, is_hidden=True) for own in vectors), strict=True)
        post.send(COORDINATOR, Products(list(products)))
        return scaling.means(post.receive(COORDINATOR, MaskedSums).sums, offsets)

    return correlate
