"""A pool of Ray actors. The workload is placed once on each node, and each node sums before it sends."""

import logging
import os
import secrets
import socket
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

from fedloom import codec
from fedloom.allocator import keeping_freed_memory
from fedloom.errors import FedloomError
from fedloom.job.schema import Runtime
from fedloom.runtimes import gpus
from fedloom.runtimes.calls import Answer
from fedloom.runtimes.host import Host, Scoring, Steps, Workload
from fedloom.runtimes.pool import Failure, PoolRuntime, fold_answers, fold_subtotals, unless_failed
from fedloom.runtimes.process import repeatable
from fedloom.runtimes.spawning import pack_code, unpack_code

os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")  # read when ray loads

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

_START_SECONDS = 300
_ACTOR_VARIABLES = {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}  # so that GPUs keep the host's numbers


class _Actor:
    def start(self, packed: tuple[bytes, list[Any]], device: str) -> None:
        self._settings = ExitStack()
        self._settings.enter_context(repeatable())
        self._settings.enter_context(keeping_freed_memory())
        work: Workload = unpack_code(*packed)
        self._host = Host(work.on(device), work.module)

    def serve(self, shared: Any, own: Any) -> Any:
        try:
            request, message = _unpacked(own), _unpacked(shared)
            return _packed(self._host.serve(_with_shared(request, message)))
        except Exception as error:
            return _packed(Failure.of(error))

    def fold(self, *packed: Any) -> Any:
        results = [_unpacked(own) for own in packed]
        if failure := next((result for result in results if isinstance(result, Failure)), None):
            return _packed(failure)
        return _packed(fold_answers(results) if isinstance(results[0], Answer) else fold_subtotals(results))


class RayPool:
    shares_disk = False

    def __init__(self, actors: list[Any], nodes: list[str]) -> None:
        self._actors, self._nodes, self.count = actors, nodes, len(actors)

    def map(self, requests: Sequence[Steps | Scoring]) -> Iterator[Any]:
        if not requests:
            return
        first = requests[0]
        shared = ray.put(_packed(first.call.message if isinstance(first, Steps) else first.weights))
        by_node: dict[str, list[Any]] = {}
        for actor, node, request in zip(self._actors, self._nodes, requests, strict=False):
            by_node.setdefault(node, []).append(actor.serve.remote(shared, _packed(_with_shared(request, None))))
        results = [
            self._actors[self._nodes.index(node)].fold.remote(*own) if len(own) > 1 else own[0]
            for node, own in by_node.items()
        ]
        while results:
            with _explaining():
                packed = ray.get(results.pop(0))
            yield unless_failed(_unpacked(packed))


@contextmanager
def ray_runtime(work: Workload, runtime: Runtime, most: int) -> Iterator[PoolRuntime]:
    """`most` workers can be kept busy. A Ray that the caller has started is used, and left running."""
    with ExitStack() as stack:
        if not ray.is_initialized():
            _connect(runtime, stack)
            stack.callback(ray.shutdown)
        nodes = {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}
        chosen, devices = _places(runtime, nodes, most)
        actors: list[Any] = []
        for node, device in zip(chosen, devices, strict=True):
            sharing = sum(pair == (node, device) for pair in zip(chosen, devices, strict=True))
            actor = ray.remote(_Actor).options(
                num_cpus=1 if device == "cpu" else 0,
                num_gpus=0 if device == "cpu" else (10_000 // sharing) / 10_000,
                scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False),
                runtime_env={"env_vars": _ACTOR_VARIABLES} if device != "cpu" else None,
            )
            actors.append(actor.remote())
            stack.callback(ray.kill, actors[-1])
        code, buffers = pack_code(work)
        packed = ray.put((code, [np.frombuffer(buffer, np.uint8) for buffer in buffers]))
        with _explaining():
            ray.get([a.start.remote(packed, d) for a, d in zip(actors, devices, strict=True)], timeout=_START_SECONDS)
        yield PoolRuntime(work, RayPool(actors, chosen))


def _connect(runtime: Runtime, stack: ExitStack) -> None:
    quiet: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
    if runtime.address is None:
        from loky import cpu_count

        # Whoever reaches Ray's ports can run code, so ours are on loopback and need a token.
        if "RAY_AUTH_MODE" not in os.environ:
            for name, value in {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}.items():
                os.environ[name] = value
                stack.callback(os.environ.pop, name)
        cores = runtime.workers or cpu_count()
        ray.init("local", num_cpus=cores, include_dashboard=False, _node_ip_address="127.0.0.1", **quiet)
        return
    try:
        host, _, port = runtime.address.removeprefix("ray://").rpartition(":")
        if host:  # Ray itself would try for many minutes
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        ray.init(runtime.address, **quiet)
    except (OSError, ValueError) as error:
        raise FedloomError(f"No Ray cluster answers at runtime.address = {runtime.address!r}: {error}") from None


def _places(runtime: Runtime, nodes: dict[str, Any], most: int) -> tuple[list[str], list[str]]:
    """Each worker's node and device. Nodes take turns, so that a small cohort is spread over them."""
    hosts = {key: node["NodeManagerHostname"] for key, node in nodes.items()}
    found = {hosts[key]: int(node["Resources"].get("GPU", 0)) for key, node in nodes.items()}
    room = {key: len(gpus.slots(runtime, host, found[host])) for key, host in hosts.items()}
    on_gpus = any(room.values())
    room = room if on_gpus else {key: int(node["Resources"].get("CPU", 0)) for key, node in nodes.items()}
    turns = sorted((turn, hosts[key], key) for key, count in room.items() for turn in range(count))
    chosen = [key for _, _, key in (turns if runtime.gpus else turns[: min(most, runtime.workers or most)])]
    if not chosen:
        raise FedloomError("The Ray cluster has no CPU or GPU to work with.")
    return chosen, gpus.place(runtime, [hosts[key] for key in chosen], found)


@contextmanager
def _explaining() -> Iterator[None]:
    try:
        yield
    except ray.exceptions.GetTimeoutError:
        raise FedloomError(f"Ray found no room for the workers in {_START_SECONDS} s. Lower runtime.workers.") from None
    except ray.exceptions.RayError as error:
        raise FedloomError(
            f"A Ray worker failed: {str(error).strip().splitlines()[-1]} Every node needs this version of fedloom. "
            "Run the same command to resume."
        ) from error


def _with_shared(request: Steps | Scoring, shared: Any) -> Steps | Scoring:
    if isinstance(request, Steps):
        return request.replace(call=request.call.replace(message=shared))
    return request.replace(weights=shared)


def _packed(message: Any) -> Any:
    return np.concatenate([np.frombuffer(piece, np.uint8) for piece in codec.encode(message)])


def _unpacked(packed: Any) -> Any:
    return codec.decode(torch.tensor(packed).numpy().data)  # a copy: Ray's store is read-only, and not aligned
