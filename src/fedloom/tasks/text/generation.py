"""Writes a text for a text: a summary, a translation or a reply."""

import dataclasses
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from torch import Tensor, nn

from fedloom.data.table import Array, Table
from fedloom.models.architecture import Need
from fedloom.tasks.examples import Batch, Examples, Ragged
from fedloom.tasks.targets import Sums
from fedloom.tasks.text import metrics
from fedloom.tasks.text.base import IGNORED, Tallied, TextTask, never_empty, ratio
from fedloom.tasks.text.tokens import Ids, Subwords

_ROUGES = ("rouge_1", "rouge_2", "rouge_l", "rouge_l_fednlp")
_TOKENS = 3072  # of the inputs that are answered at once, counted for each beam


@dataclass(frozen=True)
class Texts(Tallied):
    """Rows with the same input are references for one output, and the first of them has the tally."""

    max_length: int
    beams: int
    prefix: str  # goes before each input
    has_history: bool  # the first input column holds earlier turns
    outputs: ClassVar[int] = 0
    main_metric: ClassVar[str] = "rouge_l"
    metric_names: ClassVar[list[str]] = ["rouge_l", "rouge_1", "rouge_2", "bleu", "rouge_l_fednlp", "loss"]
    tally_size: ClassVar[int] = 3 + len(_ROUGES) + metrics.BLEU_COUNTS

    def metrics(self, sums: Sums) -> dict[str, float]:
        loss, tokens, inputs, *counts = sums["tally"].tolist()
        scores = {name: ratio(total, inputs) for name, total in zip(_ROUGES, counts, strict=False)}
        scores |= {"bleu": metrics.bleu(counts[len(_ROUGES) :]), "loss": ratio(loss, tokens)}
        return {name: scores[name] for name in self.metric_names}


@dataclass(frozen=True)
class Generation(TextTask):
    features: Subwords
    target: Texts

    @property
    def need(self) -> Need:
        settings = {"num_beams": self.target.beams, "max_new_tokens": self.target.max_length}
        return dataclasses.replace(super().need, generation=settings)

    def encode(self, table: Table, labelled: bool = True) -> Examples:
        features, target = self.features, self.target
        columns = [table.texts(column) for column in features.columns]
        sources = list(zip(*columns, strict=True))
        distinct = list(dict.fromkeys(sources))
        inputs = dict(zip(distinct, self._inputs(distinct), strict=True))
        texts = table.texts(target.column) if labelled else [""] * len(table)
        frame = features.frame(1, of_target=True)
        room = target.max_length - frame.size
        wanted = features.ids(texts, room, of_target=True)
        references: dict[tuple[str, ...], list[str]] = {}
        notes = []  # for the first row of each input, its references
        for source, text in zip(sources, texts, strict=True):
            notes.append(None if source in references else references.setdefault(source, []))
            references[source].append(text)
        return Examples(
            Ragged.of([inputs[source][0] for source in sources]),
            Ragged.of([never_empty(frame.around(own[:room]), features) for own in wanted]),
            notes=notes,
            cut_short=sum(inputs[source][1] or len(own) > room for source, own in zip(sources, wanted, strict=True)),
        )

    def outputs(self, module: nn.Module, inputs: Tensor, targets: Tensor) -> Tensor:
        return module(inputs, targets)

    def tallies(self, module: nn.Module, examples: Examples, rows: Array) -> list[list[float]]:
        firsts = np.array([row for row in rows if examples.notes[row]], int)
        tallies = {}
        for row, (losses,), text in zip(
            firsts,
            self.by_row(module, examples, firsts, self._losses, 1024),
            self._written(module, examples, firsts),
            strict=True,
        ):
            references = examples.notes[row]
            rouges = [*metrics.rouge_scores(text, references), metrics.fednlp_rouge(text, references)]
            tallies[row] = [*losses, 1, *rouges, *metrics.bleu_counts(text, references)]
        return [tallies.get(row) or [0] * self.target.tally_size for row in rows]

    def predictions(self, module: nn.Module, examples: Examples, rows: Array) -> dict[str, list[Any]]:
        keys = [examples.inputs[row].tobytes() for row in rows]
        some_row = dict(zip(keys, rows, strict=True))
        texts = dict(zip(some_row, self._written(module, examples, np.array(list(some_row.values()))), strict=True))
        return {"prediction": [texts[key] for key in keys]}

    def _inputs(self, sources: list[tuple[str, ...]]) -> list[tuple[Ids, bool]]:
        """Each with whether it was cut short. Of earlier turns, the latest that fit are kept."""
        features, target, frame = self.features, self.target, self.features.frame(1)
        prefix = features.ids([target.prefix])[0]
        room = max(1, features.max_length - frame.size - len(prefix))
        texts = features.ids(["\n".join(source[target.has_history :]) for source in sources], room)
        # Most tokenizers read a line break as a space, so turns need a mark between them.
        pasts = features.ids([s[0].replace("\n", " | ") + " |" if target.has_history and s[0] else "" for s in sources])
        return [
            (never_empty(frame.around(prefix + (past + text[:room])[-room:]), features), len(past) + len(text) > room)
            for past, text in zip(pasts, texts, strict=True)
        ]

    def _losses(self, module: nn.Module, batch: Batch) -> list[tuple[float, int]]:
        losses = self.target.token_losses(module(*batch), batch.targets).sum(1)
        return list(zip(losses.tolist(), (batch.targets != IGNORED).sum(1).tolist(), strict=True))

    def _written(self, module: nn.Module, examples: Examples, rows: Array) -> list[str]:
        def write(module: Any, batch: Batch) -> list[str]:
            return list(map(self.features.text, module.generate(batch.inputs).tolist()))

        return [text for (text,) in self.by_row(module, examples, rows, write, _TOKENS // self.target.beams)]
