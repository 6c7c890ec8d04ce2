"""What the methods share that teach the mean model with the clients' single models."""

import contextlib
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedloom.algorithms.base import ClientStep, Server
from fedloom.tasks.examples import Batch
from fedloom.training.lesson import Objective
from fedloom.weights import Weights

Opinions = tuple[Batch, list[Tensor]]  # a batch, and each model's outputs on it

_BATCHES_AHEAD = 3


def gather_models(server: Server, step: ClientStep, start: Weights) -> tuple[Weights, list[Weights]]:
    """The mean model, and each client's."""
    updates = list(server.gather(step, start).values())
    return start.updated(server.combine(updates)), [start.updated(update) for update in updates]


def opinions(server: Server, models: Sequence[nn.Module], batches: Iterable[Batch]) -> Iterator[Opinions]:
    """Frozen models look at the next batches on other threads, while the caller works on this one."""
    autocast = server.learner.autocast

    def look(model: nn.Module, inputs: Tensor) -> Tensor:
        with autocast(), torch.no_grad():
            return model(inputs).float()

    def ready(batch: Batch, outputs: list[Future[Tensor]]) -> Opinions:
        return batch, [own.result() for own in outputs]

    with contextlib.ExitStack() as stack:
        # A model keeps to one thread, since its forward may store things. Asking for torch's thread count applies it.
        lanes = [
            stack.enter_context(ThreadPoolExecutor(1, initializer=torch.get_num_threads)) for _ in range(server.threads)
        ]
        seats = list(zip(models, itertools.cycle(lanes)))
        waiting: deque[tuple[Batch, list[Future[Tensor]]]] = deque()
        for batch in batches:
            waiting.append((batch, [lane.submit(look, model, batch.inputs) for model, lane in seats]))
            if len(waiting) > _BATCHES_AHEAD:
                yield ready(*waiting.popleft())
        yield from itertools.starmap(ready, waiting)


def divergence(teacher: Tensor, student: Tensor, temperature: float = 1.0) -> Tensor:
    """KL(teacher || student) of logits, as a mean over rows."""
    taught, learnt = (functional.log_softmax(own.float() / temperature, 1) for own in (teacher.detach(), student))
    return functional.kl_div(learnt, taught, reduction="batchmean", log_target=True)


def imitating(
    server: Server,
    teachers: Sequence[nn.Module],
    mixed: Callable[[list[Tensor]], Tensor],
    steps: int,
    temperature: float = 1.0,
) -> Objective:
    """For so many steps on the server's unlabelled rows. `mixed` makes logits of the teachers' outputs."""
    seen = opinions(server, teachers, server.unlabeled.batches(steps, server.unlabeled_batch_size))

    def objective(model: nn.Module, step: int) -> Tensor:
        (inputs, _), outputs = next(seen)
        return divergence(mixed(outputs), server.learner.logits(model, inputs), temperature)

    return objective
