"""The suites for differential privacy, defences, compression and personal models."""

import argparse
import tempfile
from pathlib import Path

import inputs
from measure import print_table, run_job

_DP = {"privacy.dp.epsilon": 8, "privacy.dp.delta": 1e-5}
_RULES = ("mean", "median", "trimmed-mean", "multi-krum", "norm-bound")


def privacy(options: argparse.Namespace) -> None:
    job, rows = options.shared / "jobs" / "speed-mlp.toml", []
    for name, settings in (("none", {}), ("client", _DP), ("client", _DP)):
        rows.append(["speed-mlp", name, *_spent(run_job(job, settings).summary)])
    with tempfile.TemporaryDirectory() as folder:
        (job := Path(folder, "job.toml")).write_text('[data]\ntrain = "train.csv"\ntest = "test.csv"\n')
        for name, frame, _ in (
            own for own in inputs.tables(options.shared) if own[0] in ("breast_cancer", "default_credit")
        ):
            test = frame.sample(frac=0.25, random_state=0)
            test.to_csv(Path(folder, "test.csv"), index=False)
            frame.drop(test.index).to_csv(Path(folder, "train.csv"), index=False)
            for level, settings in (
                ("none", {}),
                ("record", _DP | {"privacy.dp.level": "record", "privacy.dp.epsilon": 3}),
            ):
                rows.append(
                    [f"{name}, 3 clients", level, *_spent(run_job(job, settings | {"clients.count": 3}).summary)]
                )
    print_table(["Job", "Level", "Epsilon", "Accuracy"], rows)


def defences(options: argparse.Namespace) -> None:
    job, short = options.shared / "jobs" / "speed-mlp.toml", {"rounds": 60, "clients.per_round": 30}
    rows = [["mean, no attack", run_job(job, short).summary["test"]["accuracy"], "", ""]]
    for rule in _RULES:
        settings = short | {"aggregation.rule": rule}
        try:
            reversed_ = run_job(job, settings | {"clients.faulty": "reversed"}).summary["test"]["accuracy"]
        except RuntimeError as error:
            if "diverged" not in str(error):
                raise
            reversed_ = "diverges"
        backdoor = run_job(job, settings | {"clients.faulty": "backdoor", "clients.faulty.factor": 3}).summary["test"]
        rows.append([rule, reversed_, backdoor["accuracy"], backdoor["backdoor"]])
    print_table(["Rule", "Accuracy, reversed", "Accuracy, backdoor", "The backdoor's success"], rows)


def compression(options: argparse.Namespace) -> None:
    rows, small = [], {"aggregation.compress.top": 0.2, "aggregation.compress.bits": 4}
    for name in ("speed-mlp", "text-classification"):
        plain, packed = (
            run_job(options.shared / "jobs" / f"{name}.toml", own | {"eval_every": 0}).summary for own in ({}, small)
        )
        rows.append(
            [name, plain["test"]["accuracy"], packed["test"]["accuracy"], plain["bytes_up"] / packed["bytes_up"]]
        )
    print_table(["Job", "Accuracy", "Compressed", "Times fewer bytes up"], rows)


def personal(options: argparse.Namespace) -> None:
    job, rows = options.shared / "jobs" / "speed-mlp.toml", []
    skew = {"clients.partition": "dirichlet", "clients.partition.alpha": 0.1, "clients.own_test_rows": "true"}
    skew |= {"clients.per_round": 50, "clients.count": 500}
    entries = {name: {"algorithm": name} for name in ("fedavg", "local")}
    for name, settings in (entries | {name: {"personal": name} for name in ("fine-tune", "ditto", "fedper")}).items():
        own = run_job(job, skew | settings).summary["own_rows"]
        rows.append([name, own["mean"], own["worst_tenth"]])
    print_table(["Accuracy on own rows", "Mean", "Worst tenth"], rows)


def stage_speed(options: argparse.Namespace) -> None:
    job, alone = options.shared / "jobs" / "speed-cnn.toml", {"rounds": 7, "runtime.batch_clients": "false"}
    stages = {
        "none": {},
        "client-level DP": _DP | {"privacy.dp.rounds": 30},
        "aggregation.clip": {"aggregation.clip": 0.1},
        "norm-bound": {"aggregation.rule": "norm-bound"},
        "8 bits": {"aggregation.compress.bits": 8},
        "4 bits": {"aggregation.compress.bits": 4},
    }
    seconds = {name: run_job(job, alone | settings).round_seconds for name, settings in stages.items()}
    print_table(
        ["Stage", "Seconds a round", "Added"], [[k, v, f"{v / seconds['none'] - 1:.0%}"] for k, v in seconds.items()]
    )


def _spent(summary: dict) -> list[object]:
    return [summary.get("epsilon", ""), summary["test"]["accuracy"]]
