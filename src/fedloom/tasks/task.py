"""A task: features and a target together, as the training loop sees them."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from pydantic import TypeAdapter
from torch import Tensor

from fedloom.data.table import Array, Table
from fedloom.tasks.augment import augment
from fedloom.tasks.features import Features, RawFeatures, TableFeatures
from fedloom.tasks.targets import Sums, Target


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

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "Task":
        return TypeAdapter(cls).validate_python(config)

    def config(self) -> dict[str, Any]:
        return asdict(self)

    @property
    def columns(self) -> set[str]:
        features = self.features
        if isinstance(features, TableFeatures):
            return {self.target.column, *(c.name for c in features.numbers), *(c.name for c in features.categories)}
        return {self.target.column, features.column}

    def blank(self, rows: int) -> Examples:
        """Stand-ins, for trying a model where there are no rows."""
        return Examples(self.features.blank(rows), self.target.blank(rows))

    def blank_sums(self) -> Sums:
        """The form that score sums have."""
        targets = torch.from_numpy(self.target.blank(1))
        return self.target.sums(self.target.shaped(torch.zeros(1, self.target.outputs), targets), targets)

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
