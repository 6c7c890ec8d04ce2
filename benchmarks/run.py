"""Measures the figures in docs/performance.md and prints them as tables. Run it on an idle machine."""

import argparse
import itertools
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import inputs
import pandas as pd
from long_tails import fedic_speed
from measure import Measurement, print_table, run_job
from sites import Deployed, deploy
from sklearn.compose import TransformedTargetRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from text import text_defaults, text_jobs, text_speed
from trust import compression, defences, personal, privacy, stage_speed
from vertical import vertical_jobs, vertical_size, vertical_speed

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


def loading(options: argparse.Namespace) -> None:
    rows = []
    for name, count in itertools.product(("rows.csv", "rows.parquet"), (100_000, 1_000_000)):
        with tempfile.TemporaryDirectory() as folder:
            inputs.write_wide_table(path := Path(folder, name), count)
            output = subprocess.check_output([sys.executable, Path(__file__).with_name("load.py"), path], text=True)
        seconds, megabytes = map(float, output.split())
        rows.append([path.suffix, f"{count:,}", seconds, round(megabytes), megabytes / (count * 50 * 4 / 1e6)])
    print_table(["Loading 50 columns", "Rows", "Seconds", "Memory, MB", "Times float32"], rows)


def tables(options: argparse.Namespace) -> None:
    rows = []
    for name, frame, has_classes in inputs.tables(options.shared):
        ours, peers, seconds = [], [], []
        for seed in range(3):
            train, test = train_test_split(
                frame, test_size=0.25, random_state=seed, stratify=frame["y"] if has_classes else None
            )
            run = _run_on_defaults({"train": train, "test": test})
            ours.append(run.summary["test"]["accuracy" if has_classes else "r2"])
            seconds.append(run.total_seconds)
            peers.append(_scikit_learn_scores(train, test, has_classes))
        linear, mlp = map(statistics.mean, zip(*peers, strict=True))
        rows.append(
            [
                name,
                f"{len(frame):,}",
                "accuracy" if has_classes else "r2",
                statistics.mean(ours),
                linear,
                mlp,
                max(seconds),
            ]
        )
    print_table(["Table", "Rows", "Score", "fedloom", "Linear, pooled", "MLP, pooled", "Seconds"], rows)


def images(options: argparse.Namespace) -> None:
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        (job := Path(folder, "job.toml")).touch()
        for name, data in inputs.image_jobs(options.shared, Path(folder)):
            runs = [run_job(job, data | extra) for extra in ({}, {"algorithm": "centralized"})]
            rows.append(
                [name, *(run.summary["test"]["accuracy"] for run in runs), *(run.total_seconds for run in runs)]
            )
    print_table(["Images", "Federated", "Centralized", "Federated, s", "Centralized, s"], rows)


def deployment(options: argparse.Namespace) -> None:
    def flower(sites: int, parameters: int, rounds: int, *flags: str) -> Deployed:
        arguments = [f"--sites={sites}", f"--parameters={parameters}", f"--rounds={rounds}", *flags]
        script = [options.flower_python, Path(__file__).parent / "flower" / "deployed.py", *arguments]
        output = subprocess.check_output([options.shared / "tools" / "loopback-only", *script], text=True)
        return Deployed(**json.loads(output.splitlines()[-1]))

    def delay(run: Deployed) -> float:
        return max(0.0, run.round_seconds[1] - run.round_seconds[2])

    large, million = 62_500_000, 1_000_000
    ours, theirs = deploy(2, large, 6, trains=True), flower(2, large, 3)
    masking = deploy(10, million, 30, secure=True).usual - deploy(10, million, 30).usual
    rows = [
        ["An empty model, 2 sites: seconds a round", deploy(2, 1, 30).usual, flower(2, 1, 4).usual],
        ["250 MB, 2 sites: seconds a round", ours.usual, theirs.usual],
        ["250 MB, 2 sites: the server's MB", round(ours.server_megabytes), round(theirs.server_megabytes)],
        ["250 MB, 6 sites: the server's MB", round(deploy(6, large, 3).server_megabytes), ""],
        [
            "Secure aggregation, 10 sites of 1M parameters: seconds added",
            masking,
            flower(10, million, 2, "--secure").usual - flower(10, million, 2, "--legacy").usual,
        ],
        [
            "A killed site: seconds of delay",
            delay(deploy(4, 1, 3, signal=signal.SIGKILL)),
            delay(flower(4, 1, 3, "--kill")),
        ],
    ]
    print_table(["Over gRPC", "fedloom", "Flower"], rows)
    secure = deploy(3, large, 4, secure=True)
    rows = [
        ["gRPC, 250 MB, 3 sites, secure aggregation", secure.usual, round(secure.server_megabytes)],
        *(
            [f"MQTT, {name}, 2 sites", (run := deploy(2, size, 4, mqtt=True)).usual, round(run.server_megabytes)]
            for name, size in (("an empty model", 1), ("250 MB", large))
        ),
    ]
    print_table(["Other cases", "Seconds a round", "The server's MB"], rows)


