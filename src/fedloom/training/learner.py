"""One model on one device: trains it for one client at a time, and scores it."""

import contextlib
import dataclasses
import math
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fedloom.allocator import returning_memory_after_long_work
from fedloom.data.table import Array
from fedloom.messages import LazyVector
from fedloom.models.transformer import SECOND_TEXT
from fedloom.privacy import chance
from fedloom.tasks.examples import Batch, Examples, Ragged, laid_out
from fedloom.tasks.targets import Sums
from fedloom.tasks.task import Task
from fedloom.training.changes import Changes, DenseBlock
from fedloom.training.layers import Noise, speed_up
from fedloom.training.lesson import Lesson, Recipe, Trained
from fedloom.training.lookup import narrowed, word_table_name
from fedloom.training.losses import ClassLoss
from fedloom.training.network import Network
from fedloom.training.optimizer import Memory, Optimizer, StepRule
from fedloom.training.probe import frozen_copy
from fedloom.training.profile import Profile
from fedloom.weights import Weights

_POOL = 32  # batches whose texts are sorted by length together
_STEP_VALUES = 200 << 20  # activations of one pass over texts
_SCORING_VALUES = 1 << 22  # activations of one scoring batch: few enough to stay in a CPU's cache


@dataclass(frozen=True)
class Execution:
    """How the arithmetic is done."""

    device: torch.device
    bf16: bool
    profile: Profile
    steady_cohorts: bool  # every round trains the same number of clients of one size
    user_code: bool  # which may draw from numpy's and Python's global generators
    last_layer: str | None = None  # of a classifier that ends in a linear one


