"""invite, serve and join: what an organiser and a site's operator see."""

import json
import time

import numpy as np
import pandas as pd
import pytest
import torch
from federation import FOUR, THREE, Federation, until
from support import blobs, metrics_of, patients, run, summary_of, write_images

import fedloom
from fedloom.deploy.invite import Invite
from fedloom.deploy.server import organising
from fedloom.deploy.server.keys import KeyFolder
from fedloom.deploy.site import joining
from fedloom.deploy.site.own_names import OwnNames
from fedloom.deploy.site.results import Results
from fedloom.errors import FedloomError
from fedloom.job.loading import load_job
from fedloom.workflows.partition import write_partition


def weights_in(folder):
    return torch.cat([tensor.flatten() for tensor in fedloom.load(folder).network.state_dict().values()])


def equals_the_simulation(federation, tolerance=1e-5):
    simulated = run({"privacy.secure_aggregation": False}, job=federation.job, out=federation.folder / "simulated")
    assert torch.allclose(weights_in(federation.out), weights_in(federation.folder / "simulated"), atol=tolerance)
    return simulated.summary


def sent_by(folder):
    return [json.loads(line) for line in (folder / "sent.jsonl").read_text().splitlines()]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    federation = Federation(tmp_path_factory.mktemp("finished"), {"model": None, "train.lr": None, "rounds": 12})
    return federation, *federation.run()


def test_sites_with_their_own_files_get_the_simulations_model_and_scores(finished):
    federation, server, sites = finished
    simulated = equals_the_simulation(federation)
    assert server["test"] == pytest.approx(simulated["test"], abs=1e-5) and server["rows"] == simulated["rows"]
    assert server["secure_aggregation"] and {own["model_sha256"] for own in sites.values()} == {server["model_sha256"]}
    for client in simulated["details"]["clients"]:
        assert sites[client["name"]]["test"] == pytest.approx(client["scores"], abs=1e-5)


def test_a_sites_folder_is_a_run_folder_with_a_private_report(finished):
    federation, server, sites = finished
    north = federation.folder / "north"
    assert fedloom.load(north).evaluate(federation.rows("north"))["test"]["accuracy"] > 0.8
    assert metrics_of(north) == metrics_of(federation.out) and sites["north"] == summary_of(north)
    page = (north / "report.html").read_text()
    assert all(f"{sites['north'][key]['loss']:.4f}" in page for key in ("test", "alone"))
    assert sites["north"]["alone"]["accuracy"] > 0.6 and server["details"]["clients"] == []


def test_the_log_shows_that_nothing_left_unmasked(finished):
    lines = sent_by(finished[0].folder / "north")
    kinds = {"Hello", "Consent", "Enrol", "Join", "Briefed", "Ready", "Shared", "Masked", "Revealed"}
    assert {line["kind"] for line in lines} == kinds
    masked = {line["about"].split()[0] for line in lines if line["kind"] == "Masked"}
    assert masked == {"classes", "preprocessing", "round", "test"}
    assert not any(word in json.dumps(lines) for word in ("patient_id", "sick", "Köln", "exports"))


def test_keys_are_the_owners_alone_and_an_invite_holds_none(finished):
    federation = finished[0]
    secrets = [*federation.keys.iterdir(), *(federation.folder / "north" / "private").glob("[su]*")]
    assert len(secrets) > 7 and not any(path.stat().st_mode & 0o077 for path in [federation.keys, *secrets])
    public = [*federation.keys.glob("*.invite"), *(p for p in federation.out.rglob("*") if p.is_file())]
    assert not any(b"PRIVATE KEY" in path.read_bytes() for path in public)


