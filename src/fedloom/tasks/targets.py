"""What a model is to predict: its targets, its loss, and its scores as sums that add up over owners of rows."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, ClassVar, Literal, get_args

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fedloom.data.roles import loosely
from fedloom.data.table import Array, Table
from fedloom.errors import suggest
from fedloom.tasks import statistics
from fedloom.tasks.statistics import Survey

Sums = dict[str, Any]
LOWER_IS_BETTER = ("loss", "rmse", "mae", "perplexity")
Shots = Literal["many", "medium", "few"]
_USUAL_SHOTS = (20, 100)
_LEAST_IMBALANCE = 5
_AUC_BINS = 1 << 16
_CONFUSION_CLASSES = 100


class ByRow:
    """A target of which each row has one."""

    def loss(self: Any, outputs: Tensor, targets: Tensor) -> Tensor:
        return self.row_losses(outputs, targets).mean()

    def blank_sums(self: Any) -> Sums:
        """The form that score sums have."""
        targets = torch.from_numpy(self.blank(1))
        return self.sums(self.shaped(torch.zeros(1, self.outputs), targets), targets)


@dataclass(frozen=True)
class Classes(ByRow):
    column: str
    names: list[str]
    kind: Literal["classes"] = "classes"
    shots: list[Shots] | None = None  # of each class, where they are unequally common
    main_metric: ClassVar[str] = "accuracy"

    @property
    def outputs(self) -> int:
        return len(self.names)

    @property
    def metric_names(self) -> list[str]:
        return ["accuracy", "f1", *(["auc"] if self.outputs == 2 else []), "loss", *self._groups]

    @property
    def _groups(self) -> dict[str, list[bool]]:
        members = {f"{group}_shot": [own == group for own in self.shots or ()] for group in get_args(Shots)}
        return {name: own for name, own in members.items() if any(own)}

    def grouped(self, sizes: Array, bounds: list[int] | None) -> Classes:
        """Classes with fewer training rows than the first bound are few-shot, and with more than the second many-shot.

        Where the usual bounds would leave an end of the tail empty, the range of sizes is cut in three, on a log scale.
        """
        least, most = max(1, sizes[sizes > 0].min(initial=sizes.max())), sizes.max()
        if bounds is None and (self.outputs < 3 or most < _LEAST_IMBALANCE * least):
            return self
        fits_usual = least < _USUAL_SHOTS[0] and most > _USUAL_SHOTS[1]
        low, high = bounds or (_USUAL_SHOTS if fits_usual else np.geomspace(least, most, 4)[1:3])
        return replace(self, shots=["few" if size < low else "many" if size > high else "medium" for size in sizes])

    def blank(self, rows: int) -> Array:
        return np.zeros(rows, np.int64)

    def encode(self, table: Table, remedy: str = "Correct it, or list all classes in data.classes.") -> Array:
        """A row without a label gets -1."""
        text = table.text(self.column)
        targets = text.renamed(speller(self.names)).positions_in(self.names)
        if (is_unknown := (targets < 0) & (text.codes >= 0)).any():
            name = text.names[text.codes[is_unknown.argmax()]]
            raise table.error_at(
                int(is_unknown.argmax()),
                f"the label {name!r} is not a class of the model. {remedy} {suggest(name, self.names, 'classes')}",
            )
        return targets.astype(np.int64)

    def decode(self, outputs: Tensor) -> Array:
        whole = all(name.lstrip("-").isdecimal() and str(int(name)) == name for name in self.names)
        labels = np.array([int(name) for name in self.names] if whole else self.names)
        return labels[outputs[:, : self.outputs].argmax(1).cpu().numpy()]

    def probabilities(self, outputs: Tensor) -> Array:
        return outputs[:, : self.outputs].cpu().double().softmax(1).numpy()

    def shaped(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return outputs.float()

    def row_losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return functional.cross_entropy(outputs, targets, reduction="none")

    def sums(self, outputs: Tensor, targets: Tensor) -> Sums:
        count = self.outputs
        predicted = outputs[:, :count].argmax(1)
        sums = {
            "loss": self.row_losses(outputs, targets).double().sum().item(),
            "actual": targets.bincount(minlength=count),
            "predicted": predicted.bincount(minlength=count),
            "right": targets[predicted == targets].bincount(minlength=count),
        }
        if count <= _CONFUSION_CLASSES:
            sums["confusion"] = (targets * count + predicted).bincount(minlength=count**2).view(count, count)
        if count == 2:  # a histogram of margins, fine near zero and coarser far from it
            margins = (100 * (outputs[:, 1] - outputs[:, 0]).double()).nan_to_num().asinh() / 24 + 0.5
            bins = (margins * _AUC_BINS).clamp(0, _AUC_BINS - 1).long()
            sums["margins"] = (targets * _AUC_BINS + bins).bincount(minlength=2 * _AUC_BINS).view(2, -1).int()
        return sums

    def metrics(self, sums: Sums) -> dict[str, float]:
        actual, predicted, right = (sums[key].double() for key in ("actual", "predicted", "right"))
        seen = actual + predicted > 0
        scores = {"accuracy": right.sum() / actual.sum(), "f1": (2 * right / (actual + predicted))[seen].mean()}
        if "margins" in sums and actual.all():
            negatives, positives = sums["margins"].double()
            scores["auc"] = (positives * (negatives.cumsum(0) - negatives / 2)).sum() / actual.prod()
        scores["loss"] = sums["loss"] / actual.sum()
        scores |= {
            name: right[own].sum() / actual[own].sum() for name, own in self._groups.items() if actual[own].any()
        }
        return {name: float(value) for name, value in scores.items()}

    def details(self, sums: Sums) -> dict[str, Any]:
        classes = class_details(self.names, *(sums[key].tolist() for key in ("actual", "predicted", "right")))
        for entry, shots in zip(classes, self.shots or (), strict=False):
            entry["shots"] = shots
        return {"classes": classes} | ({"confusion": sums["confusion"].tolist()} if "confusion" in sums else {})


@dataclass(frozen=True)
class Values(ByRow):
    """Numbers to predict. The model works in standard units; scores other than the loss are in the label's own."""

    column: str
    mean: list[float]
    std: list[float]
    shape: list[int]  # of one row's label; empty for a single number
    kind: Literal["values"] = "values"
    main_metric: ClassVar[str] = "r2"
    metric_names: ClassVar[list[str]] = ["r2", "rmse", "mae", "loss"]

    @classmethod
    def learn(cls, survey: Survey, scale: bool) -> Values:
        label = survey.layout.label
        mean, std, _ = statistics.scaling(survey, "label")[label.name]
        mean, std = (mean, std) if scale else (np.zeros_like(mean), np.ones_like(std))
        return cls(label.name, mean.tolist(), std.tolist(), list(label.shape))

    def blank(self, rows: int) -> Array:
        return np.zeros((rows, *self.shape), np.float32)

    @property
    def outputs(self) -> int:
        return len(self.mean)

    def encode(self, table: Table) -> Array:
        values = table.numbers(self.column).reshape(len(table), -1)
        if values.shape[1] != self.outputs:
            raise table.error_at(0, f"the label has {values.shape[1]} values, but {self.outputs} in training rows.")
        table.refuse(np.isinf(values), f"the label {self.column!r} is infinite. Correct it, or leave it empty.")
        return ((values - np.array(self.mean)) / self.std).astype(np.float32).reshape(len(table), *self.shape)

    def decode(self, outputs: Tensor) -> Array:
        values = outputs.cpu().double().reshape(len(outputs), -1).numpy() * self.std + self.mean
        return values.reshape(len(outputs), *self.shape)

    def shaped(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """In the targets' shape, so that a loss cannot broadcast a column against a row."""
        return outputs.float().reshape(targets.shape)

    def row_losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return (outputs - targets).square().reshape(len(targets), -1).mean(1)

    def sums(self, outputs: Tensor, targets: Tensor) -> Sums:
        actual = targets.double().reshape(len(targets), -1)
        errors = outputs.double().reshape(actual.shape) - actual
        parts = {"total": actual, "squares": actual**2, "squared_errors": errors**2, "absolute_errors": errors.abs()}
        return {"rows": len(actual)} | {name: part.sum(0) for name, part in parts.items()}

    def metrics(self, sums: Sums) -> dict[str, float]:
        rows, std = sums["rows"], torch.tensor(self.std, dtype=torch.float64, device="cpu")
        spread = sums["squares"] - sums["total"] ** 2 / rows
        varied = bool((spread > 1e-12 * sums["squares"]).all())
        scores = {"r2": (1 - sums["squared_errors"] / spread).mean()} if varied else {}
        scores["rmse"] = (sums["squared_errors"] * std**2 / rows).mean().sqrt()
        scores["mae"] = (sums["absolute_errors"] * std / rows).mean()
        scores["loss"] = (sums["squared_errors"] / rows).mean()
        return {name: float(value) for name, value in scores.items()}

    def details(self, sums: Sums) -> dict[str, Any]:
        return {}


def speller(names: list[str]) -> Callable[[str], str | None]:
    """Gives the one of `names` that a label is a spelling of, or None."""
    known, similar = set(names), {loosely(name): name for name in names}
    return cache(lambda name: name if name in known else similar.get(loosely(name)))


def class_details(names: list[str], *counts: list[int]) -> list[dict[str, Any]]:
    """`counts` are of the actual, the predicted and the right ones."""
    return [
        {
            "name": name,
            "rows": actual,
            "recall": right / actual if actual else None,
            "precision": right / predicted if predicted else None,
        }
        for name, actual, predicted, right in zip(names, *counts, strict=True)
    ]
