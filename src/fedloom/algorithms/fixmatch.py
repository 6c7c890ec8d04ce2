"""FedMatch's baselines: FixMatch (Sohn et al. 2020) and UDA (Xie et al. 2020) at each client."""

import math
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from fedloom.algorithms.base import Server, State
from fedloom.algorithms.client import Client, Training
from fedloom.algorithms.distilling import divergence
from fedloom.algorithms.local import Local
from fedloom.algorithms.pseudo_labels import Consistency, confident, mean_over_batch, no_loss
from fedloom.data.table import Array
from fedloom.job.schema import NonNegative, Positive, Share
from fedloom.weights import Update, Weights


class FixMatch(Consistency):
    mu: NonNegative = 0.0  # above 0, as FedProx

    def round(self, state: Any, server: Server) -> State:
        weights = self.taught_by_server(state.weights, server)
        return State(weights.updated(server.sum(self.train, (weights, server.progress))))

    async def train(self, client: Client, message: tuple[Weights, float]) -> Update:
        return (await self.lesson(client, *message)).update()

    def lesson(self, client: Client, weights: Weights, progress: float) -> Training:
        steps = self.steps_of(client)

        def objective(model: nn.Module, step: int) -> Tensor:
            (labeled, unlabeled), loss = steps[step], no_loss(client)
            if labeled is not None:
                loss = loss + self.labeled_weight * self.labeled_loss(client, model, labeled, progress)
            if unlabeled is not None and self.unlabeled_weight:
                opinion = client.unlabeled.opinion(model, client.unlabeled.view(unlabeled))
                labels, is_kept = confident(opinion, self.threshold)
                client.unlabeled.note(unlabeled, labels, is_kept)
                if len(kept := unlabeled[is_kept.cpu().numpy()]):
                    strong = client.unlabeled.logits(
                        model, client.unlabeled.view(kept, self.augment), is_distorted=True
                    )
                    loss = loss + self.unlabeled_weight * self.consistency(opinion[is_kept], strong, len(unlabeled))
            return loss

        return client.minimise(weights, objective, len(steps), pull=self.mu)

    def labeled_loss(self, client: Client, model: nn.Module, places: Array, progress: float) -> Tensor:
        return client.labeled.loss(model, places)

    def consistency(self, weak: Tensor, strong: Tensor, rows: int) -> Tensor:
        """Takes the logits of the kept rows, of a batch of so many."""
        return mean_over_batch(strong, weak.argmax(1), rows)


class Uda(FixMatch):
    threshold: Share = 0.0  # annealing keeps the model unsure, so that few rows would reach a higher one
    temperature: Positive = 1.0
    annealing: bool = True

    def labeled_loss(self, client: Client, model: nn.Module, places: Array, progress: float) -> Tensor:
        if not self.annealing:
            return client.labeled.loss(model, places)
        return client.labeled.loss(model, places, loss=lambda logits, targets: annealed_loss(logits, targets, progress))

    def consistency(self, weak: Tensor, strong: Tensor, rows: int) -> Tensor:
        return divergence(weak / self.temperature, strong) * len(weak) / rows


def annealed_loss(logits: Tensor, targets: Tensor, progress: float) -> Tensor:
    """The mean cross-entropy of the rows that the model does not yet know too well for this point of the run."""
    chance, losses = 1 / logits.shape[1], functional.cross_entropy(logits, targets, reduction="none")
    is_kept = (-losses.detach()).exp() <= chance + (1 - chance) * math.exp(5 * (progress - 1))
    return (losses * is_kept).sum() / is_kept.sum().clamp(min=1)


class LocalFixMatch(Local, FixMatch):
    takes_labels = False

    def own_lesson(self, client: Client, weights: Weights, progress: float) -> Training:
        return self.lesson(client, weights, progress)


class LocalUda(LocalFixMatch, Uda):
    threshold: Share = Uda.model_fields["threshold"].default
