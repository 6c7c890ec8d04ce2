"""FedDF (Lin et al. 2020): on unlabelled rows, the mean model learns the mean of the clients' logits."""

import torch

from fedloom.algorithms.base import Server, State
from fedloom.algorithms.distilling import gather_models, imitating
from fedloom.algorithms.finetune import ServerSteps
from fedloom.training.optimizer import StepRule


class FedDF(ServerSteps):
    gathers = True
    needs_classes = True

    @property
    def needs_unlabeled(self) -> bool:
        return True

    def round(self, state: State, server: Server) -> State:
        assert self.lr
        mean, models = gather_models(server, self.train, state.weights)
        teachers = [server.learner.frozen(model) for model in models]
        objective = imitating(server, teachers, lambda outputs: torch.stack(outputs).mean(0), self.steps)
        return State(
            server.unlabeled.minimise(mean, StepRule("adam", self.lr), objective, self.steps, cosine=True).weights
        )
