"""Sites that drop out, dawdle, fail or break the rules, and a server that asks for too much."""

import contextlib
import dataclasses
import shutil
import threading
import time

import numpy as np
import pytest
import torch
from federation import FOUR, THREE, Broker, Federation, needs_broker, until
from support import metrics_of, run
from test_deployment import equals_the_simulation, sent_by, weights_in

from fedloom import codec
from fedloom.crypto import certificates
from fedloom.deploy import protocol
from fedloom.deploy.server import hub, serving
from fedloom.deploy.server.keys import KeyFolder
from fedloom.deploy.server.polling import take_poll
from fedloom.deploy.site import connection
from fedloom.deploy.site.membership import Membership
from fedloom.deploy.site.participant import Participant
from fedloom.deploy.terms import at_site
from fedloom.engine.parts import Given
from fedloom.engine.rounds import Rounds
from fedloom.errors import DivergedError, FedloomError
from fedloom.messages import Weighted
from fedloom.tasks.layout import Field, Layout
from fedloom.transports.link import LinkClosed
from fedloom.version import __version__

NONE = Weighted(0.0, 0.0)
WEIGHTS = [1_000_000, 1, 30, 1000, 7]
KNOWN_UPDATES = f"""
import fedloom, numpy as np, torch
class Known(fedloom.FedAvg):
    size: float = 1.0
    def start(self, weights):
        return fedloom.State(weights.replace(parameters=0 * weights.parameters))
    def train(self, client, weights):
        change = np.random.default_rng(client.number).normal(size=len(weights.parameters)) * self.size
        change, weight = torch.from_numpy(change).float(), {WEIGHTS}[client.number]
        return fedloom.Update(fedloom.Weighted.of(change, weight), fedloom.Weighted(torch.zeros(0).double(), weight))
"""


class Crash(Exception):
    pass


@pytest.fixture(autouse=True)
def no_last_call(monkeypatch):
    monkeypatch.setattr(serving, "_LAST_CALL_SECONDS", 0)


@pytest.fixture
def hook(monkeypatch):
    """Calls `action(reply)` at a site for each request of one kind in one round. It may give another reply."""
    hooks, usual = [], Participant._serve

    def serve(self, link, request):
        question = getattr(request.body, "question", None)
        about = f"round {question.call.round}," if isinstance(question, protocol.Step) else self._responder.about
        about = "" if question and not isinstance(question, protocol.Step) else about
        for site, kind, round, action in list(hooks):
            is_due = isinstance(request.body, kind) and about.startswith(f"round {round},")
            if is_due and threading.current_thread().name == site:
                hooks.remove((site, kind, round, action))
                if action(link, request):
                    return
        usual(self, link, request)

    monkeypatch.setattr(Participant, "_serve", serve)
    return lambda *entry: hooks.append(entry)


def crash(link, request):
    link.close()
    raise Crash


def reply_with(make):
    def action(link, request):
        protocol.send(link, make(request))
        return True

    return action


@pytest.mark.parametrize(
    ("step", "counts", "size"),
    [
        (protocol.Ask, False, 1e9),
        (protocol.Share, False, 1e-9),
        (protocol.Input, False, 1.0),
        (protocol.Unmask, True, 1e-4),
    ],
)
def test_the_mean_is_right_when_the_heaviest_site_drops_out_at_any_step(tmp_path, hook, step, counts, size):
    (tmp_path / "known.py").write_text(KNOWN_UPDATES)
    sites, algorithm = (*FOUR, "zurich"), {"name": "known.py:Known", "size": size}
    settings = {"algorithm": algorithm, "rounds": 1, "model.hidden": [400], "data.test_fraction": 0.0}
    federation = Federation(tmp_path, settings, sites)
    hook("east", step, 1, crash)
    joined = [federation.join(site, code=[tmp_path / "known.py"]) for site in sites]
    found = torch.cat(
        [tensor.detach().flatten() for tensor in federation.serve().result(60).model.parameters()]
    ).numpy()
    updates = np.array([np.random.default_rng(n).normal(size=len(found)) * size for n in range(5)])
    weights = np.array(WEIGHTS) * [counts, 1, 1, 1, 1]
    assert abs(found - weights @ updates / weights.sum()).max() <= 1e-6 * abs(updates).max()
    assert federation.clients() == [4 + counts] and isinstance(joined[0].exception(30), Crash)


