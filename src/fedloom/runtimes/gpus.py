"""Which device each worker gets."""

from collections import Counter
from collections.abc import Mapping, Sequence

from fedloom.job.schema import Runtime
from fedloom.job.settings import JobError


def slots(runtime: Runtime, host: str, gpus: int) -> list[str]:
    """A device for each worker that the job's table puts on this host, or else one for each GPU. Empty for the CPU."""
    if runtime.gpus is not None and runtime.device != "cpu":
        counts = {_short(name): counts for name, counts in runtime.gpus.items()}.get(_short(host), [])
        indices = [index for index, count in enumerate(counts) for _ in range(count)]
        key = "runtime.gpus"
    elif runtime.device in ("auto", "cpu"):
        return [f"cuda:{index}" for index in range(gpus * (runtime.device == "auto"))]
    else:
        indices = [int(runtime.device[5:])] if ":" in runtime.device else list(range(max(1, gpus)))
        key = f"runtime.device = {runtime.device!r}"
    if indices and indices[-1] >= gpus:
        raise JobError(f'{key} needs GPU {indices[-1]} of {host}, but torch sees {gpus} GPUs. Use "auto" or "cpu".')
    return [f"cuda:{index}" for index in indices]


def place(runtime: Runtime, workers: Sequence[str], gpus: Mapping[str, int]) -> list[str]:
    """`workers` has each worker's host, and `gpus` the number that each host has. Workers take GPUs in turn."""
    own = {host: slots(runtime, host, count) for host, count in gpus.items()}
    present, seen = Counter(workers), Counter[str]()
    if runtime.gpus is not None and runtime.device != "cpu":
        for name in {_short(name) for name in runtime.gpus} - set(map(_short, gpus)):
            raise JobError(f"runtime.gpus names {name!r}, but the hosts are: {', '.join(sorted(gpus))}.")
        for host in (host for host in gpus if present[host] != len(own[host])):
            raise JobError(f"runtime.gpus has {len(own[host])} workers on {host}, but {present[host]} run there.")
    devices = []
    for host in workers:
        devices.append(own[host][seen[host] % len(own[host])] if own[host] else "cpu")
        seen[host] += 1
    return devices


def _short(host: str) -> str:
    return host.partition(".")[0].lower()
