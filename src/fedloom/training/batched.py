"""Trains several clients in shared steps. The results are those of `Learner.train`, up to rounding."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.func import functional_call
from torch.nn.utils.rnn import pad_sequence

from fedloom.data.table import Array
from fedloom.messages import LazyVector
from fedloom.training.changes import Block, Changes, DenseBlock
from fedloom.training.factored import Coefficients, FactoredWeight
from fedloom.training.layers import QuickDropout, dropout_mask, random_levels
from fedloom.training.learner import Learner, summarise
from fedloom.training.lesson import Lesson, Recipe, Trained
from fedloom.training.network import Network, join
from fedloom.training.optimizer import Optimizer
from fedloom.training.tracing import LinearLayer, SplitModel


def train_together(learner: Learner, model: SplitModel, lessons: Sequence[Lesson]) -> list[Trained]:
    """The lessons need one recipe and one set of examples, and a shift in all or none."""
    schedules = [learner.schedule(lesson) for lesson in lessons]
    # Longest first, so that those still training are always the first few.
    order = sorted(range(len(lessons)), key=lambda index: -len(schedules[index]))
    group = _Group(learner, model, [lessons[index] for index in order], [schedules[index] for index in order])
    results = dict(zip(order, group.train(), strict=True))
    return [results[index] for index in range(len(lessons))]


def factorable_weights(model: SplitModel, network: Network, recipe: Recipe, rows_seen: int) -> list[str]:
    """The head's weights for which a history of that many rows is less to go through than the weight itself."""
    if recipe.rule.name != "sgd" or recipe.rule.clip:  # the step is not linear in the gradients
        return []
    shapes = {x.weight: network.parameters[x.weight].shape for x in model.head if isinstance(x, LinearLayer)}
    return [name for name, shape in shapes.items() if rows_seen * sum(shape) < shape.numel()]


class _StackedProduct(torch.autograd.Function):
    """x W^T for each client. Autograd's own gradient for W comes out transposed, which slows every later pass."""

    @staticmethod
    def forward(context: Any, x: Tensor, weights: Tensor) -> Tensor:
        context.save_for_backward(x, weights)
        return x @ weights.mT

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor]:
        x, weights = context.saved_tensors
        return gradient @ weights if context.needs_input_grad[0] else None, gradient.mT @ x


