"""The encrypted products against Python's integers, and the trees' sums against numbers worked out by hand."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedloom import FedloomError
from fedloom.crypto import bfv
from fedloom.crypto.blinding import Blinder
from fedloom.vertical import trees
from fedloom.vertical.basis import learn_basis, training_rows
from fedloom.vertical.fixed_point import Scaling
from fedloom.vertical.splits import goes_left, possible_splits


@pytest.fixture(scope="module")
def keys():
    secret = bfv.SecretKey()
    return secret, bfv.PublicKey(secret.public)


def matrix_of(values, repeats):
    return bfv.Matrix(lambda rows, columns: values[rows, columns], values.shape, repeats)


@settings(max_examples=12)
@given(st.integers(1, 9000), st.integers(1, 9), st.sampled_from([1, 2, 8]), st.booleans())
def test_an_encrypted_product_is_exact(keys, rows, columns, repeats, is_hidden):
    (secret, key), rng = keys, np.random.default_rng(rows)
    values, vector = rng.integers(-(2**17), 2**17, (rows, columns)), rng.integers(-(2**17), 2**17, rows)
    values[:, 0] *= columns == 1  # SEAL refuses to multiply by zeros
    products, offsets = matrix_of(values, repeats).times(key.encrypt(vector, repeats), key, is_hidden)
    sums, expected = secret.sums(products, repeats), (vector.astype(object) @ values.astype(object)).tolist()
    assert bfv.without_offsets(sums, offsets).tolist() == expected
    assert (sums[:columns] != expected).all() if is_hidden else not offsets.any()


@pytest.mark.parametrize("addends", [1, 3])
@pytest.mark.parametrize("kind", ["even", "one row"])
def test_the_largest_values_that_pass_the_check_do_not_overflow(keys, addends, kind):
    (secret, key), rows = keys, 5000
    column = np.full(rows, 1.0199) if kind == "even" else np.eye(rows, 1)[:, 0] * 1.0199 * rows**0.5
    scaling, vector = Scaling(rows, addends, 1), column[:, None]
    others = [scaling.encrypt(key, vector) for _ in range(addends - 1)]
    (total,) = scaling.encrypt(key, vector, others)
    products, offsets = scaling.matrix(np.stack([column, -column], axis=1)).times(total, key, is_hidden=True)
    means = scaling.means(secret.sums(products, 1)[None], [offsets])
    assert means[:, 0] == pytest.approx([addends * 1.0199**2, -addends * 1.0199**2], rel=1e-4)


@pytest.mark.parametrize("value", [1.03, 1e30, np.inf, np.nan])
def test_values_beyond_the_bounds_are_never_encrypted(keys, value):
    scaling, values = Scaling(10, 1, 1), np.full((10, 1), value)
    for action in (scaling.matrix, lambda own: scaling.encrypt(keys[1], own)):
        with pytest.raises(FedloomError, match="bounds"):
            action(values)


def test_the_key_holder_sees_uniform_slots_and_has_noise_to_spare(keys):
    (secret, key), rng = keys, np.random.default_rng(0)
    values = rng.integers(-(2**15), 2**15, (100_000, 1))
    (product,), _ = matrix_of(values, 1).times(key.encrypt(values[:, 0], 1), key, is_hidden=False)
    loaded = bfv._loaded(product)
    slots = bfv._scheme().encoder.decode(secret._decryptor.decrypt(loaded))
    assert np.histogram(slots, 8, (-(2**49), 2**49))[0].min() > 850  # of 1,024 in each eighth
    assert secret._decryptor.invariant_noise_budget(loaded) > 0


def test_blinding_commutes_and_hides():
    one, two, ids = Blinder(), Blinder(), ["7", "007", "七"]
    first, second = one.blind(ids, b"run"), two.blind(ids, b"run")
    assert (two.blind_again(first) == one.blind_again(second)).all()
    assert len({row.tobytes() for row in (*first, *second, *one.blind(ids, b"other"))}) == 9
    with pytest.raises(ValueError, match="no point"):
        one.blind_again(np.full((1, 32), 255, np.uint8))


@given(st.integers(50, 300), st.integers(1, 40), st.integers(0, 1000))
def test_a_basis_is_bounded_and_rests_on_no_single_row(rows, columns, seed):
    rng = np.random.default_rng(seed)
    values = (rng.standard_cauchy((rows, columns)) * (rng.random((rows, columns)) < rng.random(columns))).clip(-50, 50)
    values = np.where(rng.random(values.shape) < 0.02, np.nan, values).astype(np.float32)
    inputs = training_rows(learn_basis(values, values, 20, 1.0), values).astype(np.float64)
    assert inputs.shape[1] <= rows // 20
    assert np.linalg.eigvalsh(inputs.T @ inputs / rows).max(initial=0) < 1.001
    assert np.diag(inputs @ np.linalg.pinv(inputs)).max() < 0.34


def test_a_split_and_its_leaves_by_hand():
    gradients, weights = np.array([[-2.0], [-1], [1], [4]]), np.ones((4, 1))
    left = np.stack([np.cumsum(gradients, 0), np.cumsum(weights, 0)], axis=1)[:3]
    # The three gains: 2 + 4 - 0.8, 3 + 25/3 - 0.8 and 1 + 8 - 0.8.
    assert trees.best_split(left, np.array([[2.0], [4]]), l2=1, least_weight=1) == 1
    assert trees.best_split(left, np.array([[2.0], [4]]), l2=1, least_weight=3) is None
    assert trees.leaf_values(np.array([0, 0, 1, 1]), 2, gradients, weights, 1)[:, 0] == pytest.approx([1, -5 / 3])


@given(st.integers(1, 3000), st.sampled_from([1e-9, 1, 1e12]), st.sampled_from([-1, 0, 1]))
def test_packed_moments_stay_apart_and_within_bounds(rows, scale, lean):
    rng = np.random.default_rng(rows)
    moments = trees.Moments.of(scale * (rng.normal(size=(rows, 2)) + 9 * lean), rng.random((rows, 2)))
    sides = np.stack([np.ones(rows, bool), rng.random(rows) < 0.5], axis=1)
    sums = moments.packed(np.ones(rows, bool)) @ sides
    assert abs(sums).max() <= bfv.MOST_SUM
    assert (trees.unpacked(sums) == moments.sums(sides, np.ones(rows, bool))).all()


def test_gaps_can_go_either_way_and_no_split_isolates_a_row():
    column = np.array([*range(20), 1000, *[np.nan] * 9], np.float32)[:, None]
    splits = possible_splits(column, 32)
    sides = goes_left(column, splits)
    assert set(sides[-1].tolist()) == {False, True}
    assert min(sides.sum(0).min(), (~sides).sum(0).min()) > 1
