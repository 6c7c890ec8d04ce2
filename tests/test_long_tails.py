"""Runs on classes of unequal size."""

import numpy as np
import pyarrow.parquet as pq
import pytest
import texts
import torch
from support import ROOT, SHARED, blobs, flat, metrics_of, needs_shared, run, sha, with_its_needs, write_images
from torch import nn

import fedloom
from fedloom.data.partitions import EqualDirichlet
from fedloom.data.splits import long_tail
from fedloom.models.resnet import ResNet8
from fedloom.tasks.targets import Classes
from fedloom.training.probe import Probe, frozen_copy

SKEWED = {"data.imbalance": 100, "clients.count": 6, "clients.partition": {"name": "dirichlet", "alpha": 0.3}}
PLAIN = SKEWED | {"rounds": 8, "model": {"name": "mlp", "hidden": [32]}, "train.lr": 0.05, "train.epochs": 2}
PLAIN |= {"server.labels_per_class": 8}


def tailed(settings, **arguments):
    return run(settings, **{"train": blobs(3000, 4, 6), "test": blobs(1200, 4, 6, seed=1)} | arguments)


@pytest.fixture(scope="module")
def fedavg():
    return tailed(PLAIN).summary


@pytest.mark.parametrize(
    "settings",
    [
        with_its_needs("fedic", steps=40, lr=0.01),
        with_its_needs("fedavg-finetune", steps=40, lr=0.01),
        {"train.loss": "balanced-softmax", "clients.partition": "iid"},
        {"server.rebalance": "crt"},
    ],
    ids=str,
)
def test_rare_classes_gain_over_fedavg(fedavg, settings):
    scores = tailed(PLAIN | settings).summary["test"]
    assert scores["few_shot"] > fedavg["test"]["few_shot"] + 0.2 and scores["accuracy"] > fedavg["test"]["accuracy"]


@pytest.mark.parametrize("labels", [0, 3])
def test_the_recipe_beats_fedavg_on_a_table_with_or_without_server_labels(fedavg, labels):
    summary = tailed(SKEWED | {"algorithm": "long-tail", "server.labels_per_class": labels, "rounds": 15}).summary
    assert summary["test"]["accuracy"] > fedavg["test"]["accuracy"] + 0.15 and summary["server_labels"] == 6 * labels


def test_server_only_owes_nothing_to_the_clients(tmp_path):
    x, y = blobs()
    np.savez(tmp_path / "own.npz", x=x[:30], y=y[:30])
    job = {"algorithm": "server-only", "server.labeled": tmp_path / "own.npz", "rounds": 3, "data.test_fraction": 0}
    first, second = (run(job, train=(x, labels)) for labels in (y, y[::-1]))
    assert sha(first) == sha(second) and first.summary["bytes_down"] == 0 and not first.summary["warnings"]


@pytest.mark.parametrize("name", ["fedic", "feddf", "fedbe", "long-tail"])
@pytest.mark.parametrize("loss", [None, "balanced-softmax", "ratio"])
def test_classes_that_no_client_of_a_round_holds_cause_no_nan(name, loss):
    settings = SKEWED | {"clients.partition": {"name": "shards", "per_client": 1}, "clients.per_round": 1, "rounds": 3}
    settings |= {"train.loss": loss, "server.labels_per_class": 2, "model": {"name": "mlp", "norm": "batch"}}
    result = tailed(settings | with_its_needs(name), train=blobs(600, 4, 6))
    assert flat(result).isfinite().all() and not result.summary["left_out"]


def test_fedic_without_adjustment_and_distillation_is_the_control():
    ablated = tailed(PLAIN | with_its_needs("fedic", adjustment=False, distillation=False) | {"rounds": 1})
    control = tailed(PLAIN | with_its_needs("fedic") | with_its_needs("fedavg-finetune") | {"rounds": 1})
    assert torch.allclose(flat(ablated), flat(control), atol=1e-5)


def test_fedic_without_its_three_parts_is_fedavg_and_needs_no_server_rows():
    off = dict.fromkeys(("fine_tuning", "adjustment", "distillation"), False)
    bare, plain = (tailed(PLAIN | {"server": {}, "algorithm": own}) for own in ({"name": "fedic"} | off, "fedavg"))
    assert torch.allclose(flat(bare), flat(plain), atol=1e-5) and bare.summary["test"]["teacher_accuracy"] > 1 / 6