class _Group:
    def __init__(
        self, learner: Learner, model: SplitModel, lessons: list[Lesson], schedules: list[list[Array]]
    ) -> None:
        self.learner, self.model, self.lessons, self.schedules = learner, model, lessons, schedules
        self.recipe = lessons[0].recipe
        self.own_losses = [own for lesson in lessons if (own := lesson.loss(learner.task.target.outputs)) is not None]
        shared = torch.bfloat16 if learner.execution.bf16 else torch.float32
        # A CPU compiles and keeps a kernel for each shape of bf16 product, and uneven clients make hundreds of shapes.
        self.dtype = shared if learner.execution.steady_cohorts or learner.device.type == "cuda" else torch.float32
        self.steps = [
            [batches[step] for batches in schedules if step < len(batches)] for step in range(len(schedules[0]))
        ]
        network, count = learner.network, len(lessons)

        one_start = all(lesson.weights is lessons[0].weights for lesson in lessons)
        flat = lessons[0].weights.parameters.expand(count, -1) if one_start else None
        self.starts = network.split(torch.stack([x.weights.parameters for x in lessons]) if flat is None else flat)
        shifts = [lesson.shift for lesson in lessons if lesson.shift is not None]
        shift_by_name = network.split(torch.stack(shifts)) if shifts else {}

        widths = [max(map(len, batches)) for batches in self.steps]
        self.coefficients = Coefficients(count, widths, self.recipe.rule.weight_decay > 0, learner.device)
        self.factored = {
            name: FactoredWeight(self.starts[name][0], shift_by_name.get(name), self.coefficients, self.dtype, shared)
            for name in (factorable_weights(model, network, self.recipe, sum(widths)) if one_start else [])
        }
        self.dense = {
            name: start.clone(memory_format=torch.contiguous_format)
            for name, start in self.starts.items()
            if name not in self.factored
        }
        stepped = [*self.dense.values(), *([self.coefficients.values] if self.factored else [])]
        shifted = [*(shift_by_name[name] for name in self.dense), self.coefficients.shift()] if shifts else None
        self.optimizer = Optimizer(self.recipe.rule, stepped, shifted and shifted[: len(stepped)], stacked=True)
        self.stem_names = (
            [name for name, _ in model.stem.named_parameters() if name in self.dense] if model.stem else []
        )
        self.buffers = [
            {name: buffer.clone() for name, buffer in network.split_buffers(lesson.weights).items()}
            if model.stem
            else {}
            for lesson in lessons
        ]

    def train(self) -> list[Trained]:
        count, device = len(self.lessons), self.learner.device
        losses = torch.zeros(len(self.steps), count, device=device)
        for step, batches in enumerate(self.steps):
            if step and len(batches) < len(self.steps[step - 1]):
                self.optimizer.keep_first(len(batches))
            losses[step, : len(batches)] = self._step(step, batches)
        blocks: list[Block] = [
            self.factored.get(name) or DenseBlock(self.dense[name].sub_(start)) for name, start in self.starts.items()
        ]
        changes = Changes(blocks, device)
        return [
            summarise(lesson, self.schedules[member], LazyVector(changes, member), self._statistics(member), history)
            for member, (lesson, history) in enumerate(zip(self.lessons, losses.T.tolist(), strict=True))
        ]

    def _step(self, step: int, batches: list[Array]) -> Tensor:
        sizes = [len(rows) for rows in batches]
        tensors = {name: stack[: len(batches)].detach().requires_grad_() for name, stack in self.dense.items()}
        x, targets = self._features(batches, tensors)
        for layer in self.model.head:
            if isinstance(layer, LinearLayer):
                x, factored = x.to(self.dtype), self.factored.get(layer.weight)
                x = factored.apply(x) if factored else _StackedProduct.apply(x, tensors[layer.weight].to(self.dtype))
                x = x if layer.bias is None else x + tensors[layer.bias].to(self.dtype)[:, None]
            else:
                x = x * self._dropout_masks(layer.p, x, sizes) if isinstance(layer, QuickDropout) else layer(x)
        losses = self._losses(x, targets, sizes)
        wanted = [*tensors.values(), self.coefficients.anchor]
        gradients = torch.autograd.grad(losses.sum(), wanted, allow_unused=True)
        extra = [self.coefficients.gradient(step, len(batches))] if self.factored else []
        self.optimizer.step([*gradients[: len(tensors)], *extra])
        return losses.detach()

    def _features(self, batches: list[Array], tensors: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        """The head's input and the targets, as clients x rows. Short batches are padded."""
        learner, stem, width = self.learner, self.model.stem, max(map(len, batches))
        if stem is None and self.recipe.augment == "none":
            rows = np.concatenate([rows if len(rows) == width else np.resize(rows, width) for rows in batches])
            inputs, targets = learner.task.batch(self.lessons[0].examples, rows, learner.device)
            return inputs.reshape(len(batches), width, -1), targets.unflatten(0, (len(batches), width))
        own = {name: tensors[name].unbind() for name in self.stem_names}
        features, all_targets = [], []
        for member, rows in enumerate(batches):
            inputs, targets = learner.begin_step(self.lessons[member], rows)
            if stem is not None:
                state = {name: own[name][member] for name in own} | self.buffers[member]
                with learner.autocast(), learner.steady_norms(stem, len(rows)):
                    inputs = functional_call(stem, state, inputs, tie_weights=False)
            features.append(inputs.reshape(len(rows), -1))
            all_targets.append(targets)
        if all(len(rows) == width for rows in batches):
            return torch.stack(features), torch.stack(all_targets)
        return pad_sequence(features, batch_first=True), pad_sequence(all_targets, batch_first=True)

    def _dropout_masks(self, rate: float, x: Tensor, sizes: list[int]) -> Tensor:
        levels = np.zeros((len(x), x[0].numel()), np.uint16)
        for member, size in enumerate(sizes):
            levels[member, : size * x.shape[2]] = random_levels(self.lessons[member].rng, size * x.shape[2])
        return dropout_mask(levels, rate, x).view_as(x)

    def _losses(self, outputs: Tensor, targets: Tensor, sizes: list[int]) -> Tensor:
        """Each client's mean loss."""
        target, flat_targets = self.learner.task.target, targets.flatten(0, 1)
        outputs = target.shaped(outputs.flatten(0, 1), flat_targets)
        if self.own_losses:
            members = zip(self.own_losses, outputs.split(targets.shape[1]), targets, sizes, strict=False)
            return torch.stack([loss(own[:size], wanted[:size]).reshape(()) for loss, own, wanted, size in members])
        by_row = target.row_losses(outputs, flat_targets).view(targets.shape[:2])
        if min(sizes) == by_row.shape[1]:
            return by_row.mean(1)
        counts = torch.tensor(sizes, device=by_row.device)
        return by_row.where(torch.arange(by_row.shape[1], device=by_row.device) < counts[:, None], 0).sum(1) / counts

    def _statistics(self, member: int) -> Tensor:
        network, start, buffers = self.learner.network, self.lessons[member].weights, self.buffers[member]
        if not buffers:
            return torch.zeros(len(start.buffers) + len(start.counters), dtype=torch.float64, device="cpu")
        return start.statistics_until(
            join([buffers[name] for name in network.buffer_names], torch.float32),
            join([buffers[name] for name in network.counter_names], torch.int64),
        )
