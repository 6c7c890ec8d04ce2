import numpy as np
import pandas as pd
import pytest
import texts
from sklearn.metrics import roc_auc_score
from support import blobs, run

import fedloom
from fedloom import FedloomError
from fedloom.workflows.auditing import audit_model


def noise(rows, seed):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(rng.normal(size=(rows, 40))).add_prefix("x").assign(label=np.arange(rows) % 4)


def test_the_membership_test_finds_rows_that_were_learnt_by_heart(tmp_path):
    members, others = noise(200, 0), noise(200, 1)
    job = {
        "rounds": 40,
        "clients.count": 2,
        "model": {"name": "mlp", "dropout": 0.0},
        "train.lr": 0.1,
        "privacy.audit": True,
    }
    result = run(job, train=members, test=others, out=tmp_path / "run")
    both = pd.concat([members, others])
    chances = result.model.probabilities(both)[np.arange(400), both["label"]]
    expected = roc_auc_score(np.arange(400) < 200, chances)
    assert result.summary["leaks"]["membership_auc"] == pytest.approx(expected, abs=1e-3) and expected > 0.8
    assert "What the model gives away" in (tmp_path / "run" / "report.html").read_text()
    for name, own in (("in", members), ("out", others)):
        own.to_csv(tmp_path / f"{name}.csv", index=False)
    found = audit_model(fedloom.load(tmp_path / "run"), str(tmp_path / "in.csv"), str(tmp_path / "out.csv"))
    assert found == pytest.approx(result.summary["leaks"], abs=0.01)


def test_a_model_that_generalises_leaks_nothing_even_if_its_classes_are_skewed():
    job = {"rounds": 5, "model": "linear", "privacy.audit": True, "data.imbalance": 20}
    leaks = run(job, train=blobs(9000), test=blobs(9000, seed=1)).summary["leaks"]
    assert abs(leaks["membership_auc"] - 0.5) < 0.02


def test_planted_phrases_are_exposed_only_once_they_are_learnt():
    rows = pd.DataFrame({"text": texts.labelled(200)["text"]})
    job = {"data.task": "language-modeling", "model": {"name": "lstm", "hidden": 64}, "clients.count": 2}
    job |= {"privacy.canaries": {"repeats": 30, "count": 5}, "privacy.audit": True, "train.lr": 0.01}
    early, late = (
        run(job | own, train=rows).summary["leaks"]
        for own in ({"rounds": 1, "train.steps": 1, "train.lr": 1e-9}, {"rounds": 10})
    )
    assert early["exposure"] < 4 < 9 < late["exposure"] <= late["most_exposure"] <= 11
    assert 0 < late["membership_auc"] < 1


def test_phrases_are_for_language_models():
    with pytest.raises(FedloomError, match="for language-modeling"):
        run({"privacy.canaries": {}}, train=blobs())
