"""Measures the figures in docs/performance.md and prints them as tables. Run it on an idle machine."""

import argparse
import os
import statistics
import subprocess
from pathlib import Path

from measure import print_table, run_job

ROOT = Path(__file__).parent.parent
ROUNDS = {"mlp": 100, "cnn": 10, "resnet": 6}


def pfl_round_seconds(options: argparse.Namespace, name: str, tuned: bool) -> float:
    cores = str(len(os.sched_getaffinity(0)))
    launch = [options.peer_python, "-m", "torch.distributed.run", "--nproc-per-node", cores]
    launch += ["--master-addr", "127.0.0.1", "run_pfl.py", name, str(ROUNDS[name]), *(["bf16"] if tuned else [])]
    done = subprocess.run(
        [options.shared / "tools" / "loopback-only", *launch],
        cwd=options.shared / "peers",
        env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1", "CHANNELS_LAST": "1" if tuned else ""},
        capture_output=True,
        text=True,
        check=True,
    )
    return float(done.stdout.split()[-1])


def speed(options: argparse.Namespace) -> None:
    rows = []
    for name, rounds in ROUNDS.items():
        job = options.shared / "jobs" / f"speed-{name}.toml"
        ours = run_job(job, {"rounds": rounds}).round_seconds
        peer = pfl_round_seconds(options, name, tuned=False)
        plain = run_job(job, {"rounds": rounds, "runtime.precision": "fp32"}).round_seconds
        tuned = "" if name == "mlp" else pfl_round_seconds(options, name, tuned=True)
        rows.append([name, ours, peer, peer / ours, plain, tuned])
    print_table(["Seconds a round", "fedloom", "pfl", "Ratio", "fedloom in fp32", "pfl, channels-last and bf16"], rows)


def accuracy(options: argparse.Namespace) -> None:
    rows = []
    for name in ROUNDS:
        job, row = options.shared / "jobs" / f"speed-{name}.toml", [name]
        for precision in ("auto", "fp32"):
            runs = [run_job(job, {"seed": seed, "runtime.precision": precision}) for seed in range(3)]
            scores = [run.summary["test"]["accuracy"] for run in runs]
            row.append(f"{statistics.mean(scores):.4f} ± {statistics.stdev(scores):.4f}")
        rows.append(row)
    print_table(["Test accuracy, three seeds", "auto", "fp32"], rows)


def footprint(options: argparse.Namespace) -> None:
    job, rows = options.shared / "jobs" / "speed-mlp.toml", []
    for clients, rounds in ((1000, 100), (60_000, 100), (1000, 1000)):
        settings = {"clients.count": clients, "rounds": rounds}
        timed, watched = run_job(job, settings), run_job(job, settings, watch_memory=True)
        rows.append(
            [
                f"{clients:,}",
                f"{rounds:,}",
                timed.first_round_seconds,
                timed.total_seconds,
                round(watched.peak_megabytes),
            ]
        )
    print_table(["Clients", "Rounds", "To the first round, s", "Whole command, s", "Peak memory, MB"], rows)


SUITES = {"speed": speed, "footprint": footprint, "accuracy": accuracy}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; all by default")
    parser.add_argument("--shared", type=lambda text: Path(text).resolve(), default=ROOT.resolve().parent / "shared")
    parser.add_argument("--peer-python", default=ROOT.resolve() / ".venv-peers" / "bin" / "python")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"no suite named {unknown.pop()}")
    for suite in arguments.suites or SUITES:
        SUITES[suite](arguments)
