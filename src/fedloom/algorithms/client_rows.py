"""A client's labelled or unlabelled rows, for an algorithm that makes its own batches."""

import dataclasses
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedloom.data.table import Array
from fedloom.messages import Record
from fedloom.tasks.examples import Examples
from fedloom.training.learner import Learner, training_loss
from fedloom.training.lesson import Loss, Recipe, adjusted

_ROWS_AT_ONCE = 64


class Guesses(Record):
    """Counts of pseudo-labels. Only a simulation can check any."""

    seen: int = 0
    kept: int = 0
    checked: int = 0
    right: int = 0


@dataclass(frozen=True)
class ClientRows:
    """Methods take places, which number these rows from 0."""

    _learner: Learner
    _examples: Examples
    _rows: Array
    _recipe: Recipe
    _rng: np.random.Generator

    def __len__(self) -> int:
        return len(self._rows)

    def batches(self, places: Array | None = None, **changes: Any) -> list[Array]:
        """The places of each step, as [train] or `epochs`, `steps` and `batch_size` ask."""
        places = np.arange(len(self)) if places is None else places
        return adjusted(self._recipe, changes).batches(places, self._rng, no_single_rows=False) if len(places) else []

    def view(self, places: Array, augment: str | None = None) -> Tensor:
        """A model's input, seen through the job's views unless `augment` names others."""
        return self._learner.view(self._examples, self._rows[places], augment or self._recipe.augment, self._rng).inputs

    def logits(self, model: nn.Module, inputs: Tensor, *, is_distorted: bool = False) -> Tensor:
        """A distorted view leaves BatchNorm's statistics alone, since the model is for plain rows."""
        learner = self._learner
        with learner.kept_statistics(model, is_distorted):
            return learner.logits(model, inputs)[:, : learner.task.target.outputs]

    @torch.no_grad()
    def opinion(self, model: nn.Module, inputs: Tensor) -> Tensor:
        """The logits that the model would give if it were scored."""
        was_training = model.training
        try:
            return self.logits(model.eval(), inputs)
        finally:
            model.train(was_training)

    def opinions(self, model: nn.Module, places: Array, augment: str | None = None) -> Tensor:
        """On any number of rows."""
        parts = np.split(places, range(_ROWS_AT_ONCE, len(places), _ROWS_AT_ONCE))
        return torch.cat([self.opinion(model, self.view(part, augment)) for part in parts])


@dataclass(frozen=True)
class LabeledRows(ClientRows):
    losses: list[Tensor] = field(default_factory=list)  # these make the run's training loss

    @cached_property
    def _own_loss(self) -> Loss | None:
        return self._recipe.loss_for(self._examples, self._rows, self._learner.task.target.outputs)

    def targets(self, places: Array) -> Tensor:
        return torch.from_numpy(self._examples.targets[self._rows[places]]).to(self._learner.device)

    def loss(self, model: nn.Module, places: Array, augment: str | None = None, loss: Loss | None = None) -> Tensor:
        """The job's own loss on these rows. Where the job names none, `loss` takes the place of cross-entropy."""
        learner, recipe = self._learner, dataclasses.replace(self._recipe, loss=self._own_loss or loss)
        with learner.autocast(), learner.steady_norms(model, len(places)):
            value = training_loss(learner.task, recipe, model, self.view(places, augment), self.targets(places))
        self.losses.append(value.detach().float())
        return value


@dataclass(frozen=True)
class UnlabeledRows(ClientRows):
    guesses: list[Guesses] = field(default_factory=list)

    def note(self, places: Array, labels: Tensor, is_kept: Tensor) -> None:
        """Tells the report which of these rows were given which pseudo-label."""
        kept, hidden = is_kept.cpu().numpy(), self._examples.hidden
        truths = np.full(kept.sum(), -1) if hidden is None else hidden[self._rows[places[kept]]]
        right = truths == labels.cpu().numpy()[kept]
        self.guesses.append(Guesses(len(places), len(truths), int((truths >= 0).sum()), int(right.sum())))
