"""A first run on real data: the handwritten digits that scikit-learn ships (Alpaydin and Kaynak, UCI)."""

from pathlib import Path

from sklearn.datasets import load_digits

from fedloom.api import Result, run

_JOB = {
    "rounds": 40,
    "eval_every": 2,
    "clients": {"count": 12, "per_round": 8, "partition": {"name": "dirichlet", "alpha": 0.3}},
    "model": {"name": "cnn", "width": 16},
    "train": {"epochs": 2},
}


def run_demo(out: Path) -> Result:
    digits = load_digits()
    return run(_JOB, train=(digits.images, digits.target), out=out)
