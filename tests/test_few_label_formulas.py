"""The formulas of the methods for few labels, against numbers worked out by hand."""

import math

import numpy as np
import pytest
import torch
from support import flat, run
from torch import nn

from fedloom import codec
from fedloom.algorithms.board import Board
from fedloom.algorithms.fedmatch import Plateau, disagreement, vote
from fedloom.algorithms.fedmatch_helpers import Peer, most_reliable, nearest, validation_rows
from fedloom.algorithms.fixmatch import FixMatch, Uda, annealed_loss
from fedloom.algorithms.pseudo_labels import confident
from fedloom.algorithms.semi_supervised import Beliefs, pseudo_targets
from fedloom.data.partitions import Rotated
from fedloom.messages import flatten, payload_bytes
from fedloom.models.plain import AlexNet, ResNet9
from fedloom.sparse import Sparse
from fedloom.tasks.corruption import with_swapped_columns, with_tokens_dropped
from fedloom.training.decomposed import penalty_gradient


def logits(*rows):
    return torch.tensor(rows, dtype=torch.float64).log()


def test_a_row_is_kept_from_the_threshold_on():
    labels, is_kept = confident(logits([0.9, 0.1], [0.3, 0.7], [0.14, 0.86]), 0.85)
    assert (labels.tolist(), is_kept.tolist()) == ([0, 1, 1], [True, False, True])


def test_helpers_outvote_the_client_only_together():
    first, second = (torch.eye(3)[choices] for choices in ([1, 1, 2], [1, 2, 0]))
    assert vote(torch.tensor([0, 0, 2]), torch.stack([first, second])).tolist() == [1, 0, 2]
    assert vote(torch.tensor([2]), torch.eye(3)[None, :1]).tolist() == [2]


def test_the_inter_client_loss():
    advised, own = torch.stack([logits([0.5, 0.5]), logits([0.9, 0.1])]), logits([0.8, 0.2])
    first, second = 0.5 * math.log(0.5 / 0.8 * 0.5 / 0.2), 0.9 * math.log(0.9 / 0.8) + 0.1 * math.log(0.1 / 0.2)
    assert float(disagreement(advised, own)) == pytest.approx((first + second) / 2, rel=1e-5)


def test_the_penalties_on_psi():
    found = penalty_gradient(torch.tensor([1.0, 1, -2]), torch.tensor([0.2, 0, -3]), l1=0.5, l2=10)
    assert found.tolist() == pytest.approx([20 * -0.8 + 0.5, -20, -20 - 0.5])


def test_fixmatch_and_uda_average_over_the_whole_batch():
    weak, strong = logits([0.9, 0.1]), logits([0.6, 0.4])
    assert float(FixMatch().consistency(weak, strong, 4)) == pytest.approx(-math.log(0.6) / 4)
    sharp = 81 / 82  # 0.9 squared, of both squares
    expected = (sharp * math.log(sharp / 0.6) + (1 - sharp) * math.log((1 - sharp) / 0.4)) / 4
    assert float(Uda(temperature=0.5).consistency(weak, strong, 4)) == pytest.approx(expected, rel=1e-5)


def test_uda_drops_labelled_rows_that_are_known_too_early():
    outputs, targets = logits([0.6, 0.4], [0.3, 0.7], [0.9, 0.1]), torch.zeros(3, dtype=torch.long)
    assert float(annealed_loss(outputs, targets, 0.8)) == pytest.approx(-math.log(0.6 * 0.3) / 2)  # up to 0.684
    assert float(annealed_loss(outputs, targets, 1.0)) == pytest.approx(-math.log(0.6 * 0.3 * 0.9) / 3)
    assert float(annealed_loss(outputs[2:], targets[2:], 0.0)) == 0


def test_alignment_raises_the_class_that_is_named_too_seldom():
    beliefs = Beliefs(torch.tensor([0.5, 0.5]), torch.tensor([0.8, 0.2]), torch.tensor(0.7))
    assert beliefs.aligned(logits([0.6, 0.4]))[0].tolist() == pytest.approx([0.375 / 1.375, 1 / 1.375])


@pytest.mark.parametrize("unlabeled_weight", [0.0, 2.0])
def test_a_whole_fedmatch_step(unlabeled_weight):
    """One client has the labelled rows x = 1 and x = -1 and the unlabelled row x = 2. The logits are (w x, -w x)."""
    model = nn.Linear(1, 2, bias=False)
    model.weight.data = torch.tensor([[0.6], [-0.6]])
    sigma, psi, rate = 0.5, 0.1, 0.1
    sigma += rate * 3 * (1 - 1 / (1 + math.exp(-2 * (sigma + psi))))
    doubt = 1 - 1 / (1 + math.exp(-4 * (sigma + psi)))
    psi += rate * (unlabeled_weight * 2 * doubt + 2 * 0.25 * (sigma - psi) - 0.05)
    own = {"labeled_weight": 3, "unlabeled_weight": unlabeled_weight, "l1": 0.05, "l2": 0.25, "psi_start": 0.2}
    own |= {"name": "fedmatch", "half": False, "psi_threshold": 0, "change_threshold": 0, "augment": "none"}
    job = {"rounds": 1, "algorithm": own, "train.lr": rate, "data.test_fraction": 0, "clients.count": 1}
    rows = np.array([[1], [-1], [2]], np.float32), np.array([0, 1, np.nan])
    found = flat(run(job | {"data.task": "tabular-classification"}, train=rows, model=model))
    assert found.tolist() == pytest.approx([sigma + psi, -sigma - psi], abs=1e-6)


