"""FedMatch (Jeong et al. 2021). docs/few-labels.md has the formulas."""

import math
from typing import Literal, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fedloom.algorithms.base import Server, Situation, State
from fedloom.algorithms.board import Board, News
from fedloom.algorithms.client import Client
from fedloom.algorithms.distilling import divergence
from fedloom.algorithms.fedmatch_helpers import Peer, latest, most_reliable, nearest, noise_row, validation_rows
from fedloom.algorithms.pseudo_labels import GUESSES, Consistency, confident, no_loss
from fedloom.data.table import Array
from fedloom.job.schema import Count, NonNegative, Share, Whole
from fedloom.job.settings import JobError
from fedloom.messages import Record, Weighted
from fedloom.sparse import Sparse, SparseUpdate, without_small
from fedloom.training.decomposed import Decomposed
from fedloom.weights import Update, Weights

_LEAST_WEIGHT = 1e-9  # so that clients count equally if none gets a row right
_RATE_DIVISOR = 3


class Plateau(Record):
    best: float = math.inf
    waited: int = 0
    rate_share: float = 1.0

    def after(self, loss: float, patience: int) -> Plateau:
        if loss < self.best:
            return Plateau(loss, 0, self.rate_share)
        if self.waited + 1 < patience:
            return self.replace(waited=self.waited + 1)
        return Plateau(self.best, 0, self.rate_share / _RATE_DIVISOR)


class MatchState(State):
    """`weights` is the sum of the two parts."""

    sigma: Tensor
    psi: Tensor
    board: Board  # sigma, then psi, as the clients have them
    visits: dict[int, int]  # the version of the board that each client holds
    peers: dict[int, Peer]
    plateau: Plateau | None = None


class Download(Record):
    news: News
    statistics: Weights  # without parameters
    helpers: list[Sparse]  # each one's psi, less the common one
    rate_share: float


class Upload(Record):
    sigma: Sparse | None  # None from a client without labels
    psi: SparseUpdate


