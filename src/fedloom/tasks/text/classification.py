"""One label for a text, or for a pair of texts."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedloom.data.table import Array, Table
from fedloom.models.transformer import SECOND_TEXT
from fedloom.tasks.corruption import SHARES, with_tokens_dropped
from fedloom.tasks.examples import Batch, Examples, Ragged
from fedloom.tasks.own_task import OwnTarget
from fedloom.tasks.targets import Classes
from fedloom.tasks.text.base import TextTask, never_empty


@dataclass(frozen=True)
class TextClassification(TextTask):
    target: Classes | OwnTarget

    def blank_targets(self, rows: int, length: int) -> Any:
        return self.target.blank(rows)

    def encode(self, table: Table, labelled: bool = True) -> Examples:
        """Columns after the first make the second text of a pair. The longer of the two gives way."""
        features = self.features
        first, *others = (table.texts(column) for column in features.columns)
        frame = features.frame(2 if others else 1)
        room = features.max_length - frame.size
        seconds = features.ids(list(map("\n".join, zip(*others, strict=True))), room) if others else [[]] * len(first)
        rows, cut = [], 0
        for one, two in zip(features.ids(first, room), seconds, strict=True):
            kept = one[: max(room // 2, room - len(two))]
            rows.append(never_empty(frame.around(kept, two[: room - len(kept)]), features))
            cut += len(one) + len(two) > room
        targets = self.target.encode(table) if labelled else np.full(len(table), -1)
        return Examples(Ragged.of(rows), targets, cut_short=cut)

    @property
    def views(self) -> tuple[str, ...]:
        return "none", *SHARES

    def viewed(
        self, examples: Examples, rows: Array, device: torch.device, kind: str, rng: np.random.Generator
    ) -> Tensor:
        padding = self.features.padding
        ids = examples.inputs.padded(rows, padding)
        is_plain = (ids != padding) & ~np.isin(ids % SECOND_TEXT, self.features.special)
        return torch.from_numpy(with_tokens_dropped(ids, is_plain, padding, kind, rng)).to(device)

    def outcomes(self, module: nn.Module, examples: Examples, rows: Array, size: int, channels_last: bool) -> Batch:
        outputs = self.by_row(module, examples, rows, lambda module, batch: module(batch.inputs).float().cpu())
        return Batch(torch.stack([own for (own,) in outputs]), torch.from_numpy(examples.targets[rows]))
