"""Runs in which most rows have no label."""

import tomllib

import numpy as np
import pandas as pd
import pytest
import texts
from federation import Federation
from support import ROOT, SHARED, blobs, command, flat, needs_shared, patients, run, sha, summary_of, write_images

import fedloom
from fedloom.algorithms.client import Client
from fedloom.algorithms.client_rows import ClientRows
from fedloom.engine import splitting

METHODS = ("semi-supervised", "fedmatch", "fixmatch", "uda")
JOB = {"rounds": 4, "clients.count": 4, "model": {"name": "mlp", "hidden": [16], "norm": "batch"}}
AT_SERVER = {"clients.labels_per_class": 0, "server.labels_per_class": 10}
AT_CLIENTS = {"clients.labels_per_class": 2}
SCENARIOS = pytest.mark.parametrize("labels", [AT_SERVER, AT_CLIENTS], ids=["at the server", "at the clients"])


def few(name, settings, **arguments):
    return run(JOB | {"algorithm": name} | settings, **{"train": blobs(400), "test": blobs(300, seed=1)} | arguments)


def refusal(name, settings, **arguments):
    with pytest.raises(fedloom.FedloomError) as caught:
        few(name, settings, **arguments)
    return str(caught.value)


def with_gaps(frame, column, keep):
    """Only the first `keep` rows keep their label."""
    return frame.assign(**{column: frame[column].where(np.arange(len(frame)) < keep)})


@SCENARIOS
@pytest.mark.parametrize("name", METHODS)
def test_it_learns_and_reports_its_pseudo_labels(name, labels, tmp_path):
    summary = few(name, labels | {"rounds": 25}, out=tmp_path).summary
    assert summary["test"]["accuracy"] > 0.8
    assert summary["rows"]["labeled"] == 12 * labels["clients.labels_per_class"]
    assert 0.1 < summary["pseudo_labels"]["share"] <= 1 and summary["pseudo_labels"]["right"] > 0.8
    page = (tmp_path / "report.html").read_text()
    assert "got a pseudo-label" in page and "share of those that is right" in page


@SCENARIOS
@pytest.mark.parametrize("name", METHODS)
def test_hidden_labels_never_reach_the_model(name, labels, monkeypatch):
    settings = labels | {"algorithm.threshold": 0.4, "rounds": 8}
    honest, choose = few(name, settings), splitting.rows_left_labelled

    def shuffling(job, data, classes, labels, owners):
        is_labelled = choose(job, data, classes, labels, owners)
        labels[~is_labelled] = np.random.default_rng(0).permutation(labels[~is_labelled])
        return is_labelled

    monkeypatch.setattr(splitting, "rows_left_labelled", shuffling)
    shuffled = few(name, settings)
    assert sha(shuffled) == sha(honest)
    assert shuffled.summary["pseudo_labels"]["right"] < 0.5 < honest.summary["pseudo_labels"]["right"]


@pytest.mark.parametrize("name", METHODS)
def test_labels_that_are_shuffled_in_the_file_and_hidden_change_nothing(name, tmp_path):
    (x, y), (own_x, own_y) = blobs(400), blobs(30, seed=2)
    np.savez(tmp_path / "server.npz", x=own_x, y=own_y)
    settings = {"clients.labels_per_class": 0, "server.labeled": tmp_path / "server.npz"}
    shuffled = np.random.default_rng(0).permutation(y)
    assert sha(few(name, settings, train=(x, y))) == sha(few(name, settings, train=(x, shuffled)))


def test_other_algorithms_get_the_labelled_rows_alone_or_all_of_them():
    alone, revealed = (few("fedavg", {"clients.labels_per_class": own}).summary for own in (2, "all"))
    assert (alone["rows"]["train"], revealed["rows"]["train"]) == (24, 400) and "pseudo_labels" not in alone
    assert few("server-only", AT_SERVER).summary["test"]["accuracy"] > 0.8


