"""What parties and the coordinator can read in the letters that they get."""

import threading

import numpy as np
import pytest
from parties import people, pooled, recording, shared_pair, split_of, thinned, train
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import cross_val_predict
from support import needs_shared

from fedloom import codec
from fedloom.vertical import fixed_point
from fedloom.vertical.letters import Addend, MaskedSums, Total

ALIGNING = (
    {"Opening", "BlindedIds", "Tags", "Stored", "Closing"},
    {"Start", "BlindedIds", "SharedIds", "RoundLine", "Ending"},
)
JOURNAL = {"Start", "RoundLine", "Ending"}
# As in the table of docs/vertical.md: to the label holder, to the other parties, and to the coordinator.
LISTED = {
    "vertical-logistic": (
        {"Count", "Key", "Encrypted", "MaskedSums", "Addend"},
        {"Count", "Key", "Encrypted", "MaskedSums", "Total", "MaskSeed"},
        {"Decrypt", "Products"},
    ),
    "secureboost": ({"Count", "Products", "Sides"}, {"Key", "Encrypted", "Chosen"}, set()),
    "transfer": ({"Count", "Products", "Addend"}, {"Key", "Encrypted", "MaskedSums", "Legend"}, set()),
}


def spied_gradients(monkeypatch):
    """Each party's name, the matrix that it multiplied by, and what it has once it takes its masks away."""
    matrices, gradients, plain = {}, [], fixed_point.Scaling
    matrix, means = plain.matrix, plain.means
    monkeypatch.setattr(plain, "matrix", lambda own, values: matrix(own, matrices.setdefault(own, values)))

    def noted(own, *arguments):
        gradients.append((threading.current_thread().name, matrices[own], gradient := means(own, *arguments)))
        return gradient

    monkeypatch.setattr(plain, "means", noted)
    return gradients


@pytest.mark.parametrize("algorithm", LISTED)
def test_no_letter_holds_an_id_a_feature_a_label_or_a_gradient(monkeypatch, tmp_path, algorithm):
    frames = thinned(people(300, names=("bank", "shop", "clinic")[: 2 if algorithm == "transfer" else 3]))
    letters, gradients = recording(monkeypatch), spied_gradients(monkeypatch)
    train(frames, algorithm, {"rounds": 1}, out=tmp_path)
    leader, helper, coordinator = LISTED[algorithm]
    for name, listed in (
        ("bank", leader | ALIGNING[0]),
        ("shop", helper | ALIGNING[1]),
        ("coordinator", coordinator | JOURNAL),
    ):
        assert {type(letter).__name__ for _, to, letter in letters if to == name} == listed

    rows = split_of(tmp_path, frames)[0]
    is_yes, values = (rows["bank"]["y"] == "yes").to_numpy(), pooled(rows)
    secrets = [
        b"person-0",
        np.packbits(is_yes).tobytes()[:12],
        is_yes.tobytes()[:96],
        is_yes.astype(int).tobytes()[:768],
    ]
    secrets += [values[:2, k].astype(kind).tobytes() for k in range(values.shape[1]) for kind in ("f4", "f8")]
    secrets += [own[0].tobytes() for *_, own in gradients] + [own.tobytes() for own in values[0]]
    sent = b"".join(b"".join(codec.encode(letter)) for _, _, letter in letters)
    assert not any(secret in sent for secret in secrets)

    assert all(letter.values.size <= 2 for *_, letter in letters if isinstance(letter, Total))
    if algorithm == "vertical-logistic":
        addends = np.concatenate([letter.values for *_, letter in letters if isinstance(letter, Addend)])
        assert 0.4 < (abs(addends.view(np.int64)) > 2**62).mean() < 0.6


def test_the_coordinator_decrypts_other_numbers_each_time(monkeypatch):
    letters, frames = recording(monkeypatch), people(200)
    for _ in range(2):
        train(frames, settings={"rounds": 1})
    sums = np.array([own.sums[0, :3] for _, to, own in letters if isinstance(own, MaskedSums) and to == "shop"])
    assert len(np.unique(sums)) == sums.size == 12


def test_the_run_folder_keeps_ids_in_its_private_part_only(tmp_path):
    train(people(200), out=tmp_path)
    files = [own for own in tmp_path.rglob("*") if own.is_file() and "private" not in own.relative_to(tmp_path).parts]
    assert len(files) > 5 and not any(b"person-0" in own.read_bytes() for own in files)


@needs_shared
@pytest.mark.parametrize(
    ("pair", "algorithm", "settings"),
    [
        ("nus_wide", "vertical-logistic", {"algorithm.tolerance": 0}),
        ("nus_wide", "transfer", {"data.overlap": 200}),
        ("breast", "vertical-logistic", {}),
        ("default_credit", "vertical-logistic", {}),
    ],
)
def test_a_curious_party_gets_no_more_than_its_own_features_predict(monkeypatch, tmp_path, pair, algorithm, settings):
    frames = thinned({name: own[:1500] for name, own in shared_pair(pair)[0].items()})
    gradients = spied_gradients(monkeypatch)
    result = train(frames, algorithm, settings, out=tmp_path)
    rows = split_of(tmp_path, frames)[0]
    features, labels = pooled({"host": rows["host"]}), rows["guest"]["y"].to_numpy()
    own = [(matrix, gradient) for name, matrix, gradient in gradients if name == "host"]
    assert len(own) == result.summary["rounds"] + (algorithm != "transfer")

    # It solves each step's equations for the rows' values. The labels even choose its best step and sign.
    solved = np.hstack([np.linalg.lstsq(matrix.T, gradient, rcond=None)[0] for matrix, gradient in own])
    attack = max(abs(roc_auc_score(labels, guess) - 0.5) + 0.5 for guess in solved.T)
    honest = cross_val_predict(LogisticRegression(max_iter=500), features, labels, cv=10, method="decision_function")
    assert attack < roc_auc_score(labels, honest) + 0.02
