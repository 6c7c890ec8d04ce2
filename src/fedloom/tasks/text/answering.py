"""Finds a question's answer in its context, which is read in overlapping windows."""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fedloom.data.answers import gold_answers
from fedloom.data.table import Array, Table
from fedloom.tasks.examples import Batch, Examples, Ragged
from fedloom.tasks.targets import Sums
from fedloom.tasks.text.base import IGNORED, Tallied, TextTask, first_pieces, never_empty, ratio
from fedloom.tasks.text.metrics import answer_scores
from fedloom.tasks.text.tokens import Subwords

_LONGEST_QUESTION = 64


@dataclass(frozen=True)
class Spans(Tallied):
    """A window's target is the answer's first and last token, or its own first token if it lacks the answer."""

    longest: int  # tokens in an answer
    may_abstain: bool  # some training questions have no answer
    outputs: ClassVar[int] = 2
    main_metric: ClassVar[str] = "f1"
    metric_names: ClassVar[list[str]] = ["f1", "exact_match", "loss"]
    tally_size: ClassVar[int] = 5

    def window_losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return functional.cross_entropy(outputs.float(), targets, reduction="none").mean(1)

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self.window_losses(outputs, targets).mean()

    def metrics(self, sums: Sums) -> dict[str, float]:
        loss, windows, questions, exact, f1 = sums["tally"].tolist()
        return {"f1": ratio(f1, questions), "exact_match": ratio(exact, questions), "loss": ratio(loss, windows)}


class _Answer(NamedTuple):
    text: str
    start: int
    probability: float
    losses: list[float]


@dataclass(frozen=True)
class Answering(TextTask):
    features: Subwords
    target: Spans

    def blank_targets(self, rows: int, length: int) -> Any:
        return np.zeros((rows, 2), np.int64)

    def encode(self, table: Table, labelled: bool = True) -> Examples:
        features, frame = self.features, self.features.frame(2)
        questions, texts = map(table.texts, features.columns)
        golds = gold_answers(table, features.columns[1], self.target.column) if labelled else [[]] * len(table)
        numbers = {text: number for number, text in enumerate(dict.fromkeys(texts))}
        contexts = features.ids_with_offsets(list(numbers))
        longest = min(_LONGEST_QUESTION, (features.max_length - frame.size) // 2)
        inputs, targets, places, rows, cut = [], [], [], [], 0
        for whole, text, gold in zip(features.ids(questions, longest), texts, golds, strict=True):
            (ids, offsets), question = contexts[numbers[text]], whole[:longest]
            lead = len(frame.before) + len(question) + len(frame.between)
            room = features.max_length - frame.size - len(question)
            first, last = _tokens_of(next((own for own in gold if own[1] >= 0), None), offsets)
            overlap = min(features.max_length // 3, room // 2)
            rows.append(starts := range(0, max(1, len(ids) - overlap), room - overlap))
            for start in starts:
                window = ids[start : start + room]
                inputs.append(never_empty(frame.around(question, window), features))
                is_inside = start <= first <= last < start + len(window)
                absent = IGNORED if gold and not 0 <= first <= last else 0  # there is an answer, but nobody knows where
                targets.append((lead + first - start, lead + last - start) if is_inside else (absent, absent))
                places.append((lead, start, len(window)))
            cut += len(whole) > longest
        notes = {
            "places": np.array(places),
            "context": np.array([numbers[text] for text in texts]),
            "texts": list(numbers),
            "offsets": Ragged.of([offsets for _, offsets in contexts]),
            "answers": [[text for text, _ in gold] for gold in golds],
        }
        return Examples(Ragged.of(inputs), np.array(targets, np.int64), first_pieces(rows), notes, cut)

    def tallies(self, module: nn.Module, examples: Examples, rows: Array) -> list[list[float]]:
        return [
            [sum(own.losses), len(own.losses), 1, *answer_scores(own.text, examples.notes["answers"][row])]
            for row, own in zip(rows, self._answers(module, examples, rows), strict=True)
        ]

    def predictions(self, module: nn.Module, examples: Examples, rows: Array) -> dict[str, list[Any]]:
        texts, starts, probabilities, _ = zip(*self._answers(module, examples, rows), strict=True)
        return {"prediction": list(texts), "start": list(starts), "probability": list(probabilities)}

    def _answers(self, module: nn.Module, examples: Examples, rows: Array) -> list[_Answer]:
        found = self.by_row(module, examples, rows, self._read)
        return [self._answer(examples, row, windows) for row, windows in zip(rows, found, strict=True)]

    def _read(self, module: nn.Module, batch: Batch) -> list[tuple[Tensor, float]]:
        outputs = module(batch.inputs).float().cpu()
        return list(zip(outputs, self.target.window_losses(outputs, batch.targets.cpu()).tolist(), strict=True))

    def _answer(self, examples: Examples, row: int, windows: list[tuple[Tensor, float]]) -> _Answer:
        """The span whose start and end logits have the highest sum, over all windows."""
        notes, losses = examples.notes, [loss for _, loss in windows]
        spans, abstentions = [], []
        for (logits, _), (lead, start, size) in zip(
            windows, notes["places"][examples.pieces(np.array([row]))], strict=True
        ):
            chances = logits.log_softmax(0)
            abstentions.append((float(logits[0].sum()), float(chances[0].sum().exp())))
            if size:
                starts, ends = logits[lead : lead + size].T
                sums = starts[:, None] + functional.pad(ends, (0, self.target.longest - 1), value=-torch.inf).unfold(
                    0, self.target.longest, 1
                )
                first, extent = divmod(int(sums.argmax()), self.target.longest)
                chance = float((chances[lead + first, 0] + chances[lead + first + extent, 1]).exp())
                spans.append((float(sums[first, extent]), chance, start + first, start + first + extent))
        if not spans or (self.target.may_abstain and min(abstentions) > max(spans)):
            return _Answer("", -1, min(abstentions)[1], losses)
        _, chance, first, last = max(spans)
        text, offsets = notes["texts"][notes["context"][row]], notes["offsets"][notes["context"][row]]
        answer = text[offsets[first][0] : offsets[last][1]]
        return _Answer(answer.strip(), int(offsets[first][0]) + len(answer) - len(answer.lstrip()), chance, losses)


def _tokens_of(answer: tuple[str, int] | None, offsets: list[tuple[int, int]]) -> tuple[int, int]:
    if answer is None:
        return -1, -1
    text, start = answer
    first = bisect_right(offsets, start, key=lambda offset: offset[1])
    return first, bisect_left(offsets, start + len(text), key=lambda offset: offset[0]) - 1
