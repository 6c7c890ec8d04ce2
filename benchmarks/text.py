"""The suites for text."""

import argparse
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import inputs
import pandas as pd
from measure import print_table, run_job

DISTILBERT = "distilbert/distilbert-base-uncased"
JOBS = ("text-classification", "tagging", "question-answering", "seq2seq", "next-word")
_CLIENTS, _ROWS, _BATCH = 2, 112, 16  # a client is as large as one of FedNLP's on 20 Newsgroups


def text_speed(options: argparse.Namespace) -> None:
    folder = options.shared / "data" / "text_classification"
    sets = {
        "AG News, at most 128 tokens": (pd.read_csv(folder / "ag_news_7600.csv.gz", names=["label", "_", "text"]), 128),
        "20 Newsgroups, at most 256": (pd.read_json(folder / "20news_train.jsonl.gz", lines=True), 256),
    }
    rows = []
    for name, (frame, length) in sets.items():
        with tempfile.TemporaryDirectory() as scratch:
            frame[["text", "label"]].sample(_CLIENTS * _ROWS, random_state=0).to_csv(f"{scratch}/rows.csv", index=False)
            (job := Path(scratch, "job.toml")).write_text('[data]\ntrain = "rows.csv"\ntest_fraction = 0.0\n')
            settings = {"model": f"hf:{DISTILBERT}", "data.max_length": length, "algorithm": "fedopt", "rounds": 3}
            settings |= {"clients.count": _CLIENTS, "train.batch_size": _BATCH, "train.epochs": 1}
            ours = _CLIENTS * _ROWS / run_job(job, settings).round_seconds
            arguments = Path(__file__).with_name("fednlp_way.py"), f"{scratch}/rows.csv", DISTILBERT, length, _CLIENTS
            done = subprocess.run([sys.executable, *map(str, (*arguments, _BATCH))], capture_output=True, check=True)
        rows.append([name, ours, float(done.stdout), ours / float(done.stdout)])
    print_table(["Examples a second", "fedloom", "FedNLP's way", "Ratio"], rows)


def text_jobs(options: argparse.Namespace) -> None:
    rows = []
    for name in JOBS:
        job = options.shared / "jobs" / f"{name}.toml"
        ours, pooled = run_job(job, {}, watch_memory=True), run_job(job, {"algorithm": "centralized", "eval_every": 0})
        metric = next(iter(ours.summary["test"]))
        scores = [run.summary["test"][metric] for run in (ours, pooled)]
        rows.append([name, metric, *scores, ours.total_seconds / 60, ours.peak_megabytes / 1000])
    print_table(["Job", "Score", "Federated", "centralized", "Minutes", "GB"], rows)


def text_defaults(options: argparse.Namespace) -> None:
    """The pooled runs get the best of three rates and of the scored rounds, both chosen on the test rows."""

    def measured(case: inputs.TextCase) -> list[object]:
        with tempfile.TemporaryDirectory() as folder:
            for split, frame in (("train", case.rows[: case.training_rows]), ("test", case.rows[case.training_rows :])):
                frame.to_json(Path(folder, f"{split}.jsonl"), orient="records", lines=True)
            (job := Path(folder, "job.toml")).write_text('[data]\ntrain = "train.jsonl"\ntest = "test.jsonl"\n')
            settings = {"data.task": case.task, "model": case.model, "runtime.workers": 1}
            ours = run_job(job, settings)
            pooled = [run_job(job, settings := settings | {"algorithm": "centralized"})]
            rate = pooled[0].job["train"]["lr"]
            pooled += [run_job(job, settings | {"train.lr": rate * factor}) for factor in (1 / 3, 3)]
        metric = ours.job["stop"]["metric"]
        scores = [line["test"][metric] for run in pooled for line in run.history if "test" in line]
        best = min(scores) if metric == "perplexity" else max(scores)
        return [case.name, f"{case.training_rows:,}", case.model, metric, ours.summary["test"][metric], best]

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        rows = list(pool.map(measured, inputs.text_cases(options.shared, options.peer_data)))
    print_table(["Data", "Rows", "Model", "Score", "Federated", "centralized, tuned"], rows)
