"""A task: features and a target together, as the training loop sees them."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from pydantic import TypeAdapter
from torch import Tensor, nn

from fedloom.data.table import Array, Table
from fedloom.models.architecture import Need
from fedloom.tasks.augment import augment, distort
from fedloom.tasks.examples import Batch, Examples, laid_out
from fedloom.tasks.features import Features, RawFeatures, TableFeatures
from fedloom.tasks.own_task import OwnTarget
from fedloom.tasks.targets import Classes, Values


@dataclass(frozen=True)
class Task:
    name: str
    features: Features
    target: Classes | Values | OwnTarget

    def config(self) -> dict[str, Any]:
        """Plain values, without the tokenizer and the user's code. `learning.restore_task` reads them."""
        return TypeAdapter(type(self)).dump_python(self)

    @property
    def need(self) -> Need:
        return Need(self.name, self.features.shape, self.target.outputs, getattr(self.target, "names", None))

    @property
    def columns(self) -> set[str]:
        features = self.features
        if isinstance(features, TableFeatures):
            return {self.target.column, *(c.name for c in features.numbers), *(c.name for c in features.categories)}
        return {self.target.column, features.column}

    def blank(self, rows: int) -> Examples:
        """Stand-ins, for trying a model where there are no rows."""
        return Examples(self.features.blank(rows), self.target.blank(rows))

    def encode(self, table: Table, labelled: bool = True) -> Examples:
        targets = self.target.encode(table) if labelled else np.full(len(table), -1)
        return Examples(self.features.encode(table), targets)

    def batch(self, examples: Examples, rows: Array, device: torch.device) -> Batch:
        inputs = self.features.tensor(examples.inputs.take(rows, axis=0), device)
        return Batch(inputs, torch.from_numpy(examples.targets[rows]).to(device))

    def parts(self, examples: Examples, rows: Array, most: int) -> list[tuple[Array, float]]:
        """A batch in parts that are no larger than `most` blank rows, each with its share of the loss."""
        return [(rows, 1.0)]  # BatchNorm, for one, needs the batch whole

    def outputs(self, module: nn.Module, inputs: Tensor, targets: Tensor) -> Tensor:
        return module(inputs)

    def outcomes(self, module: nn.Module, examples: Examples, rows: Array, size: int, channels_last: bool) -> Batch:
        """For each row, on the CPU, the pair that the target's `sums` takes. `size` rows share a batch."""
        device = next(module.parameters()).device
        batches = (self.batch(examples, rows[start : start + size], device) for start in range(0, len(rows), size))
        pairs = [(module(laid_out(inputs, channels_last)), targets) for inputs, targets in batches]
        outputs, targets = (torch.cat(parts).cpu() for parts in zip(*pairs, strict=True))
        return Batch(self.target.shaped(outputs, targets), targets)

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
        inputs = self.features.tensor(images, device)
        if "strong" in kind:
            inputs = distort(inputs.reshape(len(rows), -1, *inputs.shape[-2:]), rng).reshape(inputs.shape)
        return Batch(inputs, torch.from_numpy(examples.targets[rows]).to(device))


ClientScores = dict[int, tuple[int, dict[str, float]]]  # the rows scored and the scores, by client


def scores_by_client(task: Task, scored: Batch, owners: Array | None, clients: Iterable[int]) -> ClientScores:
    """`scored` holds outputs and targets. Where rows have no owners, every client is scored on all of them."""
    scores = {}
    for client in clients:
        own = scored if owners is None else Batch(*(part[torch.from_numpy(owners == client)] for part in scored))
        if len(own.targets):
            scores[client] = len(own.targets), task.target.metrics(task.target.sums(*own))
    return scores
