"""A task, a preprocessor and a model of the user's own."""

import pytest
import texts
from support import ROOT, run

import fedloom
from fedloom.errors import FedloomError

SHOUT = "def quieten(row):\n    return row | {'text': row['text'][::-1]}\n"
BAG = """
from torch import nn

def build(input_shape, outputs):
    return nn.EmbeddingBag(input_shape[0], outputs, mode="sum", padding_idx=0)
"""


@pytest.mark.parametrize("model", ["lstm", "bert"])
def test_a_task_with_several_labels_for_each_text(tmp_path, model, monkeypatch):
    one, two = texts.labelled(300), texts.labelled(300, seed=1).sample(frac=1, random_state=0).reset_index(drop=True)
    (one + " " + two).to_csv(tmp_path / "rows.csv", index=False)
    job = {"data.task": "text-classification", "data.own_task": f"{ROOT}/examples/many_labels.py:ManyLabels"}
    job |= {"data.train": tmp_path / "rows.csv", "model": texts.model(model) if model == "bert" else model}
    result = run(job | {"rounds": 10, "train.lr": 5e-3, "train.epochs": 3}, out=tmp_path / "run")
    assert list(result.summary["test"]) == ["all_right", "loss"] and result.summary["test"]["all_right"] > 0.85
    assert list(fedloom.load(tmp_path / "run").predict(["we saw soup and the moon today"])) == ["food sky"]
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another account"))
    with pytest.raises(FedloomError, match=r"needs the code in .*task\.py"):
        fedloom.load(tmp_path / "run")


def test_a_preprocessor_travels_with_the_model_and_an_own_model_gets_word_ids(tmp_path):
    (tmp_path / "own.py").write_text(SHOUT + BAG)
    frame = texts.labelled()
    frame.assign(text=frame["text"].str[::-1]).to_csv(tmp_path / "rows.csv", index=False)
    job = {"data.task": "text-classification", "data.train": tmp_path / "rows.csv", "rounds": 8, "train.lr": 0.015}
    job |= {"data.preprocess": f"{tmp_path}/own.py:quieten", "model": f"{tmp_path}/own.py:build", "train.epochs": 5}
    result = run(job, out=tmp_path / "run")
    assert "moon" in result.model.task.features.vocabulary and result.summary["test"]["accuracy"] > 0.9
    (tmp_path / "own.py").write_text(SHOUT.replace("[::-1]", "[::-1].lower()") + BAG)
    with pytest.raises(FedloomError, match="has changed since the checkpoint"):
        run(job, out=tmp_path / "run")
    (tmp_path / "own.py").unlink()
    assert list(fedloom.load(tmp_path / "run").predict(["noom", "puos"])) == ["sky", "food"]
