"""A server and sites as threads of the test's process, over real connections."""

import contextlib
import secrets
import shutil
import socket
import subprocess
import threading
import time
from concurrent.futures import Future

import pytest
import tomli_w
from support import metrics_of, patients

from fedloom.deploy.invite import Invite
from fedloom.deploy.server import organising
from fedloom.deploy.site import joining
from fedloom.deploy.site.own_names import OwnNames
from fedloom.job.loading import assign, load_job

THREE = ("east", "north", "south")
FOUR = (*THREE, "west")
needs_broker = pytest.mark.skipif(
    not (MOSQUITTO := shutil.which("mosquitto") or shutil.which("/usr/sbin/mosquitto")), reason="needs Mosquitto"
)


def free_port():
    """Below the range from which outgoing connections take theirs, since it is not bound at once."""
    while True:
        with (
            contextlib.suppress(OSError),
            socket.create_server(("127.0.0.1", port := 20_000 + secrets.randbelow(12_000))),
        ):
            return port


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)
    return result


def in_background(function, *arguments, name=None):
    future = Future()

    def run():
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name=name, daemon=True).start()
    return future


class Broker:
    """Mosquitto, which refuses any message above 1 MB."""

    def __init__(self, folder, settings="allow_anonymous true"):
        self.port, self._config = free_port(), folder / "broker.conf"
        self.address = f"127.0.0.1:{self.port}"
        self._config.write_text(f"user root\nmax_packet_size 1000000\nlistener {self.port} 127.0.0.1\n{settings}\n")
        self.start()

    def start(self):
        self._process = subprocess.Popen([MOSQUITTO, "-c", self._config], stderr=subprocess.DEVNULL)
        until(lambda: is_listening(self.port))

    def stop(self):
        self._process.kill()
        self._process.wait()


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Listener:
    def __init__(self):
        self.lines, self.rounds, self.statuses = [], [], dict
        self.on_round = lambda line: None

    def say(self, text):
        self.lines.append(text)

    def watch(self, statuses):
        self.statuses = statuses

    def started(self, plan, done, processes):
        pass

    def begin(self, title, rounds, done):
        pass

    def round_ended(self, line):
        self.rounds.append(line)
        self.on_round(line)

    def heard(self, text):
        return any(text in line for line in self.lines)


class Federation:
    """Each site has a CSV file of patients in `exports`, which the same job can also simulate."""

    def __init__(self, folder, settings=None, sites=THREE, host="127.0.0.1"):
        self.folder, self.sites, self.port = folder, sites, free_port()
        self.job, self.keys, self.out = folder / "job.toml", folder / "keys", folder / "real"
        (folder / "exports").mkdir(exist_ok=True)
        for number, site in enumerate(sites):
            if not self.rows(site).exists():
                patients(60 + 20 * number, seed=number + 1).to_csv(self.rows(site), index=False)
        usual = {"rounds": 3, "data.train": "exports", "data.label": "outcome", "model": {"name": "mlp", "hidden": [8]}}
        self.write_job(usual | {"train.lr": 0.1, "deploy.wait": 60} | (settings or {}))
        self.invite(*sites, host=host)
        self.server = Listener()

    def write_job(self, settings):
        self.settings, values = settings, {}
        for key, value in settings.items():
            if value is not None:
                assign(values, key, value)
        self.job.write_text(tomli_w.dumps(values))

    def rows(self, site):
        return self.folder / "exports" / f"{site}.csv"

    def invite(self, *sites, host="127.0.0.1", days=1):
        organising.invite(load_job(self.job, {}), sites, host, self.port, self.keys, days)

    def invite_of(self, site):
        return Invite.read(self.keys / f"{site}.invite")

    def serve(self, overrides=None):
        """Returns once the server listens, so that sites need not wait out a pause between two attempts."""
        before, job = len(self.server.lines), load_job(self.job, overrides or {})
        served = in_background(organising.serve, job, self.keys, self.out, None, self.server)
        until(lambda: served.done() or len(self.server.lines) > before)
        return served

    def join(self, site, out=None, confirm=None, columns=None, labels=None, **options):
        options = {"data": [str(self.rows(site))], "names": OwnNames(columns or {}, labels or {}), "wait": 30} | options
        arguments = (
            self.invite_of(site),
            joining.SiteOptions(**options),
            self.folder / (out or site),
            Listener(),
            confirm,
        )
        return in_background(joining.join, *arguments, name=site)

    def run(self, overrides=None, **options):
        """The server's summary, and each site's."""
        served, joined = self.serve(overrides), {site: self.join(site, **options) for site in self.sites}
        return served.result(100).summary, {site: future.result(100) for site, future in joined.items()}

    def clients(self):
        return [line["clients"] for line in metrics_of(self.out)]
