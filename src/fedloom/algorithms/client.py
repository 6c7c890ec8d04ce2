"""What an algorithm's client half may do."""

from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from torch import Tensor, nn

from fedloom import seeds
from fedloom.aggregation.total import add_up
from fedloom.algorithms.base import Split
from fedloom.algorithms.client_rows import Guesses, LabeledRows, UnlabeledRows
from fedloom.data.table import Array
from fedloom.errors import FedloomError
from fedloom.job.schema import Stream
from fedloom.messages import Weighted
from fedloom.tasks.examples import Batch, Examples
from fedloom.tasks.targets import Sums
from fedloom.tasks.task import ClientScores, scores_by_client
from fedloom.training.head import FeatureSums, feature_sums
from fedloom.training.learner import Learner
from fedloom.training.lesson import Lesson, Loss, Objective, Recipe, Trained, adjusted
from fedloom.training.probe import Probe
from fedloom.weights import Update, Weights

type Lessons[T] = Generator[Lesson, Trained, T]  # is sent each one's result
_ALGORITHM = "algorithm"


class Personalising(Protocol):
    def around(self, client: Client, lesson: Lesson) -> Lessons[Trained]: ...

    def model(self, client: Client, shared: Weights) -> Lessons[Weights]: ...


@dataclass(frozen=True)
class Setting:
    """What the clients of one call have in common."""

    learner: Learner
    examples: dict[str, Examples]
    test_owners: Array | None
    recipe: Recipe
    seed: int
    round: int
    turn: int  # counts the calls within the round
    has_gaps: bool = False  # some training rows have no label
    takes_unlabeled: bool = False
    stream: Stream | None = None
    personal: Personalising | None = None
    is_private: bool = False  # so that no loss or count may leave


@dataclass(frozen=True)
class Pending[T]:
    """Await it for the result. Meanwhile the runtime may collect other clients' lessons and run them together."""

    lessons: Lessons[T]

    def __await__(self) -> Lessons[T]:
        return self.lessons


Training = Pending[Trained]