def test_a_finished_run_ends_at_once_and_more_rounds_continue_it(tmp_path):
    federation = Federation(tmp_path, {"algorithm": "scaffold"})
    first, _ = federation.run()
    assert federation.serve().result(30).summary == first
    assert federation.join("north", wait=0).result(30)["model_sha256"] == first["model_sha256"]
    federation.write_job(federation.settings | {"rounds": 6})
    joined = [federation.join(site, confirm=pytest.fail) for site in THREE]
    time.sleep(0.5)
    served = federation.serve()
    assert [own.result(60)["rounds"] for own in joined] == [served.result(60).summary["rounds"]] * 3 == [6] * 3
    equals_the_simulation(federation)
    assert len(list((tmp_path / "north" / "private" / "clients").iterdir())) <= 2
    with pytest.raises(FedloomError, match=r"train\.lr was 0\.1 and is now 0\.2"):
        federation.serve({"train.lr": 0.2}).result(30)


def test_regression_with_early_stopping_on_the_sites_rows(tmp_path):
    federation = Federation(tmp_path, {"data.label": "age", "stop.patience": 2, "rounds": 8, "train.lr": 0.02})
    server, _ = federation.run()
    simulated = equals_the_simulation(federation)
    assert server["validation"] == pytest.approx(simulated["validation"], abs=1e-5)
    assert server["best_round"] == simulated["best_round"]


def test_images_in_folders_and_in_arrays(tmp_path):
    settings = {"data.label": None, "data.image_size": [12, 12], "model": {"name": "resnet8", "width": 4}}
    federation = Federation(tmp_path, settings | {"data.train": "nowhere", "rounds": 8, "train.batch_size": 8})
    x = np.random.default_rng(0).normal([[[[60]]], [[[180]]]] * 20, 20, (40, 12, 12, 3)).astype(np.uint8)
    np.savez(tmp_path / "south.npz", x=x, y=["dark", "light"] * 20)
    rows = {site: write_images(tmp_path / "images" / site, 15) for site in THREE[:2]} | {
        "south": tmp_path / "south.npz"
    }
    served, joined = federation.serve(), [federation.join(site, data=[str(path)]) for site, path in rows.items()]
    assert served.result(100).summary["test"]["accuracy"] > 0.9
    assert len({own.result(60)["model_sha256"] for own in joined}) == 1


def test_the_servers_test_file_gives_the_score_and_tells_a_site_at_once(tmp_path):
    patients(200, seed=9).to_csv(tmp_path / "test.csv", index=False)
    federation = Federation(tmp_path, {"data.test": "test.csv"})
    pd.read_csv(federation.rows("north")).rename(columns={"weight": "wieght"}).to_csv(tmp_path / "odd.csv", index=False)
    with pytest.raises(FedloomError, match=r"no column 'weight'. Did you mean 'wieght'\?.*--column"):
        federation.join("north", data=[str(tmp_path / "odd.csv")]).result(30)
    server, sites = federation.run()
    assert server["test"] == pytest.approx(equals_the_simulation(federation)["test"], abs=1e-5)
    assert sites["north"]["test"] == {} and "--test" in (tmp_path / "north" / "report.html").read_text()


