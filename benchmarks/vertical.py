"""The suites for jobs with parties."""

import argparse
import multiprocessing
import os
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from measure import Measurement, print_table, run_job
from phe import paillier
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

import fedloom

_JOB = '[parties.bank]\ntrain = "bank.parquet"\nlabel = "y"\n[parties.shop]\ntrain = "shop.parquet"\n'
_PRECISION = 2**-23


def vertical_jobs(options: argparse.Namespace) -> None:
    job, rows = options.shared / "jobs" / "vertical.toml", []
    trees = HistGradientBoostingClassifier(
        max_iter=30, max_depth=3, learning_rate=0.3, l2_regularization=1, max_bins=32, early_stopping=False
    )
    split = _pooled_split(options.shared)
    for name, plain in (("vertical-logistic", LogisticRegression(max_iter=1000)), ("secureboost", trees)):
        run, ((x, y), (test_x, test_y)) = run_job(job, {"algorithm.name": name}), split
        rows.append(_line(name, run, roc_auc_score(test_y, plain.fit(x, y).predict_proba(test_x)[:, 1])))
    run = run_job(options.shared / "jobs" / "transfer.toml", {})
    rows.append(_line("transfer", run, run.summary["handed_labels"]["auc"]))
    print_table(["Test AUC", "Encrypted", "In clear", "The label holder alone", "Rounds", "Seconds"], rows)


def vertical_speed(options: argparse.Namespace) -> None:
    rows = []
    for count, widths in ((500, (10, 10)), (5000, (13, 10))):
        frames = _made_up(count, widths)
        ours = _run(frames, {"algorithm": "vertical-logistic", "data.test_fraction": 0}).round_seconds
        theirs = _paillier_step(frames)
        rows.append([f"{count:,} x {sum(widths)}", ours, theirs, round(theirs / ours)])
    print_table(["Seconds a step", "fedloom", "Paillier", "Ratio"], rows)


def vertical_size(options: argparse.Namespace) -> None:
    frames, rows = _made_up(100_000, (30, 300)), []
    for settings in ({"algorithm": "vertical-logistic"}, {"algorithm": "secureboost", "rounds": 5}):
        run = _run(frames, settings | {"data.test_fraction": 0}, watch_memory=True)
        rows.append([f"100,000 x 330, {settings['algorithm']}", run.round_seconds, *_cost(run)])
    run = _run(_made_up(1_000_000, (1, 1)), {"algorithm": "align"}, watch_memory=True)
    rows.append(["1,000,000 ids at each party, align", "", *_cost(run)])
    print_table(["Made-up rows", "Seconds a round", "Whole command, s", "Peak memory, MB"], rows)


def _line(name: str, run: Measurement, clear: float) -> list[object]:
    scores = run.summary["test"]["auc"], clear, run.summary["alone"]["auc"]
    return [name, *scores, run.summary["rounds"], run.total_seconds]


def _cost(run: Measurement) -> list[object]:
    return [round(run.total_seconds), round(run.peak_megabytes)]


def _pooled_split(shared: Path) -> list[tuple[np.ndarray, np.ndarray]]:
    """The very rows on which vertical.toml trains and scores, with both parties' columns."""
    with tempfile.TemporaryDirectory() as out:
        fedloom.run(shared / "jobs" / "vertical.toml", out=out, overrides={"rounds": 1}, progress=False)
        memory = fedloom.codec.read(Path(out, "private", "parties", "bank", "memory"))
    guest, host = (pd.read_csv(shared / f"data/vertical/default_credit_hetero_{own}.csv") for own in ("guest", "host"))
    table = guest.merge(host, on="id", how="left")
    x, y = table.drop(columns=["id", "y"]).to_numpy(), table["y"].to_numpy()
    return [(x[rows], y[rows]) for rows in (memory.train, memory.test)]


def _made_up(rows: int, widths: tuple[int, int]) -> dict[str, pd.DataFrame]:
    rng, frames, signal = np.random.default_rng(0), {}, np.zeros(rows)
    common = rng.standard_normal((rows, 5), np.float32)
    for name, width in zip(("bank", "shop"), widths, strict=True):
        values = rng.standard_normal((rows, width), np.float32) + common @ rng.standard_normal((5, width), np.float32)
        signal += values @ rng.normal(size=width) / width**0.5
        frames[name] = pd.DataFrame(values).add_prefix("x").assign(id=[f"c{row:09d}" for row in range(rows)])
    frames["bank"]["y"] = (signal + rng.logistic(size=rows) > 0).astype(int)
    return frames


def _run(frames: dict[str, pd.DataFrame], settings: dict[str, object], watch_memory: bool = False) -> Measurement:
    with tempfile.TemporaryDirectory() as folder:
        for seed, (name, frame) in enumerate(frames.items()):
            frame.sample(frac=1, random_state=seed).to_parquet(Path(folder, f"{name}.parquet"), index=False)
        (job := Path(folder, "job.toml")).write_text(_JOB)
        return run_job(job, settings, watch_memory)


def _paillier_step(frames: dict[str, pd.DataFrame]) -> float:
    """The same step with python-paillier and gmpy2 at 2048 bits, on all cores. It sends nothing, and masks nothing."""
    assert paillier.powmod.__globals__["HAVE_GMP"]
    public, private = paillier.generate_paillier_keypair(n_length=2048)
    parts = [own.filter(like="x").to_numpy(float) for own in frames.values()]
    shares = [own.mean(1) / 4 for own in parts]
    shares[0] -= frames["bank"]["y"].to_numpy() - 0.5
    with multiprocessing.get_context("spawn").Pool(len(os.sched_getaffinity(0))) as pool:
        pool.map(partial(_encrypt, public), [0.0] * 100)  # the workers have started
        began = time.perf_counter()
        encrypted = [pool.map(partial(_encrypt, public), share.tolist()) for share in shares]
        residuals = [one + other for one, other in zip(*encrypted, strict=True)]
        products = pool.map(partial(_product, residuals), np.hstack(parts).T.tolist())
        gradient = [private.decrypt(own) for own in products]
        seconds = time.perf_counter() - began
    np.testing.assert_allclose(gradient, sum(shares) @ np.hstack(parts), atol=0.01)
    return seconds


def _encrypt(public: paillier.PaillierPublicKey, value: float) -> paillier.EncryptedNumber:
    return public.encrypt(value, _PRECISION)


def _product(residuals: list[paillier.EncryptedNumber], column: list[float]) -> paillier.EncryptedNumber:
    encode = partial(paillier.EncodedNumber.encode, residuals[0].public_key, precision=_PRECISION)
    first, *others = (own * encode(value) for own, value in zip(residuals, column, strict=True))
    return sum(others, first)
