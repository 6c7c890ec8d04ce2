"""A request for local training and its result, which both executors share."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from fedloom.data.table import Array
from fedloom.errors import FedloomError, suggest
from fedloom.messages import LazyVector, Weighted
from fedloom.tasks.examples import Examples
from fedloom.training.losses import ClassLoss
from fedloom.training.optimizer import Memory, StepRule, cosine_share
from fedloom.weights import Update, Weights

Loss = Callable[[Tensor, Tensor], Tensor]  # (outputs, targets) to the batch's mean loss
Step = Callable[[nn.Module, Tensor, Tensor], Tensor]  # (model, inputs, targets) to the batch's mean loss
Objective = Callable[[nn.Module, int], Tensor]  # (model, the step's number) to a loss on rows of its own choice


class PrivateSteps(NamedTuple):
    """Each of `steps` draws every row with the chance `rate`, clips each row's gradient, and adds noise to the sum."""

    steps: int
    rate: float
    noise: float  # as a multiple of the clip
    clip: float


@dataclass(frozen=True)
class Recipe:
    """How to train. Lessons with equal recipes can share batched steps."""

    rule: StepRule
    batch_size: int
    epochs: int | None = 1
    steps: int | None = None
    augment: str = "none"
    loss: Loss | None = None
    step: Step | None = None
    warmup: float | None = None  # with it, the rate rises over this share of the steps, then falls to zero
    by_length: bool = False
    held: tuple[str, ...] = ()  # parameters that do not train
    cosine: bool = False  # the rate falls to zero along a cosine
    objective: Objective | None = None  # of each of `steps`, in place of all batches and losses
    private: PrivateSteps | None = None

    @property
    def can_share_steps(self) -> bool:
        unusual = self.step, self.objective, self.held, self.cosine, self.rule.turn, self.private
        return self.warmup is None and not any(unusual)

    def batches(self, rows: Array, rng: np.random.Generator, no_single_rows: bool) -> list[Array]:
        """The rows of each step. Every pass is shuffled anew and ends with its remainder."""
        cuts = list(range(0, len(rows), self.batch_size))
        if no_single_rows and len(cuts) > 1 and len(rows) % self.batch_size == 1:
            cuts.pop()
        spans = list(zip(cuts, [*cuts[1:], len(rows)], strict=True))
        count = self.steps or len(spans) * (self.epochs or 1)
        batches: list[Array] = []
        while len(batches) < count:
            shuffled = rng.permutation(rows)
            batches += [shuffled[start:stop] for start, stop in spans[: count - len(batches)]]
        return batches

    def loss_for(self, examples: Examples, rows: Array, classes: int) -> Loss | None:
        """The loss of whoever holds these rows."""
        return self.loss.for_rows(examples.targets[rows], classes) if isinstance(self.loss, ClassLoss) else self.loss

    def rate_share(self, step: int, steps: int) -> float:
        if self.warmup is None:
            return cosine_share(step, steps) if self.cosine else 1.0
        rising = math.ceil(self.warmup * steps)
        return (step + 1) / rising if step < rising else (steps - step) / (steps - rising + (rising > 0))

    def rows_seen(self, rows: Array) -> Array:
        """About how many rows clients of these sizes go through."""
        return self.steps * np.minimum(rows, self.batch_size) if self.steps else rows * (self.epochs or 1)


def adjusted(recipe: Recipe, changes: dict[str, Any]) -> Recipe:
    if not changes:
        return recipe
    rule_keys, recipe_keys = vars(recipe.rule).keys() - {"name"}, vars(recipe).keys() - {"rule"}
    for key in changes.keys() - rule_keys - recipe_keys:
        raise FedloomError(
            f"train() has no setting {key!r}. {suggest(key, sorted(rule_keys | recipe_keys), 'settings')}"
        )
    rule = dataclasses.replace(recipe.rule, **{key: changes[key] for key in changes.keys() & rule_keys})
    # Choosing one of a pair puts the other aside.
    displaced: dict[str, Any] = {"steps": None} if "epochs" in changes else {}
    displaced |= {"step": None} if "loss" in changes else {}
    return dataclasses.replace(recipe, rule=rule, **displaced | {k: changes[k] for k in changes.keys() & recipe_keys})


@dataclass(frozen=True)
class Lesson:
    weights: Weights
    examples: Examples
    rows: Array
    rng: np.random.Generator
    recipe: Recipe
    shift: Tensor | None = None  # added to every gradient
    batches: list[Array] | None = None  # each step's rows, in place of the recipe's passes
    memory: Memory | None = None  # of the optimiser

    def loss(self, classes: int) -> Loss | None:
        return None if self.recipe.objective else self.recipe.loss_for(self.examples, self.rows, classes)


@dataclass(frozen=True)
class Trained:
    """The result of local training."""

    start: Weights
    change: LazyVector  # of the parameters
    statistics: Tensor  # the change of buffers and counters
    rows: int
    steps: int
    rule: StepRule
    loss: float  # mean over the rows seen
    first_loss: float  # of the starting weights, on the first batch
    memory: Memory | None = None  # of the optimiser, if the lesson began with one

    @property
    def lr(self) -> float:
        return self.rule.lr

    @property
    def effective_steps(self) -> float:
        """`steps`, with each counted as often as momentum repeats it."""
        return self.rule.effective_steps(self.steps)

    @cached_property
    def weights(self) -> Weights:
        return self.start.moved(self.change.tensor(), self.statistics)

    def update(self, weight: float | None = None) -> Update:
        """The change as a reply. It counts by `weight`, or by the rows; buffers always count by the rows."""
        return Update(
            Weighted.of(self.change, self.rows if weight is None else weight), Weighted.of(self.statistics, self.rows)
        )
