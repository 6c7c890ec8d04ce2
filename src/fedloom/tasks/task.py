"""A task: features and a target together, as the training loop sees them."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedloom.data.table import Array, Table
from fedloom.tasks.augment import augment
from fedloom.tasks.features import Features, RawFeatures
from fedloom.tasks.targets import Target


class Batch(NamedTuple):
    inputs: Tensor
    targets: Tensor


@dataclass(frozen=True)
class Examples:
    """Encoded rows."""

    inputs: Array
    targets: Array

    def __len__(self) -> int:
        return len(self.targets)


@dataclass(frozen=True)
class Task:
    name: str
    features: Features
    target: Target

    def encode(self, table: Table, labelled: bool = True) -> Examples:
        targets = self.target.encode(table) if labelled else np.full(len(table), -1)
        return Examples(self.features.encode(table), targets)

    def batch(self, examples: Examples, rows: Array, device: torch.device) -> Batch:
        inputs = self.features.tensor(examples.inputs.take(rows, axis=0), device)
        return Batch(inputs, torch.from_numpy(examples.targets[rows]).to(device))

    def augmented_batch(
        self, examples: Examples, rows: Array, device: torch.device, kind: str, rng: np.random.Generator
    ) -> Batch:
        if kind == "none":
            return self.batch(examples, rows, device)
        images = examples.inputs.take(rows, axis=0)
        if isinstance(self.features, RawFeatures):  # channels come first there, if there are any
            planes = images.reshape(len(rows), -1, *images.shape[-2:])
            images = np.moveaxis(augment(np.moveaxis(planes, 1, 3), kind, rng), 3, 1).reshape(images.shape)
        else:
            images = augment(images, kind, rng)
        return Batch(self.features.tensor(images, device), torch.from_numpy(examples.targets[rows]).to(device))


ClientScores = dict[int, tuple[int, dict[str, float]]]  # the rows scored and the scores, by client


def scores_by_client(task: Task, scored: Batch, owners: Array | None, clients: Iterable[int]) -> ClientScores:
    """`scored` holds outputs and targets. Where rows have no owners, every client is scored on all of them."""
    scores = {}
    for client in clients:
        own = scored if owners is None else Batch(*(part[torch.from_numpy(owners == client)] for part in scored))
        if len(own.targets):
            scores[client] = len(own.targets), task.target.metrics(task.target.sums(*own))
    return scores
