"""FedIC (Shang et al. 2022), as in its authors' code.

The server calibrates an ensemble of the round's models on its balanced labels, mixes it with a fine-tuned copy of their
mean, and distils the result into that mean.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from fedloom.algorithms.base import Scores, Server, Split
from fedloom.algorithms.distilling import gather_models, imitating, opinions
from fedloom.algorithms.finetune import FineTuned, TunedState
from fedloom.algorithms.server_rows import ServerRows
from fedloom.job.schema import Positive
from fedloom.messages import Record
from fedloom.tasks.examples import Batch
from fedloom.training.lesson import Trained
from fedloom.training.optimizer import Memory, Optimizer, StepRule
from fedloom.training.probe import Probe
from fedloom.weights import Weights

_SCORING_ROWS = 32


class Calibration(Record):
    """The teacher's own parameters. The comments give the paper's names."""

    client_scales: Tensor  # a_e
    client_shift: Tensor  # b_e
    class_scales: Tensor  # a_z
    class_shifts: Tensor  # b_z
    gate_weights: Tensor  # u
    gate_shift: Tensor  # b_g

    @classmethod
    def neutral(cls, classes: int, features: int, rng: np.random.Generator) -> Calibration:
        gate = torch.from_numpy(rng.uniform(-1, 1, features + 1) / math.sqrt(features)).float()
        return cls(torch.ones(classes), torch.zeros(()), torch.ones(classes), torch.zeros(classes), gate[1:], gate[0])

    def adjusted(self, logits: Tensor) -> Tensor:
        """Takes clients x rows x classes. Weighs the clients for each row, then rescales each class."""
        trust = functional.logsigmoid(logits @ self.client_scales + self.client_shift)
        shares = trust.softmax(0)  # s / sum(s), which stays defined where every sigmoid underflows
        return self.class_scales * (shares[..., None] * logits).sum(0) + self.class_shifts

    def gated(self, ensemble: Tensor, tuned: Tensor, features: Tensor) -> Tensor:
        gate = torch.sigmoid(features.mean(0) @ self.gate_weights + self.gate_shift)
        return torch.lerp(tuned, ensemble, gate[:, None])


class Teacher:
    def __init__(
        self, server: Server, clients: Sequence[Weights], tuned: Weights | None, calibration: Calibration, adjusts: bool
    ) -> None:
        self._server, self._adjusts, self._count, learner = server, adjusts, len(clients), server.learner
        probes = [Probe(learner.frozen(model), str(learner.execution.last_layer)) for model in clients]
        self.models: list[nn.Module] = [*probes, *([] if tuned is None else [learner.frozen(tuned)])]
        self._apart = probes[0].apart
        self._calibration = Calibration(*(own.to(learner.device, copy=True) for own in vars(calibration).values()))

    def mixed(self, outputs: list[Tensor]) -> Tensor:
        """The teacher's logits, from the outputs of its `models`."""
        (logits, features), tuned = self._apart(torch.stack(outputs[: self._count])), outputs[self._count :]
        ensemble = self._calibration.adjusted(logits) if self._adjusts else logits.mean(0)
        return self._calibration.gated(ensemble, tuned[0], features) if tuned else ensemble

    def calibrate(self, batches: Iterable[Batch], steps: int, lr: float, memory: Memory) -> tuple[Calibration, Memory]:
        """The models see each batch once. If there are more steps than batches, their outputs serve again."""
        tensors = [own.requires_grad_() for own in vars(self._calibration).values()]
        optimizer = Optimizer(StepRule("adam", lr), tensors, None, stacked=False, memory=memory)
        seen = self._outputs(itertools.islice(batches, steps))
        for outputs, targets in itertools.islice(itertools.cycle(seen), steps):
            loss = functional.cross_entropy(self.mixed(outputs), targets)
            optimizer.step(torch.autograd.grad(loss, tensors, allow_unused=True))
        return Calibration(*(own.requires_grad_(False).cpu() for own in tensors)), optimizer.memory()

    def accuracy(self, rows: ServerRows) -> float:
        seen = self._outputs(rows.one_pass(_SCORING_ROWS, "none"))
        return sum(int((self.mixed(outputs).argmax(1) == targets).sum()) for outputs, targets in seen) / len(rows)

    def _outputs(self, batches: Iterable[Batch]) -> Iterator[tuple[list[Tensor], Tensor]]:
        return ((outputs, batch.targets) for batch, outputs in opinions(self._server, self.models, batches))


