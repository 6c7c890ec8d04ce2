"""Runs a command and watches it from outside: time to the first round, and the memory of all its processes."""

import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
import time
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil


@dataclass(frozen=True)
class Measurement:
    round_seconds: float  # the median
    first_round_seconds: float  # from the command to the end of round 1
    total_seconds: float
    peak_megabytes: float
    summary: dict
    history: list[dict]
    job: dict  # with every default


def run_job(
    job: Path, settings: dict[str, object], watch_memory: bool = False, launcher: Sequence[object] = ()
) -> Measurement:
    """Watching memory takes up to a twentieth of a core."""
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder)
        metrics = out / "metrics.jsonl"
        overrides = [f"--set={key}={value}" for key, value in settings.items()]
        began, first, peak = time.perf_counter(), None, 0
        process = psutil.Popen(
            [*launcher, sys.executable, "-m", "fedloom", "run", job, "--out", out, *overrides],
            stdout=subprocess.DEVNULL,
            stderr=(log := tempfile.TemporaryFile()),  # noqa: SIM115
        )
        while process.poll() is None:
            if first is None and metrics.exists() and metrics.stat().st_size:
                first = time.perf_counter() - began
            looked = time.perf_counter()
            if watch_memory:
                peak = max(peak, _shared_out_memory(process))
            time.sleep(max(0.02, 20 * (time.perf_counter() - looked)))  # a look at a large process is slow
        total = time.perf_counter() - began
        with log:
            log.seek(0)
            if process.returncode:
                raise RuntimeError(log.read().decode())
        history = [json.loads(line) for line in metrics.read_text().splitlines()]
        summary = json.loads((out / "summary.json").read_text())
        seconds = statistics.median([line["seconds"] for line in history] or [0])
        filled = tomllib.loads((out / "job.toml").read_text())
        return Measurement(seconds, first or total, total, peak / 1e6, summary, history, filled)


def _shared_out_memory(process: psutil.Process) -> int:
    """PSS: a page that several processes share counts once in all."""
    total = 0
    with contextlib.suppress(psutil.Error):
        for member in (process, *process.children(recursive=True)):
            total += member.memory_full_info().pss
    return total


def print_table(header: list[str], rows: list[list[object]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in row) + " |")
    print(flush=True)
