"""Lanes and masks, against exact arithmetic."""

import math
from collections import Counter
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from fedloom.aggregation.lanes import OutOfRange, Scale, Summand, read_sum
from fedloom.aggregation.masking import Masker, neighbourhoods, strip_masks
from fedloom.deploy.site.ledger import Ledger
from fedloom.errors import FedloomError
from fedloom.messages import Weighted


def through_lanes(messages):
    summands = [Summand.of(message) for message in messages]
    scale = Scale.of(summands[0].form, sum(own.bound_lanes() for own in summands), len(summands))
    exact, rounded = (sum(parts) for parts in zip(*(own.lanes(scale) for own in summands), strict=True))
    return read_sum(summands[0].form, scale, exact, rounded)


@given(st.integers(3, 100), st.floats(-25, 25), st.integers(0, 999))
def test_the_mean_is_within_a_millionth_of_the_largest_update(sites, magnitude, seed):
    rng = np.random.default_rng(seed)
    weights = np.round(10 ** rng.uniform(0, 6, sites))
    updates = (rng.normal(size=(sites, 3000)) * 10 ** (magnitude + rng.uniform(-3, 0, (sites, 1)))).astype(np.float32)
    found = through_lanes([Weighted.of(torch.from_numpy(u), w) for u, w in zip(updates, weights, strict=True)])
    assert found.weight == weights.sum() and found.total.dtype == torch.float32
    assert (
        abs(found.mean.numpy() - weights @ updates.astype(np.float64) / weights.sum()).max()
        <= 1e-6 * abs(updates).max()
    )


@pytest.mark.parametrize("value", [1.0, -1.0, 0.0, 2.0**-149, float(np.nextafter(np.float32(16), 0)), -(2.0**100)])
def test_sites_that_all_send_the_extreme_do_not_wrap_around(value):
    assert through_lanes([torch.full([5000], value)] * 64).tolist() == pytest.approx([64 * value] * 5000, 5e-7, 0)


@given(st.lists(st.floats(-1e70, 1e70).filter(lambda x: not 0 < abs(x) < 1e-60), min_size=3, max_size=12))
def test_small_floats_add_up_without_rounding(values):
    assert through_lanes(values) == pytest.approx(float(sum(map(Fraction, values))), rel=1e-15, abs=0)


def test_a_sum_has_the_types_of_a_plain_sum():
    message = {
        "count": 3,
        "none": None,
        "flags": torch.tensor([True, False]),
        "half": torch.tensor(1.5, dtype=torch.bfloat16),
        "array": (np.array([[-(2**45)]]), np.empty(0)),
    }
    total = through_lanes([message] * 3)
    assert (total["count"], type(total["count"]), total["none"]) == (9, int, None)
    assert (total["flags"].tolist(), total["flags"].dtype) == ([3, 0], torch.int64)
    assert (total["half"].item(), total["half"].dtype, total["half"].shape) == (4.5, torch.float32, ())
    assert total["array"][0].tolist() == [[-3 * 2**45]] and total["array"][1].shape == (0,)
    assert through_lanes([0, 0.25, 1]) == 1.25


@pytest.mark.parametrize("value", [math.nan, math.inf, 1e100, torch.tensor([2**62]), torch.full([9000], -math.inf)])
def test_what_no_lane_holds_is_refused_and_never_clipped(value):
    with pytest.raises(OutOfRange):
        Summand.of(value)


def test_a_scale_that_would_clip_and_a_counter_are_refused():
    with pytest.raises(ValueError, match="would clip"):
        Summand.of(torch.full([9000], 20.0)).lanes(Scale([16.0], wide=False))
    with pytest.raises(FedloomError, match="cannot hold a Counter"):
        Summand.of(Counter(a=1))


