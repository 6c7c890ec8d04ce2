"""Chooses, for each set of lessons, between the two executors."""

import copy
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
from torch import Tensor, nn

from fedloom.data.table import Array
from fedloom.tasks.task import Task
from fedloom.training.batched import factorable_weights, train_together
from fedloom.training.layers import Noise, speed_up
from fedloom.training.learner import Execution, Learner
from fedloom.training.lesson import Lesson, Recipe, Trained
from fedloom.training.network import Network
from fedloom.training.profile import Profile
from fedloom.training.tracing import LinearLayer, SplitModel, split_model

_MOST_CLIENTS = 64
_GROUP_ACTIVATIONS = 48 << 20  # values alive in one shared step
_GROUP_RESULTS = 64 << 20  # parameters of all members, should the algorithm form their changes
_GROUP_DENSE = 4 << 20  # weights that each step must go through; beyond a CPU's cache, one client at a time is quicker


def group_size(module: nn.Module, sample: Tensor, profile: Profile, recipe: Recipe, sizes: Array) -> int:
    """How many clients of these sizes should share a step: 1 where that is impossible or would not pay."""
    parameters = Network(module).size
    step_values = max(1, profile.activations) * min(recipe.batch_size, int(sizes.max()))
    size = min(_MOST_CLIENTS, _GROUP_ACTIVATIONS // step_values, _GROUP_RESULTS // parameters)
    if size < 2 or not recipe.can_share_steps:
        return 1
    module = copy.deepcopy(module)
    speed_up(module, Noise())
    if (model := split_model(module, sample)) is None:
        return 1
    network = Network(module)
    shared = sum(network.parameters[layer.weight].numel() for layer in model.head if isinstance(layer, LinearLayer))
    if model.stem is not None and 2 * shared < parameters:
        return 1
    return size if _room(model, network, recipe, int(np.median(sizes)), one_start=True) > 1 else 1


class Trainer:
    def __init__(self, module: nn.Module, task: Task, execution: Execution, sample: Tensor | None) -> None:
        """Takes the module over. With a `sample` of its input, lessons share steps where they can."""
        self.learner = Learner(module, task, execution)
        self._split = None if sample is None else split_model(module, sample.to(execution.device))

    def train(self, lessons: Sequence[Lesson]) -> list[Trained]:
        results: dict[int, Trained] = {}
        for indices in self._companies(lessons):
            if self._split is not None and len(indices) > 1:
                trained = train_together(self.learner, self._split, [lessons[index] for index in indices])
                results |= zip(indices, trained, strict=True)
            else:
                results[indices[0]] = self.learner.train(lessons[indices[0]])
        return [results[index] for index in range(len(lessons))]

    def _companies(self, lessons: Sequence[Lesson]) -> Iterator[list[int]]:
        """The lessons that share steps."""
        alike = defaultdict(list)
        for index in sorted(range(len(lessons)), key=lambda index: -len(lessons[index].rows)):
            alike[lessons[index].recipe, id(lessons[index].examples), lessons[index].shift is None].append(index)
        for (recipe, *_), waiting in alike.items():
            one_start = len({id(lessons[index].weights) for index in waiting}) == 1
            while waiting:
                size = 1
                if self._split is not None and recipe.can_share_steps:
                    size = _room(self._split, self.learner.network, recipe, len(lessons[waiting[0]].rows), one_start)
                yield waiting[:size]
                waiting = waiting[size:]


def _room(model: SplitModel, network: Network, recipe: Recipe, rows: int, one_start: bool) -> int:
    """How many clients fit in a step, if the largest has this many rows."""
    factored = factorable_weights(model, network, recipe, int(recipe.rows_seen(np.array(rows)))) if one_start else []
    dense = network.size - sum(network.parameters[name].numel() for name in factored)
    budget = _GROUP_DENSE * (64 if network.device.type == "cuda" else 1)
    return max(1, budget // max(1, dense))