def test_a_site_is_told_what_does_not_fit_and_can_map_its_names(tmp_path):
    federation = Federation(tmp_path)
    frame = pd.read_csv(federation.rows("north")).rename(columns={"age": "Alter", "outcome": "Befund"})
    frame.replace({"sick": "krank", "well": "gesund"}).to_csv(own := tmp_path / "own.csv", index=False, sep=";")
    served, others = federation.serve(), [federation.join(site) for site in ("east", "south")]
    columns, data = {"Befund": "outcome"}, [str(own)]
    with pytest.raises(FedloomError, match=r"no column 'outcome'.*--column"):
        federation.join("north", data=data).result(30)
    with pytest.raises(FedloomError, match=r"no column 'age', which the job uses.*Alter"):
        federation.join("north", data=data, columns=columns).result(30)
    columns["alter"] = "age"
    with pytest.raises(FedloomError, match=r"no other site has any of the labels 'gesund', 'krank'.*--label"):
        federation.join("north", data=data, columns=columns).result(30)
    mapped = federation.join("north", data=data, columns=columns, labels={"krank": "sick", "Gesund": "well"})
    assert {own.result(60)["model_sha256"] for own in (mapped, *others)} == {served.result(60).summary["model_sha256"]}
    equals_the_simulation(federation)
    assert federation.server.heard("north has left: its columns do not fit") and not federation.server.heard("krank")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"smoker": 0.5}, "column 'smoker' holds numbers, but at other sites names"),
        ({"age": "old"}, "row 2: 'old' in column 'age' is not a number"),
        ({"outcome": ["dead"] + ["well"] * 119}, "row 2: the label 'dead' is not a class.*data.classes"),
    ],
)
def test_the_run_goes_on_without_a_site_that_does_not_fit(tmp_path, change, message):
    (tmp_path / "exports").mkdir()
    for number, site in enumerate(FOUR):
        frame = patients(seed=number).replace({"smoker": {True: "often", False: "never"}})
        frame.assign(**change if site == "east" else {}).to_csv(tmp_path / "exports" / f"{site}.csv", index=False)
    federation = Federation(tmp_path, {"deploy.grace": 2}, FOUR)
    served, joined = federation.serve(), [federation.join(site) for site in FOUR]
    with pytest.raises(FedloomError, match=message):
        joined[0].result(60)
    assert served.result(60).summary["rows"] == {"train": 288, "test": 72} and federation.clients() == [3] * 3


def test_a_file_is_checked_without_a_server(tmp_path):
    federation = Federation(tmp_path, {"data.classes": ["sick", "well"], "data.input": ["age", "city"]})
    invite, rows = federation.invite_of("north"), [str(federation.rows("north"))]
    shown = joining.check(invite, joining.SiteOptions(rows))
    assert "Columns used: age, city\n" in shown and invite.fingerprint in shown and shown.endswith("Nothing was sent.")
    with pytest.raises(FedloomError, match=r"the label 'ill' is not a class.*--label"):
        joining.check(invite, joining.SiteOptions(rows, names=OwnNames(labels={"sick": "ill"})))
    with pytest.raises(FedloomError, match="that is for the organiser to set"):
        joining.check(invite, joining.SiteOptions(rows, settings={"train.lr": 1}))


def test_declining_sends_nothing_and_keeps_the_invite(tmp_path, capsys):
    federation = Federation(tmp_path)
    served = federation.serve()
    with pytest.raises(FedloomError, match="Not joined"):
        federation.join("north", out="first", confirm=lambda: False).result(30)
    assert "What leaves it only masked" in capsys.readouterr().out
    assert {line["kind"] for line in sent_by(tmp_path / "first")} == {"Hello"}
    assert all(own.result(60) for own in [*(federation.join(site, confirm=lambda: True) for site in THREE), served])


def test_custom_code_comes_only_from_the_sites_own_copy(tmp_path):
    code = "from torch import nn\ndef build(input_shape, outputs):\n    return nn.Linear(input_shape[0], outputs)\n"
    for name, text in {"net.py": code, "mine.py": code, "edited.py": code + "#"}.items():
        (tmp_path / name).write_text(text)
    federation = Federation(tmp_path, {"model": "net.py:build"})
    assert str(tmp_path) not in (federation.keys / "north.invite").read_text()
    for files, message in ([], r"SHA-256.*--code"), ([tmp_path / "edited.py"], "None of the files"):
        with pytest.raises(FedloomError, match=message):
            federation.join("north", code=files).result(30)
    federation.run(code=[tmp_path / "mine.py"])
    equals_the_simulation(federation)


def test_frozen_weights_that_differ_at_a_site_are_noticed(tmp_path):
    (tmp_path / "net.py").write_text(
        "import threading\nfrom torch import nn\ndef build(input_shape, outputs):\n"
        "    base = nn.Linear(input_shape[0], 4).requires_grad_(False)\n"
        "    base.bias += threading.current_thread().name == 'west'\n"
        "    return nn.Sequential(base, nn.Linear(4, outputs))\n"
    )
    federation = Federation(tmp_path, {"model": "net.py:build", "deploy.grace": 2}, FOUR)
    served, joined = federation.serve(), [federation.join(site, code=[tmp_path / "net.py"]) for site in FOUR]
    assert served.result(60).summary["parameters"] == 10
    with pytest.raises(FedloomError, match="frozen weights"):
        joined[3].result(30)


