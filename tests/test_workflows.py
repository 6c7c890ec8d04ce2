"""init, partition, evaluate and predict."""

import json
import shutil
import subprocess
import sys
import tomllib

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import metrics
from support import blobs, command, patients, run, sha, write_images
from torch import nn

import fedloom
from fedloom.workflows.init import write_job
from fedloom.workflows.partition import write_partition
from fedloom.workflows.predictions import write_predictions


def test_from_a_folder_of_exports_to_predictions(tmp_path):
    (tmp_path / "exports").mkdir()
    for seed, site in enumerate(["north", "south", "west"]):
        patients(150, seed).to_csv(tmp_path / "exports" / f"{site}.csv", index=False, sep=";", decimal=",")
    new = patients(60, 7).assign(patient_id=[f"{n:03d}" for n in range(60)], remark="x").iloc[:, ::-1]
    new.loc[0, "city"] = "Oslo"
    new.to_excel(tmp_path / "new.xlsx", index=False)

    said = command("init", "exports", cwd=tmp_path).stdout
    assert "Label: outcome" in said and "Dates: visit date" in said and "Clients: 3" in said
    assert command("run", "job.toml", "--out", "run", cwd=tmp_path).returncode == 0
    shutil.move(tmp_path / "run" / "model", tmp_path / "moved")
    shutil.rmtree(tmp_path / "exports")
    assert command("predict", "moved", "new.xlsx", "--out", "out.csv", cwd=tmp_path).returncode == 0
    scores = json.loads(command("evaluate", "moved", "new.xlsx", "--json", cwd=tmp_path).stdout)

    out = pd.read_csv(tmp_path / "out.csv", dtype={"patient_id": str})
    assert list(out) == ["patient_id", "prediction", "probability_sick", "probability_well"]
    assert out["patient_id"].tolist() == new["patient_id"].tolist()
    assert scores["test"]["accuracy"] == metrics.accuracy_score(new["outcome"], out["prediction"]) > 0.85
    assert scores["test"]["auc"] == pytest.approx(
        metrics.roc_auc_score(new["outcome"], out["probability_well"]), abs=2e-3
    )
    assert scores["details"]["confusion"] == metrics.confusion_matrix(new["outcome"], out["prediction"]).tolist()
    assert fedloom.load(tmp_path / "moved").predict(new).tolist() == out["prediction"].tolist()


def test_init_guesses_splits_sites_and_the_last_column(tmp_path):
    frame = patients(200).rename(columns={"outcome": 'state"\n[x]'}).rename(columns={"patient_id": "id"})
    frame.insert(0, "Hospital", ["a", "b"] * 100)
    frame[:150].to_parquet(tmp_path / "train.parquet")
    frame[150:].to_parquet(tmp_path / "test.parquet")
    findings = write_job([str(tmp_path)], {"rounds": 2}, tmp_path / "jobs" / "job.toml")
    assert tomllib.loads((tmp_path / "jobs" / "job.toml").read_text()) == {
        "rounds": 2,
        "data": {
            "train": "../train.parquet",
            "test": "../test.parquet",
            "label": 'state"\n[x]',
            "task": "tabular-classification",
        },
        "clients": {"partition": {"name": "column", "column": "Hospital"}},
    }
    assert any("only a guess" in finding for finding in findings)
    assert run(job=tmp_path / "jobs" / "job.toml").summary["rows"] == {"train": 150, "test": 50}
    with pytest.raises(fedloom.FedloomError, match="exists"):
        write_job([str(tmp_path)], {}, tmp_path / "jobs" / "job.toml")


def pooled_table(folder):
    frame = patients(400).assign(patient_id=[f"{n % 130:03d}" for n in range(400)], site=["../x", "b", "B", "=c"] * 100)
    frame.loc[20:30, "outcome"] = None
    frame.to_csv(folder / "rows.csv", index=False)
    return folder / "rows.csv"


def pooled_arrays(folder):
    np.savez(
        folder / "rows.npz",
        x=np.random.default_rng(0).integers(256, size=(90, 6, 6), dtype=np.uint8),
        y=np.arange(90) % 3,
    )
    return folder / "rows.npz"


