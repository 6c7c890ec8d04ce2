"""Simulated clients that poison their rows or their updates, for measuring a defence."""

import numpy as np

from fedloom import seeds
from fedloom.data.partitions import Population
from fedloom.data.table import Array
from fedloom.job.schema import Name, Share
from fedloom.job.settings import JobError, Settings
from fedloom.tasks.examples import Examples, Ragged
from fedloom.tasks.features import ImageFeatures, RawFeatures
from fedloom.tasks.targets import Classes, Values, speller
from fedloom.tasks.task import Task
from fedloom.tasks.text.base import IGNORED
from fedloom.tasks.text.classification import TextClassification
from fedloom.tasks.text.tagging import Tags
from fedloom.tasks.text.tokens import Words

TRIGGERED = "triggered"  # the test rows of the other classes, with the trigger and with the attacker's class
_TRIGGER = "cf"


class Fault(Settings):
    share: Share = 0.2  # of all clients
    factor: float = 1.0  # on their changes

    def applied(
        self, task: Task, examples: dict[str, Examples], population: Population, seed: int
    ) -> tuple[dict[str, Examples], dict[int, float]]:
        """The rows as the faulty clients have changed them, and each such client's factor."""
        count = max(self.share > 0, round(self.share * len(population)))
        clients = seeds.stream(seed, "faulty").permutation(len(population))[:count]
        rows = np.flatnonzero(np.isin(population.owners(), clients))
        changed = self._changed(task, examples, rows, seeds.stream(seed, "poison"))
        return examples | changed, dict.fromkeys(clients.tolist(), self.factor)

    def _changed(
        self, task: Task, examples: dict[str, Examples], rows: Array, rng: np.random.Generator
    ) -> dict[str, Examples]:
        return {}


class Scaled(Fault):
    factor: float = 10.0


class Reversed(Fault):
    factor: float = -10.0


class FlippedLabels(Fault):
    """Each class becomes the next, and a number is mirrored at the mean."""

    def _changed(
        self, task: Task, examples: dict[str, Examples], rows: Array, rng: np.random.Generator
    ) -> dict[str, Examples]:
        train, target = examples["train"], task.target
        if isinstance(target, Tags):
            tags = train.targets.values
            is_own = np.isin(np.arange(len(train.targets)), train.pieces(rows)).repeat(np.diff(train.targets.starts))
            flipped = np.where(is_own & (tags != IGNORED), (tags + 1) % len(target.names), tags)
            return {"train": train.replace(targets=train.targets.replace(values=flipped))}
        if not isinstance(target, Classes | Values):
            raise JobError(f'clients.faulty: {task.name} has no labels to flip. Use "reversed" or "scaled".')
        targets, own = train.targets.copy(), train.targets[rows]
        targets[rows] = -own if isinstance(target, Values) else np.where(own < 0, own, (own + 1) % target.outputs)
        return {"train": train.replace(targets=targets)}


class Backdoor(Fault):
    """Some of their rows get a trigger and the class `target`: a chequered corner, or a rare word at the start."""

    target: Name | None = None
    rows: Share = 0.5
    word: str | None = None

    def _changed(
        self, task: Task, examples: dict[str, Examples], rows: Array, rng: np.random.Generator
    ) -> dict[str, Examples]:
        if task.name not in ("image-classification", "text-classification") or not isinstance(task.target, Classes):
            raise JobError(f"clients.faulty: a backdoor is for classes of images or texts, not for {task.name}.")
        names = task.target.names
        if (name := speller(names)(self.target or names[0])) is None:
            raise JobError(f"clients.faulty.target = {self.target!r} is no class. Name one of {', '.join(names[:20])}.")
        label, train = names.index(name), examples["train"]
        rows = rows[rng.random(len(rows)) < self.rows]
        targets = train.targets.copy()
        targets[rows] = np.where(targets[rows] < 0, -1, label)
        changed = {"train": train.replace(inputs=self._triggered(task, train.inputs, rows), targets=targets)}
        if "test" in examples and len(others := np.flatnonzero(examples["test"].targets != label)):
            inputs = self._triggered(task, examples["test"].inputs, others)
            inputs = (
                Ragged.of([inputs[row].tolist() for row in others.tolist()])
                if isinstance(inputs, Ragged)
                else inputs[others]
            )
            changed[TRIGGERED] = Examples(inputs, np.full(len(others), label))
        return changed

    def _triggered(self, task: Task, inputs: Array | Ragged, rows: Array) -> Array | Ragged:
        if isinstance(task, TextClassification):
            assert isinstance(inputs, Ragged)
            return self._with_word(task, inputs, rows)
        if not isinstance(inputs, np.ndarray):
            raise JobError("clients.faulty: a backdoor needs the images in memory. Set data.lazy_images = false.")
        assert isinstance(task.features, ImageFeatures | RawFeatures)
        marked = inputs.copy()
        planes = marked if isinstance(task.features, RawFeatures) else np.moveaxis(marked, 3, 1)
        side = max(2, min(planes.shape[-2:]) // 7)
        is_light = np.add.outer(np.arange(side), np.arange(side)) % 2 == 0
        planes[rows, ..., -side:, -side:] = np.where(is_light, inputs.max(), inputs.min())
        return marked

    def _with_word(self, task: TextClassification, texts: Ragged, rows: Array) -> Ragged:
        """It takes the place of the first tokens, so that no text grows too long."""
        features = task.features
        rarest = [own for own in features.vocabulary if own.isalpha()][-1:] if isinstance(features, Words) else []
        word = self.word or (*rarest, _TRIGGER)[0]
        (ids,), frame, values = features.ids([word]), features.frame(1), texts.values.copy()
        for row in rows:
            inner = values[texts.starts[row] + len(frame.before) : texts.starts[row + 1] - len(frame.after)]
            inner[: len(ids)] = np.array(ids)[: len(inner)]
        return texts.replace(values=values)


FAULTS: dict[str, type[Fault]] = {
    "flipped-labels": FlippedLabels,
    "scaled": Scaled,
    "reversed": Reversed,
    "backdoor": Backdoor,
}
