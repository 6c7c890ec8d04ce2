"""Chooses the device, the precision and the number of processes."""

import socket

import torch

from fedloom.job.schema import Runtime
from fedloom.runtimes import gpus

_BF16_PRODUCTS = 10_000_000  # multiply-adds in a step; below this the casts cost more than they save
_THREAD_PRODUCTS = 30_000_000  # the least work in a step for each thread
_WORKERS_BYTES, _CORE_BYTES = 4 << 30, 1 << 28  # for all workers together, or for each core if that is more


def choose_device(runtime: Runtime) -> torch.device:
    """This process's own. In a cluster, the GPUs may all be elsewhere."""
    if runtime.name in ("mpi", "ray") and not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device((_slots(runtime) or ["cpu"])[0])


def local_devices(runtime: Runtime, processes: int) -> list[str]:
    host = socket.gethostname()
    workers = [host] * (len(_slots(runtime)) if runtime.gpus and runtime.device != "cpu" else processes)
    return gpus.place(runtime, workers, {host: torch.cuda.device_count()})


def _slots(runtime: Runtime) -> list[str]:
    return gpus.slots(runtime, socket.gethostname(), torch.cuda.device_count())


def has_fast_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()


def bf16_pays(step_products: int) -> bool:
    return step_products >= _BF16_PRODUCTS


def processes_and_threads(
    runtime: Runtime, device: torch.device, per_round: int, step_products: int, worker_bytes: int
) -> tuple[int, int]:
    """One thread for each worker is quickest. Only cores that would otherwise idle become extra threads.

    But a large model keeps several threads busy, and each worker would hold it several times over.
    """
    if device.type == "cuda":
        return min(runtime.workers or len(_slots(runtime)), per_round), 1
    from loky import cpu_count  # it knows of affinity masks and container quotas

    cores = runtime.workers or cpu_count()
    room = max(_WORKERS_BYTES, cores * _CORE_BYTES) // max(1, worker_bytes)
    processes = min(cores, per_round, runtime.workers or max(1, room))
    return processes, max(1, min(cores // processes, step_products // _THREAD_PRODUCTS))
