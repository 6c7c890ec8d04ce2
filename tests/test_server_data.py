"""The server's own rows: where they come from, and what is refused before training."""

import numpy as np
import pandas as pd
import pytest
import texts
from PIL import Image
from support import blobs, command, patients, run, sha, summary_of, with_its_needs, write_images
from torch import nn

from fedloom import FedloomError
from fedloom.training.learner import Learner

FEDIC = {"rounds": 1, "algorithm": {"name": "fedic", "steps": 2}, "clients.count": 2}


@pytest.fixture
def refusal(monkeypatch):
    def refusal(settings, **arguments):
        monkeypatch.setattr(Learner, "train", lambda *_: pytest.fail("it began to train"))
        with pytest.raises(FedloomError) as caught:
            run(settings, **arguments)
        return str(caught.value)

    return refusal


@pytest.fixture
def images(tmp_path):
    return FEDIC | {"data.train": write_images(tmp_path / "train", 20), "data.image_size": [12, 12]}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"algorithm": "fedic"}, "fedic needs labelled rows at the server"),
        ({"algorithm": "fedic", "server.labels_per_class": 2}, "fedic needs unlabelled rows at the server"),
        ({"algorithm": "feddf"}, "feddf needs unlabelled rows"),
        ({"algorithm": "server-only"}, "server-only needs labelled rows"),
        ({"train.loss": "ratio"}, 'train.loss = "ratio" needs labelled rows'),
        ({"server.rebalance": "lws"}, 'server.rebalance = "lws" needs labelled rows'),
        ({"server.rebalance": "lws", "server.labels_per_class": 2, "algorithm": "local"}, "local has none"),
        ({"train.loss": "balanced_softmax"}, "Did you mean 'balanced-softmax'"),
        ({"train.gamma": 1.0}, 'gamma belongs to loss = "focal"'),
        ({"algorithm": "fedbe", "privacy.secure_aggregation": True}, "needs single updates"),
    ],
)
def test_what_a_method_lacks_is_named_before_any_file_is_read(refusal, settings, message):
    assert message in refusal(settings | {"data.train": "absent.csv"})


def test_a_missing_file_is_named(refusal):
    settings = FEDIC | {"server.labels_per_class": 2, "server.unlabeled": "absent.npz"}
    assert "server.unlabeled: no file matches" in refusal(settings, train=blobs())


@pytest.mark.parametrize("method", [{"algorithm": "long-tail"}, {"server.rebalance": "crt"}, {"train.loss": "ratio"}])
def test_labels_that_lack_a_class_are_refused_only_where_they_are_used(refusal, tmp_path, method):
    x, y = blobs(seed=1)
    np.savez(tmp_path / "own.npz", x=x[y < 2], y=y[y < 2])
    settings = {"server.labeled": tmp_path / "own.npz", "rounds": 1}
    assert run(settings, train=blobs()).summary["server_labels"] == 0
    assert "has no row of the class '2'" in refusal(settings | method, train=blobs())


def test_other_label_names_are_refused(refusal, images, tmp_path):
    own = write_images(tmp_path / "own", 3, classes=("dark", "bright"))
    message = refusal(images | {"server.labeled": own, "server.unlabeled_rows": 4})
    assert "the label 'bright' is not a class" in message and "own" in message


def test_unlabelled_rows_of_another_kind_are_refused(refusal, images, tmp_path):
    patients().to_csv(table := tmp_path / "table.csv", index=False)
    patients(seed=1).drop(columns="age").to_csv(narrow := tmp_path / "narrow.csv", index=False)
    np.savez(wide := tmp_path / "wide.npz", x=np.ones((9, 7)))
    tabular = FEDIC | {"server.labels_per_class": 2}
    assert "but the task needs images" in refusal(images | tabular | {"server.unlabeled": table})
    assert "holds images, but" in refusal(tabular | {"data.train": table, "server.unlabeled": images["data.train"]})
    assert "needs the columns age" in refusal(tabular | {"data.train": table, "server.unlabeled": narrow})
    assert "should hold 6 numbers" in refusal(tabular | {"server.unlabeled": wide}, train=blobs())


def test_test_rows_cannot_serve_as_the_unlabelled_ones(refusal, images, tmp_path):
    test = write_images(tmp_path / "test", 3)
    settings = images | {"data.test": test, "server.unlabeled": test, "server.labels_per_class": 2}
    assert "is in both data.test and server.unlabeled" in refusal(settings)


