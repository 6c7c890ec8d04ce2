"""What must hold for every algorithm, a user's included."""

import numpy as np
import pytest
import torch
from support import ROOT, blobs, flat, metrics_of, run, sha, with_its_needs
from torch import nn

from fedloom import codec
from fedloom.algorithms.catalog import ALGORITHMS
from fedloom.runtimes.host import Host
from fedloom.training.losses import CLASS_LOSSES

JOB = {
    "rounds": 4,
    "clients.count": 6,
    "clients.per_round": 4,
    "clients.partition": {"name": "quantity", "alpha": 2},
    "model": {"name": "mlp", "hidden": [40, 40], "dropout": 0.1},
    "train.batch_size": 8,
}
VARIANTS = {name: with_its_needs(name) for name in ALGORITHMS}
VARIANTS |= {name: {"train.loss": name, "server.labels_per_class": 8} for name in CLASS_LOSSES}
VARIANTS |= {"crt": {"server.rebalance": "crt", "server.labels_per_class": 8}}
VARIANTS |= {f"fedopt-{name}": {"algorithm": {"name": "fedopt", "optimizer": name}} for name in ("adagrad", "yogi")}
VARIANTS |= {"median": {"aggregation.rule": "median"}, "clip": {"aggregation.clip": 0.2}}
VARIANTS |= {"plug-in": {"algorithm": f"{ROOT}/examples/sign_vote.py:SignVote"}}


@pytest.fixture(params=sorted(VARIANTS))
def train(request):
    own = VARIANTS[request.param]

    def train(settings=None, **arguments):
        return run(JOB | own | (settings or {}), **{"train": blobs()} | arguments)

    train.server_rows = 3 * own.get("server.labels_per_class", 0) + own.get("server.unlabeled_rows", 0)
    train.anneals_over_its_rounds = request.param in ("long-tail", "server-only") or "clients.labels_per_class" in own
    return train


def test_it_learns(train):
    assert train({"rounds": 30}, test=blobs(1000, seed=1)).summary["test"]["accuracy"] > 0.85


def test_the_seed_decides_the_model_and_scoring_does_not(train):
    first = sha(train({"eval_every": 0}))
    torch.rand(3)
    assert first == sha(train({"eval_every": 1})) != sha(train({"seed": 1}))


def test_workers_and_executors_agree_within_rounding(train):
    expected = flat(train())
    for settings in ({"runtime.workers": 3}, {"runtime.batch_clients": False}):
        assert float((flat(train(settings)) - expected).norm() / expected.norm()) < 1e-3


def test_a_continued_run_equals_an_unbroken_one(train, tmp_path):
    settings = {"clients.dropout": 0.2, "data.validation_fraction": 0.1}
    settings |= {"train.decay_rounds": 3} if train.anneals_over_its_rounds else {}
    train(settings | {"rounds": 2}, out=tmp_path)
    continued, unbroken = train(settings, out=tmp_path), train(settings)
    assert (sha(continued), continued.summary["test"]) == (sha(unbroken), unbroken.summary["test"])
    assert [line["round"] for line in metrics_of(tmp_path)] == [1, 2, 3, 4]


def test_every_message_survives_the_codec(train, monkeypatch):
    expected, serve, passed = sha(train()), Host.serve, []

    def wire(message):
        passed.append(type(message).__name__)
        return codec.decode(bytearray(b"".join(codec.encode(message))))

    monkeypatch.setattr(Host, "serve", lambda host, request: wire(serve(host, wire(request))))
    assert sha(train()) == expected
    assert {"Steps", "Answer"} <= set(passed) or set(passed) == {"Scoring", "Subtotal"}  # the server trains alone


def test_test_rows_do_not_reach_the_model(train):
    x, y = blobs(seed=1)
    settings = {"stop.patience": 2}
    assert sha(train(settings, test=(x, y))) == sha(train(settings, test=(x * 9 + 5, y[::-1])))


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen, self.first, self.tied = nn.Linear(6, 6).requires_grad_(False), nn.Linear(6, 6), nn.Linear(6, 6)
        self.norm, self.last, self.unused = nn.BatchNorm1d(6), nn.Linear(6, 3), nn.Linear(2, 2)
        self.tied.weight = self.first.weight
        self.register_buffer("large", torch.tensor([2**60 + 1]))
        self.register_buffer("flags", torch.tensor([True, False]))
        self.register_buffer("mask", torch.tensor([0, -np.inf]))

    def forward(self, x):
        return self.last(self.norm(self.tied(self.first(self.frozen(x)).tanh())))


