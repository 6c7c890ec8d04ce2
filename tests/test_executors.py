"""Both executors against a plain loop with torch.optim, and against each other."""

import copy
import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import flat, run
from torch import nn
from torch.nn import functional

from fedloom.models.resnet import ResNet8
from fedloom.tasks.examples import Examples
from fedloom.tasks.features import RawFeatures
from fedloom.tasks.targets import Classes
from fedloom.tasks.task import Task
from fedloom.training.batched import train_together
from fedloom.training.layers import Noise, speed_up
from fedloom.training.learner import Execution, Learner
from fedloom.training.lesson import Lesson, Recipe
from fedloom.training.optimizer import StepRule
from fedloom.training.profile import Profile
from fedloom.training.tracing import LinearLayer, split_model

SHAPE = [2, 6, 6]
RNG = np.random.default_rng(0)
EXAMPLES = Examples(RNG.normal(size=(200, *SHAPE)).astype(np.float32), RNG.integers(3, size=200))
TASK = Task("image-classification", RawFeatures("x", SHAPE), Classes("y", ["a", "b", "c"]))
SAMPLE = torch.from_numpy(EXAMPLES.inputs[:2])


class HandWritten(nn.Module):
    def __init__(self):
        super().__init__()
        self.last, self.conv, self.first = nn.Linear(60, 3), nn.Conv2d(2, 5, 3), nn.Linear(80, 60, bias=False)

    def forward(self, x):
        x = functional.relu(self.conv(x / 2))
        return functional.log_softmax(
            self.last(functional.leaky_relu(self.first(x.reshape(x.size(0), -1)), 0.2)), dim=1
        )


def convolutional(*middle):
    stem = [nn.Conv2d(2, 16, 3), *middle, nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()]
    return nn.Sequential(*stem, nn.Linear(64, 50), nn.ReLU(inplace=True), *middle[1:], nn.Linear(50, 3))


PLAIN_MODELS = {
    "linear": lambda: nn.Sequential(nn.Flatten(), nn.Linear(72, 3)),
    "mlp": lambda: nn.Sequential(
        nn.Flatten(), nn.Linear(72, 64), nn.Tanh(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 3)
    ),
    "cnn": convolutional,
    "hand-written": HandWritten,
}
NOISY_MODELS = {
    "dropout": lambda: convolutional(nn.Dropout2d(0.2), nn.Dropout(0.3)),
    "batch norm": lambda: convolutional(nn.BatchNorm2d(16)),
}
rules = st.one_of(
    st.builds(
        StepRule,
        st.just("sgd"),
        st.sampled_from([0.01, 0.05]),
        st.sampled_from([0.0, 0.8]),
        st.booleans(),
        weight_decay=st.sampled_from([0.0, 0.1]),
        clip=st.sampled_from([0.0, 0.0, 0.5]),
        pull=st.sampled_from([0.0, 0.7]),
    ).filter(lambda rule: rule.momentum or not rule.nesterov),
    st.builds(StepRule, st.sampled_from(["adam", "adamw"]), st.just(1e-3), weight_decay=st.sampled_from([0.0, 0.1])),
)
cases = {
    "rule": rules,
    "sizes": st.lists(st.integers(1, 22), min_size=2, max_size=5),
    "batch_size": st.integers(2, 9),
    "epochs": st.integers(1, 2),
    "shifted": st.booleans(),
}


def setup(build, bf16=False, steady=False):
    torch.manual_seed(0)
    module = build()
    channels_last = any(isinstance(layer, nn.Conv2d) for layer in module.modules())
    execution = Execution(torch.device("cpu"), bf16, Profile(1, 1, channels_last, True), steady, user_code=True)
    learner = Learner(copy.deepcopy(module), TASK, execution)
    return module, learner, split_model(learner.network.module, SAMPLE), learner.network.read()


def lessons(weights, recipe, sizes, shifted=False):
    starts = np.cumsum([0, *sizes])
    shifts = torch.randn(len(sizes), len(weights.parameters), generator=torch.Generator().manual_seed(1)) / 20
    return [
        Lesson(
            weights,
            EXAMPLES,
            np.arange(*starts[k : k + 2]),
            np.random.default_rng(k),
            recipe,
            shifts[k] if shifted else None,
        )
        for k in range(len(sizes))
    ]


