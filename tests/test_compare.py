import json
import statistics

import pandas as pd
import pytest
from support import ROOT, command, patients, run, write_job

import fedloom
from fedloom.engine.rounds import Rounds
from fedloom.workflows.entries import parse_sweep


def compare(job, out, overrides=None, **arguments):
    return fedloom.compare(
        job, out=out, progress=False, overrides={"runtime.workers": 1} | (overrides or {}), **arguments
    )


def test_the_table_is_that_of_single_runs_on_one_split(job_file, tmp_path, monkeypatch):
    arguments = {"algorithms": ["fedavg", "fedprox"], "seeds": 2, "overrides": {"algorithm.mu": 0.5}}
    compare(job_file, tmp_path / "out", **arguments)
    table = pd.read_csv(tmp_path / "out" / "results.csv").set_index("entry")
    settings = {"algorithm": {"name": "fedprox", "mu": 0.5}, "data.split_seed": 0}
    losses = [run(settings | {"seed": seed}, job=job_file).summary["test"]["loss"] for seed in (0, 1)]
    assert table.loc["fedprox", ["loss", "loss_std"]].tolist() == pytest.approx(
        [statistics.mean(losses), statistics.stdev(losses)]
    )
    assert table.loc["fedprox", "settings"] == "algorithm.mu=0.5" and table["seconds"].min() > 0

    trained, train = [], Rounds.run
    monkeypatch.setattr(Rounds, "run", lambda *arguments: trained.append(1) or train(*arguments))
    assert len(compare(job_file, tmp_path / "out", **arguments | {"seeds": 3}).rows[0].trials) == 3
    assert len(trained) == 2


def test_entries_grids_plug_ins_and_divergence(tmp_path):
    job = write_job(
        tmp_path,
        '[compare."tuned_1"]\nalgorithm = "fedavg"\ngrid = { train.lr = [1e-6, 0.2, 1e30] }\n'
        '[compare.wild]\nalgorithm = { name = "fedavgm", beta = 0.5 }\ntrain.lr = 1e30\n',
    )
    names = ["tuned_1", "wild", f"{ROOT}/examples/sign_vote.py:SignVote"]
    tuned, wild, own = compare(job, tmp_path / "out", algorithms=names, seeds=2).rows
    assert [trial.job["train"]["lr"] for trial in tuned.trials] == [0.2, 0.2] and len(tuned.grid) == 3
    assert (wild.diverged, wild.score("accuracy"), own.name) == ([0, 1], None, "SignVote")
    assert own.summaries[0]["rows"] == tuned.summaries[0]["rows"] == {"train": 173, "test": 48, "validation": 19}
    assert pd.read_csv(tmp_path / "out" / "results.csv")["diverged_seeds"][1] == "0 1"
    latex = (tmp_path / "out" / "results.tex").read_text()
    assert r"tuned\_1 & " in latex and r"$\pm$" in latex


def test_a_sweep_reaches_only_the_algorithms_that_have_the_key(job_file, tmp_path):
    sweep = {"alpha": [0.1, 10], "algorithm.mu": [1]}
    rows = compare(
        job_file,
        tmp_path / "out",
        {"clients.partition": {"name": "dirichlet", "alpha": 1}},
        algorithms=["fedavg", "fedprox"],
        sweep=sweep,
    ).rows
    jobs = [row.trials[0].job for row in rows]
    assert [(job["clients"]["partition"]["alpha"], job["algorithm"].get("mu")) for job in jobs] == [
        (0.1, None),
        (0.1, 1),
        (10, None),
        (10, 1),
    ]


def test_the_jobs_parameters_stay_with_the_jobs_algorithm(tmp_path):
    job = write_job(tmp_path, '[algorithm]\nname = "fedopt"\nlr = 0.03\n')
    rows = compare(job, tmp_path / "out", algorithms=["fedopt", "fedavgm"]).rows
    assert [row.trials[0].job["algorithm"]["lr"] for row in rows] == [0.03, 1]


def test_each_site_learns_what_federating_gains_it(tmp_path):
    (tmp_path / "sites").mkdir()
    for seed, rows in enumerate([20, 30, 600]):
        patients(rows, seed).to_csv(tmp_path / "sites" / f"=site{seed}.csv", index=False)
    (tmp_path / "job.toml").write_text(
        'rounds = 20\n[data]\ntrain = "sites"\ntest_fraction = 0.5\n[stop]\nmetric = "loss"\n'
    )
    done = command("compare", "job.toml", "--out", "out", cwd=tmp_path)
    assert "fedavgm beats training alone for" in done.stdout and "=site0" in done.stdout
    table = pd.read_csv(tmp_path / "out" / "clients.csv").pivot(index="client", columns="entry", values="loss")
    assert list(table.index) == ["'=site0", "'=site1", "'=site2"] and list(table) == ["alone", "fedavgm", "pooled"]
    assert (table["fedavgm"] < table["alone"])[:2].all()
    summary = json.loads((tmp_path / "out/runs/fedavgm/seed-0/summary.json").read_text())
    weighted = (
        sum(c["scores"]["loss"] * c["test_rows"] for c in summary["details"]["clients"]) / summary["rows"]["test"]
    )
    assert weighted == pytest.approx(summary["test"]["loss"], rel=1e-4)


@pytest.mark.parametrize(
    ("extra", "arguments", "message"),
    [
        ("", {"algorithms": ["fedavg", "fedprx"]}, "Did you mean 'fedprox'"),
        ("", {"algorithms": ["fedavg"], "sweep": {"algorithm.mu": [1]}}, "no algorithm in this comparison"),
        ("", {"sweep": {"train.lr": [0.1, -1]}}, "train.lr = -1"),
        ("[compare.fedavg]\nclients.count = 3", {}, "share one split"),
        ("[compare.fedavg]\ngrid = { train.lr = 3 }", {}, "list of values"),
    ],
)
def test_a_mistake_in_any_entry_comes_before_any_training(tmp_path, extra, arguments, message):
    with pytest.raises(fedloom.FedloomError, match=message):
        compare(write_job(tmp_path, extra), tmp_path / "out", **arguments)
    assert not (tmp_path / "out").exists()


def test_sweep_values_are_toml_or_else_text():
    assert parse_sweep("a=0.1,1") == ("a", [0.1, 1]) and parse_sweep("a=iid, shards") == ("a", ["iid", "shards"])
    assert parse_sweep("a=[8],[8,8]") == ("a", [[8], [8, 8]])


@pytest.mark.parametrize("key", ["lr", "train.lr"])
def test_a_swept_rate_counts_as_set_by_hand_under_either_name(job_file, tmp_path, key):
    rows = compare(job_file, tmp_path / "out", sweep={key: [0.1]}).rows
    assert [row.name for row in rows] == ["local", "fedavg", "centralized"]