class Learner:
    def __init__(self, module: nn.Module, task: Task, execution: Execution) -> None:
        """Takes the module over."""
        self.task, self.execution, self.device = task, execution, execution.device
        self.noise = Noise()
        speed_up(module, self.noise)
        self.network = Network(module.to(self.device))
        self._has_batch_norm = any(isinstance(layer, _BatchNorm) for layer in module.modules())
        self._word_table = word_table_name(module)
        self._row_gradients: Any = None

    def train(self, lesson: Lesson) -> Trained:
        network, batches = self.network, self.schedule(lesson)
        own = dataclasses.replace(lesson.recipe, loss=lesson.loss(self.task.target.outputs))
        with returning_memory_after_long_work():
            losses, memory = self._descend(dataclasses.replace(lesson, recipe=own), batches)
        end = network.read()
        changes = Changes([DenseBlock(end.parameters.sub_(lesson.weights.parameters)[None])], torch.device("cpu"))
        statistics = lesson.weights.statistics_until(end.buffers, end.counters)
        statistics = torch.zeros_like(statistics) if own.private else statistics  # buffers get no noise
        return summarise(lesson, batches, LazyVector(changes, 0), statistics, losses, memory)

    def _descend(self, lesson: Lesson, batches: list[Array]) -> tuple[list[float], Memory | None]:
        network, recipe = self.network, lesson.recipe
        module = self.model(lesson.weights)
        losses = []
        gradients: Sequence[Tensor | None]
        with self._trainable(lesson, batches) as named:
            tensors, gains = list(named.values()), self.gains(recipe.rule, named)
            shifts = None if lesson.shift is None else list(map(network.split(lesson.shift).__getitem__, named))
            optimizer = Optimizer(recipe.rule, tensors, shifts, stacked=False, gains=gains, memory=lesson.memory)
            for step, rows in enumerate(batches if tensors else batches[:1]):
                if recipe.private and tensors:
                    loss, gradients = torch.zeros(()), self._private_gradients(lesson, tensors)
                elif recipe.objective:
                    self.draw_from(lesson.rng)
                    loss, gradients = with_gradients(recipe.objective(module, step), tensors)
                else:
                    loss, gradients = self._gradients(lesson, module, rows, tensors)
                optimizer.step(gradients, recipe.rate_share(step, len(batches)))
                del gradients  # or they would stay beside the next step's
                losses.append(loss)
        return torch.stack(losses).tolist(), lesson.memory and optimizer.memory()

    def _gradients(
        self, lesson: Lesson, module: nn.Module, rows: Array, tensors: list[Tensor]
    ) -> tuple[Tensor, Sequence[Tensor | None]]:
        """The batch's loss and gradients. Long texts go through the model in parts, which bounds the memory."""
        recipe, losses = lesson.recipe, []
        most = _STEP_VALUES * (8 if self.device.type == "cuda" else 1) // max(1, self.execution.profile.activations)
        needs_whole = recipe.step or (recipe.loss and not isinstance(recipe.loss, ClassLoss))
        parts = [(rows, 1.0)] if needs_whole else self.task.parts(lesson.examples, rows, most)
        for part, share in parts:
            with self.autocast(), self.steady_norms(module, len(part)):
                loss = training_loss(self.task, recipe, module, *self.begin_step(lesson, part))
            if len(parts) == 1:
                return with_gradients(loss, tensors)
            if tensors:
                (share * loss).backward(inputs=tensors)
            losses.append(share * loss.detach())
        gradients = [tensor.grad for tensor in tensors]
        for tensor in tensors:
            tensor.grad = None
        return torch.stack(losses).sum(), gradients

    def _private_gradients(self, lesson: Lesson, tensors: list[Tensor]) -> list[Tensor]:
        from fedloom.training.private_steps import RowGradients, with_noise  # Opacus is an extra

        recipe, examples, private = lesson.recipe, lesson.examples, lesson.recipe.private
        assert private
        self._row_gradients = self._row_gradients or RowGradients(self.network.module)

        def loss(module: nn.Module, rows: Array) -> Tensor:
            self.draw_from(lesson.rng)
            batch = self.view(
                examples, examples.pieces(rows), recipe.augment if self.network.module.training else "none", lesson.rng
            )
            return training_loss(self.task, recipe, module, *batch)

        rows = lesson.rows[chance.sample(len(lesson.rows), private.rate)]
        is_rowwise = not (recipe.step or recipe.loss or isinstance(examples.inputs, Ragged))
        totals = self._row_gradients.clipped_sum(loss, rows, tensors, private.clip, is_rowwise)
        return with_noise(totals, private.noise * private.clip, private.rate * len(lesson.rows))

    def gains(self, rule: StepRule, names: Iterable[str]) -> list[float]:
        """What the rate is multiplied by for each of these parameters."""
        return [rule.embedding_gain if name == self._word_table else 1 for name in names]

    def model(self, weights: Weights) -> nn.Module:
        """The resident module, holding these weights until the next call."""
        self.network.load(weights)
        self.network.module.zero_grad()
        return self.network.module.train()

    def schedule(self, lesson: Lesson) -> list[Array]:
        if lesson.batches is not None:
            return lesson.batches
        examples, recipe = lesson.examples, lesson.recipe
        if recipe.private or recipe.objective:  # these choose their own rows
            return [lesson.rows] * (recipe.private.steps if recipe.private else recipe.steps or 1)
        batches = recipe.batches(
            pieces := examples.pieces(lesson.rows), lesson.rng, no_single_rows=self._has_batch_norm
        )
        if not recipe.by_length:
            return batches
        # Within one pass, or a batch would hold the same text several times.
        size = math.ceil(len(pieces) / recipe.batch_size)
        passes = (batches[start : start + size] for start in range(0, len(batches), size))
        pools = (own[start : start + _POOL] for own in passes for start in range(0, len(own), _POOL))
        return [batch for pool in pools for batch in examples.regrouped(pool, lesson.rng)]

    def begin_step(self, lesson: Lesson, rows: Array) -> Batch:
        """The step's batch. Whatever is drawn at random from here on comes from this lesson's stream."""
        self.draw_from(lesson.rng)
        return self.view(lesson.examples, rows, lesson.recipe.augment, lesson.rng)

    def view(self, examples: Examples, rows: Array, augment: str, rng: np.random.Generator) -> Batch:
        batch = self.task.augmented_batch(examples, rows, self.device, augment, rng)
        return Batch(laid_out(batch.inputs, self.execution.profile.channels_last), batch.targets)

    def draw_from(self, rng: np.random.Generator) -> None:
        self.noise.rng = rng
        if self.execution.user_code or self.device.type == "cuda":
            # A generator of its own, so that the client's other draws do not depend on whether this runs.
            seed_globals(int(rng.spawn(1)[0].integers(2**63)), self.device)

    def autocast(self) -> contextlib.AbstractContextManager[object]:
        return torch.autocast(self.device.type, torch.bfloat16) if self.execution.bf16 else contextlib.nullcontext()

    def logits(self, module: nn.Module, inputs: Tensor) -> Tensor:
        """For a loss that an algorithm makes itself."""
        with self.autocast(), self.steady_norms(module, len(inputs)):
            return module(inputs).float()

    def frozen(self, weights: Weights) -> nn.Module:
        """A module of its own that holds these weights, and only predicts. Run it under `autocast`."""
        return frozen_copy(self.model(weights), self.execution.bf16, self.execution.profile.channels_last)

    @torch.no_grad()
    def with_fresh_statistics(self, weights: Weights, batches: Iterable[Batch]) -> Weights:
        """BatchNorm's statistics become their mean over the batches."""
        module = self.model(weights)
        norms = {
            layer: layer.momentum for layer in module.modules() if isinstance(layer, _BatchNorm) and layer.training
        }
        if not norms:
            return weights
        try:
            module.eval()  # as it will be scored: dropout would widen the spread
            for count, (inputs, targets) in enumerate((own for own in batches if len(own.targets) > 1), 1):
                for layer in norms:
                    layer.train().momentum = 1 / count
                with self.autocast():
                    self.task.outputs(module, inputs, targets)
        finally:
            for layer, momentum in norms.items():
                layer.momentum = momentum
        return weights.replace(buffers=self.network.read().buffers)

    def outputs(self, weights: Weights, examples: Examples, rows: Array) -> Batch:
        """The model's outputs and the targets. Always in fp32, as the exported model will run."""
        return self.outputs_of(self.model(weights), examples, rows)

    @torch.no_grad()
    def outputs_of(self, module: nn.Module, examples: Examples, rows: Array) -> Batch:
        module, profile = module.eval(), self.execution.profile
        budget = _SCORING_VALUES * (64 if self.device.type == "cuda" else 1)
        size = min(1024, max(16, budget // max(1, profile.activations)))
        return self.task.outcomes(module, examples, rows, size, profile.channels_last)

    def score(self, weights: Weights, examples: Examples, rows: Array) -> Sums:
        return self.task.target.sums(*self.outputs(weights, examples, rows))

    def _can_narrow(self, lesson: Lesson) -> bool:
        """Nothing moves, or looks up, the words that the lesson's texts lack."""
        recipe = lesson.recipe
        reach_all = recipe.rule.weight_decay, recipe.step, recipe.objective, recipe.private, lesson.memory
        return not any(reach_all) and lesson.shift is None

    @contextlib.contextmanager
    def _trainable(self, lesson: Lesson, batches: list[Array]) -> Iterator[dict[str, Tensor]]:
        recipe, table = lesson.recipe, self._word_table
        tensors: dict[str, Tensor] = {n: own for n, own in self.network.parameters.items() if n not in recipe.held}
        if not (table and self._can_narrow(lesson)):
            yield tensors
            return
        ids = np.unique(
            np.concatenate([lesson.examples.inputs[piece] for batch in batches for piece in batch]) % SECOND_TEXT
        )
        with narrowed(self.network.module.word_table(), torch.from_numpy(ids).to(self.device)) as rows:  # type: ignore[operator]
            yield tensors | {table: rows}

    @contextlib.contextmanager
    def steady_norms(self, module: nn.Module, rows: int) -> Iterator[None]:
        """One row has no spread, so BatchNorm uses its running statistics for it."""
        layers = [m for m in module.modules() if isinstance(m, _BatchNorm) and m.training] if rows == 1 else []
        for layer in layers:
            layer.eval()
        try:
            yield
        finally:
            for layer in layers:
                layer.train()

    @contextlib.contextmanager
    def kept_statistics(self, module: nn.Module, is_wanted: bool) -> Iterator[None]:
        """BatchNorm uses each batch's own statistics as usual, but does not take them into its running ones."""
        layers = (
            [m for m in module.modules() if isinstance(m, _BatchNorm)] if is_wanted and self._has_batch_norm else []
        )
        momenta = [layer.momentum for layer in layers]
        for layer in layers:
            layer.momentum = 0.0
        try:
            yield
        finally:
            for layer, momentum in zip(layers, momenta, strict=True):
                layer.momentum = momentum


def with_gradients(loss: Tensor, tensors: Sequence[Tensor]) -> tuple[Tensor, Sequence[Tensor | None]]:
    can_descend = tensors and loss.requires_grad
    gradients = torch.autograd.grad(loss, tensors, allow_unused=True) if can_descend else [None] * len(tensors)
    return loss.detach().float().reshape(()), gradients


def training_loss(task: Task, recipe: Recipe, module: nn.Module, inputs: Tensor, targets: Tensor) -> Tensor:
    if recipe.step:
        return recipe.step(module, inputs, targets)
    outputs = task.target.shaped(task.outputs(module, inputs, targets), targets)
    with torch.autocast(outputs.device.type, enabled=False):
        return recipe.loss(outputs, targets) if recipe.loss else task.target.loss(outputs, targets)


def summarise(
    lesson: Lesson,
    batches: list[Array],
    change: LazyVector,
    statistics: Tensor,
    losses: list[float],
    memory: Memory | None = None,
) -> Trained:
    mean = sum(loss * len(rows) for loss, rows in zip(losses, batches, strict=False)) / sum(map(len, batches))
    return Trained(
        lesson.weights,
        change,
        statistics,
        len(lesson.rows if lesson.recipe.private else lesson.examples.pieces(lesson.rows)),
        len(batches),
        lesson.recipe.rule,
        mean,
        losses[0],
        memory,
    )


def seed_globals(seed: int, device: torch.device) -> None:
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed_all(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)