def test_tied_frozen_and_integer_tensors_stay_so(train):
    start = Awkward()
    model = train({"model": "auto"}, model=start).model
    assert model.tied.weight is model.first.weight and not torch.equal(model.first.weight, start.first.weight)
    assert torch.equal(model.frozen.weight, start.frozen.weight) and torch.equal(model.unused.bias, start.unused.bias)
    assert (model.large.item(), model.flags.tolist(), model.mask.tolist()) == (2**60 + 1, [True, False], [0, -np.inf])
    assert model.norm.num_batches_tracked.dtype == torch.int64 and model.norm.num_batches_tracked > 0
    assert (model.norm.running_var > 0).all()


def test_clients_around_the_batch_size_train_with_batch_norm(train):
    x, y = blobs()
    clients = [(x[:size], y[:size]) for size in (1, 7, 8, 9)]
    settings = {"clients": {}, "model.norm": "batch", "data.test_fraction": 0}
    result = run(JOB | settings, train=clients)
    assert [line["clients"] for line in result.history] == [4] * 4
    assert (
        flat(
            train(
                settings
                | {"clients.count": 4, "clients.per_round": 4, "clients.partition": "iid"}
                | {"clients.labels_per_class": None},
                train=(x[: (rows := 5 + train.server_rows)], y[:rows]),
            )
        )
        .isfinite()
        .all()
    )


PARAMETERS = {
    "fedavgm": {"beta": 0.5, "lr": 0.5, "nesterov": True},
    "fedprox": {"mu": 1.0},
    "feddyn": {"alpha": 1.0},
    "moon": {"mu": 5.0, "temperature": 0.1},
    "scaffold": {"lr": 0.5, "weighting": "equal"},
    "fedopt": {"optimizer": "yogi", "lr": 0.1, "beta1": 0.5, "beta2": 0.5, "eps": 0.1},
    "fedavg-finetune": (TUNING := {"steps": 3, "lr": 0.01, "batch_size": 5, "weight_decay": 0.1}),
    "fedic": TUNING
    | dict.fromkeys(("fine_tuning", "adjustment", "distillation"), False)
    | {"calibration_lr": 0.1, "distillation_weight": 1.0, "temperature": 1.0},
    "server-only": (ALONE := TUNING | {"optimizer": "adam", "turn": 0.1, "augment": "flip"}),
    "long-tail": ALONE | {"retention": 0.0, "beta": 0.1, "mean_turn": 0.0},
    "feddf": {"steps": 3, "lr": 0.01},
    "fedbe": {"steps": 3, "lr": 0.01, "samples": 2, "spread": 1.0, "with_clients": False, "average_after": 2},
    "semi-supervised": ALONE | {"beta": 0.1, "mean_turn": 0.0, "unlabeled_weight": 0.3, "labeled_batch_size": 2},
}
PARAMETERS["semi-supervised"] |= {"threshold": 1.0}
CONSISTENCY = {"threshold": 0.4, "labeled_weight": 2.0, "unlabeled_weight": 3.0, "labeled_batch_size": 2}
CONSISTENCY |= {"augment": "weak"}
AT_SERVER = {"server_epochs": 2, "server_batch_size": 5}
PARAMETERS |= dict.fromkeys(("fixmatch", "local-fixmatch"), CONSISTENCY | AT_SERVER | {"mu": 1.0})
PARAMETERS |= dict.fromkeys(("uda", "local-uda"), PARAMETERS["fixmatch"] | {"temperature": 0.4, "annealing": False})
PARAMETERS["fedmatch"] = CONSISTENCY | AT_SERVER | {"variant": "similarity", "validation_share": 0.3, "helpers": 1}
PARAMETERS["fedmatch"] |= {"helper_every": 3, "remembered": 2, "l1": 0.1, "l2": 0.1, "psi_start": 0.2, "half": False}
PARAMETERS["fedmatch"] |= {"psi_threshold": 0.0, "change_threshold": 0.0, "patience": 1}
USUAL = {name: {"threshold": 0.35} for name in ("fixmatch", "uda", "local-fixmatch", "local-uda")}
USUAL["semi-supervised"] = {"threshold": 0.0}
USUAL["fedmatch"] = {"threshold": 0.35, "validation_share": 0.5, "unlabeled_weight": 1.0}
# These parameters act only beside others.
COMPANY = {"remembered": {"variant": "similarity", "helper_every": 1}}


