"""Training between parties, against the same arithmetic in clear and against scikit-learn on the pooled rows."""

import numpy as np
import pandas as pd
import pytest
from parties import PAIRS, job_for, people, pooled, shared_pair, split_of, thinned, train, write
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import log_loss, r2_score, roc_auc_score
from support import SHARED, command, needs_shared, sha

import fedloom
from fedloom import FedloomError
from fedloom.vertical import regression
from fedloom.vertical.letters import Total
from fedloom.workflows.init import write_job

THREE = ("bank", "shop", "clinic")
FEW_TREES = {"rounds": 4, "algorithm.depth": 2}


def in_clear(post, inputs):
    def correlate(share):
        if not post.leads:
            post.send(post.leader, Total(share))
        total = post.announce(lambda: Total(share + sum(own.values for own in post.gather(Total).values())), Total)
        return inputs.astype(np.float64).T @ total.values.astype(np.float64) / len(inputs)

    return correlate


@needs_shared
@pytest.mark.parametrize("pair", PAIRS)
def test_encrypted_training_equals_the_same_arithmetic_in_clear(pair, monkeypatch):
    frames, algorithm = shared_pair(pair)
    frames = thinned({name: own[:4000] for name, own in frames.items()})
    settings = {"data.id": frames["host"].columns[0]}
    encrypted = train(frames, algorithm, settings)
    assert encrypted.summary["parties"]["host"]["inputs"] == frames["host"].shape[1] - 1
    monkeypatch.setattr(regression, "_encrypted", in_clear)
    clear = train(frames, algorithm, settings)
    assert encrypted.summary["stopped"] == "converged"
    for name, part in encrypted.model.parts.items():
        assert abs(part.tensors["weights"] - clear.model.parts[name].tensors["weights"]).max() < 1e-4
    assert encrypted.summary["test"] == pytest.approx(clear.summary["test"], abs=1e-4)


def test_three_parties_reach_pooled_least_squares(tmp_path):
    frames = thinned(people(classes=0, names=THREE))
    result = train(frames, "vertical-linear", {"algorithm.l2": 1e-6}, out=tmp_path)
    rows, test = split_of(tmp_path, frames)
    expected = LinearRegression().fit(pooled(rows), rows["bank"]["y"]).predict(pooled(test))
    assert result.predict(test).astype(float) == pytest.approx(expected, abs=1e-3)
    assert result.summary["test"]["r2"] == pytest.approx(r2_score(test["bank"]["y"], expected), abs=1e-4)
    assert result.summary["stopped"] == "converged" and result.summary["alone"]["r2"] < 0.8
    for name, part in result.model.parts.items():
        assert part.columns.names == [f"{name}_{k}" for k in range(3)] and len(part.tensors["weights"]) == 3


@pytest.mark.parametrize("classes", [2, 4])
def test_probabilities_are_as_good_as_those_of_pooled_logistic_regression(tmp_path, classes):
    frames = people(2000, classes)
    result = train(frames, out=tmp_path)
    rows, test = split_of(tmp_path, frames)
    plain = LogisticRegression(alpha=0.01, solver="newton-cholesky").fit(pooled(rows), rows["bank"]["y"])
    loss = log_loss(test["bank"]["y"], result.model.probabilities(test))
    assert loss == pytest.approx(result.summary["test"]["loss"], abs=1e-4)
    assert loss < log_loss(test["bank"]["y"], plain.predict_proba(pooled(test))) + 0.04


@pytest.mark.parametrize(("classes", "names"), [(2, THREE), (3, THREE[:2]), (0, THREE[:2])])
def test_secureboost_is_as_good_as_pooled_trees_on_rows_with_gaps(tmp_path, classes, names):
    frames = people(1500, classes, names)
    frames["shop"].loc[frames["shop"]["shop_1"] > 58, "shop_1"] = np.nan
    result = train(frames, "secureboost", {"rounds": 6, "algorithm.depth": 2, "algorithm.bins": 16}, out=tmp_path)
    rows, test = split_of(tmp_path, frames)
    kind = HistGradientBoostingClassifier if classes else HistGradientBoostingRegressor
    plain = kind(max_iter=6, max_depth=2, learning_rate=0.3, l2_regularization=1, max_bins=16)
    score = plain.fit(pooled(rows), rows["bank"]["y"]).score(pooled(test), test["bank"]["y"])
    name = "accuracy" if classes else "r2"
    assert result.summary["test"][name] > max(score - 0.04, result.summary["alone"][name])
    if classes:
        assert (result.predict(test) == test["bank"]["y"]).mean() == pytest.approx(result.summary["test"][name])