@pytest.mark.parametrize(
    ("settings", "sites", "message"),
    [
        ({}, THREE[:2], "the number of sites is 2.*secure_aggregation = false"),
        ({"clients.per_round": 2}, THREE, "per_round is 2.*secure_aggregation = false"),
        ({"deploy.quorum": 2}, THREE, "quorum is 2"),
        ({"deploy.quorum": 4}, THREE, "a round has 3 sites"),
        ({"aggregation.rule": "median"}, THREE, "median needs single updates"),
        ({"algorithm": "centralized"}, THREE, "only a simulation"),
        ({"server.labels_per_class": 2}, THREE, "only a simulation"),
        ({"runtime.name": "mqtt"}, THREE, "the invites are for grpc"),
    ],
)
def test_what_cannot_hold_is_refused_before_any_site_joins(tmp_path, settings, sites, message):
    with pytest.raises(FedloomError, match=message):
        Federation(tmp_path, sites=sites).serve(settings).result(30)


def test_two_sites_can_choose_plain_updates(tmp_path, capsys):
    federation = Federation(tmp_path, {"privacy.secure_aggregation": False}, THREE[:2])
    server, _ = federation.run()
    assert not server["secure_aggregation"] and "SECURE AGGREGATION IS OFF" in capsys.readouterr().out
    assert server["test"] == pytest.approx(equals_the_simulation(federation)["test"], abs=1e-5)


def test_an_invite_survives_mail_and_damage_is_named(tmp_path):
    federation = Federation(tmp_path)
    text, path = (federation.keys / "north.invite").read_text(), tmp_path / "mailed"
    path.write_bytes(b"\xef\xbb\xbf" + text.replace("\n", " \r\n").encode())
    assert Invite.read(path).credentials.key == federation.invite_of("north").credentials.key
    token, mark = federation.invite_of("north").token, federation.invite_of("north").fingerprint
    edits = {token: token[::-1], mark: mark[::-1], '"north"': '"south"'}
    for damaged in (text[:700], "", "\0", *(text.replace(old, new) for old, new in edits.items())):
        path.write_text(damaged)
        with pytest.raises(FedloomError, match="damaged or is no invite"):
            Invite.read(path)


@pytest.mark.parametrize("names", [["../up"], ["a b"], [""], ["x", "x"], ["NORTH"]])
def test_a_bad_site_name_changes_nothing(tmp_path, names):
    federation = Federation(tmp_path)
    with pytest.raises(FedloomError, match=r"cannot name a site|named twice"):
        federation.invite("fine", *names)
    assert KeyFolder(federation.keys).roster().welcome() == list(THREE)


def test_every_wait_ends_and_names_who_is_missing(tmp_path):
    federation = Federation(tmp_path, {"deploy.wait": 2})
    with pytest.raises(FedloomError, match=f"No server answered at 127.0.0.1:{federation.port}"):
        federation.join("north", wait=0.2).result(30)
    served, joined = federation.serve(), [federation.join(site) for site in THREE[:2]]
    until(lambda: federation.server.statuses() == {"east": "waiting", "north": "waiting", "south": "not yet connected"})
    for process in (served, *joined):
        with pytest.raises(FedloomError, match=r"Missing: south \(not yet connected\)"):
            process.result(30)


