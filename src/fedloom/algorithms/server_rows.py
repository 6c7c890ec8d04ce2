"""Rows that the server holds itself, and what an algorithm may do with them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor, nn

from fedloom.data.table import Array
from fedloom.messages import Weighted
from fedloom.tasks.examples import Batch, Examples
from fedloom.training.learner import Learner
from fedloom.training.lesson import Lesson, Objective, Recipe, Trained, adjusted
from fedloom.training.optimizer import Memory, StepRule
from fedloom.weights import Weights


@dataclass(frozen=True)
class ServerRows:
    learner: Learner
    examples: Examples
    recipe: Recipe  # the clients', in this round
    rng: np.random.Generator
    losses: list[tuple[Weighted, Weighted]]  # gains each training's mean loss, and its first

    def __len__(self) -> int:
        return len(self.examples)

    def train(
        self, weights: Weights, *, shift: Tensor | None = None, rows: Array | None = None, **changes: Any
    ) -> Trained:
        """As a client would. Takes what `Client.train` takes."""
        chosen = np.arange(len(self))[slice(None) if rows is None else rows]
        return self._learn(Lesson(weights, self.examples, chosen, self.rng, adjusted(self.recipe, changes), shift))

    def take_steps(
        self, weights: Weights, rule: StepRule, steps: int, size: int, memory: Memory | None = None, **changes: Any
    ) -> Trained:
        """Each step draws `size` rows afresh. Of the job's [train], only the views apply.

        Given the optimiser's `memory`, the result has the memory to go on with.
        """
        recipe = adjusted(Recipe(rule, size, augment=self.recipe.augment), changes)
        rows, batches = np.arange(len(self)), self._draws(steps, size)
        return self._learn(Lesson(weights, self.examples, rows, self.rng, recipe, None, batches, memory))

    def minimise(
        self,
        weights: Weights,
        rule: StepRule,
        objective: Objective,
        steps: int,
        memory: Memory | None = None,
        **changes: Any,
    ) -> Trained:
        """Like `take_steps`, but each step is on `objective(model, step)`."""
        recipe = adjusted(Recipe(rule, len(self), steps=steps, objective=objective), changes)
        return self._learn(Lesson(weights, self.examples, np.arange(len(self)), self.rng, recipe, memory=memory))

    def batches(self, steps: int, size: int, augment: str | None = None) -> Iterator[Batch]:
        """Each is drawn afresh, and seen through the job's views unless `augment` names others."""
        for rows in self._draws(steps, size):
            yield self.learner.view(self.examples, rows, augment or self.recipe.augment, self.rng)

    def one_pass(self, size: int, augment: str | None = None) -> Iterator[Batch]:
        """Every row once, shuffled, and seen as in `batches`."""
        for rows in Recipe(self.recipe.rule, size).batches(np.arange(len(self)), self.rng, no_single_rows=False):
            yield self.learner.view(self.examples, rows, augment or self.recipe.augment, self.rng)

    def metrics(self, module: nn.Module, rows: Array | None = None) -> dict[str, float]:
        """The scores of any module on these rows, or on some."""
        target, rows = self.learner.task.target, np.arange(len(self)) if rows is None else rows
        return target.metrics(target.sums(*self.learner.outputs_of(module, self.examples, rows)))

    def _learn(self, lesson: Lesson) -> Trained:
        trained = self.learner.train(lesson)
        self.losses.append((Weighted.of(trained.loss, trained.steps), Weighted.of(trained.first_loss, trained.steps)))
        return trained

    def _draws(self, steps: int, size: int) -> list[Array]:
        return [self.rng.choice(len(self), min(size, len(self)), replace=False) for _ in range(steps)]