@pytest.mark.parametrize(("algorithm", "settings"), [("vertical-logistic", {}), ("secureboost", FEW_TREES)])
def test_categories_gaps_outliers_and_constant_columns(algorithm, settings):
    frames, rng = people(800), np.random.default_rng(1)
    bank, shop = frames.values()
    shop["region"] = rng.choice(["north", "south", "Köln", None], 800)
    shop["limit"] = np.where(rng.random(800) < 0.3, np.nan, 1e15 * rng.random(800))
    bank["y"] = np.where((shop["region"] == "Köln") | shop["limit"].isna(), "yes", "no")
    shop["constant"], shop["empty"], bank["tiny"] = 7.0, np.nan, 1e-20 * rng.random(800)
    shop.loc[[3, 4], "shop_0"], bank.loc[5, "bank_1"] = [1e30, -1e30], 3e38
    result = train(frames, algorithm, settings)
    assert result.summary["test"]["accuracy"] > 0.97 and result.summary["alone"]["auc"] < 0.65
    unseen = frames | {"shop": shop.assign(region="west", shop_2=-1e35)}
    assert np.isfinite(result.model.probabilities(unseen)).all()


def test_the_order_of_rows_and_the_kind_of_file_change_nothing(tmp_path):
    frames = {name: own.round(3) for name, own in people(200).items()}
    frames["shop"][::-1].to_csv(tmp_path / "shop.csv", sep=";", decimal=",", index=False, encoding="utf-8-sig")
    frames["bank"].sample(frac=1, random_state=0).to_excel(tmp_path / "bank.xlsx", index=False)
    files = {"parties.bank.train": str(tmp_path / "bank.xlsx"), "parties.shop.train": str(tmp_path / "shop.csv")}
    from_files = fedloom.run(job_for(frames, "vertical-logistic"), overrides=files, progress=False)
    assert from_files.summary["test"] == pytest.approx(train(frames).summary["test"], abs=1e-5)


@pytest.mark.parametrize(("algorithm", "settings"), [("vertical-logistic", {}), ("secureboost", FEW_TREES)])
def test_more_rounds_continue_a_run_to_the_same_model(tmp_path, algorithm, settings):
    frames = people(300)
    train(frames, algorithm, settings | {"rounds": 1}, out=tmp_path)
    resumed = train(frames, algorithm, settings | {"rounds": 3}, out=tmp_path)
    assert sha(resumed) == sha(train(frames, algorithm, settings | {"rounds": 3}))
    assert [line["round"] for line in resumed.history] == [1, 2, 3]
    with pytest.raises(FedloomError, match=r"Cannot resume.*shop"):
        train(frames | {"shop": frames["shop"][1:]}, algorithm, settings | {"rounds": 4}, out=tmp_path)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"a": 1.0, "b": None}, "no column.*varies"),
        ({"a": 1.0, "b": "x"}, "one input"),
        ({"a": "x", "b": "y"}, "one input"),
    ],
)
def test_columns_that_add_nothing_do_not_count(columns, message):
    frames = people(100)
    known = {"x": frames["shop"]["shop_0"], "y": 2 * frames["shop"]["shop_0"] + 1}
    shop = frames["shop"][["id"]].assign(**{name: known.get(own, own) for name, own in columns.items()})
    with pytest.raises(FedloomError, match=message):
        train(frames | {"shop": shop})


@pytest.mark.parametrize("algorithm", ["vertical-logistic", "secureboost", "transfer"])
def test_a_run_needs_no_test_rows_and_warns_of_new_rows_unlike_its_own(algorithm, caplog):
    frames = people(100)
    frames["shop"]["tier"] = ["gold", "silver"] * 50
    result = train(frames, algorithm, {"rounds": 1, "data.test_fraction": 0})
    assert result.summary["test"] == {} and len(result.predict(frames)) == 100 and not caplog.text
    result.predict(
        frames | {"shop": frames["shop"].assign(shop_0=frames["shop"]["shop_0"] * 100, shop_1=None, tier="A")}
    )
    assert all(
        text in caplog.text for text in ("'shop_0' are far outside", "'shop_1' is empty", "few values of 'tier'")
    )


def test_init_writes_a_job_for_parties(tmp_path):
    files = write(tmp_path, thinned(people(100)))
    write_job([str(own) for own in files.values()], {"rounds": 1}, tmp_path / "job.toml")
    assert list(fedloom.run(tmp_path / "job.toml", progress=False).summary["parties"]) == ["bank", "shop"]


