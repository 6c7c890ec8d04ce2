"""The runtime for one machine: a single-threaded worker for each core or GPU slot, or this process alone."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch

from fedloom.allocator import keeping_freed_memory
from fedloom.runtimes.host import Host, Workload
from fedloom.runtimes.pool import PoolRuntime
from fedloom.runtimes.workers import Workers


@contextmanager
def local_runtime(work: Workload, devices: Sequence[str], threads: int, scratch: Path) -> Iterator[PoolRuntime]:
    """One worker for each of `devices`."""
    with ExitStack() as stack:
        stack.enter_context(keeping_freed_memory())
        if len(devices) > 1:
            workers = Workers(partial(_start_host, work, devices), len(devices), threads, scratch)
            yield PoolRuntime(work, stack.enter_context(closing(workers)))
        else:
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(threads)
            yield PoolRuntime(work.on(devices[0]), None)


def _start_host(work: Workload, devices: Sequence[str], index: int) -> Callable[[Any], Any]:
    return Host(work.on(devices[index]), work.module).serve