@pytest.mark.parametrize("name", ["semi-supervised", "fedavg"])
def test_a_split_written_to_files_has_no_hidden_label_and_gives_the_same_model(name, tmp_path):
    patients(200).to_csv(tmp_path / "rows.csv", index=False)
    (job := tmp_path / "job.toml").write_text(
        f'rounds = 3\n[data]\ntrain = "rows.csv"\nlabel = "outcome"\n[algorithm]\nname = "{name}"\n'
        "[clients]\ncount = 3\nlabels_per_class = 8\n"
    )
    assert command("partition", job, "--out", tmp_path / "parts").returncode == 0
    assert pd.read_parquet(tmp_path / "parts" / "clients")["outcome"].count() == 48
    assert flat(run(job=tmp_path / "parts" / "job.toml")).tolist() == pytest.approx(
        flat(run(job=job)).tolist(), abs=1e-4
    )


def test_a_comparison_without_client_labels_has_bounds_of_its_own(tmp_path):
    x, y = blobs()
    np.savez(tmp_path / "rows.npz", x=x, y=y)
    job = JOB | AT_SERVER | {"data.train": tmp_path / "rows.npz", "algorithm": "fixmatch", "runtime.workers": 1}
    rows = fedloom.compare(job, out=tmp_path / "out", progress=False).rows
    assert [row.name for row in rows] == ["server-only", "fixmatch", "centralized"]
    assert [row.trials[0].summary["rows"].get("labeled") for row in rows] == [0, 0, None]


def test_the_variant_follows_from_where_the_labels_are(tmp_path):
    def chosen(settings):
        few("fedmatch", settings | {"rounds": 1}, out=(out := tmp_path / str(len(list(tmp_path.iterdir())))))
        algorithm = tomllib.loads((out / "job.toml").read_text())["algorithm"]
        return algorithm["variant"], algorithm["validation_share"], algorithm["helper_every"]

    assert chosen(AT_SERVER) == ("reliability", 0.1, 1)
    assert chosen(AT_CLIENTS) == ("similarity", 0, 10)
    assert chosen(AT_SERVER | AT_CLIENTS) == ("reliability", 1, 1)


@SCENARIOS
def test_fedmatch_sends_fewer_bytes_than_dense_updates(labels):
    settings = labels | {"rounds": 12, "model.hidden": [200]}
    sparse, dense = few("fedmatch", settings).summary, few("fedavg", settings | AT_CLIENTS).summary
    assert sparse["bytes_up"] < dense["bytes_up"]
    assert sparse["bytes_up"] + sparse["bytes_down"] < dense["bytes_up"] + dense["bytes_down"]


def test_patience_lowers_the_rate_and_so_the_traffic():
    settings = AT_SERVER | {"rounds": 15, "train.lr": 0.5, "algorithm.threshold": 0.5}
    steady, slowed = (few("fedmatch", settings | own).history for own in ({}, {"algorithm.patience": 1}))
    assert slowed[0]["bytes_up"] == steady[0]["bytes_up"] and slowed[-1]["bytes_up"] < steady[-1]["bytes_up"]


def test_a_helper_sees_each_view_once(monkeypatch):
    seen, opinion = [], ClientRows.opinion

    def counting(rows, model, inputs):
        if not any(own.requires_grad for own in model.parameters()):
            seen.extend((model, tuple(row)) for row in inputs.tolist())
        return opinion(rows, model, inputs)

    monkeypatch.setattr(ClientRows, "opinion", counting)
    few("fedmatch", AT_SERVER | {"train.epochs": 3, "train.augment": "none", "algorithm.threshold": 0.0, "rounds": 2})
    assert len(seen) == len(set(seen)) == 2 * 370


def test_a_client_that_lost_its_copy_gets_a_new_one(monkeypatch):
    begin = Client.__init__

    def forgetful(client, number, rows, setting, read_state):
        begin(client, number, rows, setting, (lambda: None) if (number, setting.round) == (1, 2) else read_state)

    monkeypatch.setattr(Client, "__init__", forgetful)
    history = few("fedmatch", AT_CLIENTS).history
    assert history[1]["bytes_up"] < 0.85 * min(history[0]["bytes_up"], history[2]["bytes_up"])


