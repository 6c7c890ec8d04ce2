"""Small data sets and ways to run jobs on them."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from forked import command as command
from PIL import Image
from torch import nn

import fedloom
from fedloom.algorithms.catalog import ALGORITHMS
from fedloom.data.reading import Options
from fedloom.data.sources import load_files
from fedloom.job.schema import Data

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


def with_its_needs(name, labels=8, **parameters):
    """The settings that name an algorithm, give the server the rows that it needs, and keep its work short."""
    kind = ALGORITHMS[name]
    settings = {"algorithm": {"name": name} | ({"steps": 8} if "steps" in kind.model_fields else {}) | parameters}
    settings["algorithm"] = ({"samples": 3} if "samples" in kind.model_fields else {}) | settings["algorithm"]
    defaults = kind.model_construct()
    settings |= {"server.labels_per_class": labels} if defaults.needs_labels or kind.takes_labels else {}
    settings |= {"server.unlabeled_rows": 3 * labels} if defaults.needs_unlabeled else {}
    settings |= {"clients.labels_per_class": 2 if kind.shares_model else 6} if kind.takes_unlabeled else {}
    return settings | ({"privacy.secure_aggregation": False} if kind.gathers else {})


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


def cold_command(*arguments, **options):
    """As a shell starts it. `command` spares the time that importing torch takes."""
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=250, **options)


def sets(settings):
    return [text for key, value in settings.items() for text in ("--set", f"{key}={value}")]


def summary_of(folder):
    return json.loads((folder / "summary.json").read_text())


def metrics_of(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def patients(rows=120, seed=0):
    """A table with every kind of column, in which the outcome follows from age and smoking."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "patient_id": [f"{seed}{number:04d}" for number in range(rows)],
            "age": rng.integers(20, 90, rows),
            "weight": rng.normal(80, 15, rows).round(1),
            "balance": rng.normal(2000, 9000, rows).round(2),
            "visit date": pd.Timestamp("2023-01-01") + pd.to_timedelta(rng.integers(0, 700, rows), "D"),
            "city": rng.choice(["Köln", "New York", "St. Paul, MN"], rows),
            "smoker": rng.random(rows) < 0.4,
        }
    )
    frame["outcome"] = np.where(frame["age"] + 30 * frame["smoker"] > 68, "sick", "well")
    frame.loc[[3, 17], "weight"] = np.nan
    frame.loc[5, "city"] = None
    frame.loc[8, "visit date"] = None
    return frame


def read(path, **settings):
    return load_files("data.train", [str(path)], Options(Data(**settings))).table


def write_images(folder, count=12, classes=("dark", "light"), seed=0):
    rng = np.random.default_rng(seed)
    for level, name in enumerate(classes):
        (folder / name).mkdir(parents=True)
        for number in range(count):
            size = rng.integers(10, 20, 2)
            pixels = rng.normal(60 + 120 * level, 20, (*size, 3)).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(folder / name / f"{number}.{'png' if number % 2 else 'JPG'}")
    return folder