@pytest.mark.parametrize("name", sorted(ALGORITHMS))
def test_each_parameter_changes_the_result(name):
    changes = PARAMETERS.get(name, {})
    assert changes.keys() == ALGORITHMS[name].model_fields.keys()
    idle = AT_SERVER if name.startswith("local-") else ["patience"]  # which needs a long run, and has its own test
    changes = {key: own for key, own in changes.items() if key not in idle}
    tables = [{}, *(COMPANY.get(key, {}) | {key: value} for key, value in changes.items())]
    tables = [USUAL.get(name, {}) | table for table in tables + [COMPANY[key] for key in changes if key in COMPANY]]
    job, (x, y) = JOB, blobs(features=36 if "turn" in changes else 6)
    if "turn" in changes:  # these act on convolutions and on images
        job, x = JOB | {"model": {"name": "resnet8", "width": 2}, "rounds": 2, "train.steps": 2}, x.reshape(-1, 6, 6)
    assert len({sha(run(job | with_its_needs(name, **table), train=(x, y))) for table in tables}) == len(tables)


@pytest.mark.parametrize("settings", [{"train.momentum": 0.9}, {"train.optimizer": "adam", "model.norm": "batch"}])
def test_one_client_equals_central_training(settings):
    job = JOB | settings | {"clients.count": 1, "clients.per_round": 1}
    assert sha(run(job, train=blobs())) == sha(run(job | {"algorithm": "centralized"}, train=blobs()))


def test_full_batch_fedavg_equals_gradient_descent_on_the_pooled_rows():
    x, y = blobs()
    model = nn.Linear(6, 3)
    job = {"rounds": 5, "clients.count": 7, "clients.partition": "dirichlet", "data.test_fraction": 0}
    found = flat(run(job | {"train.lr": 0.3, "train.batch_size": 999}, train=(x, y), model=model))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    for _ in range(5):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(torch.from_numpy(x)), torch.from_numpy(y)).backward()
        optimizer.step()
    assert torch.allclose(found, nn.utils.parameters_to_vector(model.parameters()), atol=1e-6)


@pytest.mark.parametrize("algorithm", ["fedavg", "fedavgm", "fedopt", "fednova", "scaffold"])
def test_batch_norm_statistics_are_the_plain_mean_by_rows(algorithm):
    x, y = blobs()
    clients = [(x[:10] + 3, y[:10]), (x[10:40], y[10:40])]
    job = {"rounds": 2, "algorithm": algorithm, "train.batch_size": 99, "data.test_fraction": 0}
    model = run(job, train=clients, model=lambda: nn.Sequential(nn.BatchNorm1d(6), nn.Linear(6, 3))).model
    pooled_mean = np.concatenate([rows for rows, _ in clients]).mean(0)
    assert model[0].running_mean.numpy() == pytest.approx(0.19 * pooled_mean, abs=1e-5)  # two steps of a tenth
    assert model[0].num_batches_tracked == 2


@pytest.mark.parametrize("per_round", [5, 3])
def test_scaffold_reaches_the_pooled_optimum_on_very_unequal_clients(per_round):
    rng = np.random.default_rng(0)
    clients = [(rng.normal(size=(rows, 2)).astype(np.float32), rng.normal(size=2) * 3) for rows in (2, 5, 30, 200, 900)]
    clients = [(x, x @ slope) for x, slope in clients]
    optimum = np.linalg.lstsq(*(np.concatenate(part) for part in zip(*clients, strict=True)))[0]
    job = {"rounds": 80, "clients.per_round": per_round, "data.test_fraction": 0}
    job |= {"train.lr": 0.02, "train.batch_size": 900, "train.epochs": 10}
    errors = {
        name: np.abs(
            flat(run(job | {"algorithm": name}, train=clients, model=nn.Linear(2, 1, False))).numpy() - optimum
        ).max()
        for name in ("scaffold", "fedavg")
    }
    assert errors["scaffold"] < 1e-3 < errors["fedavg"]
