"""What a rehearsal needs to have real sites on this machine: keys, a route, processes and invites."""

import dataclasses
import shutil
import sys
import threading
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path

from fedloom.deploy.invite import Invite
from fedloom.deploy.route import Route
from fedloom.deploy.server.keys import KeyFolder
from fedloom.deploy.site.connection import Connection
from fedloom.deploy.site.membership import Membership
from fedloom.deploy.site.sent_log import SentLog
from fedloom.deploy.terms import Terms
from fedloom.job.schema import Runtime
from fedloom.job.settings import JobError
from fedloom.runs.folder import RunFolder
from fedloom.runtimes.workers import Start, Workers
from fedloom.transports.address import Address

HOST = "127.0.0.1"
WAIT_SECONDS = 120.0
SILENCE = 120.0  # on one machine a death is seen at once, while a heavy load can look like silence
_ENROLLING = threading.Lock()


def check_broker(runtime: Runtime) -> None:
    if runtime.name == "mqtt" and not runtime.broker:
        raise JobError('runtime.name = "mqtt" needs a broker. Set runtime.broker = "HOST:PORT".')


def rehearsal_keys(runtime: Runtime, folder: RunFolder) -> tuple[KeyFolder, Route]:
    shutil.rmtree(folder.private / "keys", ignore_errors=True)
    (keys := KeyFolder(folder.private / "keys")).create_if_missing()
    if runtime.name == "mqtt":
        return keys, Route.to_broker(str(runtime.broker), runtime.broker_tls, keys.roster().broker_secret)
    return keys, Route(Address(HOST, 0))


def start_sites(start: Start, count: int, route: Route, folder: RunFolder) -> Workers:
    """A process in which gRPC has run cannot fork children that use it."""
    return Workers(start, count, 1, folder.private, may_fork=bool(route.secret) or "grpc" not in sys.modules)


def invite_texts(keys: KeyFolder, names: Sequence[str], route: Route, port: int | None, terms: Terms) -> list[str]:
    route = dataclasses.replace(route, address=Address(HOST, port)) if port else route
    return [invite.text() for invite in keys.invite(names, route, None, timedelta(days=1), terms)]


def enrolled(invite: Invite, folder: Path) -> tuple[Connection, SentLog]:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "site.key").unlink(missing_ok=True)
    sent = SentLog(folder / "sent.jsonl")
    connection = Connection(invite.route, Membership(folder, invite), sent, silently)
    with _ENROLLING:
        connection.persist(connection.enrol, WAIT_SECONDS)
    return connection, sent


def silently(_: object) -> None:
    pass