def test_a_site_may_come_late_even_with_a_late_invite(tmp_path):
    federation = Federation(tmp_path, {"deploy.grace": 0, "rounds": 5, "algorithm": "scaffold"})
    late = []

    def between_rounds(line):
        if line["round"] == 2:
            patients(seed=7).to_csv(federation.rows("aachen"), index=False)
            federation.invite("aachen")
            late.append(federation.join("aachen"))
            until(lambda: federation.server.statuses()["aachen"] == "waiting")

    federation.server.on_round = between_rounds
    server, _ = federation.run()
    assert server["sites"] == {"east": 5, "north": 5, "south": 5, "aachen": 3}
    assert federation.clients() == [3, 3, 4, 4, 4] and late[0].result(30)["model_sha256"] == server["model_sha256"]


def test_absent_sites_are_stood_in_for(tmp_path):
    sites = (*FOUR, "zurich")
    federation = Federation(tmp_path, {"deploy.grace": 2, "clients.per_round": 3, "rounds": 6}, sites)
    served, joined = federation.serve(), [federation.join(site) for site in FOUR]
    served.result(60)
    assert federation.clients() == [3] * 6 and all(own.result(30) for own in joined)


def test_rehearsing_refuses_what_deploying_would():
    with pytest.raises(FedloomError, match="number of sites is 2"):
        run({"runtime.name": "grpc", "clients.count": 2}, train=blobs())
    with pytest.raises(FedloomError, match=r"runtime\.broker"):
        run({"runtime.name": "mqtt"}, train=blobs())


def test_every_job_file_that_fedloom_writes_is_deployed_securely(tmp_path):
    federation = Federation(tmp_path, {"rounds": 1})
    run(job=federation.job, out=tmp_path / "simulated")
    write_partition(federation.job, {}, tmp_path / "parts")
    secure = {"privacy.secure_aggregation": True, "runtime.workers": 1}
    fedloom.compare(federation.job, out=tmp_path / "compared", overrides=secure, progress=False)
    written = [
        tmp_path / "simulated/job.toml",
        tmp_path / "parts/job.toml",
        *tmp_path.glob("compared/**/fedavg/*/job.toml"),
    ]
    for job in written:
        (invite,) = organising.invite(load_job(job, {}), ["one"], "localhost", None, tmp_path / "other", 1).values()
        assert invite.terms.job["privacy"] == {"secure_aggregation": True}
    assert len(written) == 3


def test_a_later_invite_leads_where_the_earlier_ones_do(tmp_path):
    federation = Federation(tmp_path)
    for host in (None, "127.0.0.1"):
        organising.invite(load_job(federation.job, {}), ["late"], host, None, federation.keys, 1)
        assert federation.invite_of("late").route == federation.invite_of("north").route


def test_spellings_of_a_label_merge_and_a_site_is_warned_of_its_odd_columns(tmp_path, caplog, capsys):
    (tmp_path / "exports").mkdir()
    for number, site in enumerate(THREE):
        frame = patients(seed=number).replace({"smoker": {True: "often", False: "never"}})
        if site == "east":
            frame = frame.replace({"sick": "Sick", "well": "Well", "often": "o", "never": "n"}).eval(
                "weight = weight / 99"
            )
        frame.to_csv(tmp_path / "exports" / f"{site}.csv", index=False)
    federation = Federation(tmp_path)
    federation.run({"train.lr": 0.05})
    assert federation.server.heard("Classes: sick, well") and federation.server.heard("smoker: n, never, o, often")
    assert "this site has n, o, but other sites never, often" in caplog.text
    assert caplog.text.count("Check its unit") == caplog.text.count("Column 'weight' is about 0.") == 1
    assert "train.lr = 0.05    <- CHANGED: your invite had 0.1" in capsys.readouterr().out


def test_an_interrupted_comparison_is_made_up_for_with_the_same_rows_only(tmp_path, monkeypatch):
    federation = Federation(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(Results, "add_alone", lambda *_: None)
        _, sites = federation.run()
    with pytest.raises(FedloomError, match="not the rows"):
        federation.join("north", wait=0, data=[str(federation.rows("south"))]).result(30)
    again = federation.join("north", wait=0).result(30)
    assert "alone" not in sites["north"] and again["alone"] and again["test"] == sites["north"]["test"]
