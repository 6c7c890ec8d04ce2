"""The noise really added against the accountants', and all that must stay out of a run's files."""

import json

import numpy as np
import pytest
import texts
import torch
from federation import THREE, Federation
from opacus.accountants import PRVAccountant
from support import blobs, flat, metrics_of, patients, run, sha
from test_algorithm_properties import Awkward
from torch import nn

import fedloom
from fedloom import FedloomError
from fedloom.privacy import chance
from fedloom.privacy.guarantee import ClientLevel
from fedloom.training.private_steps import RowGradients

DP = {"epsilon": 8.0, "delta": 1e-5}
RECORD = DP | {"level": "record"}
JOB = {"rounds": 10, "clients.count": 200, "clients.per_round": 50, "model": "linear", "privacy.dp": DP}
WIDE = {"data.task": "tabular-regression", "data.test_fraction": 0, "train.lr": 1.0, "rounds": 1, "train.steps": 1}
DECLARED = {
    "data.classes": ["sick", "well"],
    "data.ignore": ["visit date"],
    "data.categories.city": ["Köln", "New York"],
}
DECLARED |= {
    "data.ranges": {"age": [20, 90], "weight": [40, 120], "balance": [-2e4, 2e4]},
    "data.categories.smoker": ["true", "false"],
}


def private(settings=None, **arguments):
    return run(JOB | (settings or {}), **{"train": blobs(1200), "test": blobs(300, seed=1)} | arguments)


def wide(settings, inputs, width=20_000, start=0):
    """A model whose gradient for each row is minus that row."""
    model = nn.Linear(width, 1, bias=False)
    nn.init.constant_(model.weight, start)
    rows = [(own.astype(np.float32), np.zeros(len(own), np.float32)) for own in inputs]
    return run(WIDE | settings, train=rows, model=model, loss=lambda outputs, _: -outputs.mean())


def by_opacus(noise, releases, delta=1e-5):
    accountant = PRVAccountant()
    accountant.history = [(noise["noise"], noise["rate"], releases)]
    return accountant.get_epsilon(delta, eps_error=0.05)


def test_it_learns_spends_its_budget_and_never_repeats():
    first, second = private(), private()
    assert first.summary["test"]["accuracy"] > 0.85 and sha(first) != sha(second)
    assert 7.95 < first.summary["epsilon"] == first.history[-1]["epsilon"] <= 8
    assert first.summary["noise"]["rate"] == 0.25 and 6.5 < by_opacus(first.summary["noise"], 10) < 8


@pytest.mark.parametrize("clip", [None, 2.0])
def test_the_noise_added_to_the_sum_is_the_accountants(clip):
    result = wide({"privacy.dp": DP | {"clip": clip}, "clients.per_round": 40}, np.zeros((80, 1, 20_000)))
    weights, noise = flat(result), result.summary["noise"]["noise"]
    ratio = float(weights.std()) * 40 / result.history[0]["clip"] / noise
    # An adaptive clip takes a share of the budget, here (10 z / 40)^2.
    assert ratio == pytest.approx(1 if clip else (1 - (noise / 4) ** 2) ** -0.5, rel=0.025)
    assert abs(float((weights / weights.std()).pow(4).mean()) - 3) < 0.2


@pytest.mark.parametrize("stage", [{}, {"aggregation.compress": {"bits": 4}}, {"runtime.batch_clients": False}])
@pytest.mark.parametrize("level", ["client", "record"])
def test_one_unit_moves_the_sum_by_at_most_the_clip(monkeypatch, level, stage):
    monkeypatch.setattr(chance, "normal", lambda count: torch.zeros(count, dtype=torch.float64))
    rng, dp = (
        np.random.default_rng(0),
        DP | {"level": level, "clip": 0.5} | ({"rate": 1.0} if level == "record" else {}),
    )
    rows = list(rng.normal(size=(20, 5, 300)))
    rows[0] = np.zeros((5 if level == "record" else 500, 300))
    stage = {key: own for key, own in stage.items() if level == "client" or key != "aggregation.compress"}
    without = flat(wide({"privacy.dp": dp} | stage, rows, 300))
    rows[0][: 1 if level == "record" else None] = 1e12 * rng.normal(size=300)
    moved = float((flat(wide({"privacy.dp": dp} | stage, rows, 300)) - without).norm()) * (
        100 if level == "record" else 20
    )
    assert 0.49 < moved <= 0.5001