@pytest.mark.parametrize("name", METHODS)
def test_clients_without_labels_confident_rows_or_unlabelled_rows_take_part(name):
    x, y = blobs(90)
    gaps = np.full(30, np.nan)
    clients = [(x[:30], y[:30] * 1.0), (x[30:60], gaps), (x[60:61], gaps[:1]), (x[61:], np.r_[2, gaps[2:]])]
    for threshold in (0.0, 1.0):
        result = few(name, {"algorithm.threshold": threshold, "train.batch_size": 29}, train=clients)
        assert [line["clients"] for line in result.history] == [4] * 4 and flat(result).isfinite().all()


def test_a_stream_brings_each_part_in_turn():
    seen = []

    class Watching(fedloom.FedAvg):
        takes_unlabeled = True

        async def train(self, client, weights):
            seen.append(
                (client.rows, set(client.unlabeled.view(np.arange(len(client.unlabeled)), "none")[:, 0].tolist()))
            )
            return await super().train(client, weights)

    settings = {"clients.count": 1, "train.stream": {"parts": 3, "rounds": 2}, "rounds": 7}
    run(JOB | AT_CLIENTS | settings, train=blobs(96), test=blobs(), algorithm=Watching())
    labelled, parts = zip(*seen, strict=True)
    assert set(labelled) == {6} and parts[0] == parts[1] and parts[4] == parts[5] == parts[6]
    assert list(map(len, parts)) == [30] * 7 and len(parts[0] | parts[2] | parts[4]) == 90


@pytest.mark.parametrize("name", METHODS[:2])
def test_rows_with_an_empty_label_are_the_unlabelled_data(name, tmp_path):
    with_gaps(patients(300), "outcome", 80).to_csv(tmp_path / "rows.csv", index=False)
    job = {"data.train": tmp_path / "rows.csv", "data.label": "outcome", "algorithm": name, "rounds": 30}
    summary = run(job, test=patients(200, seed=5)).summary
    assert (summary["rows"]["train"], summary["rows"]["labeled"]) == (300, 80) and summary["test"]["accuracy"] > 0.75
    assert list(summary["pseudo_labels"]) == ["share"]


@pytest.mark.parametrize("blank", [lambda frame: frame.drop(columns="label"), lambda frame: frame.assign(label=None)])
def test_the_clients_need_no_label_at_all(blank, tmp_path, caplog):
    blank(texts.labelled(200)).to_csv(tmp_path / "rows.csv", index=False)
    texts.labelled(120, seed=1).to_csv(tmp_path / "server.csv", index=False)
    job = {"data.train": tmp_path / "rows.csv", "server.labeled": tmp_path / "server.csv", "model": "lstm"}
    job |= {"algorithm": "semi-supervised", "data.task": "text-classification", "rounds": 8}
    assert run(job, test=texts.labelled(90, seed=2)).summary["test"]["accuracy"] > 0.8
    assert run(job | {"rounds": 1}).summary["test"] == {} and "the model is not scored" in caplog.text


def test_unlabelled_rows_of_a_person_who_is_scored_are_left_out():
    frame = with_gaps(pd.concat([patients(100)] * 2), "outcome", 100)
    rows = run({"data.label": "outcome", "algorithm": "fixmatch", "rounds": 1}, train=frame).summary["rows"]
    assert (rows["train"], rows["labeled"], rows["test"]) == (160, 80, 20)


def test_images_outside_any_class_folder_are_unlabelled(tmp_path):
    folder = write_images(tmp_path / "images")
    for number, path in enumerate(sorted(write_images(tmp_path / "more", seed=1).glob("*/*"))):
        path.rename(folder / f"{number}{path.suffix}")
    job = {"data.train": folder, "algorithm": "fedmatch", "rounds": 2, "data.test_fraction": 0, "model.name": "resnet8"}
    assert run(job).summary["rows"] == {"train": 48, "labeled": 24}