@pytest.mark.parametrize("step", [protocol.Ask, protocol.Share, protocol.Input])
def test_below_three_sites_the_run_pauses_until_the_third_returns(tmp_path, hook, step):
    federation = Federation(tmp_path, {"algorithm": "scaffold"})
    hook("north", step, 2, crash)
    served, joined = federation.serve(), [federation.join(site) for site in THREE]
    assert isinstance(joined[1].exception(60), Crash)
    until(lambda: federation.server.heard("north (the connection was lost)"))
    assert len(federation.server.rounds) == 1 and not served.done()
    assert federation.join("north").result(60)["model_sha256"] == served.result(60).summary["model_sha256"]
    equals_the_simulation(federation)


def test_the_model_so_far_can_be_had_when_a_site_is_gone_for_good(tmp_path, hook):
    federation = Federation(tmp_path, {"deploy.wait": 3, "deploy.grace": 0})
    hook("north", protocol.Ask, 3, crash)
    served, joined = federation.serve(), [federation.join(site) for site in THREE]
    assert "Missing: north" in str(served.exception(60)) and all(own.exception(30) for own in joined)
    federation.write_job(federation.settings | {"rounds": 2})
    assert federation.serve().result(60).summary["test"] == {}
    equals_the_simulation(federation)


def test_a_round_whose_sites_are_gone_is_run_with_others(tmp_path, hook):
    federation = Federation(tmp_path, {"clients.per_round": 3}, FOUR)
    for site in FOUR:
        hook(site, protocol.Ask, 2, lambda *own, site=site: first.setdefault("gone", site) == site and crash(*own))
    first, joined = {}, [federation.join(site) for site in FOUR]
    summary = federation.serve().result(60).summary
    assert federation.clients() == [3, 3, 3] and summary["sites"][first["gone"]] <= 1
    assert sum(isinstance(own.exception(30), Crash) for own in joined) == 1


def test_a_round_that_was_unmasked_is_never_replayed_without_a_site(tmp_path, monkeypatch):
    federation = Federation(tmp_path, {"eval_every": 0}, FOUR)
    usual = Rounds._score

    def die_before_the_checkpoint(self, line):
        if line["round"] == 2:
            monkeypatch.setattr(Rounds, "_score", usual)
            KeyFolder(federation.keys).revoke(["west"])
            raise KeyboardInterrupt
        usual(self, line)

    monkeypatch.setattr(Rounds, "_score", die_before_the_checkpoint)
    joined = [federation.join(site) for site in FOUR]
    assert isinstance(federation.serve().exception(60), KeyboardInterrupt)
    with pytest.raises(FedloomError, match=r"leaving one out would reveal it. Missing: west"):
        federation.serve({"deploy.wait": 4}).result(60)
    assert all(isinstance(own.exception(30), FedloomError) for own in joined)
    unmasked = [line["about"] for line in sent_by(tmp_path / "north") if line["kind"] == "Revealed"]
    assert unmasked.count("round 2, call 1 (train)") == 1

    # A server that ignores what the sites tell it gets no shares from them, even in a new folder.
    shutil.rmtree(federation.out)
    monkeypatch.setattr("fedloom.deploy.site.responder.Ready", lambda *own: protocol.Ready(*own[:2], [], own[3]))
    joined = [federation.join(site) for site in THREE]
    with pytest.raises(FedloomError, match="cannot complete a sum"):
        federation.serve().result(60)
    assert len([line for line in sent_by(tmp_path / "north") if line["kind"] == "Revealed"]) == len(unmasked)


def test_a_late_site_misses_one_round_and_its_update_is_not_counted(tmp_path, hook, caplog):
    federation = Federation(tmp_path, {"deploy.deadline": 3, "eval_every": 0}, FOUR)
    hook("east", protocol.Ask, 2, lambda *_: until(lambda: len(federation.server.rounds) == 2) and False)
    federation.server.on_round = lambda _: until(lambda: federation.server.statuses()["east"] == "waiting")
    federation.run()
    assert [(line["clients"], line["dropped"]) for line in metrics_of(federation.out)] == [(4, 0), (3, 1), (4, 0)]
    assert "east missed the deadline" in caplog.text


def test_a_busy_site_is_waited_for_however_short_the_silence(tmp_path, hook):
    federation = Federation(tmp_path, {"deploy.silence": 1}, FOUR)
    seen = []
    hook("east", protocol.Ask, 2, lambda *_: time.sleep(3) or seen.append(federation.server.statuses()["east"]))
    federation.run()
    assert federation.clients() == [4] * 3 and seen[0].startswith("round 2: train for ")


MISDEEDS = {
    "a replay": lambda request: protocol.Reply(request.number - 1, protocol.Unusable("values")),
    "another kind": lambda request: protocol.Reply(request.number, protocol.Revealed({})),
    "a wrong type": lambda request: protocol.Reply(request.number, protocol.Held("much")),
    "too much": lambda request: protocol.Reply(request.number, protocol.Held(1 << 50)),
    "no message": lambda request: torch.zeros(3),
    "an oversized frame": lambda request: torch.zeros(request.allowance + (1 << 17), dtype=torch.uint8),
}