def plain_loop(module, lesson):
    model, rule = copy.deepcopy(module), lesson.recipe.rule
    options = {"momentum": rule.momentum, "nesterov": rule.nesterov} if rule.name == "sgd" else {}
    kind = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}[rule.name]
    optimizer = kind(model.parameters(), lr=rule.lr, weight_decay=rule.weight_decay, **options)
    for _ in range(lesson.recipe.epochs):
        for rows in torch.from_numpy(lesson.rng.permutation(lesson.rows)).split(lesson.recipe.batch_size):
            x, y = torch.from_numpy(EXAMPLES.inputs)[rows], torch.from_numpy(EXAMPLES.targets)[rows]
            optimizer.zero_grad()
            functional.cross_entropy(model(x), y).backward()
            nn.utils.clip_grad_norm_(model.parameters(), rule.clip or float("inf"))
            vector = nn.utils.parameters_to_vector(model.parameters())
            proximal = rule.pull / 2 * (vector - lesson.weights.parameters).square().sum()
            (proximal if lesson.shift is None else proximal + vector @ lesson.shift).backward()
            optimizer.step()
    return nn.utils.parameters_to_vector(model.parameters()).detach() - lesson.weights.parameters


def distance(found, expected):
    return float((found - expected).norm() / expected.norm())


@settings(max_examples=80)
@given(model=st.sampled_from(sorted(PLAIN_MODELS)), **cases)
def test_both_executors_equal_a_plain_loop(model, rule, sizes, batch_size, epochs, shifted):
    module, learner, split, weights = setup(PLAIN_MODELS[model])
    arguments = weights, Recipe(rule, batch_size, epochs), sizes, shifted
    expected = [plain_loop(module, lesson) for lesson in lessons(*arguments)]
    together = train_together(learner, split, lessons(*arguments))
    for results in (together, [learner.train(lesson) for lesson in lessons(*arguments)]):
        for trained, change in zip(results, expected, strict=True):
            assert distance(trained.change.tensor(), change) < 2e-3
            assert trained.change.norm() == pytest.approx(float(change.norm()), rel=2e-3)
    total = together[0].change.source.combine([trained.change.member for trained in together], sizes)
    assert distance(total, sum(size * change for size, change in zip(sizes, expected, strict=True))) < 2e-3


@given(model=st.sampled_from(sorted(NOISY_MODELS)), augment=st.sampled_from(["none", "crop-flip"]), **cases)
def test_sharing_steps_keeps_each_clients_noise_and_statistics(
    model, augment, rule, sizes, batch_size, epochs, shifted
):
    _, learner, split, weights = setup(NOISY_MODELS[model])
    arguments = weights, Recipe(rule, batch_size, epochs, augment=augment), sizes, shifted
    for together, lesson in zip(train_together(learner, split, lessons(*arguments)), lessons(*arguments), strict=True):
        alone = learner.train(lesson)
        # Adam turns the rounding noise in a bias before BatchNorm into whole steps.
        assert distance(together.change.tensor(), alone.change.tensor()) < (2e-3 if rule.name == "sgd" else 0.1)
        assert torch.allclose(together.statistics, alone.statistics, atol=2e-3)
        assert (together.loss, together.steps) == (pytest.approx(alone.loss, rel=1e-3), alone.steps)


@pytest.mark.parametrize("steady", [False, True])
@pytest.mark.parametrize("model", ["mlp", "hand-written"])
def test_bf16_stays_close_to_fp32(model, steady):
    module, learner, split, weights = setup(PLAIN_MODELS[model], bf16=True, steady=steady)
    arguments = weights, Recipe(StepRule("sgd", 0.05, momentum=0.5), 8), [20, 9, 16]
    for trained, lesson in zip(train_together(learner, split, lessons(*arguments)), lessons(*arguments), strict=True):
        assert distance(trained.change.tensor(), plain_loop(module, lesson)) < 0.1


