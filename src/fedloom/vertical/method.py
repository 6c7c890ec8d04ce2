"""What a vertical method is. Every party runs the same code, and `post.leads` tells the label holder apart."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from fedloom.data.table import Array
from fedloom.job.schema import TaskName
from fedloom.job.settings import Settings
from fedloom.tasks.targets import Classes
from fedloom.vertical.basis import Tensors
from fedloom.vertical.holding import Target
from fedloom.vertical.post import Post


@dataclass(frozen=True)
class Labels:
    target: Target
    shared: Array  # of the training rows: each one's class or -1, or its scaled number or NaN
    own: Array

    @property
    def outputs(self) -> int:
        """Two classes need one score."""
        return 1 if self.target.outputs == 2 else self.target.outputs

    @property
    def has_classes(self) -> bool:
        return isinstance(self.target, Classes)

    def is_known(self, labels: Array) -> Array:
        return labels >= 0 if self.has_classes else ~np.isnan(labels)

    def columns(self, labels: Array) -> Array:
        """Rows x outputs: a 1 for the row's class, or its number."""
        if not self.has_classes:
            return labels[:, None].astype(np.float64)
        return (labels[:, None] == np.arange(self.target.outputs)[-self.outputs :]).astype(np.float64)


@dataclass(frozen=True)
class Study:
    """One party's rows for training."""

    shared: Array  # the inputs of the training rows, in the common order
    own: Array  # those of all its rows but the test rows
    labels: Labels | None
    seed: int


@dataclass(frozen=True)
class Round:
    state: Tensors  # all that the next round depends on
    loss: float | None = None  # at the leader
    is_last: bool = False


class Method(Settings):
    task: ClassVar[TaskName | None] = None  # the only one that it can learn
    usual_rounds: ClassVar[int] = 1
    needs_coordinator: ClassVar[bool] = False
    shows_scores: ClassVar[bool] = False  # the leader sees the sum of the others' scores for some rows
    teaches: ClassVar[bool] = False  # the second party ends with a whole model of its own
    trains: ClassVar[bool] = True
    leader_learns: ClassVar[str] = ""  # these two are for a party's operator
    helper_learns: ClassVar[str] = ""

    def rounds(self, post: Post, study: Study, state: Tensors, done: int) -> Iterator[Round]:
        """Goes on from `state`, which is empty at first, for as long as the caller asks."""
        raise NotImplementedError

    def model(self, post: Post, study: Study, state: Tensors) -> Tensors:
        """This party's part of it."""
        raise NotImplementedError

    def outputs(self, post: Post, model: Tensors, inputs: Array) -> Array:
        """At the leader: each row's logits, or its scaled number. The others get nothing of use."""
        raise NotImplementedError

    def for_one_party(self) -> Method:
        return self

    def facts(self, state: Tensors) -> dict[str, int]:
        """For the summary."""
        return {}


class Align(Method):
    trains = False
