"""Public data for checking the defaults, and made-up tables for timing, written as a user's files."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import csv, parquet
from sklearn import datasets


def tables(shared: Path) -> Iterator[tuple[str, pd.DataFrame, bool]]:
    """Each table's name, its rows with the label in `y`, and whether that is a class."""
    for name in ("iris", "wine", "breast_cancer", "digits", "diabetes"):
        frame = getattr(datasets, f"load_{name}")(as_frame=True).frame
        yield name, frame.rename(columns={"target": "y"}), name != "diabetes"
    vertical = shared / "data" / "vertical"
    for name in ("default_credit_hetero", "give_credit_subset", "motor_hetero"):
        guest, host = (pd.read_csv(vertical / f"{name}_{side}.csv", index_col=0) for side in ("guest", "host"))
        frame = guest.join(host, rsuffix="_host").rename(columns={"motor_speed": "y"})
        yield name.rpartition("_")[0], frame, "credit" in name
    yield "nus_wide", pd.read_csv(vertical / "nus_wide_train_guest_599.csv", index_col=0), True


def image_jobs(shared: Path, folder: Path) -> Iterator[tuple[str, dict[str, object]]]:
    digits = datasets.load_digits()
    np.savez(folder / "digits.npz", x=digits.images, y=digits.target)
    yield "digits", {"data.train": folder / "digits.npz"}
    for name, pattern in (("fashion_mnist", "{}.npz"), ("cifar100", "{}-*.parquet")):
        yield name, {f"data.{split}": shared / "data" / name / pattern.format(split) for split in ("train", "test")}


def write_wide_table(path: Path, rows: int) -> None:
    """Fifty columns: an id, 45 measurements to four places, three categories and a label."""
    rng = np.random.default_rng(0)
    columns = {"id": np.arange(rows)} | {f"m{index}": rng.normal(50, 20, rows).round(4) for index in range(45)}
    columns |= {f"c{index}": rng.choice(["red", "green", "blue"], rows) for index in range(3)}
    table = pa.table(columns | {"label": rng.integers(2, size=rows)})
    (csv.write_csv if path.suffix == ".csv" else parquet.write_table)(table, path)