def test_helpers_are_the_most_accurate_or_the_nearest():
    peers = {client: Peer(None, torch.tensor(mark), 1) for client, mark in {0: 0.2, 3: 0.9, 4: 0.5, 7: 0.25}.items()}
    assert most_reliable(peers, 2) == [3, 4]
    assert (nearest(peers, 0, 2), nearest(peers, 3, 9), nearest(peers, 5, 2)) == ([7, 4], [4, 7, 0], [])


def test_validation_rows_come_from_every_class_and_leave_it_one():
    targets = np.repeat([0, 1, 2], [100, 5, 1])
    assert np.bincount(targets[validation_rows(targets, 0.1)], minlength=3).tolist() == [10, 1, 0]
    assert validation_rows(targets, 1).all()


def test_the_rate_falls_to_a_third_on_a_plateau():
    plateau, shares = Plateau(), []
    for loss in (3, 2, 2, 2.5, 2, 1, 1):
        shares.append((plateau := plateau.after(loss, 2)).rate_share)
    assert shares == [1, 1, 1, 1 / 3, 1 / 3, 1 / 3, 1 / 3]


@pytest.mark.parametrize(("count", "size"), [(0, 0), (10, 80), (300, 125 + 1200), (990, 4000)])
def test_a_sparse_vector_takes_its_shortest_form(count, size):
    vector = torch.zeros(1000)
    vector[torch.from_numpy(np.random.default_rng(count).permutation(1000)[:count])] = torch.arange(1.0, count + 1)
    sparse = codec.decode(bytearray(b"".join(codec.encode(Sparse.of(vector)))))
    assert payload_bytes(flatten(sparse)[0]) == 8 + size
    assert torch.equal(sparse.dense(), vector) and sparse.fits(1000) and not sparse.fits(999)


def test_a_sparse_vector_with_impossible_places_does_not_fit():
    for places in ([1, 8], [-1, 2], [3]):
        assert not Sparse(8, np.array(places, np.int32), torch.ones(2)).fits(8)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_each_copy_follows_the_board_however_seldom_its_client_comes(dtype):
    rng, board, wanted, copies = np.random.default_rng(0), Board.blank(200, dtype), torch.zeros(200), {}
    for _ in range(40):
        wanted = wanted + torch.from_numpy(rng.normal(0, 0.01, 200)).float()
        board, client = board.showing(wanted, 0.02), rng.integers(4)
        copies[client] = board.news(copies[client].version if client in copies else 0).applied(copies.get(client))
        assert torch.equal(copies[client].values, board.values) and (board.values - wanted).abs().max() <= 0.02
    assert board.news(3).applied(None) is None and board.news(3).applied(copies[client]) is None


def test_the_papers_class_skew():
    labels = np.repeat(np.arange(10), 1000)
    population = Rotated().deal(labels, 20, np.random.default_rng(0))
    shares = np.array([250, 75, 15, 15, 15, 10, 15, 15, 15, 75])
    for client in range(20):
        assert np.bincount(labels[population.rows(client)]).tolist() == np.roll(shares, client).tolist()


def test_the_papers_models():
    resnet, alexnet = (kind().build([3, 32, 32], 10) for kind in (ResNet9, AlexNet))
    assert sum(own.numel() for own in resnet.parameters()) == 6_568_640
    assert resnet[2].weight.var().item() == pytest.approx(1 / (64 * 9), rel=0.02)
    assert resnet(torch.zeros(1, 3, 32, 32)).shape == alexnet(torch.zeros(1, 3, 32, 32)).shape == (1, 10)


def test_a_table_view_swaps_whole_columns():
    rng = np.random.default_rng(0)
    rows = np.concatenate([np.arange(5000)[:, None], np.eye(4)[rng.integers(4, size=5000)]], axis=1)
    weak, strong = (with_swapped_columns(rows, [1, 4], kind, rng) for kind in ("weak", "strong"))
    assert (strong[:, 1:].sum(axis=1) == 1).all() and np.isin(strong[:, 0], rows[:, 0]).all()
    assert [(own[:, 0] != rows[:, 0]).mean() for own in (weak, strong)] == pytest.approx([0.05, 0.3], abs=0.02)


def test_a_text_view_drops_plain_tokens_and_keeps_their_order():
    ids = np.array([[1, *range(10, 30), 2], [1, 10, 2, *[-1] * 19]] * 200)
    views = with_tokens_dropped(ids, ids >= 10, -1, "strong", np.random.default_rng(0))
    texts = [row[row >= 0].tolist() for row in views]
    assert all(text == [1, 10, 2] for text in texts[1::2])
    assert all(text == [1, *sorted(text[1:-1]), 2] for text in texts[::2])
    assert all(row[: len(text)].tolist() == text for row, text in zip(views, texts, strict=True))
    assert np.mean([len(text) - 2 for text in texts[::2]]) == pytest.approx(14, abs=0.5)


def test_only_rows_above_the_usual_confidence_and_the_threshold_get_a_pseudo_label():
    even, outputs = torch.tensor([0.5, 0.5]), logits([0.6, 0.4], [0.25, 0.75], [0.9, 0.1])
    for usual, threshold in ((0.8, 0.5), (0.5, 0.8)):
        targets, is_kept = pseudo_targets(outputs, Beliefs(even, even, torch.tensor(usual)), threshold)
        assert targets.flatten().tolist() == pytest.approx([0.6, 0.4, 0.25, 0.75, 1, 0])
        assert is_kept.tolist() == [False, False, True]