class FedMatch(Consistency):
    variant: Literal["reliability", "similarity"] | None = None
    validation_share: Share | None = None
    helpers: Whole = 2
    helper_every: Count | None = None
    remembered: Count = 100
    l1: NonNegative | None = None
    l2: NonNegative | None = None
    psi_start: NonNegative = 0.0
    psi_threshold: NonNegative | None = None
    change_threshold: NonNegative | None = None
    half: bool = True
    patience: Count | None = None

    gathers = True
    sends_updates = False
    discloses = GUESSES, "what this site has learnt from its unlabelled rows, which OTHER SITES GET as a helper model"

    @property
    def needs_labels(self) -> bool:
        return self.variant == "reliability" or self.patience is not None

    def suited(self, situation: Situation) -> Self:
        own = self.filled(variant="reliability" if situation.server_labels else "similarity")
        share = 0.0 if not own.needs_labels else 1.0 if situation.client_labels else 0.1
        own = own.filled(
            unlabeled_weight=0.1, validation_share=share, helper_every=1 if own.variant == "reliability" else 10
        )
        if own.needs_labels and not own.validation_share:
            raise JobError("algorithm.validation_share is 0, but reliability and patience need such rows. Raise it.")
        if situation.server_labels and not situation.client_labels and own.validation_share == 1:
            raise JobError("algorithm.validation_share = 1 leaves no label to train on. Lower it.")
        if situation.from_scratch:
            own = own.filled(l1=1e-4, l2=1e-5, psi_threshold=5e-4, change_threshold=2e-4)
        else:  # under Adam the two penalties would count as much as the loss, and psi would grow to a second sigma
            least = situation.adam_rate / 2
            own = own.filled(l1=0.0, l2=0.0, psi_threshold=least, change_threshold=least)
        return Consistency.suited(own, situation)

    def start(self, weights: Weights) -> MatchState:
        sigma = weights.parameters / (1 + self.psi_start)
        board = Board.blank(2 * len(sigma), self._sent_type)
        return MatchState(weights, sigma, self.psi_start * sigma, board, {}, {})

    def round(self, state: MatchState, server: Server) -> MatchState:
        assert self.change_threshold is not None
        share = state.plateau.rate_share if state.plateau else 1.0
        held = (
            validation_rows(server.labeled.examples.targets, self.validation_share or 0) if server.has_labels else None
        )
        weights = self.taught_by_server(state.weights, server, None if held is None else np.flatnonzero(~held), share)
        sigma = state.sigma + (weights.parameters - state.weights.parameters)
        board = state.board.showing(torch.cat([sigma, self._pruned(state.psi)]), self.change_threshold)
        state = state.replace(weights=weights, sigma=sigma, board=board)

        replies = server.gather(self.train, each=self._downloads(state, server, share))
        uploads = {client: upload for client, upload in replies.items() if upload is not None}
        visits = {c: version for c, version in state.visits.items() if c not in replies}
        state = state.replace(visits=visits | dict.fromkeys(uploads, board.version))
        if uploads:
            state = self._merged(state, uploads, server, held)
        if self.patience:
            loss = self._validate(state.weights, server, held)["loss"]
            state = state.replace(plateau=(state.plateau or Plateau()).after(loss, self.patience))
        return state

    def train(self, client: Client, download: Download) -> Upload | None:
        """None from a client that has lost its copy. It gets a whole one next time."""
        assert self.l1 is not None and self.l2 is not None and self.unlabeled_weight is not None
        client.state = download.news.applied(client.state)
        if client.state is None:
            return None
        (sigma, psi), start = client.state.values.float().chunk(2), download.statistics
        helpers = [client.frozen(start.replace(parameters=sigma + psi + own.dense())) for own in download.helpers]
        model, steps = Decomposed(client.learner, client.recipe, start, sigma, psi), self.steps_of(client)
        advice = _Advice(client, helpers)
        for step, (labeled, unlabeled) in enumerate(steps):
            share = download.rate_share * client.recipe.rate_share(step, len(steps))
            if labeled is not None:
                model.step_sigma(client.labeled.loss(model.module, labeled), self.labeled_weight, share)
            if unlabeled is not None:
                loss = self._unlabeled_loss(client, model.module, unlabeled, advice)
                model.step_psi(loss, self.unlabeled_weight, self.l1, self.l2, share)
        (new_sigma, new_psi), end = model.parts(), client.learner.network.read()
        return Upload(
            self._difference(new_sigma, sigma) if client.rows else None,
            SparseUpdate(
                self._difference(self._pruned(new_psi), psi), start.statistics_until(end.buffers, end.counters)
            ),
        )

    def _unlabeled_loss(self, client: Client, model: nn.Module, places: Array, advice: _Advice) -> Tensor:
        if not self.unlabeled_weight:
            return no_loss(client)
        rows = client.unlabeled
        clean = rows.view(places)
        labels, is_kept = confident(rows.opinion(model, clean), self.threshold)
        loss = no_loss(client)
        if len(kept := places[is_kept.cpu().numpy()]):
            if (advised := advice.on(kept, clean[is_kept])) is not None:
                labels[is_kept] = vote(labels[is_kept], advised)
                # The kept rows are no fair sample, so they too stay out of BatchNorm's statistics.
                own = rows.logits(model, clean[is_kept], is_distorted=True)
                loss = disagreement(advised, own) * (len(advised) if self.variant == "reliability" else 1)
            strong = rows.logits(model, rows.view(kept, self.augment), is_distorted=True)
            loss = loss + functional.cross_entropy(strong, labels[is_kept])
        rows.note(places, labels, is_kept)
        return loss

    def _downloads(self, state: MatchState, server: Server, rate_share: float) -> dict[int, Download]:
        psi, statistics = state.board.values.chunk(2)[1].float(), state.weights.replace(parameters=torch.empty(0))
        chosen = {client: self._helpers_of(client, state, server.round) for client in server.cohort}
        sent = {own: self._difference(state.peers[own].psi.dense(), psi) for own in set().union(*chosen.values())}
        return {
            client: Download(
                state.board.news(state.visits.get(client, 0)), statistics, [sent[own] for own in helpers], rate_share
            )
            for client, helpers in chosen.items()
        }

    def _helpers_of(self, client: int, state: MatchState, round: int) -> list[int]:
        assert self.helper_every
        if not self.unlabeled_weight or round % self.helper_every:
            return []
        return sorted(state.peers) if self.variant == "reliability" else nearest(state.peers, client, self.helpers)

    def _merged(self, state: MatchState, uploads: dict[int, Upload], server: Server, held: Array | None) -> MatchState:
        sigma, psi = state.board.values.float().chunk(2)
        peers, sigmas, psis = dict(state.peers) if self.variant == "similarity" else {}, [], []
        noise = noise_row(server.learner.task)
        for client, upload in uploads.items():
            own_sigma, own_psi = upload.sigma.dense() if upload.sigma else None, upload.psi.change.dense()
            change = own_psi if own_sigma is None else own_sigma + own_psi
            model = state.weights.replace(parameters=sigma + psi).moved(change, upload.psi.statistics)
            if self.variant == "reliability":
                mark = torch.tensor(self._validate(model, server, held)["accuracy"])
            else:
                mark = server.learner.outputs(model, noise, np.arange(1)).inputs[0].softmax(0)
            peers[client] = Peer(Sparse.of((psi + own_psi).to(self._sent_type)), mark, server.round)
            weight = max(float(mark), _LEAST_WEIGHT) if self.variant == "reliability" else 1.0
            statistics = Weighted.of(upload.psi.statistics, weight)
            psis.append(server.bounded(Update(Weighted.of(own_psi, weight), statistics)))
            if own_sigma is not None:
                sigmas.append(server.bounded(Update(Weighted.of(own_sigma, weight), statistics)))
        merged = server.combine(psis)
        sigma = state.sigma + server.combine(sigmas).change.mean if sigmas else state.sigma
        psi = state.psi + merged.change.mean
        weights = state.weights.updated(merged).replace(parameters=sigma + self._pruned(psi))
        kept = most_reliable(peers, self.helpers) if self.variant == "reliability" else latest(peers, self.remembered)
        return state.replace(weights=weights, sigma=sigma, psi=psi, peers={client: peers[client] for client in kept})

    def _validate(self, weights: Weights, server: Server, held: Array | None) -> dict[str, float]:
        if held is None or not held.any():
            raise JobError(
                'the server has one row of each class, so none can validate. Set algorithm.variant = "similarity".'
            )
        return server.labeled.metrics(server.learner.model(weights), np.flatnonzero(held))

    def _pruned(self, psi: Tensor) -> Tensor:
        return without_small(psi, self.psi_threshold or 0)

    def _difference(self, new: Tensor, old: Tensor) -> Sparse:
        return Sparse.of(without_small(new - old, self.change_threshold or 0).to(self._sent_type))

    @property
    def _sent_type(self) -> torch.dtype:
        return torch.float16 if self.half else torch.float32


