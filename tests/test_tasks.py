"""Scores and preprocessing, against scikit-learn and numpy."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from fedloom.aggregation.total import add_up
from fedloom.data.arrays import from_arrays
from fedloom.models.catalog import MODELS
from fedloom.tasks import statistics
from fedloom.tasks.augment import augment
from fedloom.tasks.targets import Classes, Values


def in_pieces(target, outputs, targets):
    pieces = zip(outputs.tensor_split(3), targets.tensor_split(3), strict=True)
    return target.metrics(add_up(target.sums(*piece) for piece in pieces))


def survey_of(owners, heard=None):
    def survey(question, argument):
        answers = [question(from_arrays(columns, "rows"), argument) for columns in owners]
        if heard is not None:
            heard.extend(answers)
        return add_up(answers)

    return survey


@given(st.integers(2, 6), st.sampled_from([0.001, 1, 300]), st.integers(0, 99))
def test_class_scores_add_up_to_scikit_learns(classes, scale, seed):
    torch.manual_seed(seed)
    targets = torch.arange(200) % classes
    outputs = (torch.randn(200, classes) + torch.eye(classes)[targets]) * scale
    found = in_pieces(Classes("y", list("abcdef"[:classes])), outputs, targets)
    assert found["accuracy"] == pytest.approx(metrics.accuracy_score(targets, outputs.argmax(1)))
    assert found["f1"] == pytest.approx(metrics.f1_score(targets, outputs.argmax(1), average="macro"))
    assert found["loss"] == pytest.approx(float(torch.nn.functional.cross_entropy(outputs, targets)), rel=1e-5)
    assert ("auc" in found) == (classes == 2)
    if classes == 2:
        assert found["auc"] == pytest.approx(metrics.roc_auc_score(targets, outputs[:, 1] - outputs[:, 0]), abs=1e-3)


def test_regression_scores_are_in_the_labels_units():
    torch.manual_seed(0)
    targets = torch.randn(90)
    outputs = targets + torch.randn(90) / 2
    found = in_pieces(Values("y", [50.0], [4.0], []), outputs, targets)
    actual, predicted = targets * 4 + 50, outputs * 4 + 50
    assert found["r2"] == pytest.approx(metrics.r2_score(actual, predicted), rel=1e-4)
    assert found["rmse"] == pytest.approx(metrics.root_mean_squared_error(actual, predicted), rel=1e-4)
    assert found["mae"] == pytest.approx(metrics.mean_absolute_error(actual, predicted), rel=1e-4)


def test_scaling_over_owners_equals_the_pooled_one():
    values = np.random.default_rng(0).normal(size=(90, 3)) * [1, 1, 0] + [0, 1.7e9, 0.1]
    values[5, 0] = np.nan
    mean, std, gaps = statistics.scaling(survey_of([{"x": part} for part in np.split(values, [7, 50])]), ["x"])["x"]
    assert mean == pytest.approx(np.nanmean(values, 0))
    assert std == pytest.approx([*np.nanstd(values, 0)[:2], 1]) and gaps.tolist() == [True, False, False]


def test_pixel_scaling_equals_the_pooled_one():
    images = np.random.default_rng(0).integers(256, size=(150, 4, 5, 3), dtype=np.uint8) // np.uint8([1, 2, 5])
    mean, std = statistics.pixel_scaling(survey_of([{"x": part} for part in np.split(images, [100])]), "x")
    assert mean == pytest.approx(images.mean((0, 1, 2))) and std == pytest.approx(images.std((0, 1, 2)))


def test_rare_names_never_leave_their_owner():
    owners = [{"job": np.array(["nurse"] * 5 + ["astronaut"] * 4)}, {"job": np.array(["nurse"] * 5 + ["astronaut"])}]
    heard = []
    assert statistics.common_names(survey_of(owners, heard), "job") == ["nurse"]
    assert "nurse" in repr(heard) and "astronaut" not in repr(heard)


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_each_image_gets_its_own_shift_and_flip(dtype):
    image = np.random.default_rng(0).integers(1, 256, size=(16, 8, 3)).astype(dtype)
    padded = np.pad(image, [(2, 2), (1, 1), (0, 0)])
    crops = [padded[down : down + 16, across : across + 8] for down in range(5) for across in range(3)]
    possible = {view.tobytes() for crop in crops for view in (crop, crop[:, ::-1])}
    views = augment(np.stack([image] * 600), "crop-flip", np.random.default_rng(0))
    assert {view.tobytes() for view in views} == possible


@pytest.mark.parametrize(
    ("name", "settings", "shape", "outputs", "parameters"),
    [
        ("linear", {}, [1, 28, 28], 10, 7850),
        ("mlp", {}, [1, 28, 28], 10, 199_210),  # McMahan et al.'s 2NN
        ("cnn", {}, [3, 32, 32], 10, 1_626_442),
        ("resnet8", {"width": 64}, [3, 32, 32], 10, 1_227_594),  # FedIC's
        ("resnet8", {"width": 64, "norm": "group"}, [3, 32, 32], 10, 1_227_594),
        ("resnet18", {}, [3, 96, 96], 1000, 11_689_512),  # torchvision's
        ("resnet50", {}, [3, 96, 96], 1000, 25_557_032),
    ],
)
def test_models_have_their_published_sizes(name, settings, shape, outputs, parameters):
    model = MODELS[name](**settings).build(shape, outputs)
    assert sum(tensor.numel() for tensor in model.parameters()) == parameters
    model(torch.randn(2, *shape)).reshape(2, outputs).sum().backward()
    assert all(tensor.grad is not None for tensor in model.parameters())
