"""The model is y = w * x from w = 0, with squared error, lr 0.1 and one row in a step.

Client A has one row (1, 2): its step is w -> 0.8 w + 0.4. Client B has two rows (2, 2): each step is w -> 0.2 w + 0.8.
From 0, A ends at 0.4 and B at 0.96, so the mean change by rows is D1 = (0.4 + 2 * 0.96) / 3.
From any w, A changes by 0.4 - 0.2 w and B by 0.96 - 0.96 w, so D(w) = D1 - (2.12 / 3) w.
"""

from math import sqrt

import pytest
from support import client, flat, one_weight, run

A, B, C = client((1, 2)), client((2, 2), (2, 2)), client((1, 50))
D1 = 2.32 / 3


def change(w):
    return D1 - 2.12 / 3 * w


def weight(algorithm, rounds=1, clients=(A, B), **settings):
    job = {"rounds": rounds, "algorithm": algorithm, "data.task": "tabular-regression", "data.test_fraction": 0}
    job |= {"train.lr": 0.1, "train.batch_size": 1} | {key.replace("_", ".", 1): v for key, v in settings.items()}
    found = [
        float(flat(run(job | {"runtime.batch_clients": b}, train=list(clients), model=one_weight)))
        for b in (True, False)
    ]
    assert found[0] == pytest.approx(found[1], rel=1e-5)
    return pytest.approx(found[0], rel=1e-5)


def test_fedavg():
    assert weight("fedavg") == D1
    assert weight("fedavg", 2) == D1 + change(D1)


def test_fedprox():
    # The first step starts at the global weight, so only B's second feels the pull: -0.1 * 0.5 * 0.8.
    assert weight({"name": "fedprox", "mu": 0.5}) == (0.4 + 2 * 0.92) / 3


def test_fedavgm():
    first = 0.5 * D1
    assert weight({"name": "fedavgm", "beta": 0.6, "lr": 0.5}, 2) == first + 0.5 * (0.6 * D1 + change(first))
    assert weight({"name": "fedavgm", "beta": 0.6, "nesterov": True}) == 1.6 * D1


def test_fednova():
    assert weight("fednova") == (1 / 3 * 1 + 2 / 3 * 2) * (1 / 3 * 0.4 / 1 + 2 / 3 * 0.96 / 2)
    # With momentum 0.5, B's gradients are -8 and -1.6, so it ends at 0.8 + 0.1 * (4 + 1.6), and its a is 2.5.
    assert weight("fednova", train_momentum=0.5) == (1 / 3 + 2 / 3 * 2.5) * (0.4 / 3 + 2 / 3 * 1.36 / 2.5)


def test_scaffold():
    # After round 1: w = 0.68, c_A = -4, c_B = -4.8, c = -4.4. So A's gradients shift by -0.4 and B's by 0.4.
    a = 0.8 * 0.68 + 0.4 + 0.04
    b = 0.2 * (0.2 * 0.68 + 0.76) + 0.76
    assert weight({"name": "scaffold", "weighting": "equal"}) == 0.68
    assert weight({"name": "scaffold", "weighting": "equal"}, 2) == (a + b) / 2
    assert weight({"name": "scaffold", "weighting": "equal", "lr": 0.5}) == 0.34


def test_scaffold_weighted_by_rows():
    c = (-4 - 2 * 4.8) / 3
    a = 0.8 * D1 + 0.4 - 0.1 * (c + 4)
    b = 0.2 * (0.2 * D1 + 0.8 - 0.1 * (c + 4.8)) + 0.8 - 0.1 * (c + 4.8)
    assert weight({"name": "scaffold", "weighting": "rows"}, 2) == (a + 2 * b) / 3


def test_fedopt_sgd():
    assert weight({"name": "fedopt", "optimizer": "sgd", "lr": 0.7}) == 0.7 * D1


def test_fedopt_adagrad():
    v1 = 0.01 + D1**2
    w1 = 0.1 * D1 / (sqrt(v1) + 0.1)
    expected = w1 + 0.1 * change(w1) / (sqrt(v1 + change(w1) ** 2) + 0.1)
    assert weight({"name": "fedopt", "optimizer": "adagrad", "eps": 0.1}, 2) == expected


def test_fedopt_adam():
    m1, v1 = 0.1 * D1, 0.99e-6 + 0.01 * D1**2
    w1 = 0.01 * m1 / (sqrt(v1) + 1e-3)
    m2, v2 = 0.9 * m1 + 0.1 * change(w1), 0.99 * v1 + 0.01 * change(w1) ** 2
    assert weight("fedopt", 2) == w1 + 0.01 * m2 / (sqrt(v2) + 1e-3)


def test_fedopt_yogi():
    # v starts at 1, above D1^2, so Yogi lowers it by (1 - beta2) * D1^2.
    expected = 2 * 0.1 * D1 / (sqrt(1 - 0.5 * D1**2) + 1)
    assert weight({"name": "fedopt", "optimizer": "yogi", "lr": 2, "beta2": 0.5, "eps": 1}) == expected


def test_centralized():
    # One step on all three rows: the mean gradient is -(4 + 8 + 8) / 3.
    assert weight("centralized", train_batch_size=3) == 2 / 3


def test_local_exports_the_largest_clients_own_model():
    assert weight("local", 2) == 0.96 + 0.96 - 0.96 * 0.96


def test_median():
    assert weight("fedavg", clients=(A, B, C), aggregation_rule="median") == 0.96  # C ends at 10
    assert weight("fedavg", aggregation_rule="median") == 0.68
    assert weight({"name": "fedavgm", "lr": 0.5}, clients=(A, B, C), aggregation_rule="median") == 0.48


def test_clipping():
    assert weight("fedavg", aggregation_clip=0.5) == (0.4 + 2 * 0.5) / 3
    assert weight("fedavg", clients=(A, B, C), aggregation_clip=0.5, aggregation_rule="median") == 0.5


def test_cosine_schedule():
    # Round 2 of 2 runs at half the rate: w -> 0.9 w + 0.2.
    assert weight("fedavg", 2, clients=(A,), train_schedule="cosine") == 0.9 * 0.4 + 0.2


def test_a_fixed_number_of_steps():
    assert weight("fedavg", train_steps=2) == (0.72 + 2 * 0.96) / 3
