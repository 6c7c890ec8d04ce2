"""The server's part in the settings that work with any algorithm: the ratio loss, and server.rebalance."""

import numpy as np
from torch import Tensor

from fedloom.algorithms.server_rows import ServerRows
from fedloom.training.head import features_of, head_of, with_head
from fedloom.training.losses import class_ratios
from fedloom.training.rebalancing import REBALANCERS
from fedloom.weights import Weights


def estimate_ratios(weights: Weights, labelled: ServerRows) -> Tensor:
    """Trains one copy of the model on each class alone, as a client would, but under the plain loss."""
    learner, targets = labelled.learner, labelled.examples.targets
    copies = (
        labelled.train(weights, rows=np.flatnonzero(targets == label), loss=None, held=())
        for label in range(learner.task.target.outputs)
    )
    return class_ratios(head_of(copy.change.tensor(), learner).weight for copy in copies).nan_to_num(0)


def rebalanced(weights: Weights, method: str, labelled: ServerRows) -> Weights:
    learner = labelled.learner
    features, targets = features_of(learner, weights, labelled.examples, np.arange(len(labelled)))
    head = REBALANCERS[method](head_of(weights.parameters, learner), features, targets, labelled.rng)
    return with_head(weights, learner.network, str(learner.execution.last_layer), head)
