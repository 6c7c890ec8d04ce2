"""What the linear methods share: their settings, their targets, and the calibration of their scores."""

from typing import Annotated

import numpy as np
from pydantic import Field

from fedloom import seeds
from fedloom.data.table import Array
from fedloom.job.schema import Positive
from fedloom.vertical.basis import Tensors, learn_basis, linear_scores
from fedloom.vertical.method import Labels, Method, Study
from fedloom.vertical.post import Post

CALIBRATION_ROWS = 5000
_ABSENT_LOGIT = -30.0


class Linear(Method):
    l2: Positive = 1.0
    rows_per_direction: Annotated[int, Field(ge=5)] = 20

    shows_scores = True

    def basis(self, shared: Array, own: Array) -> Tensors:
        return learn_basis(shared, own, self.rows_per_direction, self.l2)

    def calibration(self, post: Post, study: Study, model: Tensors) -> Tensors:
        """At the leader: what turns scores into outputs. Least squares ranks rows well, but gives no probabilities."""
        rows = seeds.stream(study.seed, "calibration").permutation(len(study.shared))[:CALIBRATION_ROWS]
        scores = post.sum_at_leader(linear_scores(model, study.shared[rows]))
        return _calibration(scores, study.labels.shared[rows], study.labels) if study.labels else {}

    def outputs(self, post: Post, model: Tensors, inputs: Array) -> Array:
        scores = post.sum_at_leader(linear_scores(model, inputs))
        return calibrated(model, scores) if post.leads else scores

    def facts(self, state: Tensors) -> dict[str, int]:
        inputs, directions = state["axes"].shape  # with the flags of gaps
        return {"inputs": inputs, "directions": directions, "compressed": int(state["compressed"][0])}


def calibrated(model: Tensors, scores: Array) -> Array:
    return scores @ model["slopes"] + model["shifts"]


def standardised(columns: Array) -> Array:
    deviations = columns.std(0)
    return (columns - columns.mean(0)) / np.where(deviations > 1e-12, deviations, 1)


def _calibration(scores: Array, own: Array, labels: Labels) -> Tensors:
    from sklearn.linear_model import LinearRegression, LogisticRegression

    scores, own, count = scores[is_known := labels.is_known(own)], own[is_known], labels.target.outputs
    if not labels.has_classes:
        line = LinearRegression().fit(scores, own.astype(np.float64))
        return {"slopes": line.coef_[:, None], "shifts": np.array([line.intercept_])}
    slopes, shifts = np.zeros((scores.shape[1], count)), np.full(count, _ABSENT_LOGIT)
    shifts[present := np.unique(own)] = 0
    if len(present) > 1:
        fitted = LogisticRegression(alpha=0.1, max_iter=1000, tol=1e-7).fit(scores, own)
        fitted_classes = present[-len(fitted.intercept_) :]  # of two, the first keeps the logit 0
        slopes[:, fitted_classes], shifts[fitted_classes] = fitted.coef_.T, fitted.intercept_
    return {"slopes": slopes, "shifts": shifts}
