"""FedDF (Lin et al. 2020): on unlabelled rows, the mean model learns the mean of the clients' logits."""

from fedloom.algorithms.base import Server, State
from fedloom.algorithms.distilling import gather_models, imitating, stacked_outputs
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
        step = imitating(lambda inputs: stacked_outputs(teachers, inputs).mean(0))
        rule, size = StepRule("adam", self.lr), server.unlabeled_batch_size
        return State(server.unlabeled.take_steps(mean, rule, self.steps, size, step=step, cosine=True).weights)
