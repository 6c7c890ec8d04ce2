"""Keeps the best model on validation rows, and says when to stop."""

import math

from fedloom.algorithms.base import Scores
from fedloom.errors import FedloomError
from fedloom.job.schema import Stop
from fedloom.messages import Record
from fedloom.tasks.targets import LOWER_IS_BETTER
from fedloom.weights import Weights


class Best(Record):
    round: int
    weights: Weights
    validation: dict[str, float]
    test: Scores | None  # taken at once only where it cannot be taken from the weights later
    gain_round: int  # the last round that gained more than min_delta
    gain_merit: float


def merit(metric: str | None, metrics: dict[str, float]) -> float:
    """The judged score, signed so that more is better."""
    if metric is None or metric not in metrics:
        raise FedloomError(
            f"The validation rows are too alike to give {metric}. "
            'Raise data.validation_fraction or set stop.metric = "loss".'
        )
    value = metrics[metric]
    return -math.inf if math.isnan(value) else -value if metric in LOWER_IS_BETTER else value


def improved(stop: Stop, best: Best | None, round: int, weights: Weights, metrics: dict[str, float]) -> Best | None:
    """The new best, if these scores beat the old. A tie goes to the lower loss."""
    value = merit(stop.metric, metrics)
    if best is not None and not (value, -metrics["loss"]) > (
        merit(stop.metric, best.validation),
        -best.validation["loss"],
    ):
        return None
    # A tagger's F1 stays at 0 for the first rounds, while its loss falls.
    if best is None or value > best.gain_merit + stop.min_delta or (value == 0 and stop.metric not in LOWER_IS_BETTER):
        return Best(round, weights, metrics, None, round, value)
    return Best(round, weights, metrics, None, best.gain_round, best.gain_merit)


def reason_to_stop(stop: Stop, best: Best | None, round: int) -> str | None:
    if best is None or round % stop.every:
        return None
    if stop.target is not None and merit(stop.metric, best.validation) >= merit(
        stop.metric, {str(stop.metric): stop.target}
    ):
        return "target"
    if stop.patience is not None and round - best.gain_round >= stop.patience:
        return "plateau"
    return None
