"""A model of its own for each client, beside whatever algorithm trains the shared one."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from fedloom.aggregation.stages import Withhold
from fedloom.algorithms.client import Client, Lessons
from fedloom.errors import suggest
from fedloom.job.schema import Count, Names, NonNegative, Positive, Whole
from fedloom.job.settings import JobError, Settings
from fedloom.messages import LazyVector
from fedloom.training.changes import Changes, DenseBlock
from fedloom.training.lesson import Lesson, Recipe, Trained, adjusted
from fedloom.training.network import Network
from fedloom.weights import Weights

_KEY = "personal"


class Method(Settings):
    epochs: Whole = 1  # of a client's own training, from the final model
    lr: Positive | None = None

    withholds: ClassVar[bool] = False

    def for_model(self, module: nn.Module, recipe: Recipe, last_layer: str | None) -> Personal:
        return Personal(self._own(recipe))

    def _own(self, recipe: Recipe) -> Recipe:
        """What a client trains for itself alone needs no noise."""
        return adjusted(recipe, {"epochs": self.epochs, "lr": self.lr or recipe.rule.lr, "private": None})


class FineTune(Method):
    epochs: Count = 2


class Ditto(Method):
    """Li et al. 2021."""

    epochs: Count = 1
    pull: NonNegative = 0.1

    def for_model(self, module: nn.Module, recipe: Recipe, last_layer: str | None) -> Personal:
        return _Tethered(adjusted(self._own(recipe), {"pull": self.pull}))


class LocalLayers(Method):
    layers: Names

    withholds = True

    def for_model(self, module: nn.Module, recipe: Recipe, last_layer: str | None) -> Personal:
        network, prefixes = Network(module), tuple(f"{name}." for name in self._names(module, last_layer))
        kept = {name for name in network.parameters if name.startswith(prefixes)}
        if not kept or kept == network.parameters.keys():
            raise JobError(
                f"personal.layers keeps {'all' if kept else 'none'} of the model's trainable layers local. "
                'Name others, set another model.name or model.norm, or use personal = "fine-tune".'
            )
        buffers = {name: module.get_buffer(name) for name in network.buffer_names + network.counter_names}
        places = Withhold(_marks(network.parameters, prefixes), _marks(buffers, prefixes))
        own = adjusted(self._own(recipe), {"held": tuple(network.parameters.keys() - kept)})
        return _Split(own, places, frozenset(kept))

    def _names(self, module: nn.Module, last_layer: str | None) -> list[str]:
        layers, names = dict(module.named_modules()), []
        for name in self.layers:
            if name == "norms":
                names += [
                    key for key, own in layers.items() if isinstance(own, _NormBase | nn.GroupNorm | nn.LayerNorm)
                ]
            elif name == "last":
                names.append(last_layer or list(Network(module).parameters)[-1].rpartition(".")[0])
            elif name in layers:
                names.append(name)
            else:
                raise JobError(
                    f"personal.layers: the model has no {name!r}. {suggest(name, ['norms', 'last', *layers])}"
                )
        return names


class FedBN(LocalLayers):
    """Li et al. 2021."""

    layers: Names = ["norms"]  # noqa: RUF012


class FedPer(LocalLayers):
    """Arivazhagan et al. 2019."""

    layers: Names = ["last"]  # noqa: RUF012


PERSONAL: dict[str, type[Method]] = {"fine-tune": FineTune, "ditto": Ditto, "fedbn": FedBN, "fedper": FedPer}


@dataclass(frozen=True)
class Personal:
    """Leaves the rounds alone, and trains a copy of the final model."""

    recipe: Recipe

    @property
    def stages(self) -> Sequence[Withhold]:
        return ()

    def around(self, client: Client, lesson: Lesson) -> Lessons[Trained]:
        """Takes the place of each lesson that the algorithm asks for."""
        return (yield lesson)

    def model(self, client: Client, shared: Weights) -> Lessons[Weights]:
        return (yield from self._trained(client, shared))

    def _trained(self, client: Client, start: Weights, shift: Tensor | None = None) -> Lessons[Weights]:
        if not (client.rows and self.recipe.epochs):
            return start
        trained = yield client.own_lesson(start, self.recipe, shift)
        return trained.weights if trained.change.is_finite() else start


class _Tethered(Personal):
    """Each time that a client takes part, it also trains a second model, which is pulled towards the shared one."""

    def around(self, client: Client, lesson: Lesson) -> Lessons[Trained]:
        trained = yield lesson
        client.keep(_KEY, (yield from self.model(client, lesson.weights)))
        return trained

    def model(self, client: Client, shared: Weights) -> Lessons[Weights]:
        own = client.recall(_KEY) or shared
        # The recipe pulls towards the lesson's start, and the shift makes up the rest of the way.
        return (yield from self._trained(client, own, self.recipe.rule.pull * (own.parameters - shared.parameters)))


@dataclass(frozen=True)
class _Split(Personal):
    """Some layers are the client's own. They are never sent, and what the server has of them is used only at first."""

    places: Withhold
    names: frozenset[str]

    @property
    def stages(self) -> Sequence[Withhold]:
        return [self.places]

    def around(self, client: Client, lesson: Lesson) -> Lessons[Trained]:
        recipe = adjusted(lesson.recipe, {"held": tuple(name for name in lesson.recipe.held if name not in self.names)})
        trained = yield dataclasses.replace(lesson, weights=self._with_own(client, lesson.weights), recipe=recipe)
        if trained.change.is_finite():
            client.keep(_KEY, [whole[marks] for whole, marks in self._paired(trained.weights)])
        change = DenseBlock(trained.change.tensor().masked_fill_(self.places.parameters, 0)[None])
        return dataclasses.replace(
            trained,
            start=lesson.weights,
            change=LazyVector(Changes([change], torch.device("cpu")), 0),
            statistics=trained.statistics.masked_fill(self.places.statistics, 0),
        )

    def model(self, client: Client, shared: Weights) -> Lessons[Weights]:
        return (yield from self._trained(client, self._with_own(client, shared)))

    def _with_own(self, client: Client, shared: Weights) -> Weights:
        if (kept := client.recall(_KEY)) is None:
            return shared
        pairs = zip(self._paired(shared), kept, strict=True)
        return Weights(*(whole.masked_scatter(marks, own) for (whole, marks), own in pairs))

    def _paired(self, weights: Weights) -> list[tuple[Tensor, Tensor]]:
        marks = self.places.parameters, *self.places.statistics.split([len(weights.buffers), len(weights.counters)])
        return list(zip(vars(weights).values(), marks, strict=True))


def _marks(tensors: dict[str, Tensor] | dict[str, nn.Parameter], prefixes: tuple[str, ...]) -> Tensor:
    marks = [torch.full((own.numel(),), name.startswith(prefixes)) for name, own in tensors.items()]
    return torch.cat([torch.zeros(0, dtype=torch.bool), *marks])
