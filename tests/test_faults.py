"""Bad updates, divergence and stopping."""

import pytest
import torch
from support import blobs, client, flat, metrics_of, one_weight, run, sha

import fedloom
from fedloom import codec

JOB = {"rounds": 3, "clients.count": 5, "model": {"name": "mlp", "hidden": [12]}}


def faulty(spoil):
    class Faulty(fedloom.Algorithm):
        def round(self, state, server):
            update, _ = server.sum(self.train, state.weights, None if spoil else server.cohort[1:])
            return fedloom.State(state.weights.updated(update))

        async def train(self, client, weights):
            reply = (await client.train(weights)).update(), torch.ones(2)
            return spoil(*reply) if client.number == 0 else reply

    return Faulty


def with_change(alter):
    return lambda update, extra: (update.replace(change=fedloom.Weighted.of(alter(update.change.mean), 1)), extra)


@pytest.mark.parametrize(
    "settings", [{}, {"runtime.workers": 2}, {"aggregation.rule": "median"}, {"aggregation.clip": 0.1}]
)
@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (with_change(lambda change: change * float("nan")), "NaN"),
        (with_change(lambda change: change.index_fill(0, torch.tensor([3]), float("inf"))), "infinity"),
        (with_change(lambda change: change[:-1]), "shapes"),
        (lambda update, extra: (update, torch.ones(1)), "shapes"),
        (lambda update, extra: None, "shapes"),
    ],
)
def test_a_bad_update_is_left_out_and_reported(spoil, reason, settings):
    result = run(JOB | settings, train=blobs(), algorithm=faulty(spoil))
    assert torch.allclose(flat(result), flat(run(JOB | settings, train=blobs(), algorithm=faulty(None))), atol=1e-6)
    assert [(line["clients"], line["left_out"]) for line in result.history] == [(4, 1)] * 3
    assert "client 0" in result.summary["warnings"][0] and reason in result.summary["warnings"][0]


@pytest.mark.parametrize("algorithm", ["fedavg", "fedavgm", "fedopt", "scaffold", "fednova"])
def test_a_round_without_replies_leaves_the_model_as_it_was(algorithm):
    job = {"algorithm": algorithm, "clients.dropout": 0.7, "rounds": 12, "eval_every": 1, "clients.count": 2}
    history = run(job, train=blobs()).history
    quiet = [number for number, line in enumerate(history) if number and line["dropped"] == 2]
    assert quiet and all(history[number]["test"] == history[number - 1]["test"] for number in quiet)
    assert history[-1]["test"] != history[0]["test"]


def test_replies_without_weight_leave_the_model_as_it_was():
    class Weightless(fedloom.FedAvg):
        async def train(self, client, weights):
            return (await client.train(weights)).update(weight=0)

    start = torch.nn.Linear(6, 3)
    assert torch.equal(run({"rounds": 2}, train=blobs(), model=start, algorithm=Weightless).model.weight, start.weight)


@pytest.mark.parametrize(
    "settings",
    [
        {"train.lr": 1e4},
        {"train.lr": 1e30},
        {"train.lr": 1e30, "rounds": 1},
        {"algorithm": {"name": "fedavgm", "lr": 1e38}},
    ],
)
def test_divergence_stops_the_run(settings, tmp_path):
    with pytest.raises(fedloom.DivergedError, match=r"diverged in round \d.*Lower train.lr"):
        run(JOB | {"rounds": 50} | settings, train=blobs(), out=tmp_path)
    assert not (tmp_path / "summary.json").exists()


def test_divergence_keeps_the_last_good_checkpoint(tmp_path):
    class Late(fedloom.FedAvg):
        async def train(self, client, weights):
            return (await client.train(weights, lr=0.05 if client.round < 5 else 1e30)).update()

    with pytest.raises(fedloom.DivergedError, match="checkpoint of round 4 is kept"):
        run(JOB | {"rounds": 50}, train=blobs(), algorithm=Late, out=tmp_path)
    assert codec.read(tmp_path / "private" / "checkpoint").round == 4
    rescued = run(JOB | {"rounds": 4}, train=blobs(), algorithm=Late, out=tmp_path)
    assert sha(rescued) == sha(run(JOB | {"rounds": 4}, train=blobs(), algorithm=Late))
    assert len(metrics_of(tmp_path)) == 4


def test_only_a_loss_that_never_moves_gets_a_warning():
    (warning,) = run(JOB | {"rounds": 15, "train.lr": 1e-9}, train=blobs()).summary["warnings"]
    assert "has not fallen" in warning
    assert run(JOB | {"rounds": 15}, train=blobs()).summary["warnings"] == []


def test_the_run_stops_at_its_target_and_can_be_given_a_higher_one(tmp_path):
    settings = JOB | {"rounds": 60, "train.lr": 0.03, "stop.metric": "loss", "stop.target": 0.6}
    first = run(settings, train=blobs(), out=tmp_path)
    losses = [line["validation"]["loss"] for line in first.history]
    assert first.summary["stopped"] == "target" and losses[-1] <= 0.6 < min(losses[:-1])
    assert run(settings, train=blobs(), out=tmp_path).summary["rounds"] == len(losses)
    assert run(settings | {"stop.target": 0.4}, train=blobs(), out=tmp_path).summary["rounds"] > len(losses)


def test_a_plateau_stops_the_run_and_the_best_model_is_kept():
    class Overshoots(fedloom.Algorithm):
        def round(self, state, server):
            return fedloom.State(state.weights.replace(parameters=state.weights.parameters + 1))

    rows = client(*((x, 3 * x) for x in range(1, 41)))
    settings = {"rounds": 50, "stop.patience": 4, "data.task": "tabular-regression"}
    result = run(settings, train=rows, model=one_weight, algorithm=Overshoots)
    assert [result.summary[key] for key in ("stopped", "rounds", "best_round")] == ["plateau", 7, 3]
    assert (float(flat(result)), result.summary["test"]["r2"]) == (3, 1)
    assert result.history[-1]["test"]["r2"] < 0
