"""The hard cases for the algorithm interface, each written as a user would write it."""

import time

import numpy as np
import pytest
import torch
from support import blobs, flat, run, sha

import fedloom
from fedloom.runtimes import workers

JOB = {"rounds": 3, "clients.count": 6, "clients.per_round": 4, "model": {"name": "mlp", "hidden": [12]}}


class Visits(fedloom.State):
    expected: dict


class CountsVisits(fedloom.Algorithm):
    """Each client keeps (its number, its visits), and the server keeps its own count to check them against."""

    gathers = True

    def start(self, weights):
        return Visits(weights, {})

    def round(self, state, server):
        expected = dict(state.expected)
        for _ in range(2):
            for number, kept in server.gather(self.train).items():
                assert kept == ((number, expected[number]) if number in expected else None)
                expected[number] = expected.get(number, 0) + 1
        return Visits(state.weights, expected)

    def train(self, client, _):
        kept = client.state
        client.state = client.number, kept[1] + 1 if kept else 1
        return float("nan") if (client.round + client.number) % 4 == 0 else kept


@pytest.mark.parametrize("processes", [1, 2])
def test_state_stays_with_its_client_and_counts_only_used_replies(tmp_path, processes):
    settings = JOB | {"clients.dropout": 0.2, "runtime.workers": processes}
    for rounds in (5, 12):
        result = run(settings | {"rounds": rounds}, train=blobs(), algorithm=CountsVisits, out=tmp_path)
    assert sum(line["clients"] for line in result.history) > 20 and result.summary["left_out"] > 0
    assert len(list((tmp_path / "private" / "clients").iterdir())) == 6
    assert (tmp_path / "private").stat().st_mode & 0o077 == 0


class MaskedSum(fedloom.Algorithm):
    """A sum in several exchanges, with a message for each client: pairwise masks that cancel."""

    gathers = True
    client_steps = ("draw", "train")

    def round(self, state, server):
        keys = server.gather(self.draw)
        total, rows = server.sum(self.train, (state.weights, keys))
        singles = server.gather(self.train, each=dict.fromkeys(keys, (state.weights, keys)), clients=list(keys))
        assert all(masked.abs().mean() > 100 for masked, _ in singles.values())
        return fedloom.State(state.weights.replace(parameters=state.weights.parameters + (total / rows).float()))

    def draw(self, client, _):
        client.state = int(client.rng.integers(2**31))
        return client.state

    async def train(self, client, message):
        weights, keys = message
        masked = (await client.train(weights)).change.tensor().double() * client.rows
        for other, key in keys.items():
            mask = np.random.default_rng(key + client.state).normal(size=len(masked)) * 1000
            masked += np.sign(other - client.number) * torch.from_numpy(mask)
        return masked, client.rows


def test_a_sum_in_several_exchanges_gives_fedavgs_model():
    settings = JOB | {"train.batch_size": 999, "train.lr": 0.1, "runtime.workers": 2}
    masked = run(settings, train=blobs(), algorithm=MaskedSum)
    assert torch.allclose(flat(masked), flat(run(settings, train=blobs())), atol=1e-6)


class TunedOnTheServer(fedloom.Algorithm):
    """Gathers single models, and trains on the server's own rows."""

    gathers = True

    def round(self, state, server):
        models = server.gather(self.train, state.weights)
        best = max(models.values(), key=lambda weights: server.score(weights, "validation").metrics["accuracy"])
        return fedloom.State(server.train(best, epochs=5).weights)

    async def train(self, client, weights):
        return (await client.train(weights)).weights


def test_the_server_can_train_on_single_replies():
    settings = JOB | {"server.labels_per_class": 10, "data.validation_fraction": 0.1, "clients.partition": "shards"}
    result = run(
        settings | {"runtime.workers": 2}, train=blobs(), test=blobs(900, seed=1), algorithm=TunedOnTheServer()
    )
    assert result.summary["rows"] == {"train": 189, "test": 900, "server": 30, "validation": 21}
    assert result.summary["test"]["accuracy"] > 0.85


class OwnLoop(fedloom.FedAvg):
    def train(self, client, weights):
        model = client.model(weights)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for inputs, targets in client.batches():
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(inputs), targets).backward()
            optimizer.step()
        return client.update(weights)


def test_a_plain_pytorch_loop_gives_fedavgs_model():
    settings = JOB | {"train.lr": 0.1, "model.norm": "batch"}
    own = run(settings, train=blobs(), algorithm=OwnLoop)
    assert torch.allclose(flat(own), flat(run(settings, train=blobs())), atol=1e-5)


def test_the_order_in_which_clients_finish_changes_nothing():
    def delayed(slow):
        class Delayed(fedloom.FedAvg):
            async def train(self, client, weights):
                time.sleep(0.05 if client.number % 3 == slow else 0)
                return await super().train(client, weights)

        return sha(run(JOB | {"runtime.workers": 3}, train=blobs(), algorithm=Delayed))

    assert delayed(0) == delayed(1) == delayed(2)


def test_workers_that_cannot_be_forked_give_the_same_model(tmp_path, monkeypatch):
    (tmp_path / "own.py").write_text(
        "import fedloom\n"
        "class Reply(fedloom.Record):\n    update: fedloom.Update\n"
        "class Own(fedloom.Algorithm):\n"
        "    share: float = 0.5\n"
        "    def round(self, state, server):\n"
        "        return fedloom.State(state.weights.updated(server.sum(self.train, state.weights).update))\n"
        "    async def train(self, client, weights):\n"
        "        return Reply((await client.train(weights, lr=self.share * 0.1)).update())\n"
    )
    settings = JOB | {"runtime.workers": 2, "algorithm": f"{tmp_path}/own.py:Own"}
    arguments = {"train": blobs(), "loss": lambda outputs, targets: torch.nn.functional.cross_entropy(outputs, targets)}
    forked = sha(run(settings, **arguments))
    monkeypatch.setattr(workers, "can_fork", lambda threads: False)
    assert sha(run(settings, **arguments)) == forked


def test_traffic_is_the_size_of_what_is_sent():
    size = (6 * 12 + 12 + 12 * 3 + 3) * 4
    plain, doubled, none = (
        run(JOB | {"algorithm": a}, train=blobs()).history[0] for a in ("fedavg", "scaffold", "local")
    )
    assert (plain["bytes_down"], doubled["bytes_down"]) == (4 * size, 8 * size)
    assert (plain["bytes_up"], doubled["bytes_up"]) == (4 * (size + 48), 4 * (2 * size + 48))  # and six numbers
    assert (none["bytes_down"], none["bytes_up"]) == (0, 0)


def test_gathering_must_be_declared():
    class Quiet(CountsVisits):
        gathers = False

    with pytest.raises(fedloom.FedloomError, match="gathers = True"):
        run(JOB, train=blobs(), algorithm=Quiet)
