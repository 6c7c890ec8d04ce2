import numpy as np
import pytest
import torch
from federation import Federation
from hypothesis import given
from hypothesis import strategies as st
from support import blobs, client, flat, metrics_of, run, sha
from test_algorithm_properties import Awkward
from torch import nn

from fedloom import FedloomError, codec
from fedloom.aggregation.compression import Packed
from fedloom.job.schema import Compress

JOB = {"rounds": 12, "clients.count": 6, "model": {"name": "mlp", "hidden": [100, 100]}, "train.lr": 0.1}


def through_the_wire(vector, rng, **settings):
    data = bytearray(b"".join(codec.encode(Packed.of(vector, Compress(**settings), rng))))
    return codec.decode(data).vector(len(vector))


@given(st.integers(1, 2000), st.sampled_from([4, 8]), st.sampled_from([0, 1e-20, 1, 1e20]))
def test_quantising_errs_by_less_than_a_step(size, bits, scale):
    rng = np.random.default_rng(size)
    vector = torch.from_numpy(scale * rng.normal(size=size)).float()
    step = float(vector.abs().max()) / (2 ** (bits - 1) - 1)
    assert (through_the_wire(vector, rng, bits=bits) - vector).abs().max() <= 1.001 * step


def test_quantising_keeps_the_mean_and_top_keeps_the_largest():
    rng, vector = np.random.default_rng(0), torch.tensor([7, 0.25, -0.5, -3.1])
    mean = torch.stack([through_the_wire(vector, rng, bits=4) for _ in range(2000)]).mean(0)
    assert mean.tolist() == pytest.approx(vector.tolist(), abs=0.03)
    assert through_the_wire(vector, rng, top=0.5).tolist() == pytest.approx([7, 0, 0, -3.1])


@pytest.mark.parametrize(
    "change", [{"size": 9}, {"places": np.array([99], np.int32)}, {"values": "x"}, {"places": None}]
)
def test_a_packed_vector_from_elsewhere_is_checked(change):
    packed = Packed.of(torch.arange(64.0), Compress(top=0.01, bits=8), np.random.default_rng(0))
    with pytest.raises(ValueError, match="wrong form"):
        packed.replace(**change).vector(64)


def test_feedback_sends_later_what_was_left_out():
    # The gradient is always (-3, -2), so the client has (3, 2), sends 3, then has (3, 4) and sends 4.
    model, rows = nn.Linear(2, 1, bias=False), (np.array([[3, 2]], np.float32), np.zeros(1, np.float32))
    nn.init.zeros_(model.weight)
    job = {"rounds": 2, "train.lr": 1.0, "data.test_fraction": 0, "data.task": "tabular-regression"}
    for feedback, expected in ((True, [3, 4]), (False, [6, 0])):
        settings = job | {"aggregation.compress": {"top": 0.5, "feedback": feedback}}
        assert (
            flat(run(settings, train=[rows], model=model, loss=lambda outputs, _: -outputs.sum())).tolist() == expected
        )


@pytest.mark.parametrize(("settings", "least"), [({"bits": 8}, 3.8), ({"bits": 4}, 7.3), ({"top": 0.1, "bits": 4}, 20)])
def test_fewer_bytes_learn_as_well(settings, least):
    plain, small = (run(JOB | own, train=blobs(900)).summary for own in ({}, {"aggregation.compress": settings}))
    assert least < plain["bytes_up"] / small["bytes_up"] < 1.2 * least and small["bytes_down"] == plain["bytes_down"]
    assert small["test"]["accuracy"] > plain["test"]["accuracy"] - 0.015


@pytest.mark.parametrize("algorithm", ["fedavg", "scaffold"])
def test_feedback_survives_a_resume_beside_the_algorithms_state(tmp_path, algorithm):
    job = JOB | {"algorithm": algorithm, "aggregation.compress": {"top": 0.2, "bits": 8}, "model": "auto"}
    arguments = {"train": blobs(), "model": (start := Awkward())}
    run(job | {"rounds": 2}, out=tmp_path, **arguments)
    resumed = run(job | {"rounds": 4}, out=tmp_path, **arguments)
    assert sha(resumed) == sha(run(job | {"rounds": 4}, **arguments))
    assert resumed.model.tied.weight is resumed.model.first.weight and torch.equal(resumed.model.large, start.large)


def test_between_sites_the_bytes_counted_are_those_on_the_wire(tmp_path):
    settings = {"model.hidden": [100, 100], "aggregation.compress": {"bits": 4}, "privacy.secure_aggregation": False}
    summary, _ = (federation := Federation(tmp_path, settings)).run()
    for line in metrics_of(federation.out):
        assert line["clients"] == 3 and 0.5 < line["bytes_up"] / 3 / summary["parameters"] < 0.65


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"aggregation.compress": {"bits": 8}, "runtime.name": "grpc"}, "looks random"),
        ({"aggregation.compress": {"bits": 8}, "algorithm": "fedmatch"}, "way of its own"),
        ({"aggregation.compress": {"feedback": False}}, "set bits, top or both"),
        ({"aggregation.compress": {"bits": 5}}, "4 or 8"),
    ],
)
def test_refusals(settings, message):
    with pytest.raises(FedloomError, match=message):
        run(settings, train=[client((1, 1))])
