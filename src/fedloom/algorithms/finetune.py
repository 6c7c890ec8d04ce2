"""The control for methods that use server labels: FedAvg, and after each mean some steps of Adam on those labels."""

from typing import Any, Self

from fedloom.algorithms.base import Server, Situation, State
from fedloom.algorithms.fedavg import FedAvg
from fedloom.job.schema import Count, NonNegative, Positive
from fedloom.training.lesson import Trained
from fedloom.training.optimizer import Memory, StepRule
from fedloom.weights import Weights


class ServerSteps(FedAvg):
    """Base of the methods whose server goes on training from the mean."""

    steps: Count = 100
    lr: Positive | None = None

    def suited(self, situation: Situation) -> Self:
        return self.filled(lr=situation.adam_rate)

    def train_defaults(self, situation: Situation) -> dict[str, Any]:
        """The server's steps are costly, so the clients do more between them."""
        if not situation.from_scratch:
            return {}
        if situation.task.name != "image-classification":
            return {"epochs": 2}
        return {"epochs": 2, "batch_size": 64, "lr": 0.1, "clip_gradient": 5.0, "augment": situation.weak_views}


class TunedState(State):
    tuning: Memory = Memory()


class FineTuned(ServerSteps):
    batch_size: Count = 20
    weight_decay: NonNegative | None = None

    @property
    def needs_labels(self) -> bool:
        return True

    def suited(self, situation: Situation) -> Self:
        # Under Adam, decay would erase the words that the server's few texts lack.
        return super().suited(situation).filled(weight_decay=2e-4 if situation.from_scratch else 0.0)

    @property
    def adam(self) -> StepRule:
        assert self.lr and self.weight_decay is not None
        return StepRule("adam", self.lr, weight_decay=self.weight_decay)

    def start(self, weights: Weights) -> TunedState:
        return TunedState(weights)

    def round(self, state: Any, server: Server) -> State:
        tuned = self.fine_tune(state.weights.updated(server.sum(self.train, state.weights)), state.tuning, server)
        return state.replace(weights=tuned.weights, tuning=tuned.memory)

    def fine_tune(self, weights: Weights, memory: Memory, server: Server) -> Trained:
        return server.labeled.take_steps(weights, self.adam, self.steps, self.batch_size, memory)
