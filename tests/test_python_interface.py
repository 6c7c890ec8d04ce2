import functools
import random

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.datasets import load_diabetes, load_digits, load_wine
from support import blobs, flat, run, sha
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import fedloom

JOB = {"rounds": 8, "clients.count": 4}


def small():
    return nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 3))


def test_an_own_model_sees_the_arrays_as_given_and_comes_back_as_itself():
    (x, y), (test_x, test_y) = blobs(), blobs(seed=1)
    result = run(JOB, train=(x + 2, y), test=(test_x + 2, test_y), model=small)
    model, history = result
    assert type(model) is nn.Sequential and not model.training and len(history) == 8
    accuracy = (model(torch.from_numpy(test_x + 2)).argmax(1).numpy() == test_y).mean()
    assert accuracy == result.summary["test"]["accuracy"] > 0.85


def test_arrays_tensors_and_data_sets_give_one_model():
    x, y = blobs()
    tensors = torch.from_numpy(x), torch.from_numpy(y)
    forms = [(x, y), [x, y], (x.astype(np.float64), y.tolist()), tensors, TensorDataset(*tensors)]
    assert len({sha(run(JOB, train=form, model=small)) for form in forms}) == 1


def test_a_data_frame_with_names_and_categories():
    frame = load_wine(as_frame=True).frame
    frame["target"] = frame["target"].map({0: "barolo", 1: "grignolino", 2: "barbera"})
    frame["cellar"] = pd.Categorical(np.where(frame.index % 2, "north", "south"))
    test = frame[::4]
    result = run(JOB | {"rounds": 20}, train=frame.drop(test.index), test=test)
    predicted = result.predict(test.drop(columns="target").iloc[:, ::-1])
    assert (predicted == test["target"]).mean() == result.summary["test"]["accuracy"] > 0.9


def test_regression_predicts_in_the_labels_units():
    x, y = load_diabetes(return_X_y=True)
    result = run(JOB | {"rounds": 20}, train=(x[100:], y[100:]), test=(x[:100], y[:100]))
    for predicted in (result.predict(x[:100]), result.model(x[:100]).detach().numpy()):
        assert np.sqrt(np.mean((predicted - y[:100]) ** 2)) == pytest.approx(result.summary["test"]["rmse"], rel=1e-4)
    assert result.summary["test"]["r2"] > 0.3


class OldStyle(nn.Module):
    """`view` after a convolution fails on channels-last tensors."""

    def __init__(self, input_shape, outputs):
        super().__init__()
        self.conv, self.last = nn.Conv2d(input_shape[0], 8, 3), nn.LazyLinear(outputs)

    def forward(self, x):
        return self.last(functional.dropout(self.conv(x).relu(), 0.1, self.training).view(len(x), -1))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_an_own_convolutional_model(precision):
    digits = load_digits()
    settings = JOB | {"runtime.precision": precision}
    result = run(settings, train=(digits.images[:, None] / 16, digits.target), model=OldStyle)
    assert result.summary["test"]["accuracy"] > 0.85


@pytest.mark.parametrize("model", ["cnn", {"name": "resnet8", "width": 8}, {"name": "resnet8", "norm": "group"}])
def test_built_in_image_models_learn(model):
    digits = load_digits()
    result = run(JOB | {"model": model, "rounds": 12}, train=(digits.images, digits.target))
    assert result.summary["test"]["accuracy"] > 0.85
    assert (result.predict(digits.images) == digits.target).mean() > 0.85


def test_an_own_loss_and_an_own_step_are_used():
    def doubled(outputs, targets):
        return 2 * functional.cross_entropy(outputs, targets)

    expected = flat(run(JOB | {"train.lr": 0.1}, train=blobs(), model=small))
    for own in ({"loss": doubled}, {"step": lambda model, x, y: doubled(model(x), y)}):
        assert torch.allclose(
            flat(run(JOB | {"train.lr": 0.05}, train=blobs(), model=small, **own)), expected, atol=1e-5
        )


def test_any_randomness_in_a_step_repeats_and_the_callers_is_untouched():
    def noisy(model, x, y):
        return functional.cross_entropy(model(x + torch.rand(1) + random.random() + np.random.rand()), y)

    torch.manual_seed(5)
    before, threads = torch.get_rng_state(), torch.get_num_threads()
    hashes = {sha(run(JOB | {"runtime.workers": n}, train=blobs(), model=small, step=noisy)) for n in (1, 2)}
    assert len(hashes) == 1
    assert torch.equal(torch.get_rng_state(), before) and torch.get_num_threads() == threads


def test_labels_keep_their_index_under_an_own_model():
    x, y = blobs()
    model = run(JOB, train=(x, y * 2), model=lambda: nn.Linear(6, 5)).model
    assert (model(torch.from_numpy(x)).argmax(1).numpy() == y * 2).mean() > 0.85


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": lambda: nn.Linear(5, 3)}, r"cannot take a batch of shape \[2, 6\]"),
        ({"model": lambda: nn.Linear(6, 2)}, r"returns shape \[2, 2\], but the task needs \[2, 3\]"),
        ({"model": lambda: 3}, "should return a torch.nn.Module"),
        ({"model": lambda depth: small()}, "missing a required argument: 'depth'"),
        ({"loss": lambda outputs, targets: outputs}, "should return one number"),
        ({"train": (blobs()[0], blobs()[1][:9])}, "x has 240, y has 9"),
        ({"train": (blobs()[0], np.eye(3)[blobs()[1]])}, "look one-hot"),
        ({"train": blobs()[0]}, "should be a pair"),
        ({"train": DataLoader(TensorDataset(torch.ones(3)))}, "Pass its .dataset"),
    ],
)
def test_mistakes_get_a_clear_message(arguments, message):
    with pytest.raises(fedloom.FedloomError, match=message):
        run(JOB, **{"train": blobs()} | arguments)


def weighted(value):
    return {"loss": nn.CrossEntropyLoss(weight=torch.tensor([1.0, 1, value]))}


def capturing(value):
    return {"step": lambda model, x, y: functional.cross_entropy(model(x * value), y)}


def partial(value):
    return {"loss": functools.partial(functional.cross_entropy, label_smoothing=value / 10)}


def layered(value):
    return {"model": lambda: nn.Sequential(nn.Linear(6, 3), [nn.ReLU, nn.Tanh][value - 1]())}


@pytest.mark.parametrize("own", [weighted, capturing, partial, layered])
def test_a_resume_notices_a_changed_value_inside_own_code(own, tmp_path):
    for rounds in (2, 3):
        assert run({"rounds": rounds}, train=blobs(), out=tmp_path, **own(1)).summary["rounds"] == rounds
    with pytest.raises(fedloom.FedloomError, match="changed since the checkpoint"):
        run({"rounds": 3}, train=blobs(), out=tmp_path, **own(2))
