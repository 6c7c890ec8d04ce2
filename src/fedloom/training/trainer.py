"""Chooses, for each set of lessons, between the two executors."""

from collections import defaultdict
from collections.abc import Sequence

from torch import Tensor, nn

from fedloom.tasks.task import Task
from fedloom.training.batched import train_together
from fedloom.training.learner import Execution, Learner
from fedloom.training.lesson import Lesson, Recipe, Trained
from fedloom.training.profile import Profile
from fedloom.training.tracing import LinearLayer, split_model

_MOST_CLIENTS = 32
_GROUP_ACTIVATIONS = 12 << 20  # values alive in one shared step; about what a CPU's cache holds
_GROUP_PARAMETERS = 16 << 20


def group_size(module: nn.Module, sample: Tensor, profile: Profile, recipe: Recipe, largest_client: int) -> int:
    """How many clients should share a step: 1 where that is impossible or would not pay."""
    parameters = sum(tensor.numel() for tensor in module.parameters() if tensor.requires_grad)
    step_values = max(1, profile.activations) * min(recipe.batch_size, largest_client)
    size = min(_MOST_CLIENTS, _GROUP_ACTIVATIONS // step_values, _GROUP_PARAMETERS // parameters)
    if size < 2 or recipe.step is not None or (model := split_model(module, sample)) is None:
        return 1
    shared = sum(module.get_parameter(layer.weight).numel() for layer in model.head if isinstance(layer, LinearLayer))
    return size if model.stem is None or 2 * shared >= parameters else 1


class Trainer:
    def __init__(self, module: nn.Module, task: Task, execution: Execution, sample: Tensor | None) -> None:
        """Takes the module over. With a `sample` of its input, lessons share steps where they can."""
        self.learner = Learner(module, task, execution)
        self._split = None if sample is None else split_model(module, sample.to(execution.device))

    def train(self, lessons: Sequence[Lesson]) -> list[Trained]:
        alike = defaultdict(list)
        for index, lesson in enumerate(lessons):
            alike[lesson.recipe, id(lesson.examples), lesson.shift is None].append(index)
        results: dict[int, Trained] = {}
        for (recipe, *_), indices in alike.items():
            group = [lessons[index] for index in indices]
            if self._split is not None and recipe.step is None and len(group) > 1:
                results |= zip(indices, train_together(self.learner, self._split, group), strict=True)
            else:
                results |= zip(indices, map(self.learner.train, group), strict=True)
        return [results[index] for index in range(len(lessons))]
