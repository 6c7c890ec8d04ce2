"""FedIC, its baselines and the class losses, against numbers worked out by hand."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import blobs, flat, run
from torch import nn, tensor

from fedloom.algorithms.distilling import divergence
from fedloom.algorithms.fedbe import sampled_change, sharpened
from fedloom.algorithms.fedic import Calibration
from fedloom.algorithms.long_tail import forgetting, log_prior, worth
from fedloom.training.losses import BalancedSoftmax, Focal, Ratio, class_ratios
from fedloom.training.rebalancing import Head, crt, lws, tau_norm
from fedloom.training.turning import orthogonalised, turn_

LN2, LN3 = math.log(2), math.log(3)
RNG = np.random.default_rng(0)


def calibration(**values):
    return Calibration.neutral(2, 2, RNG).replace(**{name: tensor(value) for name, value in values.items()})


def test_clients_are_weighed_by_normalised_sigmoids_not_by_a_softmax():
    # a . z + b is ln 3 and 0, so s is 3/4 and 1/2, and e is 0.6 and 0.4.
    logits = tensor([[[1 + LN3, 5.0]], [[1.0, -5.0]]])
    found = calibration(client_scales=[1.0, 0.0], client_shift=-1.0).adjusted(logits)
    assert found.tolist() == [pytest.approx([1 + 0.6 * LN3, 1.0])]


def test_each_class_is_then_scaled_and_shifted():
    own = calibration(client_scales=[0.0, 0.0], class_scales=[2.0, -1.0], class_shifts=[0.5, 1.0])
    assert own.adjusted(tensor([[[1.0, 2.0]], [[3.0, 6.0]]])).tolist() == [[4.5, -3.0]]


def test_clients_whose_sigmoids_all_underflow_give_no_nan():
    assert calibration().adjusted(tensor([[[-400.0, 0.0]], [[-300.0, 0.0]]])).tolist() == [[-300.0, 0.0]]


def test_the_gate_reads_the_plain_mean_of_the_features():
    # The mean is (2, 1), so u . f + b is ln 3 and the ensemble gets 3/4.
    own, features = calibration(gate_weights=[1.0, -2.0], gate_shift=LN3), tensor([[[1.0, 0.0]], [[3.0, 2.0]]])
    assert own.gated(tensor([[4.0, 0.0]]), tensor([[0.0, 8.0]]), features).tolist() == [pytest.approx([3.0, 2.0])]


def test_the_calibration_has_the_288_values_of_the_papers_model():
    assert sum(own.numel() for own in vars(Calibration.neutral(10, 256, RNG)).values()) == 288


def test_distillation_is_a_mean_over_rows_without_a_squared_temperature():
    teacher, student = tensor([[2 * LN3, 0.0], [1.0, 1.0]]), torch.zeros(2, 2)
    assert float(divergence(teacher, student, 2)) == pytest.approx((0.75 * math.log(1.5) + 0.25 * math.log(0.5)) / 2)


def test_fedbe_squares_the_mean_probability():
    # The mean of (3/4, 1/4) and (1/2, 1/2) is (5/8, 3/8).
    found = sharpened(tensor([[[LN3, 0.0]], [[7.0, 7.0]]])).softmax(1)
    assert found.tolist() == [pytest.approx([25 / 34, 9 / 34])]


def test_fedbe_samples_around_the_mean_direction_of_each_tensor():
    changes = tensor([[3.0, 0.0, 2.0, 0.0], [0.0, 5.0, 4.0, 0.0]])  # lengths 3 and 5; 2 and 4; 0 and 0
    assert sampled_change(changes, [2, 1, 1], 0, RNG).tolist() == [2.0, 2.0, 3.0, 0.0]
    draws = torch.stack([sampled_change(changes, [2, 1, 1], 0.1, RNG) for _ in range(2000)])
    assert draws.std(0).tolist() == pytest.approx([0.2, 0.2, 0, 0], abs=0.01)  # 4 x 0.1 x 1/2


def test_focal_loss():
    outputs, targets = tensor([[LN3, 0.0], [LN3, 0.0]]), tensor([0, 1])
    assert float(Focal()(outputs, targets)) == pytest.approx((math.log(4 / 3) / 16 + math.log(4) * 9 / 16) / 2)
    sure = tensor([[200.0, 0.0]], requires_grad=True)
    assert torch.autograd.grad(Focal(0.5)(sure, tensor([0])), sure)[0].isfinite().all()


def test_balanced_softmax_adds_the_logarithm_of_the_owners_counts():
    loss = BalancedSoftmax().for_rows(np.array([0, 0, 0, 1]), 3)  # it lacks the third class
    assert float(loss(torch.zeros(2, 3), tensor([0, 1]))) == pytest.approx(math.log(16 / 3) / 2, abs=1e-3)


def test_ratio_loss():
    outputs, targets = torch.zeros(2, 2), tensor([0, 1])
    assert float(Ratio(tensor([0.0, 30.0]))(outputs, targets)) == pytest.approx(2.5 * LN2)
    assert float(Ratio()(outputs, targets)) == pytest.approx(LN2)


def test_ratios_count_only_the_entries_that_one_class_clearly_owns():
    changes = tensor([[6.0, 2.0, -1.0, 5.0], [-1.0, 0.0, 4.0, -4.5], [-2.0, -1.0, -3.0, 0.0]])
    # Class 0 owns two entries: 8 over 1.5 + 0.5. Class 1 owns one: 4 over 2. The last is contested.
    assert class_ratios(changes).tolist() == [4.0, 2.0, 10.0]
    assert class_ratios(tensor([[1.0], [-1e-6]])).tolist() == [5000.0, 10.0]


@given(st.integers(2, 6), st.integers(0, 99))
def test_ratios_equal_those_of_a_plain_loop(classes, seed):
    changes = np.random.default_rng(seed).normal(size=(classes, 30))
    own, others = np.zeros((2, classes))
    for entry in changes.T:
        if (abs(rest := np.delete(entry, top := entry.argmax())) <= 0.8 * abs(entry[top])).all():
            own[top] += entry[top]
            others[top] += rest.mean()
    expected = [min(5000, abs(a / b)) if b else 10 for a, b in zip(own, others, strict=True)]
    assert class_ratios(torch.from_numpy(changes)).tolist() == pytest.approx(expected, rel=1e-4)


def test_tau_norm_takes_the_first_power_that_scores_best():
    # The second row is told apart once 4^(1 - tau) < 1.5, which is from tau = 0.8.
    head = Head(tensor([[4.0, 0.0], [0.0, 1.0]]), tensor([9.0, 0.0]))
    found = tau_norm(head, tensor([[1.0, 0.5], [1.0, 1.5]]), tensor([0, 1]), RNG)
    assert found.weight.flatten().tolist() == pytest.approx([4**0.2, 0, 0, 1]) and found.bias.tolist() == [0, 0]


def test_lws_finds_the_factors_that_give_the_true_odds():
    # Three of the four rows with each feature have that feature's class, so each logit should be ln 3.
    features, targets = torch.eye(2).repeat_interleave(4, 0), tensor([0, 0, 0, 1, 1, 1, 1, 0])
    found = lws(Head(tensor([[4.0, 0.0], [0.0, 0.5]]), None), features, targets, RNG)
    assert found.weight.flatten().tolist() == pytest.approx([LN3, 0, 0, LN3], abs=0.05)


@pytest.mark.parametrize("scale", [0.01, 1, 300])
def test_crt_equals_balanced_logistic_regression_at_any_scale(scale):
    from sklearn.linear_model import LogisticRegression

    x, y = blobs(900, features=2)
    x, y = (own[(y == 0) | (np.arange(900) < 150)] for own in ((x + 5) * scale, y))
    found = crt(Head(torch.ones(3, 2), torch.ones(3)), torch.from_numpy(x), torch.from_numpy(y), RNG)
    expected = LogisticRegression(alpha=0.2, class_weight="balanced").fit(x / scale, y).predict_proba(x / scale)
    assert abs(found(torch.from_numpy(x)).softmax(1).numpy() - expected).mean() < 0.02


def test_two_rounds_of_fedic_equal_a_plain_loop_with_torch_optim(tmp_path, monkeypatch):
    """Every batch is a whole set, so only the gate's start is random."""
    monkeypatch.setattr(Calibration, "neutral", lambda *_, own=Calibration.neutral: own(3, 4, np.random.default_rng(1)))
    x, y = map(torch.from_numpy, blobs(100))
    clients, (aux, labels), other = [(x[:20], y[:20]), (x[20:50], y[20:50])], (x[50:70], y[50:70]), x[70:]
    np.savez(tmp_path / "labeled.npz", x=aux, y=labels)
    np.savez(tmp_path / "unlabeled.npz", x=other)
    torch.manual_seed(0)
    student = nn.Sequential(nn.Linear(6, 4), nn.Tanh(), nn.Linear(4, 3))
    job = {"rounds": 2, "data.test_fraction": 0, "train.lr": 0.5, "train.batch_size": 99}
    job |= {f"server.{key}": tmp_path / f"{key}.npz" for key in ("labeled", "unlabeled")}
    job |= {"algorithm": {"name": "fedic", "steps": 5, "lr": 0.02, "calibration_lr": 0.05, "distillation_weight": 0.7}}
    found = flat(run(job, train=clients, model=student))

    def copy_of(values):
        model = nn.Sequential(nn.Linear(6, 4), nn.Tanh(), nn.Linear(4, 3))
        model.load_state_dict(values)
        return model

    def descend(optimizer, loss, steps=5):
        for _ in range(steps):
            optimizer.zero_grad()
            loss().backward()
            optimizer.step()

    def teacher(rows):
        with torch.no_grad():
            z, f, z_ft = [m(rows) for m in models], sum(m[:2](rows) for m in models) / 2, tuned(rows)
        s = [torch.sigmoid(own @ a_e + b_e)[:, None] for own in z]
        g = torch.sigmoid(f @ u + b_g)[:, None]
        return g * (a_z * (s[0] * z[0] + s[1] * z[1]) / (s[0] + s[1]) + b_z) + (1 - g) * z_ft

    def distillation_loss():
        wanted = (teacher(other).detach() / 2).softmax(1)
        soft = (wanted * (wanted.log() - (student(other) / 2).log_softmax(1))).sum(1).mean()
        return 0.3 * entropy(student(aux), labels) + 0.7 * soft

    entropy, tuned = nn.functional.cross_entropy, copy_of(student.state_dict())
    a_e, b_e, a_z, b_z, u, b_g = own = [t.clone().requires_grad_() for t in vars(Calibration.neutral()).values()]
    tuning, distilling = (torch.optim.Adam(m.parameters(), 0.02, weight_decay=2e-4) for m in (tuned, student))
    calibrating = torch.optim.Adam(own, 0.05)
    for _ in range(2):
        models = [copy_of(student.state_dict()) for _ in clients]
        for model, (rows, targets) in zip(models, clients, strict=True):
            descend(torch.optim.SGD(model.parameters(), 0.5), lambda: entropy(model(rows), targets), 1)  # noqa: B023
        mean = {
            name: 0.4 * value + 0.6 * models[1].state_dict()[name] for name, value in models[0].state_dict().items()
        }
        tuned.load_state_dict(mean)
        descend(tuning, lambda: entropy(tuned(aux), labels))
        descend(calibrating, lambda: entropy(teacher(aux), labels))
        student.load_state_dict(mean)
        descend(distilling, distillation_loss)
    assert torch.allclose(found, nn.utils.parameters_to_vector(student.parameters()), atol=2e-5)


