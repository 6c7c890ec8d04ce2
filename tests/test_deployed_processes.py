"""The three commands as real processes: killed, frozen, and across networks that lose packets."""

import contextlib
import os
import shutil
import signal
import subprocess

import pytest
from federation import FOUR, THREE, Broker, Federation, free_port, needs_broker, until
from forked import Forked
from support import COMMAND, command, metrics_of, summary_of
from test_deployment import equals_the_simulation

# At each round in GATES a site waits for a file, so that a test can act while that round is under way.
GATED = """
import ctypes, os, pathlib, time
from fedloom.algorithms.scaffold import Scaffold

class Gated(Scaffold):
    async def train(self, client, message):
        gate = pathlib.Path(os.environ.get("GATES", "none"), str(client.round))
        while gate.exists():
            gate.with_suffix(".reached").touch()
            time.sleep(0.02)
        if gate.with_suffix(f".busy{client.number}").exists():
            ctypes.PyDLL(None).sleep(7)  # with the interpreter's lock held
        return await super().train(client, message)
"""


class Processes:
    def __init__(self, folder, settings, sites, stack, host="127.0.0.1"):
        (folder / "gated.py").write_text(GATED)
        self.federation = Federation(folder, {"algorithm": "gated.py:Gated", "rounds": 6} | settings, sites, host)
        self.folder, self._stack = folder, stack

    def start(self, *arguments, prefix=()):
        log = self.folder / f"{arguments[-1]}.log"
        environment = {k: v for k, v in os.environ.items() if "proxy" not in k.lower()} | {"GATES": str(self.folder)}
        if prefix:
            file, line = self._stack.enter_context(log.open("a")), [*prefix, *COMMAND, *arguments]
            process = subprocess.Popen(line, cwd=self.folder, stdout=file, stderr=file, env=environment)
        else:
            log.touch()
            process = Forked(arguments, log, log, self.folder, environment)
        self._stack.callback(process.wait)
        self._stack.callback(process.kill)
        return process

    def serve(self, prefix=()):
        return self.start("serve", "job.toml", "--keys", "keys", "--out", "real", prefix=prefix)

    def join(self, site, prefix=()):
        own = ["--data", f"exports/{site}.csv", "--code", "gated.py", "--yes", "--out", site]
        return self.start("join", f"keys/{site}.invite", *own, prefix=prefix)

    def hold(self, *rounds):
        for number in rounds:
            (self.folder / str(number)).touch()

    @contextlib.contextmanager
    def during(self, round):
        until((self.folder / f"{round}.reached").exists, 120)
        yield
        (self.folder / str(round)).unlink()

    def log(self, name):
        return (self.folder / f"{name}.log").read_text()

    def assert_all_end_well(self, server, sites):
        assert [process.wait(120) for process in (server, *sites.values())] == [0] * (1 + len(sites)), self.log("real")
        assert len({summary_of(self.folder / name)["model_sha256"] for name in ("real", *sites)}) == 1
        assert not any("Traceback" in self.log(name) for name in ("real", *sites))


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture(params=["grpc", pytest.param("mqtt", marks=needs_broker)])
def transport(request, tmp_path, stack):
    if request.param == "grpc":
        return {}
    stack.callback((broker := Broker(tmp_path)).stop)
    return {"runtime.name": "mqtt", "runtime.broker": broker.address}


def test_a_server_killed_in_mid_round_gives_the_unbroken_runs_model(tmp_path, transport, stack):
    settings = transport | {"model.hidden": [300]}
    run = Processes(tmp_path, settings, FOUR, stack)
    run.hold(1, 4)
    server, sites = run.serve(), {site: run.join(site) for site in FOUR}
    for round in (1, 4):
        with run.during(round):
            server.kill()
        server = run.serve()
    run.assert_all_end_well(server, sites)
    (other := tmp_path / "unbroken").mkdir()
    unbroken, _ = Processes(other, settings, FOUR, stack).federation.run(code=[other / "gated.py"])
    assert summary_of(tmp_path / "real")["model_sha256"] == unbroken["model_sha256"]
    assert [(line["round"], line["clients"]) for line in metrics_of(tmp_path / "real")] == [(n, 4) for n in range(1, 7)]


