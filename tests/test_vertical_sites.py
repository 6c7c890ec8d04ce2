"""Parties that each have their own file and folder, over real connections."""

import contextlib
import json
import subprocess
import time

import pandas as pd
import pytest
import tomli_w
from federation import Broker, Listener, free_port, in_background, needs_broker, until
from parties import job_for, people, thinned, train, write
from support import COMMAND, metrics_of, sha, summary_of

import fedloom
from fedloom import FedloomError
from fedloom.deploy.invite import Invite
from fedloom.deploy.parties import joining, serving
from fedloom.deploy.site.joining import SiteOptions
from fedloom.job.loading import load_job
from fedloom.vertical.plan import plan_of
from fedloom.workflows.meetings import consult


class Parties:
    """The server and the parties as threads. The server's job names no file."""

    def __init__(self, folder, frames, algorithm, invited=None, **settings):
        self.folder, self.files, self.server = folder, write(folder, frames), Listener()
        (folder / "job.toml").write_text(tomli_w.dumps(job_for(frames, algorithm) | settings))
        self.plan = plan_of(load_job(folder / "job.toml", {"deploy.wait": 60}))
        serving.invite(self.plan, invited or list(frames), "127.0.0.1", free_port(), folder / "keys", 1)

    def serve(self, only_meets=False):
        before, arguments = len(self.server.lines), (self.folder / "keys", self.folder / "server", None, self.server)
        served = in_background(serving.serve, self.plan, *arguments, only_meets)
        until(lambda: served.done() or len(self.server.lines) > before)
        return served

    def join(self, name, confirm=None, **options):
        invite, own = (
            Invite.read(self.folder / "keys" / f"{name}.invite"),
            SiteOptions([str(self.files[name])], **options),
        )
        return in_background(joining.join, invite, own, self.folder / name, Listener(), confirm)

    def run(self):
        return [own.result(100) for own in [self.serve(), *map(self.join, self.files)]]

    def meet(self, purpose, files, out=None):
        served = self.serve(only_meets=True)
        arguments = {
            name: (self.folder / name, purpose, SiteOptions([str(own)]), None, out if name == "bank" else None)
            for name, own in files.items()
        }
        answers = {name: in_background(consult, fedloom.load(own[0]), *own) for name, own in arguments.items()}
        served.result(100)
        return {name: own.result(100) for name, own in answers.items()}

    def simulated(self, **settings):
        files = {name: str(own) for name, own in self.files.items()}
        return fedloom.run(self.folder / "job.toml", train=files, overrides=settings, progress=False)


@pytest.mark.parametrize(
    ("algorithm", "names"), [("vertical-logistic", ("bank", "shop", "clinic")), ("secureboost", ("bank", "shop"))]
)
def test_real_parties_train_and_predict_as_the_simulation_does(tmp_path, algorithm, names):
    parties = Parties(tmp_path, thinned(people(300, names=names)), algorithm, rounds=2)
    summaries, simulated = parties.run(), parties.simulated()
    assert {own["model_sha256"] for own in summaries} == {sha(simulated)}
    assert not (tmp_path / "server" / "model").exists()
    for name in names:
        assert [own.name for own in (tmp_path / name / "model").iterdir()] == [name]
        sent = (tmp_path / name / "sent.jsonl").read_text()
        assert "blinded ids" in sent and "person-0" not in sent and all(map(json.loads, sent.splitlines()))

    new = thinned(people(40, names=names, seed=1, first=500))
    files = write(tmp_path, new, "-new")
    answers = parties.meet("predict", files, tmp_path / "p.csv")
    assert answers["shop"].columns is None and answers["shop"].shared == answers["bank"].shared
    written, expected = pd.read_csv(tmp_path / "p.csv"), simulated.model.probabilities(new)[:, 1]
    assert written["probability_yes"].tolist() == pytest.approx(expected, abs=1e-5, nan_ok=True)
    assert (written["prediction"].isna() == written["reason"].notna()).all() and written["reason"].notna().any()
    evaluation = parties.meet("evaluate", files)["bank"].evaluation
    assert evaluation["test"] == pytest.approx(simulated.model.evaluate(new)["test"], abs=1e-5)


def test_a_student_predicts_without_the_teacher(tmp_path):
    parties = Parties(tmp_path, people(300), "transfer")
    parties.run()
    rows = str(parties.files["shop"])
    assert (fedloom.load(tmp_path / "shop").predict(rows) == parties.simulated().predict(rows)).all()


def test_a_server_that_is_a_party_is_refused(tmp_path):
    with pytest.raises(FedloomError, match=r"bank is a party.*third organisation.*secureboost"):
        Parties(tmp_path, people(100), "vertical-logistic", invited=["shop"]).serve().result(30)


def test_all_hear_why_the_ids_do_not_meet_and_can_try_again(tmp_path):
    frames = people(100)
    parties = Parties(
        tmp_path, frames | {"shop": frames["shop"].assign(id=frames["shop"]["id"].str.upper())}, "transfer"
    )
    for own in [parties.serve(), *map(parties.join, frames)]:
        with pytest.raises(FedloomError, match=r"share 0 ids.*letter case"):
            own.result(30)
    write(tmp_path, frames)
    assert parties.run()[0]["rows"] == {"train": 80, "test": 20}


def test_a_party_that_declines_sends_nothing(tmp_path):
    parties = Parties(tmp_path, people(100), "transfer")
    served = parties.serve()
    with pytest.raises(FedloomError):
        parties.join("shop", confirm=lambda: False).result(30)
    assert "blinded" not in (tmp_path / "shop" / "sent.jsonl").read_text()
    assert [own.result(60)["rounds"] for own in [*map(parties.join, parties.files), served]] == [1, 1, 1]


def test_a_party_that_is_killed_is_named_and_the_run_resumes_when_it_returns(tmp_path):
    parties = Parties(tmp_path, people(300), {"name": "secureboost", "depth": 1}, rounds=12)
    join = [*COMMAND, "join", "keys/shop.invite", "--data", "shop.csv", "--yes", "--out", "shop"]
    with subprocess.Popen(join, cwd=tmp_path, stdout=subprocess.DEVNULL) as shop:
        parties.server.on_round = lambda line: line["round"] == 2 and shop.kill()
        served, bank = parties.serve(), parties.join("bank")
    until(lambda: parties.server.heard("shop has left"), 20)
    time.sleep(0.2)
    assert not served.done() and 2 <= len(metrics_of(tmp_path / "server")) < 12
    summaries = [own.result(100) for own in (parties.join("shop"), bank, served)]
    assert {own["model_sha256"] for own in summaries} == {sha(parties.simulated())}
    assert [line["round"] for line in metrics_of(tmp_path / "server")] == list(range(1, 13))


@pytest.mark.parametrize("runtime", ["grpc", pytest.param("mqtt", marks=needs_broker)])
def test_a_rehearsal_gives_the_simulations_model(tmp_path, runtime):
    frames, settings = people(200), {"runtime.name": runtime, "rounds": 2}
    with contextlib.ExitStack() as stack:
        if runtime == "mqtt":
            stack.callback((broker := Broker(tmp_path)).stop)
            settings["runtime.broker"] = broker.address
        train(frames, settings=settings, out=tmp_path / "run")
    assert summary_of(tmp_path / "run")["model_sha256"] == sha(train(frames, settings={"rounds": 2}))