def test_impossible_labels_are_refused_before_training():
    x, y = blobs()
    assert "hides every label, and the server has none" in refusal("fedmatch", {"clients.labels_per_class": 0})
    assert "fedavg trains on the clients' labels" in refusal("fedavg", AT_SERVER)
    assert "needs 160 rows of each class, but '1' has 133" in refusal("fedmatch", {"clients.labels_per_class": 40})
    assert 'a whole number from 0 on, or "all"' in refusal("fedmatch", {"clients.labels_per_class": -1})
    assert "no row has a label" in refusal("semi-supervised", {}, train=(x, y * np.nan))
    partly = x, np.where(y == 2, np.nan, y)
    assert "no training row has the label '2'" in refusal("uda", {"data.classes": [0, 1, 2]}, train=partly)
    assert "needs labelled rows at the server" in refusal("fedmatch", {"algorithm.variant": "reliability"})
    assert "none can validate" in refusal("fedmatch", AT_SERVER | {"server.labels_per_class": 1})
    assert "needs one class for each row" in refusal("fixmatch", {}, train=(x, x[:, 0]), test=None)
    assert "needs classes" in refusal("fedavg", AT_CLIENTS, train=(x, x[:, 0]), test=None)


@pytest.mark.parametrize("name", METHODS[:2])
def test_sites_without_labels_learn_from_the_servers(name, tmp_path, capsys):
    patients(60, seed=8).to_csv(tmp_path / "checked.csv", index=False)
    patients(150, seed=9).to_csv(tmp_path / "test.csv", index=False)
    job = {"algorithm.name": name, "server.labeled": "checked.csv", "data.test": "test.csv", "rounds": 15}
    federation = Federation(tmp_path, job | {"train.lr": None, "privacy.secure_aggregation": name != "fedmatch"})
    patients(80, seed=1).drop(columns="outcome").to_csv(federation.rows("east"), index=False)
    for seed, site in enumerate(("north", "south"), 2):
        with_gaps(patients(80, seed=seed), "outcome", 0).to_csv(federation.rows(site), index=False)
    summary, sites = federation.run()
    assert (summary["rows"]["train"], summary["rows"]["labeled"]) == (240, 0) and federation.clients() == [3] * 15
    assert summary["test"]["accuracy"] > 0.75 and summary["pseudo_labels"]["share"] > 0
    assert ("OTHER SITES GET" in capsys.readouterr().out) == (name == "fedmatch")
    assert {own["model_sha256"] for own in sites.values()} == {summary["model_sha256"]}


def test_sites_with_few_labels_train_as_their_simulation_does(tmp_path):
    federation = Federation(tmp_path, {"algorithm.name": "semi-supervised"})
    for seed, (site, keep) in enumerate(zip(federation.sites, (0, 60, 70), strict=True)):
        with_gaps(patients(120, seed=seed + 1), "outcome", keep).to_csv(federation.rows(site), index=False)
    summary, _ = federation.run()
    simulated = run(job=federation.job)
    assert summary["secure_aggregation"] and summary["rows"]["labeled"] == simulated.summary["rows"]["labeled"]
    real = fedloom.load(federation.out / "model").network.parameters()
    assert [v for own in real for v in own.flatten().tolist()] == pytest.approx(flat(simulated).tolist(), abs=1e-3)
    assert summary_of(tmp_path / "north")["alone"]


@needs_shared
@pytest.mark.parametrize("job", sorted((ROOT / "examples" / "few-labels").glob("*.toml")), ids=lambda path: path.stem)
def test_the_papers_protocols_start(job, tmp_path):
    pd.read_parquet(next((SHARED / "data" / "cifar10").glob("test-*"))).head(400).to_parquet(tmp_path / "rows.parquet")
    small = {"data.train": tmp_path / "rows.parquet", "data.test": None, "rounds": 2, "model.width": 2}
    small |= {"clients.count": 3, "clients.per_round": 2} | ({"model.hidden": 8} if "workshop" in job.stem else {})
    small |= (
        {"server.labels_per_class": 4} if "labels_per_class = 0" in job.read_text() or "workshop" in job.stem else {}
    )
    result = run(small, job=job)
    assert flat(result).isfinite().all() and result.summary["bytes_up"] > 0
