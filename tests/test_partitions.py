import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedloom.data import splits
from fedloom.data.partitions import Dirichlet, Iid, LabelMix, Quantity, Shards
from fedloom.runtimes.placement import assign, form_groups

LABELS = np.arange(50_000) % 10
alphas = st.sampled_from([1e-9, 0.001, 0.5, 1000.0])
partitions = st.one_of(
    st.just(Iid()),
    st.just(Shards(per_client=1)),
    *(st.builds(kind, alpha=alphas) for kind in (Dirichlet, LabelMix, Quantity)),
)


def deal(partition, count, labels=LABELS):
    population = partition.deal(labels, count, np.random.default_rng(0))
    counts = np.array([np.bincount(labels[population.rows(k)], minlength=labels.max() + 1) for k in range(count)])
    return population, counts


@settings(max_examples=200)
@given(partitions, st.lists(st.integers(0, 7), min_size=1, max_size=80), st.data())
def test_each_row_is_used_once_and_no_client_is_empty(partition, labels, data):
    count = data.draw(st.integers(1, len(labels)))
    population, _ = deal(partition, count, np.array(labels))
    assert sorted(population.order) == list(range(len(labels)))
    assert len(population) == count and population.sizes.min() >= 1


def test_dirichlet_with_a_tiny_alpha_over_many_clients():
    population, _ = deal(Dirichlet(alpha=0.001, min_rows=2), 1000)
    assert sorted(population.order) == list(range(50_000))
    assert population.sizes.min() == 2 and population.sizes.max() > 1000


@pytest.mark.parametrize("alpha", [0.3, 5])
def test_shares_vary_as_a_dirichlet_does(alpha):
    """A share of Dirichlet(a, ..., a) over n parts has variance (n - 1) / (n^2 (n a + 1))."""
    by_class = deal(Dirichlet(alpha=alpha), 100)[1] / 5000
    assert by_class.var() == pytest.approx(99 / (100**2 * (100 * alpha + 1)), rel=0.25)
    sizes = deal(Quantity(alpha=alpha), 500)[0].sizes / 50_000
    assert sizes.var() == pytest.approx(499 / (500**2 * (500 * alpha + 1)), rel=0.35)
    mixes = deal(LabelMix(alpha=alpha), 250)[1][:150] / 200  # later clients take what is left
    assert mixes.var() == pytest.approx(9 / (100 * (alpha + 1)), rel=0.15)


def test_shards_and_iid_are_equal_in_size():
    population, counts = deal(Shards(), 100)
    assert set(population.sizes) == {500} and (counts > 0).sum(1).max() == 2
    assert set(deal(Iid(), 7)[0].sizes) == {7142, 7143}


def test_the_long_tail_has_fedics_sizes():
    labels = np.arange(49_000) % 10
    kept = splits.long_tail(labels, 100, np.random.default_rng(0))
    assert np.bincount(labels[kept]).tolist() == [4900, 2937, 1760, 1055, 632, 379, 227, 136, 81, 49]


def test_held_out_rows_follow_the_classes_and_leave_each_one_a_row():
    labels = np.repeat([0, 1, 2], [900, 99, 1])
    held = splits.hold_out(labels, 0.2, np.random.default_rng(0))
    assert np.bincount(labels[held], minlength=3).tolist() == [180, 20, 0]


@given(st.lists(st.integers(1, 999), min_size=1, max_size=150), st.integers(1, 64), st.integers(1, 9))
def test_placement_runs_each_client_once_and_balances_the_load(costs, most, workers):
    groups = form_groups(np.array(costs), most, workers)
    assert sorted(np.concatenate(groups)) == list(range(len(costs))) and max(map(len, groups)) <= most
    weights = [sum(costs[index] for index in group) for group in groups]
    shares = assign(weights, workers)
    assert sorted(index for share in shares for index in share) == list(range(len(groups)))
    assert max(sum(weights[index] for index in share) for share in shares) <= sum(weights) / workers + max(weights)
