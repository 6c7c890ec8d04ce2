"""Small data sets and ways to run jobs on them."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import fedloom

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared"
needs_shared = pytest.mark.skipif(not (SHARED / "jobs").is_dir(), reason="needs the public data sets in ../shared")
COMMAND = [sys.executable, "-m", "fedloom"]


def blobs(rows=240, features=6, classes=3, seed=0):
    rng = np.random.default_rng(seed)
    y = np.arange(rows) % classes
    centres = np.random.default_rng(99).normal(size=(classes, features)) * 1.5
    return (centres[y] + rng.normal(size=(rows, features))).astype(np.float32), y


def run(settings=None, **arguments):
    """One process and no output, unless the settings say otherwise."""
    overrides = {"runtime.workers": 1} | (settings or {})
    return fedloom.run(arguments.pop("job", {}), overrides=overrides, progress=False, **arguments)


def flat(result):
    return torch.cat([tensor.detach().flatten() for tensor in result.model.parameters()])


def sha(result):
    return result.summary["model_sha256"]


def one_weight():
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    return model


def client(*pairs):
    x, y = np.array(pairs, np.float32).T
    return x[:, None], y


def write_job(folder, extra=""):
    x, y = blobs()
    np.savez(folder / "rows.npz", x=x, y=y)
    path = folder / "job.toml"
    path.write_text(
        f'rounds = 4\n[data]\ntrain = "rows.npz"\n[clients]\ncount = 6\nper_round = 4\n'
        f'[model]\nname = "mlp"\nhidden = [16]\n{extra}'
    )
    return path


def command(*arguments, **options):
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=250, **options)


def sets(settings):
    return [text for key, value in settings.items() for text in ("--set", f"{key}={value}")]


def summary_of(folder):
    return json.loads((folder / "summary.json").read_text())


def metrics_of(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
