"""Which columns become inputs, and which rows go where."""

import numpy as np
import pandas as pd
import pytest
from support import patients, run

from fedloom import FedloomError
from fedloom.engine.dataset import load_dataset
from fedloom.engine.parts import Given, choose_parts
from fedloom.engine.splitting import divide
from fedloom.job.loading import load_job


def divided(frame, **settings):
    given = Given(train=frame)
    return divide(choose_parts(load_job({k.replace("_", ".", 1): v for k, v in settings.items()}, {}), given), given)


def test_ids_row_numbers_and_the_client_column_are_no_inputs():
    frame = patients().assign(site=list("abc") * 40, n=range(120), recordID=np.arange(120) * 7, paid=[0, 1] * 60)
    division, _ = divided(frame, clients_partition={"name": "column", "column": "Site"}, data_ignore="balance")
    assert division.data.input == ["age", "city", "paid", "smoker", "visit date", "weight"]
    assert division.client_names == ["a", "b", "c"]


@pytest.mark.parametrize("named", [False, True])
def test_a_persons_rows_stay_on_one_side_of_every_split(named):
    frame = patients(600).drop(columns="patient_id")
    column = "family" if named else "patient_id"
    frame[column] = np.random.default_rng(0).integers(150, size=600)
    settings = {"data_validation_fraction": 0.1, "server_labels_per_class": 5, "clients_partition": "dirichlet"}
    division, tables = divided(frame, **settings | ({"data_group": column} if named else {}))
    sides = [tables[name] for name in ("test", "validation", "server")]
    sides += [tables["train"].take(division.population.rows(k)) for k in range(len(division.population))]
    assert sum(len(side.text(column).counts()) for side in sides) == frame[column].nunique()
    assert sum(map(len, sides)) == 600 and column not in division.data.input


def test_ids_of_people_who_are_clients_are_not_shown():
    frame = patients().assign(patient_id=[f"secret-{n % 6}" for n in range(120)])
    summary = run({"rounds": 1, "clients.partition": {"name": "column", "column": "patient_id"}}, train=frame).summary
    assert len(summary["details"]["clients"]) == 6 and "secret" not in repr(summary)


def test_rows_without_a_label_are_kept_apart_and_reported(tmp_path, caplog):
    frame = patients()
    frame["outcome"] = (frame["outcome"] == "sick").astype(float)
    frame.loc[10:19, "outcome"] = np.nan
    frame.to_csv(tmp_path / "t.csv", index=False, na_rep="NA")
    for task in ({}, {"data.task": "tabular-classification"}):
        summary = run({"rounds": 1} | task, train=tmp_path / "t.csv").summary
        assert summary["rows"] == {"train": 88, "test": 22, "unlabeled": 10}
        assert [entry["name"] for entry in summary["details"]["classes"]] == ["0", "1"]
    assert "row 12: no label" in caplog.text


def test_scaling_and_categories_come_from_training_rows_alone():
    train, test = patients(), patients(seed=1).assign(age=1000, city="Oslo")
    given = Given(train=train, test=test)
    features = load_dataset(choose_parts(load_job({}, {}), given), given).task.features
    assert features.numbers[0].mean == [pytest.approx(train["age"].mean())]
    assert features.categories[0].names == ["köln", "new york", "st. paul, mn"]


def test_each_file_is_a_client_whatever_its_form(tmp_path):
    patients(50).to_csv(tmp_path / "north.csv", sep=";", decimal=",", index=False)
    patients(100, 1).rename(columns=str.upper).to_excel(tmp_path / "south.xlsx", index=False)
    patients(200, 2).iloc[:, ::-1].to_parquet(tmp_path / "west.parquet")
    (tmp_path / "README.txt").write_text("Exports of 2024")
    (tmp_path / "~$south.xlsx").write_text("lock")
    clients = run({"rounds": 1}, train=tmp_path).summary["details"]["clients"]
    assert [(c["name"], c["rows"], c["test_rows"]) for c in clients] == [
        ("north", 40, 10),
        ("south", 80, 20),
        ("west", 160, 40),
    ]
    assert len(run({"rounds": 1, "clients.count": 5}, train=tmp_path).summary["details"]["clients"]) == 5


