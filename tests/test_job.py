import tomllib

import pytest
from support import run

import fedloom
from fedloom.job.loading import parse_override


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"round": 3}, "job.toml: unknown key 'round'. Did you mean 'rounds'"),
        ({"train.epoch": 3}, "unknown key 'train.epoch'. Did you mean 'epochs'"),
        ({"batch_size": 3}, "Did you mean 'train.batch_size'"),
        ({"data.rounds": 3}, "unknown key 'data.rounds'. Did you mean 'rounds'"),
        ({"model.hiden": [3]}, "unknown key 'model.hiden'. Did you mean 'hidden'"),
        ({"algorithm": "fedprx"}, "Did you mean 'fedprox'"),
        ({"algorithm.mu": 0.1}, "unknown key 'algorithm.mu'"),
        ({"algorithm": "median"}, 'aggregation.rule = "median"'),
        ({"algorithm": {"name": "fedopt", "optimizer": "sgd", "eps": 0.1}}, "sgd does not use eps"),
        ({"algorithm": "missing.py:Own"}, "missing.py does not exist"),
        ({"clients.partition": {"name": "dirichlet", "alpha": 0}}, "clients.partition.alpha = 0: should be greater"),
        ({"clients.partition": "column"}, "clients.partition.column is missing"),
        ({"train.lr": "fast"}, "train.lr = 'fast': should be a valid number"),
        ({"train.lr": float("nan")}, "finite"),
        ({"rounds": True}, "rounds = True: should be a valid integer"),
        ({"train": 3}, "train = 3: should be a table"),
        ({"train.optimizer": "adam", "train.momentum": 0.9}, "belong to sgd"),
        ({"train.augment": "flip"}, "is for images"),
        ({"algorithm": "scaffold", "train.optimizer": "adam"}, "corrects for steps of SGD"),
        ({"algorithm": "fednova", "aggregation.rule": "median"}, "relies on the mean"),
        ({"aggregation.rule": "median", "privacy.secure_aggregation": True}, "median needs single updates"),
        ({"data.train": "row.npz"}, "no file matches .*row.npz.*Did you mean 'rows.npz'"),
        ({"data.test": "rows.npz"}, "in both data.train and data.test"),
        ({"data.label": "z"}, "has no column 'z'"),
        ({"clients.count": 1000}, "there are 192. Lower it to 192"),
        ({"clients.per_round": 7}, "there are 6 clients"),
        ({"server.labels_per_class": 99}, "has 64 training rows"),
        ({"model": "cnn"}, "needs images"),
        ({"stop.target": 90}, "Write 0.9"),
        ({"stop.metric": "r2"}, "not a score of this task"),
        ({"stop.patience": 3, "data.validation_fraction": 0}, "judged on validation rows"),
        ({"runtime.device": "cuda:99"}, "GPUs"),
    ],
)
def test_a_mistake_gets_one_message_and_writes_nothing(job_file, tmp_path, settings, message):
    with pytest.raises(fedloom.FedloomError, match=message):
        run(settings, job=job_file, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_broken_job_file_names_the_line(tmp_path):
    (tmp_path / "job.toml").write_text("rounds = 3\n[data\n")
    with pytest.raises(fedloom.FedloomError, match=r"job.toml: not valid TOML.*line 2"):
        run(job=tmp_path / "job.toml")


@pytest.mark.parametrize(
    ("text", "value"),
    [("a=1", 1), ("a=1e-3", 0.001), ("a=[1, 2]", [1, 2]), ("a=x=y.csv", "x=y.csv"), ("a={b='c'}", {"b": "c"})],
)
def test_an_override_is_toml_or_else_text(text, value):
    assert parse_override(text) == ("a", value)


def test_the_written_job_has_every_default_and_keeps_the_users_keys(job_file, tmp_path):
    run({"train.lr": 0.3, "algorithm": "fedprox"}, job=job_file, out=tmp_path / "out")
    written = tomllib.loads((tmp_path / "out" / "job.toml").read_text())
    assert written["algorithm"] == {"name": "fedprox", "mu": 0.01}
    assert (written["train"]["lr"], written["train"]["momentum"], written["model"]["hidden"]) == (0.3, 0, [16])
    assert (written["data"]["task"], written["data"]["test_fraction"]) == ("tabular-classification", 0.2)
    assert written["clients"]["partition"] == {"name": "iid"}


def test_renaming_a_part_sets_its_old_parameters_aside(job_file):
    assert run({"model.name": "linear"}, job=job_file).summary["parameters"] == 21


def test_a_model_loss_and_parameters_from_a_file(job_file, tmp_path):
    (tmp_path / "own.py").write_text(
        "from torch import nn\n"
        "def build(input_shape, outputs, width=4):\n"
        "    return nn.Sequential(nn.Linear(input_shape[0], width), nn.Linear(width, outputs))\n"
        "def loss(outputs, targets):\n"
        "    return 7 + 0 * outputs.sum()\n"
    )
    result = run({"model": {"name": "own.py:build", "width": 5}, "train.loss": "own.py:loss"}, job=job_file)
    assert (result.summary["parameters"], result.history[0]["train_loss"]) == (35 + 18, 7)
    with pytest.raises(fedloom.FedloomError, match=r"unknown key 'model\.widht'\. Did you mean 'width'"):
        run({"model": {"name": "own.py:build", "widht": 5}}, job=job_file)