class Attempt:
    def __init__(self, count):
        self.maskers = {f"s{n}": Masker(f"s{n}", "nonce") for n in range(count)}
        self.graph, self.keys = neighbourhoods(self.maskers), {s: masker.keys for s, masker in self.maskers.items()}
        self.bounds = {site: np.full(4, number, np.uint64) for number, site in enumerate(self.maskers)}

    def share(self, sites):
        circle = {site: {other: self.keys[other] for other in self.graph[site]} for site in sites}
        self.sealed = {site: self.maskers[site].share(circle[site], self.bounds[site]) for site in sites}

    def mask(self, site, size=50):
        lane = np.full(size, int(site[1:]), np.uint32)
        self.maskers[site].mask({other: own[site] for other, own in self.sealed.items() if site in own}, [lane])
        return lane


@pytest.mark.parametrize(
    ("count", "gone"), [(3, (0, 0, 1)), (4, (0, 1, 0)), (4, (1, 0, 0)), (9, (1, 2, 1)), (55, (2, 3, 3))]
)
def test_masks_cancel_with_drop_outs_at_each_step(count, gone):
    attempt, sites = Attempt(count), [f"s{n}" for n in range(count)]
    shared, arrived, helpers = (sites[start:] for start in np.cumsum(gone))
    attempt.share(shared)
    total = sum(attempt.mask(site) for site in arrived)
    revealed = {site: attempt.maskers[site].unmask(arrived) for site in helpers}
    keys = {site: attempt.keys[site] for site in shared}
    assert not strip_masks([total], attempt.graph, keys, arrived, dict(list(revealed.items())[: min(count, 47) // 2]))
    assert strip_masks([total], attempt.graph, keys, arrived, revealed)
    assert total.tolist() == [sum(int(site[1:]) for site in arrived)] * 50


def test_what_a_site_sends_is_uniform_and_never_the_same_twice():
    sent = []
    for attempt in (Attempt(3), Attempt(3)):
        attempt.share(attempt.maskers)
        assert sum(attempt.bounds.values()).tolist() == [3] * 4 and attempt.bounds["s1"].min() > 2**32
        sent.append(attempt.mask("s1", 200_000))
    assert stats.chisquare(np.bincount(sent[0].view(np.uint8))).pvalue > 1e-9
    assert (sent[0] == sent[1]).mean() < 1e-3 and len(np.unique(sent[0])) > 199_000


def test_a_site_refuses_to_unmask_twice_or_for_too_few():
    attempt = Attempt(6)
    attempt.share(attempt.maskers)
    for site in attempt.maskers:
        attempt.mask(site)
    attempt.maskers["s0"].unmask(list(attempt.maskers))
    for site, arrived in [("s0", "01234"), ("s1", "012"), ("s2", "0134"), ("s3", "3789")]:
        with pytest.raises(ValueError):
            attempt.maskers[site].unmask([f"s{n}" for n in arrived])


def test_a_site_refuses_a_pair_and_a_share_meant_for_another():
    with pytest.raises(ValueError, match="fewer than 3"):
        Attempt(2).share(["s0"])
    attempt = Attempt(3)
    attempt.share(attempt.maskers)
    attempt.sealed["s1"]["s0"] = attempt.sealed["s0"]["s1"]
    with pytest.raises(ValueError, match="altered"):
        attempt.mask("s0")


def test_the_ledger_outlasts_a_restart_and_a_torn_line(tmp_path):
    Ledger(tmp_path, "job").commit("round 1", ["b", "a", "c", "d"])
    (path,) = tmp_path.iterdir()
    path.write_bytes(path.read_bytes() + b'{"sum": "round 2", "si')
    Ledger(tmp_path, "job").commit("round 2", "abc")
    ledger = Ledger(tmp_path, "job")
    ledger.commit("round 1", "abcd")
    with pytest.raises(ValueError, match="other sites than before"):
        ledger.commit("round 1", "abc")
    assert ledger.cohort("round 2") == ["a", "b", "c"] and path.stat().st_mode & 0o077 == 0