@pytest.mark.parametrize("misdeed", MISDEEDS)
def test_a_site_that_breaks_the_protocol_is_turned_away_and_the_run_goes_on(tmp_path, hook, misdeed):
    federation = Federation(tmp_path, sites=FOUR)
    hook("east", protocol.Ask, 2, reply_with(MISDEEDS[misdeed]))
    joined = [federation.join(site) for site in FOUR]
    federation.serve().result(60)
    assert federation.clients() == [4, 3, 3] and "turned this site away" in str(joined[0].exception(30))


@pytest.mark.parametrize("content", ["text", (1, 2, 3), ({"a": "b"}, NONE, NONE), (10**400, NONE, NONE)])
def test_a_plain_reply_that_cannot_be_summed_is_left_out(tmp_path, hook, content):
    federation = Federation(tmp_path, {"privacy.secure_aggregation": False})
    hook("east", protocol.Ask, 2, reply_with(lambda own: protocol.Reply(own.number, protocol.Plain(content, True))))
    server, _ = federation.run()
    assert federation.clients() == [3, 2, 3] and "east's update was left out" in server["warnings"][0]


def test_large_replies_are_fetched_one_by_one(tmp_path, monkeypatch):
    monkeypatch.setattr(hub, "_BUFFERED_BYTES", 3000)
    federation = Federation(tmp_path, {"model.hidden": [300]})
    federation.run()
    assert "Held" in {line["kind"] for line in sent_by(tmp_path / "north")}
    equals_the_simulation(federation)


def test_a_sites_error_stays_with_it(tmp_path):
    (tmp_path / "own.py").write_text(
        "import fedloom\nclass Own(fedloom.FedAvg):\n    async def train(self, client, weights):\n"
        "        if (client.number, client.round) == (0, 2):\n            raise ValueError('Jane ' + 'Doe')\n"
        "        return (await client.train(weights)).update()\n"
    )
    federation = Federation(tmp_path, {"algorithm": "own.py:Own"}, FOUR)
    joined = [federation.join(site, code=[tmp_path / "own.py"]) for site in FOUR]
    federation.serve().result(60)
    assert "own.py, line 5: ValueError: Jane Doe" in str(joined[0].exception(30))
    assert federation.server.heard("east has left: it failed") and "Jane" not in repr(sent_by(tmp_path / "east"))


def test_when_training_diverges_every_process_is_told(tmp_path):
    federation = Federation(tmp_path, {"train.lr": 1e30, "rounds": 9})
    served, joined = federation.serve(), [federation.join(site) for site in THREE]
    assert isinstance(served.exception(60), DivergedError)
    assert all("Training diverged" in str(own.exception(30)) for own in joined)


def test_a_revoked_site_is_put_out_of_a_running_job_and_stays_out(tmp_path):
    federation = Federation(tmp_path, {"rounds": 4}, FOUR)

    def between_rounds(line):
        if line["round"] == 2:
            KeyFolder(federation.keys).revoke(["west"])
            with pytest.raises(FedloomError, match="it has been revoked"):
                shutil.copytree(tmp_path / "west", tmp_path / "copy")
                federation.join("west", out="copy").result(30)

    federation.server.on_round = between_rounds
    served, joined = federation.serve(), [federation.join(site) for site in FOUR]
    served.result(60)
    assert federation.clients() == [4, 4, 3, 3] and "it has been revoked" in str(joined[3].exception(30))


def answer_to(federation, credentials, *messages):
    with contextlib.closing(federation.invite_of("north").route.dial(credentials)) as link:
        for message in messages:
            link.send(codec.encode(message))
        while isinstance(answer := protocol.receive(link)[0], protocol.Offer):
            pass
        return answer