def test_the_clip_finds_the_median_norm():
    norms = np.geomspace(1, 100, 61)[:, None, None] * np.ones((1, 1, 4)) / 2
    assert (
        3 < wide({"privacy.dp": DP, "rounds": 15, "clients.per_round": 61}, norms, 4, start=50).history[-1]["clip"] < 25
    )


@pytest.mark.parametrize("settings", [{}, {"model": "mlp", "rounds": 100, "algorithm": "fedavgm"}])
def test_noise_and_the_clip_do_not_drive_each_other_up(settings):
    x = blobs(1500)[0]
    y = x[:, 0] - x[:, 1] + 0.1 * np.random.default_rng(0).normal(size=1500)
    job = {"clients.count": 200, "privacy.dp": DP} | settings
    assert run(job, train=(x[:1200], y[:1200]), test=(x[1200:], y[1200:])).summary["test"]["r2"] > (
        -1 if settings else 0.8
    )


def test_figures_without_noise_stay_in_the_private_folder(tmp_path):
    job = {
        "privacy.dp": RECORD,
        "clients.count": 3,
        "clients.per_round": 3,
        "personal": "fine-tune",
        "privacy.audit": True,
    }
    summary = private(job | {"rounds": 2}, out=tmp_path).summary
    assert not {"leaks", "own_rows"} & summary.keys() and "clients" not in summary["details"]
    assert {"leaks", "own_rows"} < json.loads((tmp_path / "private" / "measures.json").read_text()).keys()


def test_cohorts_are_secret_and_of_any_size():
    cohorts = []

    class Watching(fedloom.FedAvg):
        def round(self, state, server):
            cohorts.append(tuple(server.cohort))
            return super().round(state, server)

    for _ in range(2):
        private(algorithm=Watching)
    assert len(set(cohorts)) == 20 and len(set(map(len, cohorts))) > 3 and 42 < np.mean([*map(len, cohorts)]) < 58


@pytest.mark.parametrize("settings", [{}, {"algorithm": "fixmatch", "clients.labels_per_class": 1, "model": "mlp"}])
def test_the_files_do_not_depend_on_the_clients_rows_but_through_the_noisy_sum(tmp_path, monkeypatch, settings):
    def constant(self, total, clip, round):
        return total.update.replace(
            change=fedloom.Weighted(total.update.change.total * 0, 1.0),
            statistics=fedloom.Weighted(total.update.statistics.total, 1.0),
        ), clip

    monkeypatch.setattr(ClientLevel, "release", constant)
    monkeypatch.setattr("time.perf_counter", lambda: 0.0)
    other = patients(2000, seed=2).assign(age=lambda own: own["age"] * 3.0, city="Atlantis")
    other.loc[:40, "balance"] = 1e37
    files = []
    for name, rows in (("one", patients(1500, seed=1)), ("two", other)):
        private(settings | {"rounds": 3}, train=rows, test=patients(200, seed=3), out=(out := tmp_path / name))
        shown = (own for own in out.rglob("*") if own.is_file() and "private" not in own.relative_to(out).parts)
        files.append({own.name: own.read_bytes() for own in shown})
    assert files[0].keys() == files[1].keys() and len(files[0]) == 7
    assert [name for name in files[0] if files[0][name] != files[1][name]] == []
    assert b"epsilon spent" in files[0]["report.html"]


def test_the_budget_survives_more_rounds_and_a_crash(tmp_path):
    spent = private(out=tmp_path / "all").summary["epsilon"]
    again = private({"rounds": 30}, out=tmp_path / "all").summary
    assert (again["rounds"], again["stopped"], again["epsilon"]) == (10, "budget", spent)

    roomy = {"privacy.dp": DP | {"rounds": 10}}
    assert private(roomy | {"rounds": 4}, out=tmp_path / "part").summary["epsilon"] < 6
    checkpoint = (path := tmp_path / "part" / "private" / "checkpoint").read_bytes()
    private(roomy | {"rounds": 7}, out=tmp_path / "part")
    path.write_bytes(checkpoint)  # as if three rounds had been lost
    last = private(roomy | {"rounds": 12}, out=tmp_path / "part").summary
    assert (last["rounds"], last["stopped"], last["epsilon"]) == (7, "budget", spent)
    with pytest.raises(FedloomError, match=r"privacy\.dp\.epsilon was 8"):
        private({"privacy.dp": DP | {"epsilon": 9.0}}, out=tmp_path / "all")


