import re

import numpy as np
import pytest
import torch
from federation import THREE, Federation
from support import ROOT, blobs, client, flat, one_weight, patients, run, sha, summary_of
from test_algorithm_properties import Awkward

import fedloom
from fedloom import FedloomError
from fedloom.algorithms.moon import contrast
from fedloom.engine.own_rows import deal_like, over_clients

SKEWED = {"rounds": 20, "clients.count": 20, "clients.partition": {"name": "shards", "per_client": 2}}
SKEWED |= {"model": {"name": "mlp", "hidden": [32], "norm": "layer"}, "train.lr": 0.05, "train.batch_size": 8}
BY_HAND = {"train.lr": 0.25, "data.test_fraction": 0, "data.task": "tabular-regression"}


def noisy(rows, seed):
    x, y = blobs(rows, 20, 10, seed)
    return x + 3 * np.random.default_rng(seed + 7).normal(size=x.shape).astype(np.float32), y


def skewed(settings):
    return run(SKEWED | settings, train=noisy(600, 0), test=noisy(3000, 1))


@pytest.fixture(scope="module")
def fedavg():
    return skewed({"clients.own_test_rows": True})


@pytest.mark.parametrize("method", ["fine-tune", "ditto", "fedper", "fedbn"])
def test_personal_models_beat_the_shared_one_under_label_skew(fedavg, method):
    result = skewed({"personal": method})
    own, shared = result.summary["own_rows"], fedavg.summary["own_rows"]
    assert own["mean"] > shared["mean"] + 0.05 and own["mean"] > own["worst_tenth"] > shared["worst_tenth"]
    if method in ("fine-tune", "ditto"):
        assert torch.allclose(flat(result), flat(fedavg), atol=1e-5)
        assert own["shared"]["mean"] == pytest.approx(shared["mean"], abs=0.01)


def test_test_rows_are_dealt_as_the_training_rows_lie():
    train_labels, train_owners = np.array([0, 0, 0, 0, 1, 1]), np.array([0, 0, 0, 1, 1, 2])
    labels = np.repeat([0, 1, 2], [8, 4, 1])
    owners = deal_like(labels, train_labels, train_owners, np.random.default_rng(0))
    assert [sorted(owners[labels == own]) for own in range(3)] == [[0] * 6 + [1] * 2, [1, 1, 2, 2], [-1]]
    scores = {number: (1, {"accuracy": number / 20, "rmse": number}) for number in range(20)}
    assert (
        over_clients(scores, "accuracy")["worst_tenth"] == 0.025 and over_clients(scores, "rmse")["worst_tenth"] == 18.5
    )


def test_ditto_by_hand(tmp_path):
    # A step on (w - y)^2 halves the way to y. The shared model goes from 0 to 1. The first client's own goes from 0 to
    # 2 in the round, and at the end to 2 - 0.25 * (2 * (2 - 4) + 2 * (2 - 1)) = 2.5.
    rows = {"a": client((1, 4)), "b": client((1, 0))}
    job = BY_HAND | {"rounds": 1, "personal": {"name": "ditto", "pull": 2.0}}
    assert flat(run(job, train=rows, model=one_weight, out=tmp_path)).item() == 1
    assert fedloom.load(tmp_path / "private" / "personal" / "a", model=one_weight).network.weight.item() == 2.5


@pytest.mark.parametrize("algorithm", ["fedavg", "scaffold", "moon"])
def test_layers_kept_local_never_leave_and_survive_a_resume(tmp_path, algorithm):
    x, y = blobs()
    arguments = {"train": {"a": (x[:120] + 5, y[:120]), "b": (x[120:], y[120:])}, "model": (start := Awkward())}
    job = {"algorithm": algorithm, "personal": {"name": "fedbn", "layers": ["norms", "last"]}, "train.lr": 0.05}
    run(job | {"rounds": 1}, out=tmp_path, **arguments)
    result = run(job | {"rounds": 3}, out=tmp_path, **arguments)
    assert result.summary["own_rows"] == run(job | {"rounds": 3}, **arguments).summary["own_rows"]
    own = fedloom.load(tmp_path / "private" / "personal" / "a", model=start).network.state_dict()
    for name, first in start.state_dict().items():
        is_local, shared = name.startswith(("norm", "last")), result.model.state_dict()[name]
        assert torch.equal(shared, first) if is_local else torch.equal(shared, own[name]), name
        assert not (is_local and torch.equal(own[name], first)), name
    assert "worst tenth" in (tmp_path / "report.html").read_text()


