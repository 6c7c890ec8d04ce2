"""A simulation under mpiexec. Every rank runs the same command, but only rank 0 reads and writes files."""

import copy
import socket
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from fedloom import codec
from fedloom.allocator import keeping_freed_memory
from fedloom.data.partitions import Population
from fedloom.engine.assembly import Plan, assemble
from fedloom.engine.dataset import Dataset
from fedloom.engine.execute import Finished, predictor_of, simulate
from fedloom.engine.identity import difference, identity
from fedloom.engine.parts import Given, Parts
from fedloom.engine.rounds import Observer
from fedloom.engine.splitting import Division
from fedloom.errors import FedloomError, ReportedElsewhere, missing_extra
from fedloom.job.loading import LoadedJob
from fedloom.job.schema import Clients, Data
from fedloom.job.settings import JobError
from fedloom.messages import Record
from fedloom.runs.folder import RunFolder
from fedloom.runtimes import gpus
from fedloom.runtimes.client_state import StatesElsewhere
from fedloom.runtimes.host import Host
from fedloom.runtimes.mpi_pool import MpiPool
from fedloom.runtimes.pool import Failure, PoolRuntime
from fedloom.tasks.examples import Examples
from fedloom.tasks.learning import restore_task
from fedloom.training.network import Network
from fedloom.weights import Weights

if TYPE_CHECKING:
    from fedloom.transports.over_mpi import Ranks


class RankData(Record):
    """What a rank needs, beside its own copy of the job and the code, to build the same plan as rank 0."""

    data: dict[str, Any]
    clients: dict[str, Any]
    task: dict[str, Any]
    examples: dict[str, Examples]
    population: tuple[Any, Any]
    test_owners: Any
    digests: dict[str, str]
    identity: dict[str, Any]
    device: str


class RankResult(Record):
    weights: Weights
    history: list[dict[str, Any]]
    summary: dict[str, Any]


def run_on_ranks(loaded: LoadedJob, parts: Parts, given: Given, folder: RunFolder, observer: Observer) -> Finished:
    """Returns the same result on every rank."""
    with missing_extra("mpi", "The mpi runtime"):
        from fedloom.transports.over_mpi import Ranks
    with closing(Ranks()) as ranks:
        if ranks.size < 2:
            raise JobError('runtime.name = "mpi" needs a server and a worker. Start it with mpiexec -n 3, or more.')
        return (
            _work(ranks, loaded, parts) if ranks.rank else _lead(MpiPool(ranks), loaded, parts, given, folder, observer)
        )


def _lead(
    pool: MpiPool, loaded: LoadedJob, parts: Parts, given: Given, folder: RunFolder, observer: Observer
) -> Finished:
    @contextmanager
    def opened(plan: Plan) -> Iterator[PoolRuntime]:
        yield PoolRuntime(plan.work, pool)

    def brief(plan: Plan) -> None:
        found = list(pool.map([None] * pool.count))
        devices = gpus.place(plan.job.runtime, [host for host, _ in found], dict(found))
        dataset, division = plan.dataset, plan.dataset.division
        common = (
            division.data.model_dump(),
            division.clients.model_dump(),
            dataset.task.config(),
            dataset.examples,
            (division.population.order, division.population.starts),
            division.test_owners,
            dataset.digests,
            identity(plan),
        )
        list(pool.map([RankData(*common, device) for device in devices]))

    try:
        finished = simulate(loaded, parts, given, folder, observer, open_runtime=opened, on_plan=brief)
    except Exception as error:
        pool.dismiss(Failure.of(error))
        raise
    pool.dismiss(RankResult(Network(finished.model.network).read(), finished.history, finished.summary))
    return finished


def _work(ranks: Ranks, loaded: LoadedJob, parts: Parts) -> Finished:
    with keeping_freed_memory():
        while not isinstance(request := codec.decode(ranks.receive(0)), Failure | RankResult):
            result: Any = None
            try:
                if request is None:
                    result = socket.gethostname(), torch.cuda.device_count()
                elif isinstance(request, RankData):
                    plan = _plan(ranks.rank, loaded, parts, request)
                    host = Host(plan.work.on(request.device), copy.deepcopy(plan.work.module))
                else:
                    result = host.serve(request)
                pieces = codec.encode(result)
            except Exception as error:
                pieces = codec.encode(Failure.of(error))
            ranks.send([0], pieces)
    if isinstance(request, Failure):
        raise ReportedElsewhere(request.message)
    Network(plan.work.module).load(request.weights)
    return Finished(predictor_of(plan), request.history, request.summary)


def _plan(rank: int, loaded: LoadedJob, parts: Parts, sent: RankData) -> Plan:
    data, clients = Data.model_validate(sent.data), Clients.model_validate(sent.clients)
    division = Division(data, clients, None, Population(*sent.population), np.empty(0), None, sent.test_owners, None)
    dataset = Dataset(division, restore_task(sent.task, parts.job.model, data.own_task), sent.examples, sent.digests)
    plan = assemble(loaded, parts, dataset, StatesElsewhere())
    if changed := difference(sent.identity, identity(plan), {}):
        raise FedloomError(f"Rank {rank} has another job or other code than rank 0 ({changed}). Copy the files anew.")
    return plan
