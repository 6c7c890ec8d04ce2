"""Rules against numbers worked out by hand and against SciPy, and against simulated attackers."""

import numpy as np
import pytest
import texts
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from support import blobs, run, sha

from fedloom import FedloomError, Update, Weighted
from fedloom.aggregation.rules import MultiKrum, NormBound, TrimmedMean

JOB = {"rounds": 15, "clients.count": 20, "model": "linear", "train.lr": 0.2, "train.batch_size": 16}
RULES = ("median", "trimmed-mean", "multi-krum", "norm-bound")


def combined(rule, changes, weights=None):
    pairs = zip(torch.as_tensor(changes, dtype=torch.float32), weights or [1] * len(changes), strict=True)
    return rule.combine(*(Update(Weighted.of(own, w), Weighted.of(own.double(), w)) for own, w in pairs)).change.mean


def accuracy(settings):
    return run(JOB | settings, train=blobs(1000), test=blobs(1000, seed=1)).summary["test"]["accuracy"]


@given(st.integers(1, 30), st.sampled_from([0.1, 0.25, 0.3]))
def test_the_trimmed_mean_is_scipys(clients, share):
    changes = np.random.default_rng(clients).normal(size=(clients, 5))
    found = combined(TrimmedMean(share=share), changes, list(range(1, clients + 1)))
    assert found.numpy() == pytest.approx(stats.trim_mean(changes, share), abs=1e-5)


def test_krum_and_the_norm_bound_by_hand():
    # With one of five faulty, each is scored by its two nearest: 10, 5, 13, 34 and far more.
    line = [[0.0], [1], [3], [6], [100]]
    assert combined(MultiKrum(share=0.2, keep=1), line, [1, 1, 1, 1, 1000]) == 1
    assert combined(MultiKrum(share=0.2), line) == 2.5
    # The norms are 1, 5 and 50, so the last is cut to (-3, 4).
    assert combined(NormBound(), [[1.0, 0], [3, 4], [-30, 40]], [1, 2, 999]).tolist() == pytest.approx([1 / 3, 8 / 3])
    assert combined(NormBound(norm=1), [[3.0, 4], [0, 0]]).tolist() == pytest.approx([0.3, 0.4])


def test_each_defence_withstands_what_breaks_fedavg():
    clean, attack = accuracy({}), {"clients.faulty": "reversed"}
    assert accuracy(attack) < 0.4
    assert accuracy(attack | {"aggregation.clip": 0.2}) > 0.8
    for rule in RULES:
        assert accuracy(attack | {"aggregation.rule": rule}) > clean - 0.03, rule


def test_flipped_labels_are_those_of_the_faulty_clients_only(tmp_path):
    assert accuracy({"clients.faulty": {"name": "flipped-labels", "share": 1.0}}) < 0.1
    assert accuracy({"clients.faulty": {"name": "flipped-labels", "share": 0.0}}) == accuracy({}) > 0.9
    x = blobs()[0]
    mirrored = {"clients.faulty": {"name": "flipped-labels", "share": 1.0}}
    assert run(JOB | mirrored, train=(x, x[:, 0])).summary["test"]["r2"] < -2
    tagged = {"rounds": 1, "model": "lstm", "clients.count": 2, "data.task": "sequence-tagging"}
    texts.write_conll(rows := tmp_path / "rows.conll", texts.tagged(60))
    assert sha(run(tagged | mirrored, train=rows)) != sha(run(tagged, train=rows))


def test_a_backdoor_in_images_takes_hold_and_the_median_keeps_it_out():
    labels = np.arange(900) % 3
    stripes = (np.arange(14) // 5 == labels[:, None])[..., None]
    images = (np.random.default_rng(0).normal(90, 25, (900, 14, 14)) + 25 * stripes).astype(np.uint8)
    job = JOB | {"clients.count": 10, "data.task": "image-classification"}
    job |= {"clients.faulty": {"name": "backdoor", "factor": 3.0}}
    bare, defended = (
        run(job | {"aggregation.rule": own}, train=(images, labels)).summary["test"] for own in ("mean", "median")
    )
    assert bare["backdoor"] > 0.8 and bare["accuracy"] > 0.8
    assert defended["backdoor"] < 0.2 and defended["accuracy"] > 0.8


def test_a_backdoor_in_texts_is_the_attackers_work():
    job = {"rounds": 4, "clients.count": 2, "model": {"name": "lstm", "hidden": 16}, "train.lr": 0.015}
    faults = ({"name": "backdoor", "share": share} for share in (1.0, 0.0))
    attacked, clean = (run(job | {"clients.faulty": own}, train=texts.labelled(400)).summary["test"] for own in faults)
    assert attacked["backdoor"] > clean["backdoor"] + 0.4 and clean["accuracy"] > 0.8


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"aggregation.rule": "multi-krum", "clients.per_round": 5}, "needs 9 clients in a round.* there are 5"),
        ({"aggregation.rule": "trimmed-mean", "clients.count": 3}, "needs 4 clients"),
        ({"aggregation.rule": "multi-krum", "runtime.name": "grpc"}, "secure aggregation hides"),
        ({"clients.faulty": "reversed", "runtime.name": "grpc"}, "for a simulation"),
        ({"clients.faulty": "backdoor"}, "images or texts"),
        ({"clients.faulty": "reverse"}, "Did you mean 'reversed'"),
    ],
)
def test_refusals(settings, message):
    with pytest.raises(FedloomError, match=message):
        accuracy(settings)