def test_each_site_exports_its_own_model(tmp_path):
    summary, sites = Federation(tmp_path, {"personal": "ditto"}).run()
    rows, models = patients(30, seed=9), [fedloom.load(tmp_path / site / "private" / "personal") for site in THREE]
    assert len({own.probabilities(rows).tobytes() for own in (*models, fedloom.load(tmp_path / "real"))}) == 4
    assert all(
        "accuracy" in own["personal"] and own["model_sha256"] == summary["model_sha256"] for own in sites.values()
    )
    assert "own_rows" not in summary_of(tmp_path / "real")


def test_compare_scores_every_entry_on_the_clients_own_rows(tmp_path):
    np.savez(tmp_path / "rows.npz", **dict(zip("xy", noisy(1200, 0), strict=True)))
    job = SKEWED | {"data.train": tmp_path / "rows.npz", "rounds": 3, "compare": {"tuned": {"personal": "fine-tune"}}}
    job |= {"runtime.workers": 1}
    rows = fedloom.compare(job, out=tmp_path / "out", algorithms=["local", "fedavg", "tuned"], progress=False).records()
    assert rows[2]["own_rows"] > rows[1]["own_rows"] and all(own["worst_tenth"] < own["own_rows"] for own in rows)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"personal": "fedbn", "model.norm": "none"}, "keeps none"),
        ({"personal": "fedper", "model": "linear"}, "keeps all"),
        ({"personal": {"name": "fedper", "layers": ["lest"]}}, "Did you mean 'last'"),
        ({"personal": "fedper", "stop.patience": 2}, "lacks the layers"),
        ({"personal": "ditto", "algorithm": "fedmatch"}, "way of its own"),
    ],
)
def test_refusals(settings, message):
    with pytest.raises(FedloomError, match=message):
        skewed(settings)


def test_feddyn_by_hand():
    # Round 1: changes 2 and 0, so the mean drift is 1 and w = 1 + 1. Round 2: the first client's gradient is
    # 2 * (2 - 4) + 2 and the second's 4, so the changes are 0.5 and -1, the drift 0.75, and w = 2 - 0.25 + 0.75.
    job = BY_HAND | {"rounds": 2, "algorithm": {"name": "feddyn", "alpha": 1.0}}
    assert flat(run(job, train=[client((1, 4)), client((1, 0))], model=one_weight)).item() == 2.5


def test_moons_contrast_by_hand():
    features, near, far = torch.tensor([[[2.0, 0]], [[1, 0]], [[0, 3]]])
    assert contrast(features, near, far, 0.5).item() == pytest.approx(-np.log(np.e**2 / (np.e**2 + 1)))


@pytest.mark.parametrize(("name", "kind"), [("feddyn", "FedDyn"), ("moon", "Moon")])
def test_the_baselines_work_as_plug_ins(tmp_path, name, kind):
    source = (ROOT / "src" / "fedloom" / "algorithms" / f"{name}.py").read_text()
    (tmp_path / "own.py").write_text(public := re.sub(r"from fedloom\S* import", "from fedloom import", source))
    assert not re.search(r"\._[a-z]|\.learner", public)
    job = {"rounds": 3, "model": {"name": "mlp", "hidden": [8]}}
    assert sha(run(job | {"algorithm": f"{tmp_path}/own.py:{kind}"}, train=blobs())) == sha(
        run(job | {"algorithm": name}, train=blobs())
    )