@pytest.mark.parametrize(
    ("source", "settings"),
    [
        (
            pooled_table,
            {"clients.count": 12, "clients.partition": "dirichlet", "stop.patience": 5, "server.labels_per_class": 3},
        ),
        (pooled_table, {"clients.partition": {"name": "column", "column": "site"}, "data.group": False}),
        (pooled_table, {"data.label": "balance", "seed": 3}),
        (pooled_arrays, {"data.imbalance": 4, "clients.partition": "shards", "model": "cnn"}),
        (lambda folder: write_images(folder / "photos"), {"model": "linear"}),
    ],
)
def test_partition_writes_files_that_give_the_same_run(tmp_path, source, settings):
    job = {"rounds": 2, "data.train": source(tmp_path), "runtime.precision": "fp32"} | settings
    original = run(job)
    division = write_partition(job, {}, tmp_path / "parts")
    parts = shutil.move(tmp_path / "parts", tmp_path / "moved")
    assert (
        len(list((parts / "clients").iterdir())) == len(division.population)
        and "<svg" in (parts / "split.html").read_text()
    )
    again = run(job=parts / "job.toml")
    assert (sha(again), again.summary["rows"]) == (sha(original), original.summary["rows"])
    assert again.summary["test"] == pytest.approx(original.summary["test"])
    assert [c["test_rows"] for c in again.summary["details"]["clients"]] == [
        c["test_rows"] for c in original.summary["details"]["clients"]
    ]
    with pytest.raises(fedloom.FedloomError, match="is not empty"):
        write_partition(job, {}, parts)


def test_labels_cannot_become_formulas_and_codes_keep_their_zeros(tmp_path):
    x, y = blobs(classes=4)
    frame = pd.DataFrame(x).add_prefix("x").assign(id="@A1", label=np.array(["=1+1", "007", "-1", "7"])[y])
    frame.to_csv(path := tmp_path / "rows.csv", index=False)
    run({"rounds": 20}, train=path, out=tmp_path / "run")
    model = fedloom.load(tmp_path / "run")
    for name in ("out.csv", "out.jsonl", "out.parquet"):
        assert write_predictions(model, [str(path)], tmp_path / name) == 240
    out = pd.read_csv(tmp_path / "out.csv", dtype=str)
    assert set(out["prediction"]) == {"'=1+1", "007", "-1", "7"} and set(out["id"]) == {"'@A1"}
    lines = [json.loads(line)["prediction"] for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert pd.read_parquet(tmp_path / "out.parquet")["prediction"].tolist() == lines and "=1+1" in lines
    with pytest.raises(fedloom.FedloomError, match="is the input file"):
        write_predictions(model, [str(path)], path)
    with pytest.raises(fedloom.FedloomError, match="has no column 'x3'"):
        model.predict(frame.drop(columns="x3"))


def test_one_row_with_gaps_gets_the_prediction_it_gets_among_others(tmp_path):
    frame = patients()
    run({"rounds": 3, "data.label": "balance"}, train=frame, out=tmp_path / "run")
    model = fedloom.load(tmp_path / "run")
    for row in (3, 5, 8):
        frame[row : row + 1].drop(columns="balance").to_csv(tmp_path / "one.csv", index=False)
        assert model.predict(tmp_path / "one.csv") == pytest.approx(model.predict(frame)[row], rel=1e-4)


def test_predictions_for_images_name_their_files(tmp_path):
    run({"rounds": 10}, train=write_images(tmp_path / "photos"), out=tmp_path / "run")
    new = write_images(tmp_path / "new", count=3, seed=5)
    model = fedloom.load(tmp_path / "run")
    write_predictions(model, [str(new / "light")], tmp_path / "out.csv")
    out = pd.read_csv(tmp_path / "out.csv")
    assert [name.rpartition("/")[2] for name in out["image"]] == ["0.JPG", "1.png", "2.JPG"]
    assert set(out["prediction"]) == {"light"} and model.evaluate(new)["test"]["accuracy"] == 1
    assert model.predict(new / "dark" / "1.png").tolist() == ["dark"]


@pytest.mark.parametrize(
    "model",
    [{"name": "mlp", "norm": "layer"}, "cnn", {"name": "resnet8", "norm": "group"}, {"name": "resnet50", "width": 4}],
)
def test_the_exported_network_loads_with_torch_alone(tmp_path, model):
    images = np.random.default_rng(0).integers(256, size=(12, 70, 70, 3), dtype=np.uint8)
    result = run({"rounds": 1, "model": model, "train.lr": 1e-3}, train=(images, np.arange(12) % 2), out=tmp_path)
    code = (
        "import sys, torch, safetensors.torch, network\n"
        "model = network.build().eval()\n"
        "model.load_state_dict(safetensors.torch.load_file('model.safetensors'))\n"
        "assert 'fedloom' not in sys.modules\n"
        "print(model(torch.ones(1, 3, 70, 70))[0, 0].item())"
    )
    found = float(subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path / "model"))
    assert found == pytest.approx(result.model.network(torch.ones(1, 3, 70, 70))[0, 0].item(), rel=1e-4)