def test_used_replaced_and_expired_invites_and_posing_are_refused_and_the_run_goes_on(tmp_path, monkeypatch):
    federation = Federation(tmp_path)
    replaced = federation.invite_of("south")
    federation.invite("south")
    federation.invite("old", days=1e-6)
    served, first = federation.serve(), federation.join("north")
    until(lambda: federation.server.heard("north has joined"))
    with pytest.raises(FedloomError, match="the invite of north has already been used"):
        federation.join("north", out="thief").result(30)
    with pytest.raises(FedloomError, match="The invite expired"):
        federation.join("old").result(30)
    hello = protocol.Hello(__version__, certificates.public_key(certificates.new_key()))
    north = Membership(tmp_path / "north" / "private", federation.invite_of("north"))
    as_north, east = protocol.Hello(__version__, north.public_key), federation.invite_of("east").credentials
    join = protocol.Join(Layout("tabular-regression", [Field("x", "number")], Field("y", "number")))
    for credentials, messages, reason in [
        (replaced.credentials, [hello], "replaced by a newer invite"),
        (federation.invite_of("old").credentials, [hello], "the invite of old expired"),
        (east, [as_north, join], "neither enrolled"),
        (east, [as_north, protocol.Enrol()], "its key is another site's"),
        (east, [hello.replace(version="0.0.1")], f"runs fedloom 0.0.1, but the server runs {__version__}"),
        (east, [hello.replace(key=b"junk")], "malformed key"),
        (east, [b"\0" * 5000], "at most 4,096 are allowed"),
        (north.credentials, [as_north, protocol.Join(join.layout.replace(inputs=[]))], "impossible"),
    ]:
        assert reason in answer_to(federation, credentials, *messages).reason
    with pytest.raises((LinkClosed, FedloomError)):
        answer_to(federation, dataclasses.replace(north.credentials, key=east.key), as_north)
    assert all(own.result(60) for own in [federation.join("east"), federation.join("south"), first, served])


def test_a_site_of_another_version_is_told(tmp_path, monkeypatch):
    federation = Federation(tmp_path, {"deploy.wait": 2})
    monkeypatch.setattr(connection, "__version__", "9.9")
    served = federation.serve()
    with pytest.raises(FedloomError, match=r"north runs fedloom 9\.9"):
        federation.join("north").result(30)
    assert served.exception(30)


def test_a_site_that_joined_under_secure_aggregation_refuses_plain_updates(tmp_path, monkeypatch):
    federation = Federation(tmp_path)
    monkeypatch.setattr("fedloom.deploy.server.runtime.take_poll", lambda own, poll, _: take_poll(own, poll, False))
    served, joined = federation.serve({"deploy.wait": 4}), [federation.join(site) for site in THREE]
    assert all("a plain answer" in str(own.exception(60)) for own in joined) and served.exception(60)
    assert not any(line["kind"] == "Plain" for site in THREE for line in sent_by(tmp_path / site))

    served = federation.serve({"privacy.secure_aggregation": False, "deploy.wait": 2})
    with pytest.raises(FedloomError, match="joined under secure aggregation"):
        federation.join("north", confirm=lambda: True).result(30)
    with pytest.raises(FedloomError, match="The invite promises secure aggregation"):
        federation.join("south", out="anew", keys=tmp_path / "south" / "private").result(30)
    assert served.exception(30)


@pytest.mark.parametrize(
    ("forge", "message"),
    [
        (lambda job, task: job["train"].update(lr=9.0), "another train.lr"),
        (lambda job, task: job["train"].update(loss="/etc/evil.py:f"), "runs custom code"),
        (lambda job, task: job["data"].update(image_folder="/etc"), "names a file"),
        (lambda job, task: task["features"]["categories"][0].update(name="patient_id"), "other columns"),
    ],
)
def test_a_server_cannot_go_beyond_what_was_accepted(tmp_path, monkeypatch, forge, message):
    def forged(job, task, model):
        forge(job, task)
        return protocol.Setup(job, task, model)

    monkeypatch.setattr(serving, "Setup", forged)
    federation = Federation(tmp_path, {"deploy.wait": 3, "deploy.grace": 0})
    served, joined = federation.serve(), [federation.join(site) for site in THREE]
    assert all(message in str(own.exception(60)) for own in joined) and served.exception(60)


@pytest.mark.parametrize(
    "job", [{"model": "x.py:f"}, {"algorithm": {"name": "/x.py:F"}}, {"data": {"test": "/etc/passwd"}}]
)
def test_no_spelling_of_a_path_reaches_a_site(job):
    with pytest.raises(FedloomError, match=r"custom code|names a file"):
        at_site(job, {}, [], {}, Given())


@needs_broker
def test_a_broker_restart_in_mid_round_counts_no_update_twice(tmp_path, hook):
    broker = Broker(tmp_path)
    settings = {"runtime.name": "mqtt", "runtime.broker": broker.address, "model.hidden": [600, 600]}
    federation = Federation(tmp_path, settings | {"algorithm": "scaffold"}, FOUR)
    hook("east", protocol.Input, 2, lambda *_: broker.stop() or broker.start())
    try:
        federation.run()
    finally:
        broker.stop()
    run({"runtime.name": "local"}, job=federation.job, out=tmp_path / "simulated")
    assert torch.allclose(weights_in(federation.out), weights_in(tmp_path / "simulated"), atol=1e-5)
    assert federation.clients() == [4] * 3