class Client:
    """One client during one step."""

    def __init__(self, number: int, rows: Array, setting: Setting, read_state: Callable[[], Any]) -> None:
        self.number, self.round, self.recipe = number, setting.round, setting.recipe
        self._setting, self._read_state = setting, read_state
        self._rows, self._unlabeled = self._present(rows)
        self.rows = len(self._rows)  # those with a label
        self.state_changed = self._has_trained = False
        self.loss = self.first_loss = Weighted(0.0, 0.0)

    def _present(self, rows: Array) -> tuple[Array, Array]:
        """The rows that the client has in this round: with a label, and without."""
        setting, stream = self._setting, self._setting.stream
        kinds = [rows, rows[:0]]
        if setting.has_gaps:
            has_label = setting.examples["train"].targets[rows] >= 0
            kinds = [rows[has_label], rows[~has_label]]
        if stream and len(flowing := kinds[setting.takes_unlabeled]):
            order = seeds.stream(setting.seed, "stream", self.number).permutation(len(flowing))
            parts = np.array_split(order, min(stream.parts, len(flowing)))
            part = min(max(0, self.round - 1) // stream.rounds, stream.parts - 1) % len(parts)
            kinds[setting.takes_unlabeled] = flowing[np.sort(parts[part])]
        return kinds[0], kinds[1]

    def accounts(self) -> tuple[Any, ...]:
        """What goes along with every reply: the mean loss, the first, and maybe the counts of pseudo-labels."""
        if self._setting.is_private:
            return blank_accounts(self._setting.takes_unlabeled)
        if not self._setting.takes_unlabeled:
            return self.loss, self.first_loss
        if losses := [float(loss) for loss in self.labeled.losses]:
            self.loss, self.first_loss = (Weighted.of(own, self.rows) for own in (sum(losses) / len(losses), losses[0]))
        return self.loss, self.first_loss, add_up([Guesses(), *self.unlabeled.guesses])

    @cached_property
    def labeled(self) -> LabeledRows:
        self._refuse_if_private("client.labeled")
        return LabeledRows(self._setting.learner, self._setting.examples["train"], self._rows, self.recipe, self.rng)

    @cached_property
    def unlabeled(self) -> UnlabeledRows:
        """Empty unless the algorithm says that it `takes_unlabeled`."""
        self._refuse_if_private("client.unlabeled")
        setting = self._setting
        return UnlabeledRows(setting.learner, setting.examples["train"], self._unlabeled, self.recipe, self.rng)

    @property
    def learner(self) -> Learner:
        return self._setting.learner

    @cached_property
    def rng(self) -> np.random.Generator:
        return seeds.stream(self._setting.seed, "client", self.round, self._setting.turn, self.number)

    @cached_property
    def kept(self) -> dict[str, Any]:
        """The algorithm's state, and what the job's other parts keep at this client."""
        return dict(self._read_state() or {})

    def recall(self, key: str) -> Any:
        return self.kept.get(key)

    def keep(self, key: str, value: Any) -> None:
        self.kept[key], self.state_changed = value, True

    @property
    def state(self) -> Any:
        """What this client last assigned here, or None. It is kept only if the client's reply is used."""
        return self.recall(_ALGORITHM)

    @state.setter
    def state(self, value: Any) -> None:
        self.keep(_ALGORITHM, value)

    @property
    def targets(self) -> Array:
        """Each row's class, or value."""
        self._refuse_if_private("client.targets")
        return self._setting.examples["train"].targets[self._rows]

    @property
    def classes(self) -> int:
        return self._setting.learner.task.target.outputs

    @property
    def loss_function(self) -> Loss:
        """The job's, for use within a `step`."""
        own = self.recipe.loss_for(self._setting.examples["train"], self._rows, self.classes)
        return own or self.learner.task.target.loss

    def features(self, model: nn.Module, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """The model's outputs, and what its last linear layer reads. The algorithm must say `needs_last_layer`."""
        probe = Probe(model, str(self.learner.execution.last_layer))
        return probe.apart(probe(inputs))

    def train(
        self, weights: Weights, *, shift: Tensor | None = None, rows: Array | None = None, **changes: Any
    ) -> Training:
        """Trains from `weights`, on all rows or those at the positions `rows`.

        `shift` is added to every gradient, and so is `pull` times the distance from `weights`. Other keywords replace
        the job's settings: `lr`, `epochs`, `steps`, `batch_size`, `momentum`, `weight_decay`, `loss`, `step`, ...
        """
        chosen = self._rows if rows is None else self._rows[rows]
        if not len(chosen):
            raise FedloomError(
                f"The algorithm trains client {self.number} on no labelled row. Check client.rows first."
            )
        if rows is not None or self._has_trained or changes.keys() & {"private", "objective", "augment"}:
            self._refuse_if_private("a second training in one step, or its own choice of rows or views")
        self._has_trained, recipe = True, adjusted(self.recipe, changes)
        return self._training(Lesson(weights, self._setting.examples["train"], chosen, self.rng, recipe, shift))

    def minimise(self, weights: Weights, objective: Objective, steps: int, **changes: Any) -> Training:
        """Takes so many steps, each on `objective(model, step)`. The result counts by all rows, labelled or not."""
        self._refuse_if_private("client.minimise")
        recipe = adjusted(self.recipe, changes | {"objective": objective, "steps": steps})
        rows = np.concatenate([self._rows, self._unlabeled])
        return self._training(Lesson(weights, self._setting.examples["train"], rows, self.rng, recipe))

    def own_lesson(self, weights: Weights, recipe: Recipe, shift: Tensor | None) -> Lesson:
        """For a personal model. Its draws leave those of the shared model as they are."""
        rng = seeds.stream(self._setting.seed, "personal", self.round, self._setting.turn, self.number)
        return Lesson(weights, self._setting.examples["train"], self._rows, rng, recipe, shift)

    def personal_model(self, shared: Weights) -> Pending[Weights]:
        assert self._setting.personal
        return Pending(self._setting.personal.model(self, shared))

    def own_scores(self, weights: Weights) -> ClientScores:
        """On the simulation's test rows that are this client's own, if it has any."""
        learner, owners = self.learner, self._setting.test_owners
        if owners is None or not len(rows := np.flatnonzero(owners == self.number)):
            return {}
        outputs = learner.outputs(weights, self._setting.examples["test"], rows)
        return scores_by_client(learner.task, outputs, None, [self.number])

    def _training(self, lesson: Lesson) -> Training:
        personal = self._setting.personal
        return Pending(personal.around(self, lesson) if personal else _alone(lesson))

    def _refuse_if_private(self, use: str) -> None:
        if self.recipe.private:
            raise FedloomError(f"The algorithm uses {use}, which record-level privacy.dp does not cover.")

    def model(self, weights: Weights) -> nn.Module:
        """A plain module that holds `weights`. It is shared: use it up before the next `await` or `model` call."""
        return self._setting.learner.model(weights)

    def frozen(self, weights: Weights) -> nn.Module:
        """A module of its own that holds `weights` and only predicts, for use within a `step`."""
        return self._setting.learner.frozen(weights)

    def batches(self, **changes: Any) -> Iterator[Batch]:
        """The shuffled, augmented batches that `train` would use, for a loop of your own."""
        self._refuse_if_private("client.batches")
        learner, recipe = self._setting.learner, adjusted(self.recipe, changes)
        lesson = Lesson(learner.network.read(), self._setting.examples["train"], self._rows, self.rng, recipe)
        for rows in learner.schedule(lesson):
            with learner.steady_norms(learner.network.module, len(rows)):
                yield learner.begin_step(lesson, rows)

    def update(self, start: Weights) -> Update:
        """How the module from `model` now differs from `start`, as a reply that counts by the client's rows."""
        end = self._setting.learner.network.read()
        statistics = start.statistics_until(end.buffers, end.counters)
        return Update(Weighted.of(end.parameters - start.parameters, self.rows), Weighted.of(statistics, self.rows))

    def feature_sums(self, weights: Weights) -> FeatureSums:
        """Of what a classifier's last layer reads, over this client's rows."""
        self._refuse_if_private("client.feature_sums")
        return feature_sums(self._setting.learner, weights, self._setting.examples["train"], self._rows)

    def score(self, weights: Weights, split: Split) -> tuple[Sums, ClientScores]:
        """Score sums on the simulation's held-out rows, and this client's scores on those of them that are its own."""
        self._refuse_if_private("client.score")
        learner, examples = self._setting.learner, self._setting.examples[split]
        outputs = learner.outputs(weights, examples, np.arange(len(examples)))
        owners = self._setting.test_owners if split == "test" else None
        return learner.task.target.sums(*outputs), scores_by_client(learner.task, outputs, owners, [self.number])


def blank_accounts(takes_unlabeled: bool) -> tuple[Any, ...]:
    return (Weighted(0.0, 0.0),) * 2 + (Guesses(),) * takes_unlabeled


def _alone(lesson: Lesson) -> Lessons[Trained]:
    return (yield lesson)