def runtimes(options: argparse.Namespace) -> None:
    cores, rows = len(os.sched_getaffinity(0)), []
    launchers = {
        "local": [],
        "mpi": [Path(sys.executable).with_name("mpiexec"), "-n", str(cores + 1)],
        "ray": [options.shared / "tools" / "loopback-only"],
    }
    for name in ("mlp", "cnn"):
        job, settings = options.shared / "jobs" / f"speed-{name}.toml", {"rounds": ROUNDS[name]}
        runs = [run_job(job, settings | {"runtime.name": own}, launcher=launchers[own]) for own in launchers]
        rows.append([name, *(run.round_seconds for run in runs)])
    print_table(["Seconds a round", *launchers], rows)


def _run_on_defaults(frames: dict[str, pd.DataFrame]) -> Measurement:
    with tempfile.TemporaryDirectory() as folder:
        for split, frame in frames.items():
            frame.to_csv(Path(folder, f"{split}.csv"), index=False)
        (job := Path(folder, "job.toml")).write_text('[data]\ntrain = "train.csv"\ntest = "test.csv"\n')
        return run_job(job, {})


def _scikit_learn_scores(train: pd.DataFrame, test: pd.DataFrame, has_classes: bool) -> list[float]:
    if has_classes:
        models = [LogisticRegression(max_iter=1000), MLPClassifier(max_iter=300, random_state=0)]
    else:
        mlp = TransformedTargetRegressor(MLPRegressor(max_iter=300, random_state=0), transformer=StandardScaler())
        models = [LinearRegression(), mlp]
    with warnings.catch_warnings(action="ignore"):
        fitted = [make_pipeline(StandardScaler(), model).fit(train.drop(columns="y"), train["y"]) for model in models]
    return [model.score(test.drop(columns="y"), test["y"]) for model in fitted]


SUITES = {
    suite.__name__: suite
    for suites in (
        (speed, footprint, accuracy, loading, tables, images, deployment, runtimes),
        (text_speed, text_jobs, text_defaults, fedic_speed),
        (vertical_jobs, vertical_speed, vertical_size),
        (privacy, defences, compression, personal, stage_speed),
    )
    for suite in suites
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; all by default")
    parser.add_argument("--shared", type=lambda text: Path(text).resolve(), default=ROOT.resolve().parent / "shared")
    parser.add_argument("--peer-python", default=ROOT.resolve() / ".venv-peers" / "bin" / "python")
    parser.add_argument("--flower-python", default=ROOT.resolve() / ".venv-peers" / "flower" / "bin" / "python")
    parser.add_argument("--peer-data", type=Path, default=ROOT.resolve() / ".venv-peers" / "data")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"no suite named {unknown.pop()}")
    for suite in arguments.suites or SUITES:
        SUITES[suite](arguments)
