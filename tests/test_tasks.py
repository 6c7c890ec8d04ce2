"""Scores and preprocessing, against scikit-learn and numpy."""

import itertools
from collections import Counter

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
from fedloom.tasks.holder import Holder, name_hash
from fedloom.tasks.layout import Field, Layout
from fedloom.tasks.targets import Classes, Values


def in_pieces(target, outputs, targets):
    pieces = zip(outputs.tensor_split(3), targets.tensor_split(3), strict=True)
    return target.metrics(add_up(target.sums(*piece) for piece in pieces))


def survey_of(field, owners, heard=None, fewest_rows=0):
    layout = Layout("tabular-classification", [field], Field("y", "category"))
    holders = [Holder(from_arrays({field.name: values}, "rows"), layout) for values in owners]

    def ask(question, *arguments):
        answers = [holder.answer(question, *arguments) for holder in holders]
        if heard is not None:
            heard.extend((question, answer) for answer in answers)
        return add_up(answers)

    return statistics.Survey(layout, ask, fewest_rows)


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
    mean, std, gaps = statistics.scaling(survey_of(Field("x", "number", (3,)), np.split(values, [7, 50])), "inputs")[
        "x"
    ]
    assert mean == pytest.approx(np.nanmean(values, 0))
    assert std == pytest.approx([*np.nanstd(values, 0)[:2], 1]) and gaps.tolist() == [True, False, False]


def test_pixel_scaling_equals_the_pooled_one():
    images = np.random.default_rng(0).integers(256, size=(150, 4, 5, 3), dtype=np.uint8) // np.uint8([1, 2, 5])
    mean, std = statistics.pixel_scaling(survey_of(Field("x", "bytes", (3, 4, 5)), np.split(images, [100])))
    assert mean == pytest.approx(images.mean((0, 1, 2))) and std == pytest.approx(images.std((0, 1, 2)))


def test_no_total_of_fewer_than_ten_values_is_asked_for():
    values, heard = np.full((40, 2), np.nan), []
    values[:, 0], values[:9, 1] = np.arange(40), 1234
    survey = survey_of(Field("x", "number", (2,)), np.split(values, 2), heard, fewest_rows=10)
    mean, std, _ = statistics.scaling(survey, "inputs")["x"]
    assert mean.tolist() == [19.5, 0] and np.float32(1234 / std[1]) == 0
    assert not any((answer[2] if question == "sums" else answer)[1] for question, answer in heard)


def test_rare_names_are_never_spelt_even_when_they_share_a_bucket_with_a_common_one():
    bucket = name_hash(b"0 nurse") >> 24
    rare = next(name for n in itertools.count() if name_hash(b"0 " + (name := f"rare{n}").encode()) >> 24 == bucket)
    owners, heard = [np.array(["nurse"] * 5 + [rare] * 8), np.array(["nurse"] * 6 + [rare])], []
    assert statistics.common_names(survey_of(Field("job", "category"), owners, heard), "inputs") == {
        "job": {"nurse": 11}
    }
    letters = [answer.tolist() for question, answer in heard if question == "name_letters"]
    assert letters == [[count * letter for letter in b"0 nurse"] for count in (5, 6)]


@given(
    st.lists(
        st.lists(st.sampled_from(["a", "köln", "東京", "x y", "long" * 30]), min_size=1, max_size=40),
        min_size=1,
        max_size=4,
    )
)
def test_common_names_are_those_of_the_pooled_rows(owners):
    counts = Counter(name for names in owners for name in names)
    found = statistics.common_names(survey_of(Field("x", "category"), map(np.array, owners)), "inputs")
    assert found == {"x": {name: count for name, count in counts.items() if count >= 10}}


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