def test_test_files_are_aligned_apart():
    result = train(people(300), test=thinned(people(100, seed=1, first=300)))
    assert result.summary["rows"]["train"] == 300 and 80 <= result.summary["rows"]["test"] < 90
    with pytest.raises(FedloomError, match="50 of its ids are training ids"):
        train(people(300), test=people(100, first=250))


def test_a_row_that_another_party_lacks_gets_no_prediction_and_the_reason(tmp_path):
    result, new = train(people(300, names=THREE), out=tmp_path / "run"), people(20, names=THREE, seed=1, first=900)
    files = write(
        tmp_path, {"bank": new["bank"].drop(columns="y"), "shop": new["shop"][:1:-1], "clinic": new["clinic"][1:]}
    )
    done = command("predict", tmp_path / "run", *(f"{k}={v}" for k, v in files.items()), "--out", tmp_path / "p.csv")
    assert "Wrote 18 predictions" in done.stdout and "bank learns which of its ids" in done.stdout + done.stderr
    written = pd.read_csv(tmp_path / "p.csv")
    assert written["id"].tolist() == new["bank"]["id"].tolist() and written["prediction"][:2].isna().all()
    assert written["reason"][:2].tolist() == ["no row with this id at clinic, shop", "no row with this id at shop"]
    assert written["probability_yes"][2:].tolist() == pytest.approx(result.model.probabilities(new)[2:, 1], abs=1e-5)
    assert result.model.evaluate(new)["test"]["accuracy"] == pytest.approx(
        (result.predict(new) == new["bank"]["y"]).mean()
    )
    with pytest.raises(FedloomError, match="needs rows from clinic"):
        result.predict({name: new[name] for name in THREE[:2]})


@pytest.mark.parametrize("classes", [0, 2, 3])
def test_a_student_gets_a_model_for_rows_that_the_teacher_never_saw(tmp_path, classes):
    rng, frames = np.random.default_rng(0), people(900, classes, names=("teacher",))
    seen = pooled(frames) / [1, 10, 100] @ rng.normal(size=(3, 60)) + rng.normal(size=(900, 60))
    student = pd.DataFrame(seen).add_prefix("tag").assign(id=frames["teacher"]["id"])
    result = train({"teacher": frames["teacher"][:500], "student": student[350:]}, "transfer", out=tmp_path)
    assert result.summary["parties"]["student"] == {"rows": 550, "inputs": 60, "directions": 6, "compressed": 1}
    assert "compressed to 6 directions" in (tmp_path / "report.html").read_text()
    guesses, labels = (
        fedloom.load(tmp_path / "model" / "student").predict(student[500:].drop(columns="id")),
        frames["teacher"]["y"][500:],
    )
    known = pooled(frames)  # what the student's columns are a noisy view of
    plain = LogisticRegression(solver="newton-cholesky") if classes else LinearRegression()
    score = (guesses == labels).mean() if classes else r2_score(labels, guesses)
    assert score > plain.fit(known[:500], frames["teacher"]["y"][:500]).score(known[500:], labels) - 0.07


@needs_shared
def test_the_shared_transfer_job(tmp_path):
    result = fedloom.run(SHARED / "jobs" / "transfer.toml", out=tmp_path, progress=False)
    assert result.summary["test"]["auc"] > 0.87 and result.summary["handed_labels"]["auc"] > 0.89
    frames = dict(zip(("images", "tags"), shared_pair("nus_wide")[0].values(), strict=True))
    test = split_of(tmp_path, frames)[1]
    auc = roc_auc_score(test["images"]["y"], result.model.probabilities(test["tags"])[:, 1])
    assert auc == pytest.approx(result.summary["test"]["auc"], abs=1e-3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"algorithm.coordinator": "Shop"}, "third organisation.*secureboost"),
        ({"parties.shop.label": "shop_0"}, "exactly one party needs a `label`"),
        ({"parties.bank.label": "why"}, "why"),
        ({"parties.shop.input": ["shop_0"]}, "has one input.*secureboost"),
        ({"parties.bank.label": "id"}, "both the id and the label"),
        ({"parties.bank.label": "bank_0"}, "100 values in 100 rows.*vertical-linear"),
        ({"train.lr": 0.1}, r"train\.lr has no meaning"),
        ({"data.label": "y"}, "Move it to the party's own table"),
        ({"algorithm": "fedavg"}, "fedavg"),
        ({"algorithm": "vertical-linear"}, "holds names.*vertical-logistic"),
        ({"runtime.name": "ray"}, "do not run under ray"),
        ({"data.overlap": 500}, "share 100 ids.*at least 500"),
    ],
)
def test_a_job_that_cannot_work_is_refused(settings, message):
    with pytest.raises(FedloomError, match=message):
        train(people(100), settings=settings)
