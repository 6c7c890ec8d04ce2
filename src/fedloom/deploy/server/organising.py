"""`fedloom invite`, `revoke` and `serve`."""

import dataclasses
import logging
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path

from fedloom.aggregation.rules import FEWEST_SITES
from fedloom.deploy.invite import Invite, fingerprint_of
from fedloom.deploy.route import GRPC_PORT, Route, broker_port
from fedloom.deploy.secret_files import write_secret
from fedloom.deploy.server.keys import KeyFolder, Roster, check_names
from fedloom.deploy.server.premises import premises_of
from fedloom.deploy.server.serving import Serving
from fedloom.deploy.terms import Terms
from fedloom.engine.execute import Finished, check_start
from fedloom.engine.rounds import Narrator
from fedloom.errors import FedloomError
from fedloom.job.loading import LoadedJob
from fedloom.job.schema import Runtime
from fedloom.job.settings import JobError
from fedloom.runs.folder import RunFolder
from fedloom.runtimes.process import repeatable
from fedloom.transports.address import Address

log = logging.getLogger("fedloom")


def invite(
    loaded: LoadedJob, names: Sequence[str], host: str | None, port: int | None, folder: Path, days: float
) -> dict[Path, Invite]:
    premises, keys = premises_of(loaded), KeyFolder(folder)
    files = write_invites(premises.parts.job.runtime, premises.terms, names, host, port, keys, days)
    if premises.terms.is_secure and len(keys.roster().welcome()) < FEWEST_SITES:
        log.warning(
            f"Secure aggregation needs {FEWEST_SITES} sites. Before you serve, invite more, "
            "or set privacy.secure_aggregation = false and invite these again."
        )
    return files


def write_invites(
    runtime: Runtime,
    terms: Terms,
    names: Sequence[str],
    host: str | None,
    port: int | None,
    keys: KeyFolder,
    days: float,
) -> dict[Path, Invite]:
    check_names(names)
    if not 0 < days <= 3650:
        raise FedloomError("--days should be above 0, and at most 3650.")
    known = keys.roster() if keys.exists else None
    address = _address(runtime, host, port, known)
    if known and known.sites and known.port != address.port:
        log.warning(f"The port changes from {known.port} to {address.port}. Sites with earlier invites need --server.")
    keys.create_if_missing()
    route = (
        Route(address, keys.roster().broker_secret, runtime.broker_tls) if runtime.name == "mqtt" else Route(address)
    )
    earlier = keys.roster().sites
    if replaced := [
        name for name in names if name in earlier and not (earlier[name].is_used or earlier[name].is_revoked)
    ]:
        log.warning(f"The earlier invites of {', '.join(replaced)} no longer work. Send the new ones.")
    invites = keys.invite(names, route, None if route.secret else address.host, timedelta(days), terms)
    files = {keys.path / f"{own.site}.invite": own for own in invites}
    for path, own in files.items():
        write_secret(path, own.text().encode())
    return files


def serve(loaded: LoadedJob, key_folder: Path, out: Path, listen: str | None, narrator: Narrator) -> Finished:
    keys, folder = KeyFolder(key_folder), RunFolder(out)
    roster = keys.roster()
    with repeatable():
        premises = premises_of(loaded)
        route = serving_route(premises.parts.job.runtime, roster, listen)
        check_start(premises.parts, folder)
        with keys.serving(), folder.locked():
            serving = Serving(premises, keys, folder, narrator, len(roster.welcome()))
            if serving.has_nothing_left:
                return serving.run()
            with serving.open(route, roster.hosts):
                narrator.say(f"Serving on {route}. Fingerprint: {fingerprint_of(keys.authority)}")
                return serving.run()


def serving_route(runtime: Runtime, roster: Roster, listen: str | None) -> Route:
    if (runtime.name == "mqtt") != bool(roster.broker):
        wanted = "mqtt" if roster.broker else "grpc"
        raise JobError(f'the invites are for {wanted}. Set runtime.name = "{wanted}", or invite the sites again.')
    if roster.broker:
        return Route.to_broker(runtime.broker or roster.broker, runtime.broker_tls, roster.broker_secret)
    return Route(_listening_address(listen, [Address(host, roster.port) for host in roster.hosts]))


def _address(runtime: Runtime, host: str | None, port: int | None, known: Roster | None) -> Address:
    """Whatever is not given stays as in the earlier invites."""
    is_mqtt = runtime.name == "mqtt"
    usual = broker_port(runtime.broker_tls) if is_mqtt else GRPC_PORT
    if is_mqtt and runtime.broker:
        return Address.parse(runtime.broker, usual)
    if known and known.sites and bool(known.broker) == is_mqtt:
        host, usual = host or known.broker or known.hosts[-1], known.port
    if not host:
        raise FedloomError("--host is missing. Give the name or address by which sites reach the server.")
    address = Address.parse(host, usual)
    if address.host in ("0.0.0.0", "::"):
        raise FedloomError(f"--host {host} is no address that a site can dial. Give the server's public name.")
    return dataclasses.replace(address, port=port or address.port)


def _listening_address(listen: str | None, dialled: list[Address]) -> Address:
    """Every interface, unless all invites point to this machine's loopback."""
    if listen:
        return Address.parse(listen, dialled[0].port)
    if all(address.is_loopback for address in dialled):
        return dialled[0] if len(dialled) == 1 else Address("localhost", dialled[0].port)
    return Address("::", dialled[0].port)