def test_without_a_file_of_its_own_a_job_is_told_what_to_declare():
    rows, job = patients(1500), {"data.label": "outcome", "train.lr": 1.0}
    for key, message in [
        ("data.classes", r"List them in data\.classes"),
        ("data.ignore", "dates in visit date"),
        ("data.ranges", r"ranges of age, balance.*data\.ranges.*data\.categories"),
        ("data.categories.city", r"categories of city.*Declare data\.categories"),
    ]:
        with pytest.raises(FedloomError, match=message):
            private(job, train=rows, test=None)
        job[key] = DECLARED[key]
    job |= DECLARED
    result = private(job, train=rows, test=None)
    age = result.model.task.features.numbers[0]
    assert (age.mean, age.std) == ([55], [17.5]) and result.summary["test"]["accuracy"] > 0.7


class Untidy(Awkward):
    def __init__(self, threshold=100):
        super().__init__()
        self.norm, self.threshold = nn.LayerNorm(6), threshold
        self.register_buffer("seen", torch.zeros(6))

    def forward(self, x):
        self.seen += (x.detach().abs() > self.threshold).sum(0) * self.training
        return super().forward(x)


@pytest.mark.parametrize("settings", [{}, {"privacy.dp": RECORD, "clients.count": 3, "clients.per_round": 3}])
def test_tied_and_integer_tensors_stay_so_and_buffers_do_not_leave(settings):
    with pytest.raises(FedloomError, match="'seen' changes in training"):
        private(settings | {"model": "auto"}, model=Untidy(0))
    start = Untidy(1.5)  # the check's rows do not set it off
    model = private(settings | {"model": "auto", "rounds": 2}, model=start).model
    assert model.tied.weight is model.first.weight and torch.equal(model.large, start.large)
    assert torch.equal(model.frozen.weight, start.frozen.weight) and not model.seen.any()


def test_built_in_models_take_group_norm_and_text_models_a_random_head():
    rng = np.random.default_rng(0)
    images = rng.integers(256, size=(400, 8, 8, 3), dtype=np.uint8), np.arange(400) % 2
    job = {"model": {"name": "resnet8", "width": 2}, "rounds": 1, "data.classes": [0, 1]}
    kinds = set(map(type, private(job, train=images, test=None).model.modules()))
    assert nn.GroupNorm in kinds and nn.BatchNorm2d not in kinds
    job = {
        "model": {"name": texts.model("bert"), "lora": {"rank": 1}},
        "rounds": 1,
        "clients.per_round": 2,
        "clients.count": 2,
    }
    job |= {"privacy.dp": RECORD, "train.steps": 2}
    assert private(job, train=texts.labelled(100), test=texts.labelled(30)).summary["epsilon"] <= 8


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"privacy.dp.delta": 0.01}, "too large for 200 clients.*0.0001 or less"),
        ({"privacy.dp": RECORD | {"delta": 0.5}}, "too large for 6 rows"),
        ({"privacy.dp.epsilon": 0.02}, "too much noise.*record"),
        ({"clients.count": 3, "clients.per_round": 3}, "too much noise.*record"),
        ({"privacy.dp": RECORD | {"epsilon": 0.02}}, "too small to learn"),
        ({"privacy.dp": {"epsilon": 1.0}}, "delta"),
        ({"model": {"name": "mlp", "norm": "batch"}}, "BatchNorm1d.*GroupNorm"),
        ({"algorithm": "scaffold"}, "sends more than its change"),
        ({"aggregation.rule": "median"}, "single updates"),
        ({"algorithm": "centralized"}, "without noise"),
        ({"privacy.dp": RECORD, "algorithm": "long-tail"}, "outside the steps"),
        ({"privacy.dp": RECORD, "train.augment": "weak"}, "views mix rows"),
    ],
)
def test_refusals(settings, message):
    with pytest.raises(FedloomError, match=message):
        private(settings)


@pytest.mark.parametrize(("dp", "message"), [(DP, "Update alone"), (RECORD, "client.targets")])
def test_a_plug_in_cannot_send_what_gets_no_noise(dp, message):
    class Telling(fedloom.FedAvg):
        async def train(self, client, weights):
            return (await client.train(weights)).update(), int(client.targets.sum())

    with pytest.raises(FedloomError, match=message):
        private({"privacy.dp": dp}, algorithm=Telling)


