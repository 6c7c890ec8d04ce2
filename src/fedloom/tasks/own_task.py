"""A task of the user's own: their label, loss and scores, on inputs that fedloom prepares."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field
from torch import Tensor

from fedloom import plugins
from fedloom.data.table import Array, Table
from fedloom.errors import FedloomError, blaming_user_code
from fedloom.tasks.targets import ByRow, Sums


class OwnTask:
    """Subclass this, and name the class as `data.own_task = "FILE.py:CLASS"`."""

    outputs: int  # of the model, for each row
    example: str  # a label, for trying the model where there are no rows

    def encode(self, label: str) -> Any:
        """A row's target: a number, or a list of them that is as long for every row."""
        raise NotImplementedError

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """One for each row."""
        raise NotImplementedError

    def scores(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """For each score, a value for each row. Their means are reported; the first is the main one, to be raised."""
        return {}

    def decode(self, outputs: Tensor) -> Sequence[Any]:
        """Each row's prediction."""
        return outputs.tolist()


@dataclass(frozen=True)
class OwnTarget(ByRow):
    column: str
    code: Annotated[Any, Field(exclude=True)] = field(default=None, compare=False)
    kind: Literal["own"] = "own"

    @classmethod
    def load(cls, column: str, reference: str) -> OwnTarget:
        kind = plugins.load(reference)
        if not (inspect.isclass(kind) and issubclass(kind, OwnTask)):
            raise FedloomError(f"{reference} should be a subclass of fedloom.OwnTask.")
        with blaming_user_code():
            code = kind()
        for name in (name for name in ("outputs", "example") if not hasattr(code, name)):
            raise FedloomError(f"{reference} should set `{name}`.")
        return cls(column, code)

    @property
    def outputs(self) -> int:
        return self.code.outputs

    @property
    def metric_names(self) -> list[str]:
        return [name for name in self.blank_sums() if name != "(rows)"]

    @property
    def main_metric(self) -> str:
        return self.metric_names[0]

    def blank(self, rows: int) -> Array:
        return self._encoded([self.code.example] * rows)

    def encode(self, table: Table) -> Array:
        return self._encoded(table.texts(self.column))

    def decode(self, outputs: Tensor) -> Array:
        with blaming_user_code():
            return np.fromiter(self.code.decode(outputs.cpu()), object)

    def shaped(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return outputs.float()

    def row_losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self.code.losses(outputs, targets)

    def sums(self, outputs: Tensor, targets: Tensor) -> Sums:
        with blaming_user_code():
            values = self.code.scores(outputs, targets) | {"loss": self.row_losses(outputs, targets)}
        for name in (name for name, own in values.items() if getattr(own, "shape", ()) != (len(targets),)):
            raise FedloomError(f"data.own_task should give {name} as a tensor with one value for each row.")
        return {name: float(own.double().sum()) for name, own in values.items()} | {"(rows)": len(targets)}

    def metrics(self, sums: Sums) -> dict[str, float]:
        return {name: sums[name] / sums["(rows)"] for name in self.metric_names}

    def details(self, sums: Sums) -> dict[str, Any]:
        return {}

    def _encoded(self, labels: list[str]) -> Array:
        with blaming_user_code():
            targets = [np.asarray(self.code.encode(label)) for label in (self.code.example, *labels)]
        if any(own.shape != targets[0].shape or own.dtype.kind not in "biuf" for own in targets):
            raise FedloomError("data.own_task should encode every label as numbers, and as many as for its example.")
        return np.stack(targets[1:]).astype(np.int64 if targets[0].dtype.kind in "iu" else np.float32)