def test_test_files_find_their_clients_by_name(tmp_path):
    for seed, name in enumerate(["a_train", "b_train", "b_test", "a_test"]):
        patients(30 + seed, seed).to_csv(tmp_path / f"{name}.csv", index=False)
    result = run({"rounds": 1}, train=f"{tmp_path}/*_train.csv", test=f"{tmp_path}/*_test.csv")
    assert [(c["name"], c["test_rows"]) for c in result.summary["details"]["clients"]] == [("a", 33), ("b", 32)]


def test_shards_of_one_export_are_pooled(tmp_path):
    for shard in range(3):
        patients(200, shard).to_parquet(tmp_path / f"train-0000{shard}-of-00003.parquet")
    clients = run({"rounds": 1}, train=f"{tmp_path}/*.parquet").summary["details"]["clients"]
    assert not any(client["own_rows"] for client in clients)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda frame: frame.drop(columns="age"), r"b\.csv has no column 'age', as other files do"),
        (lambda frame: frame.assign(age="old"), r"b\.csv, row 2: 'old' in column 'age' is not a number"),
    ],
)
def test_files_that_do_not_match_are_named(tmp_path, change, message):
    patients().to_csv(tmp_path / "a.csv", index=False)
    change(patients(seed=1)).to_csv(tmp_path / "b.csv", index=False)
    with pytest.raises(FedloomError, match=message):
        run({"rounds": 1}, train=tmp_path)


@pytest.mark.parametrize(
    ("labels", "task"),
    [
        (np.arange(300) % 3, "tabular-classification"),
        (np.arange(300) % 26, "tabular-classification"),
        (np.arange(300) % 3 + 0.5, "tabular-regression"),
        (np.arange(300) % 90 * 3, "tabular-regression"),
        (["007", "7", "3+"] * 100, "tabular-classification"),
    ],
)
def test_the_task_is_guessed_from_the_label(labels, task):
    division, _ = divided(pd.DataFrame({"x": np.sin(np.arange(300)), "y": labels}))
    assert division.data.task == task
    assert division.classes is None or len(division.classes.names) == len(set(labels))


def two_sites(folder, column, first, second):
    for name, values, seed in (("a", first, 0), ("b", second, 1)):
        patients(seed=seed).assign(**{column: values * (120 // len(values))}).to_csv(
            folder / f"{name}.csv", index=False
        )
    return folder


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (["70 kg", "80 kg"], ["140 lb"], r"b\.csv, row \d+: column 'extra' is in lb here, but in kg"),
        (["55 %", "60 %"], [55, 60], "is in bare numbers here, but in %"),
        (["007", "120"], [7, 120], r"b\.csv has 7 in column 'extra' where another file has 007"),
    ],
)
def test_sites_that_write_a_column_differently_are_refused(tmp_path, first, second, message):
    with pytest.raises(FedloomError, match=message):
        run({"rounds": 1}, train=two_sites(tmp_path, "extra", first, second))


def test_other_scales_and_spellings_are_pointed_out(tmp_path, caplog):
    assert (
        run({"rounds": 1}, train=two_sites(tmp_path, "extra", ["55%", "60%"], [0.55, 0.6]))
        and "extra" not in caplog.text
    )
    run({"rounds": 1}, train=two_sites(tmp_path, "extra", [1.2, 1.7], [1200, 1700]))
    assert "Check its unit and its decimal mark" in caplog.text
    run({"rounds": 1}, train=two_sites(tmp_path, "outcome", ["ill", "fit"], ["i", "f"]))
    assert "No label of a occurs in any other file" in caplog.text
    summary = run({"rounds": 1}, train=two_sites(tmp_path, "outcome", [True, False], [1, 0])).summary
    assert len(summary["details"]["classes"]) == 2


def test_long_repeated_numbers_are_people():
    frame = patients().assign(insured=np.random.default_rng(0).integers(4e9, 9e9, 30).repeat(4))
    division, _ = divided(frame)
    assert division.data.group == "insured" and "insured" not in division.data.input


def test_codes_that_look_like_one_number_stay_apart(tmp_path):
    patients().assign(outcome=["250.0", "250.00", "250.1", "250.10"] * 30).to_csv(tmp_path / "t.csv", index=False)
    summary = run({"rounds": 1, "data.task": "tabular-classification"}, train=tmp_path / "t.csv").summary
    assert len(summary["details"]["classes"]) == 4
