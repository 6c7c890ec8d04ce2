"""What the methods share that learn from the clients' unlabelled rows."""

import itertools
import math
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from torch.nn import functional

from fedloom.algorithms.base import Algorithm, Server, Situation
from fedloom.algorithms.client import Client
from fedloom.data.table import Array
from fedloom.job.schema import Count, NonNegative, Positive, Share, Views
from fedloom.weights import Weights

_LEAST_STEPS = 8  # in a round
_BATCH = 64
GUESSES = "in each round, how many rows got a pseudo-label"


def views_of(situation: Situation) -> tuple[str, str]:
    """The weak and the strong. These methods need a strong one, whatever the rows are."""
    if situation.strong_views == "none":
        return "weak" if situation.task.name != "image-classification" else "none", "strong"
    return situation.weak_views, situation.strong_views


def confident(logits: Tensor, threshold: float) -> tuple[Tensor, Tensor]:
    """Each row's likeliest class, and whether its probability reaches the threshold."""
    chances, labels = logits.detach().softmax(1).max(1)
    return labels, chances >= threshold


def mean_over_batch(logits: Tensor, labels: Tensor, rows: int) -> Tensor:
    """The cross-entropy of the kept rows, as a mean over all `rows`."""
    return functional.cross_entropy(logits, labels, reduction="sum") / rows


class Consistency(Algorithm):
    """Base of FedMatch and its baselines. [train] has the weak view, and the batches of unlabelled rows."""

    threshold: Share = 0.85
    labeled_weight: Positive = 1.0
    unlabeled_weight: NonNegative | None = None
    labeled_batch_size: Count | None = None
    server_epochs: Count | None = None
    server_batch_size: Count | None = None
    augment: Views | None = None

    needs_classes = True
    takes_labels = True
    takes_unlabeled = True
    discloses: ClassVar[tuple[str, ...]] = (GUESSES,)

    def suited(self, situation: Situation) -> Self:
        labeled, at_server = (24, 32) if situation.from_scratch else (8, 8)
        own = self.filled(
            unlabeled_weight=1.0,
            labeled_batch_size=labeled,
            server_batch_size=at_server,
            augment=views_of(situation)[1],
        )
        epoch = math.ceil(max(1, situation.server_labels) / (own.server_batch_size or 1))
        return own.filled(server_epochs=math.ceil(_LEAST_STEPS / epoch))

    def train_defaults(self, situation: Situation) -> dict[str, Any]:
        own: dict[str, Any] = {"augment": views_of(situation)[0]}
        if situation.from_scratch:
            own |= {"epochs": 1} if situation.client_rows > (_LEAST_STEPS - 1) * _BATCH else {"steps": _LEAST_STEPS}
            own |= {"batch_size": _BATCH, "lr": 0.03, "momentum": 0.9, "clip_gradient": 5.0, "schedule": "cosine"}
        return own

    def steps_of(self, client: Client) -> list[tuple[Array | None, Array | None]]:
        """The labelled and the unlabelled places of each step. None where the client has no such rows."""
        assert self.labeled_batch_size
        unlabeled = client.unlabeled.batches()
        own: dict[str, Any] = {"steps": len(unlabeled)} if unlabeled else {}
        labeled = client.labeled.batches(batch_size=self.labeled_batch_size, **own)
        return list(itertools.zip_longest(labeled, unlabeled))

    def taught_by_server(
        self, weights: Weights, server: Server, rows: Array | None = None, share: float = 1.0
    ) -> Weights:
        """After the server's pass over its labels, or over `rows` of them, at that share of the clients' rate."""
        if not server.has_labels or (rows is not None and not len(rows)):
            return weights
        rate = server.labeled.recipe.rule.lr * self.labeled_weight * share
        return server.train(
            weights, rows=rows, epochs=self.server_epochs, batch_size=self.server_batch_size, lr=rate
        ).weights


def no_loss(client: Client) -> Tensor:
    return torch.zeros((), device=client.learner.device)