def test_the_teacher_and_the_groups_are_logged_reported_and_kept_with_the_model(tmp_path):
    result = tailed(PLAIN | with_its_needs("fedic") | {"rounds": 2, "eval_every": 1}, out=tmp_path)
    names = {"teacher_accuracy", "many_shot", "medium_shot", "few_shot"}
    assert all(names <= line["test"].keys() for line in metrics_of(tmp_path))
    page = (tmp_path / "report.html").read_text()
    assert all(name in page for name in names) and "It used the server's 48 labelled rows" in page
    x, y = blobs(1200, 4, 6, seed=1)
    # The classes keep about 492, 195, 77, 31, 12 and 4 rows.
    right = result.predict(x) == y
    expected = {
        "many_shot": right[y < 2].mean(),
        "medium_shot": right[y // 2 == 1].mean(),
        "few_shot": right[y > 3].mean(),
    }
    for scores in (result.summary["test"], fedloom.load(tmp_path).evaluate((x, y))["test"]):
        assert {name: scores[name] for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize(
    ("sizes", "bounds", "expected"),
    [
        ([1280, 101, 100, 20, 19, 5], None, "many many medium medium few few"),
        ([4900, 1760, 632, 379, 136, 49], None, "many many medium medium few few"),
        ([90, 50, 0, 30], None, ""),
        ([900, 9], None, ""),
        ([90, 50, 30], [40, 60], "many medium few"),
    ],
)
def test_classes_are_grouped_by_their_training_rows(sizes, bounds, expected):
    classes = Classes("y", list(map(str, sizes))).grouped(np.array(sizes), bounds)
    assert (classes.shots or []) == expected.split()


def test_rebalancing_changes_only_the_last_layer_and_not_the_training():
    plain, mended = (tailed(PLAIN | own) for own in ({}, {"server.rebalance": "tau-norm"}))
    head = 6 * 32 + 6
    assert torch.equal(flat(plain)[:-head], flat(mended)[:-head]) and not torch.equal(flat(plain), flat(mended))
    assert mended.history[-1]["test"] == mended.summary["test"]


def test_the_ratio_loss_is_plain_in_the_first_round_only():
    for rounds, same in ((1, True), (2, False)):
        plain, ratio = (flat(tailed(PLAIN | {"rounds": rounds, "train.loss": loss})) for loss in (None, "ratio"))
        assert torch.allclose(plain, ratio, atol=1e-6) == same


def test_every_table_of_a_comparison_says_who_used_the_servers_labels(tmp_path):
    x, y = blobs()
    np.savez(tmp_path / "rows.npz", x=x, y=y)
    job = {"rounds": 2, "data.train": tmp_path / "rows.npz", "server.labels_per_class": 4, "runtime.workers": 1}
    job |= {"compare": {"lws": {"algorithm": "fedavg", "server": {"rebalance": "lws"}}}}
    comparison = fedloom.compare(job, out=tmp_path / "out", algorithms=["fedavg", "lws", "server-only"], progress=False)
    header, lines = comparison.table()
    assert [line[header.index("server labels")] for line in lines] == ["no", "12", "12"]
    for name in ("results.csv", "results.tex", "report.html"):
        assert "server labels" in (tmp_path / "out" / name).read_text().replace("_", " ")


def test_the_papers_split_is_even_in_size_and_skewed_in_classes():
    rng, classes = np.random.default_rng(0), []
    labels = np.repeat(np.arange(10), 4900)
    labels = labels[long_tail(labels, 100, rng)]
    for _ in range(3):
        population = EqualDirichlet().deal(labels, 20, rng)
        assert len(labels) == 12_156 and set(population.sizes) == {607, 608}
        classes += [len(set(labels[population.rows(client)])) for client in range(20)]
    assert 3.5 < np.mean(classes) < 5.5


class Unusual(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.body, self.idle = nn.Linear(5, 3, bias=False), nn.Linear(6, 5), nn.Linear(3, 3)

    def forward(self, x):
        return self.head(self.body(x).tanh()).log_softmax(1)


@pytest.mark.parametrize("settings", [with_its_needs("fedic"), {"algorithm": "long-tail"}, {"server.rebalance": "crt"}])
def test_the_last_layer_is_the_one_that_runs_last(settings):
    result = run({"rounds": 10, "server.labels_per_class": 8} | settings, train=blobs(), model=Unusual)
    assert result.summary["test"]["accuracy"] > 0.8


@pytest.mark.parametrize("model", ["lstm", "bert", "gpt2"])
def test_fedic_on_text(model):
    name = model if model == "lstm" else texts.model(model)
    settings = {"data.task": "text-classification", "model": name, "rounds": 3, "clients.count": 2}
    scores = run(settings | with_its_needs("fedic", steps=20), train=texts.labelled(240)).summary["test"]
    assert min(scores["accuracy"], scores["teacher_accuracy"]) > 0.7


@pytest.mark.parametrize("bf16", [False, True])
def test_a_frozen_copy_predicts_as_the_model_does_and_leaves_it_alone(bf16):
    torch.manual_seed(0)
    model, images = ResNet8().build([3, 8, 8], 4), torch.randn(9, 3, 8, 8)
    model(3 * images + 1)
    expected = torch.cat([model.eval()(images), model[:-1](images)], 1)
    with torch.autocast("cpu", enabled=bf16):
        found = Probe(frozen := frozen_copy(model, bf16, channels_last=True), str(len(model) - 1))(images)
    assert torch.allclose(found, expected, atol=0.03 if bf16 else 1e-5) and "BatchNorm" not in repr(frozen)
    assert torch.equal(model(images), expected[:, :4]) and model[0].weight.requires_grad


@needs_shared
def test_the_shared_job_runs(tmp_path):
    pq.write_table(pq.read_table(next((SHARED / "data" / "cifar10").glob("test-*")))[:200], tmp_path / "few.parquet")
    short = {"rounds": 1, "algorithm.steps": 3, "train.steps": 2, "data.test": tmp_path / "few.parquet"}
    summary = run(short, job=SHARED / "jobs" / "long-tail.toml").summary
    assert summary["rows"] == {"train": 12_156, "test": 200, "server": 1000, "server_unlabeled": 10_000}


@pytest.mark.parametrize("job", sorted((ROOT / "examples" / "long-tails").glob("*.toml")), ids=lambda path: path.stem)
def test_each_example_job_runs_on_a_few_images(job, tmp_path):
    settings = {"rounds": 1, "algorithm.steps": 1, "train.epochs": 1, "model.width": 4, "data.image_size": [12, 12]}
    settings |= {
        "server.unlabeled": write_images(tmp_path / "other", 2),
        "data.test": write_images(tmp_path / "test", 2),
    }
    settings |= {"data.train": write_images(tmp_path / "train", 130)}
    settings |= {"server.labeled": write_images(tmp_path / "own", 2)} if "imagenet" in job.name else {}
    assert run(settings, job=job).history[0]["clients"] == 8
