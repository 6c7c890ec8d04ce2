"""Our recipe for few labels. It needs only sums. docs/few-labels.md gives the reasons for its parts."""

import itertools
import math
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fedloom.algorithms.base import Server, Situation
from fedloom.algorithms.client import Client
from fedloom.algorithms.fedavgm import MomentumState
from fedloom.algorithms.pseudo_labels import GUESSES, no_loss, views_of
from fedloom.algorithms.turning_mean import TurningMean
from fedloom.job.schema import Count, NonNegative, Share
from fedloom.messages import Record, Weighted
from fedloom.weights import Update, Weights

_MEMORY = 0.7  # of the running means, from one round to the next
_LEAST_SHARE = 1e-4


class Beliefs(Record):
    """Means over the rows of many clients. The model's are taken on unlabelled rows."""

    labelled: Tensor  # each class's share of the labels
    guessed: Tensor  # the model's probability of each class
    confidence: Tensor  # its probability of the class that it chooses

    def towards(self, other: Beliefs) -> Beliefs:
        return Beliefs(
            *(new.lerp(old, _MEMORY) for old, new in zip(vars(self).values(), vars(other).values(), strict=True))
        )

    def aligned(self, logits: Tensor) -> Tensor:
        """Probabilities, raised for the classes that the model names less often than the labels do."""
        ratio = self.labelled.clamp(min=_LEAST_SHARE) / self.guessed.clamp(min=_LEAST_SHARE)
        return (logits + ratio.log().to(logits)).softmax(1)


class Report(Record):
    update: Update
    pace: Weighted  # the share of the rate that the client took
    labels: Tensor  # by class
    guessed: Weighted
    confidence: Weighted


class SemiState(MomentumState):
    beliefs: Beliefs | None = None


class SemiSupervised(TurningMean):
    unlabeled_weight: NonNegative = 1.0
    threshold: Share = 0.7
    labeled_batch_size: Count | None = None

    takes_unlabeled = True
    sends_more = True
    discloses = GUESSES, "in each round, its labels and the model's probabilities, each summed by class"

    def suited(self, situation: Situation) -> Self:
        own = self.filled(augment=views_of(situation)[1], labeled_batch_size=24 if situation.from_scratch else 8)
        if situation.from_scratch:
            epoch = math.ceil(situation.server_labels / self.batch_size)
            own = own.filled(beta=0.7, mean_turn=0.15, steps=min(300, max(32, epoch)))
        return TurningMean.suited(own, situation)

    def train_defaults(self, situation: Situation) -> dict[str, Any]:
        own = super().train_defaults(situation) | {"augment": views_of(situation)[0], "steps": 10}
        if situation.from_scratch:
            own |= {"batch_size": 32, "lr": 0.02, "momentum": 0.9, "clip_gradient": 2.0}
            own |= {"weight_decay": 0.0 if situation.task.name == "image-classification" else 5e-4}
        return own

    def planned_rounds(self) -> int | None:
        return None

    def start(self, weights: Weights) -> SemiState:
        return SemiState(weights, torch.zeros_like(weights.parameters))

    def round(self, state: SemiState, server: Server) -> MomentumState:
        report: Report = server.sum(self.train, (state.weights, state.beliefs))
        labels = report.labels
        if server.has_labels:
            labels = labels + torch.from_numpy(np.bincount(server.labeled.examples.targets, minlength=len(labels)))
        if report.guessed.weight and labels.any():
            beliefs = Beliefs(labels / labels.sum(), report.guessed.mean, report.confidence.mean)
            state = state.replace(beliefs=state.beliefs.towards(beliefs) if state.beliefs else beliefs)
        return self.moved(state, report.update, server, report.pace.mean)

    async def train(self, client: Client, message: tuple[Weights, Beliefs | None]) -> Report:
        (weights, beliefs), recipe, rows = message, client.recipe, client.unlabeled
        steps = recipe.steps or len(rows.batches() or client.labeled.batches())
        seen = client.rng.permutation(len(rows))[: steps * recipe.batch_size * bool(self.unlabeled_weight)]
        logits = rows.opinions(client.frozen(weights), seen) if len(seen) else torch.empty(0, client.classes)
        targets, is_kept = pseudo_targets(logits, beliefs, self.threshold)
        rows.note(seen, targets.argmax(1), is_kept)
        # Without labels, a client has only as much to teach as the model is sure of.
        pace = 1.0 if client.rows else int(is_kept.sum()) / max(1, len(seen))
        labeled = client.labeled.batches(steps=steps, batch_size=self.labeled_batch_size)
        batches = list(itertools.zip_longest(labeled, rows.batches(np.arange(len(seen)), steps=steps)))

        def objective(model: nn.Module, step: int) -> Tensor:
            (own, others), loss = batches[step] if pace else (None, None), no_loss(client)
            if own is not None:
                loss = client.labeled.loss(model, own)
            if others is not None:
                strong = rows.logits(model, rows.view(seen[others], self.augment), is_distorted=True)
                loss = loss + self.unlabeled_weight * functional.cross_entropy(strong, targets[others])
            return loss

        trained = await client.minimise(weights, objective, steps, lr=recipe.rule.lr * pace)
        chances = logits.softmax(1).cpu()
        return Report(
            trained.update(),
            Weighted.of(pace, trained.rows),
            torch.from_numpy(np.bincount(client.targets, minlength=client.classes)),
            Weighted(chances.sum(0), len(seen)),
            Weighted(chances.amax(1).sum(), len(seen)),
        )


def pseudo_targets(logits: Tensor, beliefs: Beliefs | None, threshold: float) -> tuple[Tensor, Tensor]:
    """Each row's probabilities, and whether they are a pseudo-label.

    The other rows keep the model's own odds. Without them, the class that it is first sure of would take all.
    """
    targets = beliefs.aligned(logits) if beliefs else logits.softmax(1)
    chances, labels = targets.max(1)
    is_kept = chances > (max(threshold, float(beliefs.confidence)) if beliefs else 1)
    return torch.where(is_kept[:, None], functional.one_hot(labels, logits.shape[1]), targets), is_kept
