"""Predicts each next word or sub-word. A long text is read in windows that follow each other."""

import math
from dataclasses import dataclass
from itertools import islice
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from fedloom.data.table import Array, Table
from fedloom.tasks.examples import Batch, Examples, Ragged
from fedloom.tasks.targets import Sums
from fedloom.tasks.text.base import IGNORED, Tallied, TextTask, first_pieces, ratio

_OFFERS = 3
_TOKENS = 1024  # in a batch; each has a logit for the whole vocabulary


@dataclass(frozen=True)
class NextWords(Tallied):
    outputs: ClassVar[int] = 0
    main_metric: ClassVar[str] = "top1_recall"
    metric_names: ClassVar[list[str]] = ["top1_recall", "top3_recall", "accuracy", "perplexity", "loss"]
    tally_size: ClassVar[int] = 6

    def metrics(self, sums: Sums) -> dict[str, float]:
        loss, tokens, right, words, first, offered = sums["tally"].tolist()
        return {
            "top1_recall": ratio(first, words),
            "top3_recall": ratio(offered, words),
            "accuracy": ratio(right, tokens),
            "perplexity": math.exp(min(ratio(loss, tokens), 700)),
            "loss": ratio(loss, tokens),
        }


@dataclass(frozen=True)
class NextWord(TextTask):
    target: NextWords

    def encode(self, table: Table, labelled: bool = True) -> Examples:
        """Unless `labelled`, a row is one window: the end of a text that is to be continued."""
        features, size = self.features, self.features.max_length
        texts = [features.start + ids for ids in features.ids(table.texts(features.columns[0]))]
        if not labelled:
            ends = Ragged.of([text[-size:] for text in texts])
            return Examples(ends, ends)
        rows = [
            [whole[start : start + size + 1] for start in range(0, len(whole) - 1, size)] or [[*whole, IGNORED]]
            for whole in (text + features.end for text in texts)
        ]
        pieces = [piece for row in rows for piece in row]
        return Examples(Ragged.of([p[:-1] for p in pieces]), Ragged.of([p[1:] for p in pieces]), first_pieces(rows))

    def tallies(self, module: nn.Module, examples: Examples, rows: Array) -> list[list[float]]:
        return [torch.stack(own).sum(0).tolist() for own in self.by_row(module, examples, rows, self._tally, _TOKENS)]

    def predictions(self, module: nn.Module, examples: Examples, rows: Array) -> dict[str, list[Any]]:
        def offer(module: nn.Module, batch: Batch) -> list[list[int]]:
            last = (batch.targets != IGNORED).sum(1) - 1
            return self._offers(module(batch.inputs)[torch.arange(len(last)), last], 10 * _OFFERS).tolist()

        found = self.by_row(module, examples, rows, offer, _TOKENS)
        texts = ((self.features.text([token]) for token in own) for (own,) in found)
        offers = [[*islice(filter(None, own), _OFFERS), *[""] * _OFFERS] for own in texts]  # white space is no word
        names = ["prediction", *(f"prediction_{rank + 1}" for rank in range(1, _OFFERS))]
        return {name: [own[rank] for own in offers] for rank, name in enumerate(names)}

    def _tally(self, module: nn.Module, batch: Batch) -> Tensor:
        """A keyboard offers no special token, so an unknown word is a miss, and the text's end is no word."""
        outputs, targets, end = module(batch.inputs).float(), batch.targets, self.features.end or [IGNORED]
        losses, is_token = self.target.token_losses(outputs, targets), targets != IGNORED
        is_known = (targets != self.features.unknown) | (targets == end[0])
        is_right = (outputs.argmax(2) == targets) & is_known
        hits = self._offers(outputs) == targets[..., None]
        counts = losses, is_token, is_right, is_token & (targets != end[0]), hits[..., 0], hits.any(2)
        return torch.stack([own.double().sum(1) for own in counts], 1).cpu()

    def _offers(self, outputs: Tensor, count: int = _OFFERS) -> Tensor:
        outputs[..., self.features.special] = -torch.inf
        return outputs[..., : self.features.shape[0]].topk(min(count, self.features.shape[0])).indices