class FedIcState(TunedState):
    calibration: Calibration | None = None
    calibrating: Memory = Memory()
    distilling: Memory = Memory()
    # The last round's, so that its teacher can be scored:
    models: tuple[Weights, ...] = ()
    tuned: Weights | None = None


class FedIC(FineTuned):
    fine_tuning: bool = True
    adjustment: bool = True
    distillation: bool = True
    calibration_lr: Positive = 1e-3
    distillation_weight: Annotated[float, Field(ge=0, le=1)] = 0.5  # the paper's lambda
    temperature: Positive = 2.0

    gathers = True
    needs_classes = True

    @property
    def needs_labels(self) -> bool:
        return self.fine_tuning or self.adjustment or (self.distillation and self.distillation_weight < 1)

    @property
    def needs_unlabeled(self) -> bool:
        return self.distillation

    @property
    def needs_last_layer(self) -> bool:
        return True

    def start(self, weights: Weights) -> FedIcState:
        return FedIcState(weights)

    def round(self, state: FedIcState, server: Server) -> FedIcState:
        mean, models = gather_models(server, self.train, state.weights)
        state = state.replace(weights=mean, models=tuple(models))
        if self.fine_tuning:
            tuned = self.fine_tune(mean, state.tuning, server)
            state = state.replace(weights=tuned.weights, tuned=tuned.weights, tuning=tuned.memory)
        if state.calibration is None:
            head: Any = server.learner.network.module.get_submodule(str(server.learner.execution.last_layer))
            state = state.replace(calibration=Calibration.neutral(head.out_features, head.in_features, server.rng))
        teacher = self._teacher(state, server)
        if self.fine_tuning or self.adjustment:
            batches = server.labeled.one_pass(self.batch_size)
            calibration, memory = teacher.calibrate(batches, self.steps, self.calibration_lr, state.calibrating)
            state = state.replace(calibration=calibration, calibrating=memory)
        if self.distillation:
            student = self._distil(mean, teacher, state.distilling, server)
            state = state.replace(weights=student.weights, distilling=student.memory)
        return state

    def score(self, state: FedIcState, server: Server, split: Split) -> Scores:
        """The teacher is scored only on the server's own test rows: its parts must not reach other sites."""
        scores = server.score(state.weights, split)
        if split != "test" or not state.models or (rows := server.held_out(split)) is None:
            return scores
        return scores.replace(
            metrics=scores.metrics | {"teacher_accuracy": self._teacher(state, server).accuracy(rows)}
        )

    def _teacher(self, state: FedIcState, server: Server) -> Teacher:
        assert state.calibration
        return Teacher(server, state.models, state.tuned, state.calibration, self.adjustment)

    def _distil(self, mean: Weights, teacher: Teacher, memory: Memory, server: Server) -> Trained:
        share = self.distillation_weight
        labelled = server.labeled.batches(self.steps, self.batch_size) if share < 1 else None
        imitation = imitating(server, teacher.models, teacher.mixed, self.steps, self.temperature)

        def objective(model: nn.Module, step: int) -> Tensor:
            # Two passes, so that BatchNorm sees each kind of row apart.
            loss = share * imitation(model, step)
            if labelled is None:
                return loss
            inputs, targets = next(labelled)
            return loss + (1 - share) * functional.cross_entropy(server.learner.logits(model, inputs), targets)

        return server.unlabeled.minimise(mean, self.adam, objective, self.steps, memory)
