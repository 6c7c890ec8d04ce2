"""What the text tasks share: padded batches, and scores that are sums of a tally for each row."""

import dataclasses
import logging
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fedloom.data.table import Array
from fedloom.models.architecture import Need
from fedloom.tasks.examples import Batch, Examples, Ragged
from fedloom.tasks.targets import Sums
from fedloom.tasks.task import Task
from fedloom.tasks.text.tokens import Ids, Subwords, Tokens

log = logging.getLogger("fedloom")

IGNORED = -100  # a place that is no target
_SCORING_TOKENS = 2048
_TRIAL_TOKENS = 32


@dataclass(frozen=True)
class Tallied:
    """A target that is scored from a vector of counts for each row. The first two are the loss and what it is over."""

    column: str

    @property
    def tally_size(self) -> int:
        raise NotImplementedError

    def shaped(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return outputs

    def token_losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        losses = functional.cross_entropy(outputs.flatten(0, 1).float(), targets.flatten(), reduction="none")
        return losses.view_as(targets)

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self.token_losses(outputs, targets).sum() / (targets != IGNORED).sum().clamp(min=1)

    def sums(self, tallies: Tensor, targets: Tensor) -> Sums:
        return {"tally": tallies.sum(0)}

    def blank_sums(self) -> Sums:
        return {"tally": torch.zeros(self.tally_size, dtype=torch.float64)}

    def details(self, sums: Sums) -> dict[str, Any]:
        return {}


def ratio(part: float, whole: float) -> float:
    return part / whole if whole else 0.0


@dataclass(frozen=True)
class TextTask(Task):
    features: Tokens  # type: ignore[assignment]
    target: Any

    @property
    def columns(self) -> set[str]:
        return {*self.features.columns, self.target.column}

    @property
    def need(self) -> Need:
        features = self.features
        own = (
            {"tokenizer": features.tokenizer} if isinstance(features, Subwords) else {"vocabulary": features.vocabulary}
        )
        return dataclasses.replace(super().need, **own)

    @property
    def views(self) -> tuple[str, ...]:
        return ("none",)

    def blank(self, rows: int) -> Examples:
        length, frame = min(_TRIAL_TOKENS, self.features.max_length), self.features.frame(1)
        inputs = [frame.around([self.features.unknown] * (length - frame.size))]
        return Examples(Ragged.of(inputs * rows), self.blank_targets(rows, length))

    def blank_targets(self, rows: int, length: int) -> Any:
        return Ragged.of([[1] * length] * rows)

    def batch(self, examples: Examples, pieces: Array, device: torch.device) -> Batch:
        targets = examples.targets
        targets = targets.padded(pieces, IGNORED) if isinstance(targets, Ragged) else targets[pieces]
        inputs = examples.inputs.padded(pieces, self.features.padding)
        return Batch(torch.from_numpy(inputs).to(device), torch.from_numpy(targets).to(device))

    def parts(self, examples: Examples, rows: Array, most: int) -> list[tuple[Array, float]]:
        tokens = len(rows) * examples.lengths(rows).max()
        count = min(len(rows), math.ceil(tokens / max(1, most * min(_TRIAL_TOKENS, self.features.max_length))))
        if count == 1:
            return [(rows, 1.0)]
        parts, targets = np.array_split(rows, count), examples.targets
        sizes = [
            sum((targets[piece] != IGNORED).sum() for piece in part) if isinstance(targets, Ragged) else len(part)
            for part in parts
        ]
        return [(part, size / max(1, sum(sizes))) for part, size in zip(parts, sizes, strict=True)]

    def outcomes(self, module: nn.Module, examples: Examples, rows: Array, size: int, channels_last: bool) -> Batch:
        return Batch(torch.tensor(self.tallies(module, examples, rows), dtype=torch.float64), torch.zeros(len(rows)))

    def tallies(self, module: nn.Module, examples: Examples, rows: Array) -> list[list[float]]:
        raise NotImplementedError

    def predictions(self, module: nn.Module, examples: Examples, rows: Array) -> dict[str, list[Any]]:
        """Columns, of which the first is the prediction."""
        raise NotImplementedError

    def by_row(
        self,
        module: nn.Module,
        examples: Examples,
        rows: Array,
        read: Callable[[nn.Module, Batch], Iterable[Any]],
        tokens: int = _SCORING_TOKENS,
    ) -> list[list[Any]]:
        """For each row, what `read` gives for each of its pieces. Pieces of like length share a batch."""
        pieces, device = examples.pieces(rows), next(module.parameters()).device
        results: list[Any] = [None] * len(pieces)
        for places in examples.by_length(pieces, tokens * (8 if device.type == "cuda" else 1)):
            for place, result in zip(places, read(module, self.batch(examples, pieces[places], device)), strict=True):
                results[place] = result
        firsts = examples.first_pieces
        ends = np.cumsum(np.ones(len(rows), int) if firsts is None else firsts[rows + 1] - firsts[rows]).tolist()
        return [results[start:end] for start, end in zip([0, *ends], ends, strict=False)]


def note_cut_short(source: str, count: int, rows: int) -> None:
    if count:
        log.warning(f"{source}: {count:,} of {rows:,} were cut short to fit data.max_length or max_target_length.")


def first_pieces(pieces_by_row: Sequence[Sequence[Any]]) -> Array:
    return np.cumsum([0, *map(len, pieces_by_row)])


def never_empty(ids: Ids, features: Tokens) -> Ids:
    return ids or [features.unknown]
