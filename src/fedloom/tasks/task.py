"""A task: features and a target together, as the training loop sees them."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, get_args

import numpy as np
import torch
from pydantic import TypeAdapter
from torch import Tensor, nn

from fedloom.data.table import Array, Table
from fedloom.job.schema import Views
from fedloom.models.architecture import Need
from fedloom.tasks.augment import augment, distort
from fedloom.tasks.corruption import SHARES, with_swapped_columns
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
        inputs = self.viewed(examples, rows, device, kind, rng)
        return Batch(inputs, torch.from_numpy(examples.targets[rows]).to(device))

    @property
    def views(self) -> tuple[str, ...]:
        """Those that train.augment may name."""
        return get_args(Views) if self.name == "image-classification" else ("none", *SHARES)

    def viewed(
        self, examples: Examples, rows: Array, device: torch.device, kind: str, rng: np.random.Generator
    ) -> Tensor:
        values, features = examples.inputs.take(rows, axis=0), self.features
        if self.name != "image-classification":
            widths = features.widths if isinstance(features, TableFeatures) else [1] * values[0].size
            return features.tensor(with_swapped_columns(values, widths, kind, rng), device)
        if isinstance(features, RawFeatures):  # channels come first there, if there are any
            planes = values.reshape(len(rows), -1, *values.shape[-2:])
            values = np.moveaxis(augment(np.moveaxis(planes, 1, 3), kind, rng), 3, 1).reshape(values.shape)
        else:
            values = augment(values, kind, rng)
        inputs = features.tensor(values, device)
        if "strong" not in kind:
            return inputs
        return distort(inputs.reshape(len(rows), -1, *inputs.shape[-2:]), rng).reshape(inputs.shape)


ClientScores = dict[int, tuple[int, dict[str, float]]]  # the rows scored and the scores, by client


def scores_by_client(task: Task, scored: Batch, owners: Array | None, clients: Iterable[int]) -> ClientScores:
    """`scored` holds outputs and targets. Where rows have no owners, every client is scored on all of them."""
    scores = {}
    for client in clients:
        own = scored if owners is None else Batch(*(part[torch.from_numpy(owners == client)] for part in scored))
        if len(own.targets):
            scores[client] = len(own.targets), task.target.metrics(task.target.sums(*own))
    return scores
