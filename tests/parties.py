"""Parties that know different things about the same people, and ways to run jobs between them."""

import numpy as np
import pandas as pd
from support import SHARED

import fedloom
from fedloom.vertical.memory import PartyMemory
from fedloom.vertical.post import Post

PAIRS = {
    "breast": ("breast_hetero_guest", "breast_hetero_host", "y", "vertical-logistic"),
    "default_credit": ("default_credit_hetero_guest", "default_credit_hetero_host", "y", "vertical-logistic"),
    "give_credit": ("give_credit_subset_guest", "give_credit_subset_host", "y", "vertical-logistic"),
    "motor": ("motor_hetero_guest", "motor_hetero_host", "motor_speed", "vertical-linear"),
    "student": ("student_hetero_guest", "student_hetero_host", "y", "vertical-linear"),
    "nus_wide": ("nus_wide_train_guest_599", "nus_wide_train_host", "y", "vertical-logistic"),
}


def people(rows=600, classes=2, names=("bank", "shop"), seed=0, first=0):
    """The first party has the label `y`, which follows from every party's columns. With no classes it is a number."""
    rng, fixed = np.random.default_rng(seed), np.random.default_rng(99)
    ids = [f"person-{number:05d}" for number in range(first, first + rows)]
    frames, signal = {}, rng.normal(size=(rows, max(1, classes))) * 0.5
    common = rng.normal(size=(rows, 1))
    for name in names:
        values = rng.normal(size=(rows, 3)) + 0.5 * common
        signal += values @ fixed.normal(size=(3, signal.shape[1]))
        frames[name] = pd.DataFrame({"id": ids} | {f"{name}_{k}": 10**k * values[:, k] + 50 for k in range(3)})
    frames[names[0]]["y"] = np.array(["no", "yes", "maybe", "later"])[signal.argmax(1)] if classes else signal[:, 0]
    return frames


def thinned(frames, share=0.1, seed=0):
    """Each party loses other rows, and has the rest in an order of its own."""
    return {name: own.sample(frac=1 - share, random_state=seed + k) for k, (name, own) in enumerate(frames.items())}


def shared_pair(name):
    *files, label, algorithm = PAIRS[name]
    guest, host = (pd.read_csv(SHARED / "data" / "vertical" / f"{own}.csv") for own in files)
    return {"guest": guest.rename(columns={label: "y"}), "host": host}, algorithm


def job_for(frames, algorithm):
    parties = {name: {"label": "y"} if "y" in getattr(own, "columns", ()) else {} for name, own in frames.items()}
    return {"parties": parties, "algorithm": algorithm}


def train(frames, algorithm="vertical-logistic", settings=None, **arguments):
    return fedloom.run(job_for(frames, algorithm), overrides=settings, train=frames, progress=False, **arguments)


def write(folder, frames, suffix=""):
    for name, own in frames.items():
        own.to_csv(folder / f"{name}{suffix}.csv", index=False)
    return {name: folder / f"{name}{suffix}.csv" for name in frames}


def split_of(out, frames):
    """Each party's training rows and test rows, in the common order."""
    memories = {name: fedloom.codec.read(out / "private" / "parties" / name / "memory") for name in frames}
    assert all(isinstance(own, PartyMemory) for own in memories.values())
    return [{name: frames[name].iloc[getattr(own, key)] for name, own in memories.items()} for key in ("train", "test")]


def pooled(frames):
    return np.hstack([own.drop(columns=["id", "y"], errors="ignore").to_numpy(float) for own in frames.values()])


def recording(monkeypatch):
    """Gathers the sender, the receiver and the letter of all that is sent."""
    letters, send = [], Post.send

    def noted(post, to, letter):
        letters.extend((post.name, name, letter) for name in ([to] if isinstance(to, str) else to))
        send(post, to, letter)

    monkeypatch.setattr(Post, "send", noted)
    return letters