def test_a_busy_site_is_waited_for_and_a_killed_or_frozen_one_is_not(tmp_path, transport, stack):
    run = Processes(tmp_path, transport | {"deploy.silence": 4 if transport else 1}, FOUR, stack)
    run.hold(2, 3, 4, 5, *([] if transport else ["1.busy0"]))
    server, sites = run.serve(), {site: run.join(site) for site in FOUR}
    with run.during(2):
        sites["west"].kill()
    with run.during(3):
        sites["west"] = run.join("west")
        until(lambda: "west is back" in run.log("real"))
    with run.during(4):
        sites["east"].send_signal(signal.SIGSTOP)
    with run.during(5):
        sites["east"].send_signal(signal.SIGCONT)
        until(lambda: "east is back" in run.log("real"))
    run.assert_all_end_well(server, sites)
    assert run.federation.clients()[:3] == [4, 3, 3] and run.federation.clients()[4] == 3


def test_the_commands_explain_themselves(tmp_path):
    Federation(tmp_path)
    arguments = ["job.toml", "--host", "fl.example.org", "--port", free_port(), "--keys", "other", *THREE]
    invited = command("invite", *arguments, cwd=tmp_path)
    checked = command("join", "other/north.invite", "--data", "exports/north.csv", "--check", cwd=tmp_path)
    assert (invited.returncode, checked.returncode) == (0, 0) and "The rows fit the job" in checked.stdout
    assert checked.stdout.split("Fingerprint: ")[1].splitlines()[0] in invited.stdout
    revoked = command("revoke", "--keys", "other", "nort", cwd=tmp_path)
    assert (revoked.returncode, revoked.stderr) == (1, "Error: other has no site 'nort'. Did you mean 'north'?\n")


def ip(*arguments):
    subprocess.run(["ip", *" ".join(arguments).split()], check=True, capture_output=True)


def can_make_networks():
    tools = shutil.which("ip") and shutil.which("nft") and os.geteuid() == 0
    return (
        tools
        and subprocess.run(["unshare", "--net", "nft", "add", "table", "ip", "t"], capture_output=True).returncode == 0
    )


@pytest.mark.skipif(not can_make_networks(), reason="needs root, iproute2 and nftables")
def test_a_run_across_networks_with_packet_loss_and_a_partition(tmp_path, stack):
    hosts = {name: f"fedloom-{os.getpid()}-{name}" for name in ("server", *THREE)}
    for host in hosts.values():
        ip("netns add", host)
        stack.callback(ip, "netns del", host)
    inside = {name: ["ip", "netns", "exec", host] for name, host in hosts.items()}
    ip(f"-n {hosts['server']} link set lo up")
    ip(f"-n {hosts['server']} address add 10.99.0.1/32 dev lo")
    for number, site in enumerate(THREE, 1):
        ip(f"-n {hosts['server']} link add {site} type veth peer name uplink netns {hosts[site]}")
        for host, device, end in ((hosts["server"], site, 1), (hosts[site], "uplink", 2)):
            ip(f"-n {host} address add 10.99.{number}.{end}/24 dev {device}")
            ip(f"-n {host} link set {device} up")
        ip(f"-n {hosts[site]} route add default via 10.99.{number}.1")

    def drop(name, rule):
        rules = (
            f"flush ruleset; table ip t {{ chain c {{ type filter hook input priority 0; {rule} counter drop; }}; }}"
        )
        subprocess.run([*inside[name], "nft", rules], check=True)

    loss = "numgen random mod 100 < 3"
    for name in hosts:
        drop(name, loss)
    run = Processes(tmp_path, {"model.hidden": [2000], "rounds": 4}, THREE, stack, host="10.99.0.1")
    run.hold(3)
    server, sites = run.serve(inside["server"]), {site: run.join(site, inside[site]) for site in THREE}
    with run.during(3):
        drop("north", "")
    until(lambda: "north (the connection was lost)" in run.log("real"))
    assert len(metrics_of(tmp_path / "real")) == 2
    drop("north", loss)
    run.assert_all_end_well(server, sites)
    equals_the_simulation(run.federation)
    assert "packets 0 " not in subprocess.check_output([*inside["server"], "nft", "list", "ruleset"], text=True)
