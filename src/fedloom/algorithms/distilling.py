"""What the methods share that teach the mean model with the clients' single models."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedloom.algorithms.base import ClientStep, Server
from fedloom.training.lesson import Step
from fedloom.weights import Weights


def gather_models(server: Server, step: ClientStep, start: Weights) -> tuple[Weights, list[Weights]]:
    """The mean model, and each client's."""
    updates = list(server.gather(step, start).values())
    return start.updated(server.combine(updates)), [start.updated(update) for update in updates]


def stacked_outputs(models: Sequence[nn.Module], inputs: Tensor) -> Tensor:
    """Models x rows x outputs."""
    with torch.no_grad():
        return torch.stack([model(inputs).float() for model in models])


def divergence(teacher: Tensor, student: Tensor, temperature: float = 1.0) -> Tensor:
    """KL(teacher || student) of logits, as a mean over rows."""
    taught, learnt = (functional.log_softmax(own.float() / temperature, 1) for own in (teacher.detach(), student))
    return functional.kl_div(learnt, taught, reduction="batchmean", log_target=True)


def imitating(teacher: Callable[[Tensor], Tensor]) -> Step:
    """`teacher` gives logits for inputs."""
    return lambda model, inputs, _: divergence(teacher(inputs), model(inputs))
