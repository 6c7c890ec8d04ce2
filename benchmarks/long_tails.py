"""The suite for FedIC's speed."""

import argparse
import subprocess
import sys
from pathlib import Path

from measure import print_table, run_job

_PUBLISHED = {"train.epochs": 2, "train.batch_size": 64, "train.lr": 0.1, "train.augment": "crop-flip"}


def fedic_speed(options: argparse.Namespace) -> None:
    """Clients are of one size, as in the paper, so that both sides train on as many images in every round."""
    job = options.shared / "jobs" / "long-tail.toml"
    settings = _PUBLISHED | {"rounds": 3, "eval_every": 0, "clients.partition": "equal-dirichlet"}
    ours = run_job(job, settings).round_seconds
    script = Path(__file__).with_name("fedic_way.py")
    theirs = float(subprocess.check_output([sys.executable, script, options.shared / "data"]))
    print_table(["Seconds a round", "fedloom", "The authors' way", "Ratio"], [["fedic", ours, theirs, theirs / ours]])