def test_one_clients_nan_reaches_no_other():
    module, learner, split, weights = setup(PLAIN_MODELS["mlp"])
    spoilt = Examples(EXAMPLES.inputs.copy(), EXAMPLES.targets)
    spoilt.inputs[12] = np.nan
    arguments = weights, Recipe(StepRule("sgd", 0.05), 4), [10, 9, 7]
    results = train_together(learner, split, [Lesson(**vars(x) | {"examples": spoilt}) for x in lessons(*arguments)])
    assert [trained.change.is_finite() for trained in results] == [True, False, True]
    first, _, last = (plain_loop(module, lesson) for lesson in lessons(*arguments))
    assert distance(results[0].change.source.combine([0, 2], [1, 1]), first + last) < 1e-4


@pytest.mark.parametrize("name", sorted(PLAIN_MODELS))
def test_every_linear_layer_at_the_end_is_shared(name):
    module, _, split, _ = setup(PLAIN_MODELS[name])
    linear = sum(isinstance(layer, nn.Linear) for layer in module.modules())
    assert sum(isinstance(layer, LinearLayer) for layer in split.head) == linear
    assert (split.stem is None) == (name in ("linear", "mlp"))


class Unruly(nn.Module):
    def __init__(self, habit):
        super().__init__()
        self.habit, self.calls = habit, 0
        self.first, self.second = nn.Linear(72, 72), nn.Linear(72, 72)
        if habit == "keeps a buffer":
            self.register_buffer("seen", torch.zeros(()))
        if habit == "ties":
            self.second.weight = self.first.weight
        if habit == "hooks":
            self.first.register_forward_hook(lambda *arguments: arguments[2] * 2)

    def forward(self, x):
        x = self.first(x.flatten(1))
        if self.habit == "counts":
            self.calls += 1
        if self.habit == "keeps a buffer":
            self.seen += 1
        if (self.habit == "draws" and random.random() < 0.5) or (self.habit == "branches" and x.sum() > 0):
            x = x.relu()
        return self.second(x + torch.randn(72) if self.habit == "adds noise" else x)


@pytest.mark.parametrize("habit", ["counts", "keeps a buffer", "draws", "adds noise", "branches", "ties", "hooks"])
def test_a_model_that_a_trace_would_change_is_not_split(habit):
    module = Unruly(habit)
    speed_up(module, Noise())
    assert split_model(module, SAMPLE) is None
    assert split_model(Unruly("none"), SAMPLE) is not None


def test_quick_dropout_drops_its_share_and_keeps_the_mean():
    module = nn.Sequential(nn.Dropout(0.25))
    speed_up(module, Noise())
    output = module(torch.ones(50, 8, 20, 20).contiguous(memory_format=torch.channels_last))
    assert float((output == 0).float().mean()) == pytest.approx(0.25, abs=0.005)
    assert float(output.mean()) == pytest.approx(1, abs=0.01)
    assert module.eval()(torch.ones(9)).tolist() == [1] * 9


@given(st.floats(0, 0.95), st.booleans(), st.integers(1, 12))
def test_effective_steps_are_how_far_sgd_moves(momentum, nesterov, steps):
    weight = torch.zeros((), dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=1, momentum=momentum, nesterov=nesterov and momentum > 0)
    for _ in range(steps):
        weight.grad = torch.ones_like(weight)
        optimizer.step()
    assert StepRule("sgd", 1, momentum, nesterov).effective_steps(steps) == pytest.approx(-weight.item())


@pytest.mark.parametrize("channels", [1, 3])
def test_narrow_strided_shortcuts_get_the_gradients_of_plain_pytorch(channels):
    torch.manual_seed(0)
    x, y = torch.randn(32, channels, 32, 32), torch.arange(32) % 2
    model = ResNet8(width=4).build([channels, 32, 32], 2)
    job = {"rounds": 1, "clients.count": 1, "data.test_fraction": 0, "train.lr": 0.1, "runtime.precision": "fp32"}
    found = flat(run(job | {"train.augment": "none"}, train=(x.numpy(), y.numpy()), model=model))
    nn.functional.cross_entropy(model(x), y).backward()
    assert torch.allclose(found, torch.cat([(own - 0.1 * own.grad).flatten() for own in model.parameters()]), atol=1e-5)