def test_code_in_a_model_from_elsewhere_runs_only_when_trusted(job_file, tmp_path, monkeypatch):
    (tmp_path / "own.py").write_text("import torch\ndef build(outputs):\n    return torch.nn.Linear(6, outputs)\n")
    expected = run({"model": "own.py:build"}, job=job_file, out=tmp_path / "run").predict(blobs()[0])
    (tmp_path / "own.py").unlink()
    assert (fedloom.load(tmp_path / "run").predict(blobs()[0]) == expected).all()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another account"))
    with pytest.raises(fedloom.FedloomError, match="--trust-code"):
        fedloom.load(tmp_path / "run")
    assert (fedloom.load(tmp_path / "run", trust_code=True).predict(blobs()[0]) == expected).all()


def test_a_model_passed_from_python_is_named_again_to_load(tmp_path):
    result = run({"rounds": 2}, train=blobs(), test=blobs(seed=1), model=lambda: nn.Linear(6, 3), out=tmp_path)
    with pytest.raises(fedloom.FedloomError, match="model= in Python"):
        fedloom.load(tmp_path)
    loaded = fedloom.load(tmp_path, model=lambda: nn.Linear(6, 3))
    assert torch.equal(loaded.network.weight, result.model.weight)
    assert loaded.evaluate(blobs(seed=1))["test"] == pytest.approx(result.summary["test"])


def test_a_damaged_or_newer_model_is_refused(job_file, tmp_path):
    run(job=job_file, out=tmp_path / "run")
    (tmp_path / "run" / "model" / "model.safetensors").write_bytes(b"x")
    with pytest.raises(fedloom.FedloomError, match="damaged"):
        fedloom.load(tmp_path / "run")
    (tmp_path / "run" / "model" / "config.json").write_text('{"format": 99}')
    with pytest.raises(fedloom.FedloomError, match="Upgrade"):
        fedloom.load(tmp_path / "run")


def test_tensorboard_gets_each_round(job_file, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    for rounds in (2, 4):
        history = run({"tensorboard": True, "rounds": rounds}, job=job_file, out=tmp_path / "run").history
    events = EventAccumulator(str(tmp_path / "run" / "tensorboard")).Reload().Scalars("test/accuracy")
    assert [(e.step, e.value) for e in events] == [(x["round"], pytest.approx(x["test"]["accuracy"])) for x in history]


def test_rows_written_another_way_are_matched_or_pointed_out(caplog):
    frame = patients().assign(share=["30%", "60%"] * 60)
    model = run({"rounds": 5}, train=frame).model
    assert (model.probabilities(frame.astype({"smoker": int})) == model.probabilities(frame)).all()
    model.predict(frame.assign(city="Cologne", weight=frame["weight"] * 1000))
    assert "most values of 'city'" in caplog.text and "row 0: column 'weight' is far outside" in caplog.text
    with pytest.raises(fedloom.FedloomError, match="'share' is in bare numbers here"):
        model.predict(frame.assign(share=30))
