"""A tag for each word. A long sentence is read in several windows, so no word goes without one."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any

from torch import nn

from fedloom.data.table import Array, Table
from fedloom.tasks.examples import Batch, Examples, Ragged
from fedloom.tasks.targets import Sums, class_details, speller
from fedloom.tasks.text.base import IGNORED, Tallied, TextTask, first_pieces, ratio
from fedloom.tasks.text.metrics import entities, marks_entities, split_tag
from fedloom.tasks.text.tokens import Ids

_UNSEEN = -99  # the first sub-word of a word whose tag is not known: it is read, but not trained on
_LONGEST_WORD = 16  # sub-words; the rest of a link or a hash tells nothing


@dataclass(frozen=True)
class Tags(Tallied):
    """The tally goes on with the words and the right ones, then the actual, predicted and right entities by type."""

    names: list[str]

    @property
    def outputs(self) -> int:
        return len(self.names)

    @cached_property
    def types(self) -> list[str]:
        """None for parts of speech and the like. The last stands for types that the training rows lack."""
        kinds = sorted({split_tag(name)[1] for name in self.names} - {""})
        return [*kinds, "(other)"] if marks_entities(self.names) else []

    @property
    def main_metric(self) -> str:
        return self.metric_names[0]

    @property
    def metric_names(self) -> list[str]:
        return ["f1", "precision", "recall"] * bool(self.types) + ["accuracy", "loss"]

    @property
    def tally_size(self) -> int:
        return 4 + 3 * len(self.types)

    def token_losses(self, outputs: Any, targets: Any) -> Any:
        return super().token_losses(outputs, targets.where(targets >= 0, IGNORED))

    def counts(self, predicted: Sequence[str], actual: Sequence[str]) -> list[int]:
        counts = [len(actual), sum(a == b for a, b in zip(predicted, actual, strict=True))] + [0] * 3 * len(self.types)
        gold, own = (entities(actual), entities(predicted)) if self.types else (set(), set())
        for part, found in enumerate((gold, own, gold & own)):
            for kind, _, _ in found:
                place = self.types.index(kind) if kind in self.types else len(self.types) - 1
                counts[2 + part * len(self.types) + place] += 1
        return counts

    def metrics(self, sums: Sums) -> dict[str, float]:
        loss, targets, words, right_words = sums["tally"][:4].tolist()
        actual, predicted, right = sums["tally"][4:].view(3, len(self.types)).sum(1).tolist()
        scores = {
            "f1": ratio(2 * right, actual + predicted),
            "precision": ratio(right, predicted),
            "recall": ratio(right, actual),
            "accuracy": ratio(right_words, words),
            "loss": ratio(loss, targets),
        }
        return {name: scores[name] for name in self.metric_names}

    def details(self, sums: Sums) -> dict[str, Any]:
        counts = sums["tally"][4:].round().long().view(3, len(self.types)).tolist()
        classes = class_details(self.types, *counts)
        return {"classes": classes if classes[-1]["rows"] else classes[:-1]} if classes else {}


@dataclass(frozen=True)
class Tagging(TextTask):
    target: Tags

    def encode(self, table: Table, labelled: bool = True) -> Examples:
        features, sentences = self.features, table.lists(self.features.columns[0])
        tags: Sequence[Sequence[str]] = (
            table.lists(self.target.column) if labelled else [("",) * len(words) for words in sentences]
        )
        spelt = speller(self.target.names)
        tags = [[spelt(tag) or tag for tag in own] for own in tags]
        distinct = list(dict.fromkeys(chain.from_iterable(sentences)))
        ids = dict(zip(distinct, features.ids_of_words(distinct), strict=True))
        numbers, frame = {name: number for number, name in enumerate(self.target.names)}, features.frame(1)
        room = features.max_length - frame.size
        rows = [
            list(
                _windows(
                    [ids[w][: min(room, _LONGEST_WORD)] for w in words], [numbers.get(t, _UNSEEN) for t in own], room
                )
            )
            or [([features.unknown], [IGNORED])]
            for words, own in zip(sentences, tags, strict=True)
        ]
        pieces = list(chain.from_iterable(rows))
        targets = [[IGNORED] * len(frame.before) + own + [IGNORED] * len(frame.after) for _, own in pieces]
        inputs = Ragged.of([frame.around(own) for own, _ in pieces])
        return Examples(inputs, Ragged.of(targets), first_pieces(rows), notes=tags)

    def tallies(self, module: nn.Module, examples: Examples, rows: Array) -> list[list[float]]:
        return [
            [
                sum(loss for _, loss, _ in pieces),
                sum(count for _, _, count in pieces),
                *self.target.counts([tag for tags, _, _ in pieces for tag in tags], examples.notes[row]),
            ]
            for row, pieces in zip(rows, self.by_row(module, examples, rows, self._read), strict=True)
        ]

    def predictions(self, module: nn.Module, examples: Examples, rows: Array) -> dict[str, list[Any]]:
        found = self.by_row(module, examples, rows, self._read)
        return {"prediction": [[tag for tags, _, _ in pieces for tag in tags] for pieces in found]}

    def _read(self, module: nn.Module, batch: Batch) -> list[tuple[list[str], float, int]]:
        outputs, targets = module(batch.inputs).float().cpu(), batch.targets.cpu()
        best, losses = outputs[..., : self.target.outputs].argmax(2), self.target.token_losses(outputs, targets).sum(1)
        return [
            ([self.target.names[tag] for tag in own[wanted != IGNORED].tolist()], loss, int((wanted >= 0).sum()))
            for own, wanted, loss in zip(best, targets, losses.tolist(), strict=True)
        ]


def _windows(words: Sequence[Ids], tags: Sequence[int], room: int) -> Iterator[tuple[Ids, list[int]]]:
    """Of about equal size, so that the last is not a few words without context."""
    total = sum(map(len, words))
    share = total / max(1, -(-total // room))
    ids: Ids = []
    targets: list[int] = []
    for word, tag in zip(words, tags, strict=True):
        if len(ids) + len(word) > room or len(ids) >= share:
            yield ids, targets
            ids, targets = [], []
        ids += word
        targets += [tag] + [IGNORED] * (len(word) - 1)
    if ids:
        yield ids, targets