def test_methods_for_classes_refuse_other_tasks_and_models(refusal):
    x, y = blobs()
    for settings in ({"train.loss": "focal"}, {"algorithm": "long-tail"}):
        assert "needs one class for each row" in refusal(settings, train=(x, x[:, 0]))
    model = nn.Sequential(nn.Linear(6, 6), nn.Unflatten(1, (6, 1)), nn.Conv1d(6, 3, 1), nn.Flatten())
    assert "ends in a trainable torch.nn.Linear" in refusal(with_its_needs("fedic"), train=(x, y), model=model)


@pytest.mark.parametrize("shape", [(28, 28), (7, 9, 4), (3, 20, 20)])
@pytest.mark.parametrize("kind", [np.uint8, np.float32])
def test_arrays_of_another_size_or_colour_mode_are_converted(images, tmp_path, shape, kind):
    pixels = np.random.default_rng(0).integers(255, size=(6, *shape)).astype(kind)
    np.savez(tmp_path / "other.npz", pictures=pixels)
    result = run(images | {"server.labels_per_class": 2, "server.unlabeled": tmp_path / "other.npz"})
    assert result.summary["rows"]["server_unlabeled"] == 6


def test_an_array_is_converted_as_its_image_files_are(images, tmp_path):
    pixels = np.random.default_rng(0).integers(255, size=(6, 28, 30)).astype(np.uint8)
    np.savez(tmp_path / "other.npz", x=pixels)
    (folder := tmp_path / "other").mkdir()
    for number, image in enumerate(pixels):
        Image.fromarray(image).save(folder / f"{number}.png")
    settings = images | {"server.labels_per_class": 2}
    assert sha(run(settings | {"server.unlabeled": folder})) == sha(
        run(settings | {"server.unlabeled": f"{folder}.npz"})
    )


def test_the_labels_of_the_unlabelled_set_reach_nothing(tmp_path):
    frame, hashes = patients(seed=1), set()
    for labels in (frame["outcome"], frame["outcome"].to_numpy()[::-1], "strange"):
        frame.assign(outcome=labels).to_csv(tmp_path / "other.csv", index=False)
        settings = FEDIC | {"server.labels_per_class": 4, "server.unlabeled": tmp_path / "other.csv"}
        hashes.add(sha(run(settings, train=patients())))
    assert len(hashes) == 1


def test_unlabelled_texts_may_be_plain_lines(tmp_path):
    (tmp_path / "other.txt").write_text("\n".join(texts.labelled(20, seed=1)["text"]))
    settings = FEDIC | {"data.task": "text-classification", "model": "lstm", "server.labels_per_class": 3}
    frame = texts.labelled().rename(columns={"text": "review"})
    result = run(settings | {"server.unlabeled": tmp_path / "other.txt"}, train=frame)
    assert result.summary["rows"]["server_unlabeled"] == 20


def test_a_number_of_unlabelled_rows_comes_from_the_file_or_else_from_training(refusal, tmp_path):
    np.savez(tmp_path / "other.npz", x=blobs(50)[0])
    settings = FEDIC | {"server.labels_per_class": 2, "server.unlabeled_rows": 30, "data.test_fraction": 0}
    named = settings | {"server.unlabeled": tmp_path / "other.npz"}
    assert run(settings, train=blobs()).summary["rows"] == {"train": 204, "server": 6, "server_unlabeled": 30}
    assert run(named, train=blobs()).summary["rows"] == {"train": 234, "server": 6, "server_unlabeled": 30}
    assert "has 50 rows" in refusal(named | {"server.unlabeled_rows": 51}, train=blobs())


def test_a_written_partition_gives_the_same_model_and_hides_the_labels(tmp_path):
    patients(200).to_csv(tmp_path / "rows.csv", index=False)
    (job := tmp_path / "job.toml").write_text(
        'rounds = 2\n[data]\ntrain = "rows.csv"\n[algorithm]\nname = "fedic"\nsteps = 2\n'
        '[server]\nlabels_per_class = 5\nunlabeled_rows = 20\nunlabeled_batch_size = 7\nrebalance = "lws"\n'
    )
    assert command("partition", job, "--out", tmp_path / "parts").returncode == 0
    assert "outcome" not in pd.read_parquet(tmp_path / "parts" / "server-unlabeled.parquet")
    run(job=tmp_path / "parts" / "job.toml", out=tmp_path / "run")
    assert summary_of(tmp_path / "run")["model_sha256"] == sha(run(job=job))