class _Advice:
    """The helpers' logits, worked out once for each view of a row."""

    def __init__(self, client: Client, helpers: list[nn.Module]) -> None:
        self._rows, self._helpers = client.unlabeled, helpers
        self._views_repeat = client.recipe.augment == "none"
        self._known: dict[int, Tensor] = {}

    def on(self, places: Array, inputs: Tensor) -> Tensor | None:
        """Helpers x rows x classes, or None without helpers."""
        if not self._helpers:
            return None
        known = self._known if self._views_repeat else {}
        if new := [index for index, place in enumerate(places.tolist()) if place not in known]:
            logits = torch.stack([self._rows.opinion(helper, inputs[new]) for helper in self._helpers], 1)
            known.update(zip(places[new].tolist(), logits, strict=True))
        return torch.stack([known[place] for place in places.tolist()], 1)


def vote(own: Tensor, advised: Tensor) -> Tensor:
    """The class that most models choose. The client's own choice breaks a tie."""
    classes = advised.shape[-1]
    return (1.5 * functional.one_hot(own, classes) + functional.one_hot(advised.argmax(2), classes).sum(0)).argmax(1)


def disagreement(advised: Tensor, own: Tensor) -> Tensor:
    """KL(helper || client), as a mean over helpers and rows."""
    return divergence(advised.flatten(0, 1), own.repeat(len(advised), 1))