def test_the_recipes_prior_and_weight_follow_the_roots_of_the_counts():
    counts = np.array([900, 100, 0, 0])
    assert log_prior(counts).exp().tolist() == pytest.approx([0.745, 0.25, 0.0025, 0.0025])
    assert worth(counts) == pytest.approx(30 / 5 + 10)


def test_forgetting_leaves_the_true_class_out():
    found = forgetting(tensor([[-9.0, LN3, 0.0]]), tensor([[9.0, 1.0, 1.0]]), tensor([0]))
    assert float(found) == pytest.approx(0.75 * math.log(1.5) + 0.25 * math.log(0.5))


@pytest.mark.parametrize("shape", [(4, 9), (12, 3)])
def test_orthogonalising_keeps_the_singular_vectors_and_evens_their_values(shape):
    left, _, right = torch.linalg.svd(torch.from_numpy(RNG.normal(size=shape)), full_matrices=False)
    core = left.T @ orthogonalised(left * torch.logspace(0, -1.5, min(shape)) @ right) @ right.T
    assert torch.allclose(core, core.diagonal().diag(), atol=1e-9) and (abs(core.diagonal() - 1) < 0.35).all()


def test_a_turn_keeps_the_norm_and_takes_no_notice_of_the_steps_size():
    for size in (1e-4, 50):
        turn_(weight := tensor([[[4.0, 0.0]], [[0.0, 0.0]]]), tensor([[[0.0, 0.0]], [[0.0, size]]]), 0.75)
        assert weight.flatten().tolist() == pytest.approx([3.2, 0, 0, 2.4])
    turn_(weight, torch.zeros(2, 1, 2), 0.75)
    assert weight.flatten().tolist() == pytest.approx([3.2, 0, 0, 2.4])
