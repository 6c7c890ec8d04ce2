"""Runs `invite`, `serve` and `join` as real processes on loopback, and measures the rounds."""

import json
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

FEDLOOM = [sys.executable, "-m", "fedloom"]
_FEATURES = 1000
# Training costs next to nothing here, so that the figures are those of moving and summing.
_NUDGE = """
import time
import fedloom

class Nudge(fedloom.FedAvg):
    pause: float = 0.0

    def train(self, client, weights):
        time.sleep(self.pause)
        change = weights.parameters.new_full(weights.parameters.shape, 1e-3 * client.rows)
        statistics = fedloom.Weighted(weights.buffers.double(), client.rows)
        return fedloom.Update(fedloom.Weighted(change, client.rows), statistics)
"""


@dataclass(frozen=True)
class Deployed:
    round_seconds: list[float]
    server_megabytes: float

    @property
    def usual(self) -> float:
        """The median, without the first round."""
        return statistics.median(self.round_seconds[1:])


def deploy(
    sites: int,
    parameters: int,
    rounds: int,
    secure: bool = False,
    trains: bool = False,
    signal: int | None = None,
    mqtt: bool = False,
) -> Deployed:
    """With `trains`, each site takes a real step of SGD. With `signal`, a site gets it in round 2."""
    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        folder, names = Path(name), [f"site{number}" for number in range(sites)]
        settings = _job(folder, parameters, trains, pause=1.0 if signal else 0.0)
        settings |= {"rounds": rounds, "privacy.secure_aggregation": str(secure).lower(), "deploy.grace": 120}
        if mqtt:
            settings |= {"runtime.name": "mqtt", "runtime.broker": stack.enter_context(_broker(folder))}
        job = [folder / "job.toml", "--keys", folder / "keys", *(f"--set={k}={v}" for k, v in settings.items())]

        def start(*arguments: object) -> subprocess.Popen:
            log = stack.enter_context((folder / "log").open("a"))
            process = stack.enter_context(subprocess.Popen([*FEDLOOM, *map(str, arguments)], stdout=log, stderr=log))
            stack.callback(process.kill)
            return process

        start("invite", *job, "--host", f"127.0.0.1:{_free_port()}", *names).wait()
        server, metrics, peak = start("serve", *job, "--out", folder / "run"), folder / "run" / "metrics.jsonl", 0.0
        own = ["--data", folder / "rows.npz", "--code", folder / "nudge.py", "--yes"]
        joined = [start("join", folder / "keys" / f"{n}.invite", *own, "--out", folder / n) for n in names]
        while server.poll() is None:
            peak = max(peak, _peak_megabytes(server.pid))
            if signal and metrics.exists() and metrics.stat().st_size:
                time.sleep(0.5)
                joined[0].send_signal(signal)
                signal = None
            time.sleep(0.05)
        if server.returncode:
            raise RuntimeError((folder / "log").read_text())
        return Deployed([json.loads(line)["seconds"] for line in metrics.read_text().splitlines()], peak)


def _job(folder: Path, parameters: int, trains: bool, pause: float) -> dict[str, object]:
    width = min(_FEATURES, parameters)
    x = np.random.default_rng(0).normal(size=(10, width)).astype(np.float32)
    np.savez(folder / "rows.npz", x=x, y=np.arange(10) % 2)
    (folder / "nudge.py").write_text(_NUDGE)
    (folder / "job.toml").write_text("[data]\nclasses = [0, 1]\ntest_fraction = 0.0\n[train]\nlr = 0.001\n")
    model = {"model.name": "mlp", "model.hidden": [max(1, parameters // (width + 3))]}
    return model | ({} if trains else {"algorithm.name": "nudge.py:Nudge", "algorithm.pause": pause})


@contextmanager
def _broker(folder: Path) -> Iterator[str]:
    port = _free_port()
    (config := folder / "broker.conf").write_text(f"listener {port} 127.0.0.1\nallow_anonymous true\n")
    with subprocess.Popen(["mosquitto", "-c", config], stderr=subprocess.DEVNULL) as broker:
        try:
            yield f"127.0.0.1:{port}"
        finally:
            broker.terminate()


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def _peak_megabytes(pid: int) -> float:
    with suppress(OSError, IndexError):
        return int(re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) * 1024 / 1e6
    return 0.0