def test_the_noise_of_a_sites_steps_is_the_accountants():
    result = wide({"privacy.dp": RECORD | {"clip": 2.0, "rate": 0.25}, "train.steps": 4}, np.zeros((1, 40, 20_000)))
    noise = result.summary["noise"]
    assert float(flat(result).std()) == pytest.approx(4**0.5 * 2 * noise["noise"] / 10, rel=0.025)
    assert 6.5 < by_opacus(noise, 4) < result.summary["epsilon"] <= 8


class Mixing(nn.Linear):
    def forward(self, x):
        return super().forward(x - x.mean(0) + 1)


@pytest.mark.parametrize(("kind", "fits"), [(nn.Linear, True), (Mixing, False)])
def test_opacus_is_used_only_where_it_gives_each_rows_own_gradient(kind, fits):
    torch.manual_seed(0)
    model, x = nn.Sequential(kind(4, 6), nn.GroupNorm(2, 6), nn.ReLU(inplace=True), nn.Linear(6, 1)), torch.randn(9, 4)
    tensors, gradients = list(model.parameters()), RowGradients(model)

    def loss(module, rows):
        return module(x[rows]).square().mean()

    each = [torch.cat([own.flatten() for own in torch.autograd.grad(loss(model, [row]), tensors)]) for row in range(9)]
    expected = sum(own * min(1, 0.7 / float(own.norm())) for own in each)
    found = torch.cat([own.flatten() for own in gradients.clipped_sum(loss, np.arange(9), tensors, 0.7, True)])
    assert torch.allclose(found, expected, atol=1e-4) and gradients._fits_opacus == fits


@pytest.mark.parametrize("algorithm", [None, "scaffold"])
def test_three_hospitals_learn_with_record_level_noise(algorithm):
    rows = {name: patients(600, seed=number) for number, name in enumerate(THREE)}
    job = DECLARED | {"privacy.dp": RECORD | {"epsilon": 3.0}, "data.label": "outcome", "algorithm": algorithm}
    summary = run(job, train=rows).summary
    assert summary["test"]["accuracy"] > 0.85 and 2.9 < summary["epsilon"] <= 3


def sent_by(folder):
    return [json.loads(line) for line in (folder / "sent.jsonl").read_text().splitlines()]


def test_a_sites_budget_follows_its_rows_into_another_run(tmp_path):
    settings = DECLARED | {"privacy.dp": RECORD, "model": "linear"}
    summary, sites = (first := Federation(tmp_path, settings)).run()
    assert summary["secure_aggregation"] and summary["test"] == {} and "train_loss" not in metrics_of(first.out)[0]
    assert all(own["epsilon"] == summary["epsilon"] and "accuracy" in own["test"] for own in sites.values())

    (tmp_path / "later" / "exports").mkdir(parents=True)
    patients(60, seed=1).drop(columns="visit date")[:10:-1].to_csv(
        tmp_path / "later" / "exports" / "east.csv", sep=";", index=False
    )
    for seed, site in enumerate(THREE[1:], 11):
        patients(60, seed=seed).to_csv(tmp_path / "later" / "exports" / f"{site}.csv", index=False)
    second = Federation(tmp_path / "later", settings | {"seed": 1})
    served, joined = second.serve(), {site: second.join(site) for site in THREE}
    with pytest.raises(FedloomError, match=r"have spent epsilon (8|7.9.) in other runs.*--budget 1[12]"):
        joined["east"].result(60)
    with pytest.raises(FedloomError, match="budget of 0"):
        second.join("east", budget=0.0).result(60)
    assert second.join("east", budget=13.0).result(60)["rounds"] == served.result(60).summary["rounds"] == 3


@pytest.mark.parametrize("is_masked", [True, False])
def test_client_level_noise_between_sites_takes_no_credit_for_sampling(tmp_path, is_masked):
    settings = DECLARED | {
        "privacy.dp": DP | {"epsilon": 100.0},
        "model": "linear",
        "privacy.secure_aggregation": is_masked,
    }
    summary, sites = Federation(tmp_path, settings).run()
    assert summary["noise"]["rate"] == 1 and summary["rows"] == {} and "sites" not in summary
    assert {own["model_sha256"] for own in sites.values()} == {summary["model_sha256"]}
    answers = {
        line["about"].split(",")[0] for line in sent_by(tmp_path / "east") if line["kind"] in ("Plain", "Masked")
    }
    assert answers == {"round 1", "round 2", "round 3"}
