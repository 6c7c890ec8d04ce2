"""`fedloom invite` and `serve` for a job with parties, and the rehearsal of one."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from fedloom.deploy import loopback
from fedloom.deploy.invite import Invite, fingerprint_of
from fedloom.deploy.parties.attending import Attendee
from fedloom.deploy.parties.relay import Relay
from fedloom.deploy.protocol import Offer
from fedloom.deploy.route import Route
from fedloom.deploy.server.door import Door
from fedloom.deploy.server.keys import KeyFolder
from fedloom.deploy.server.organising import serving_route, write_invites
from fedloom.deploy.terms import Terms
from fedloom.errors import FedloomError, suggest
from fedloom.job.settings import JobError
from fedloom.runs.folder import RunFolder
from fedloom.vertical.coordinator import coordinate
from fedloom.vertical.journal import Journal, Narrator
from fedloom.vertical.plan import Plan
from fedloom.vertical.post import COORDINATOR, JointError
from fedloom.vertical.simulation import Role, private_folder


def invite(
    plan: Plan, names: Sequence[str], host: str | None, port: int | None, folder: Path, days: float
) -> dict[Path, Invite]:
    for name in (name for name in names if name not in plan.parties):
        raise JobError(f"{name!r} is no party of the job. {suggest(name, plan.parties, 'parties')}")
    return write_invites(plan.job.runtime, _terms(plan), names, host, port, KeyFolder(folder), days)


def serve(
    plan: Plan, key_folder: Path, out: Path, listen: str | None, narrator: Narrator, only_meets: bool
) -> dict[str, Any]:
    """Returns the summary. With `only_meets`, the parties of a finished run predict or evaluate once."""
    keys, folder = KeyFolder(key_folder), RunFolder(out)
    route = serving_route(plan.job.runtime, roster := keys.roster(), listen)
    for name in (name for name in plan.parties if name not in roster.welcome()):
        raise JobError(plan.missing_invite(name))
    folder.check()
    with keys.serving(), folder.locked():
        journal = Journal(plan, folder, {}, narrator)
        if only_meets and not journal.is_finished:
            raise FedloomError(f"--meet is for a finished run, but {out} holds none of this job.")
        if only_meets or not journal.is_finished:
            purposes = ("predict", "evaluate") if only_meets else ("train",)
            relay = Relay(plan, keys, purposes, narrator.say, lambda: None)
            with _open(plan, relay, keys, route, roster.hosts, plan.job.deploy.silence):
                narrator.say(f"Serving on {route}. Fingerprint: {fingerprint_of(keys.authority)}")
                summary = relay.hold(lambda post: None if only_meets else coordinate(post, plan, journal))
            if summary:
                journal.finish(summary)
        return folder.read_summary()


def rehearse(plan: Plan, roles: Mapping[str, Role], folder: RunFolder) -> dict[str, Any]:
    """Each party plays its role in a process of its own, and joins as a real one does."""
    loopback.check_broker(plan.job.runtime)
    keys, route = loopback.rehearsal_keys(plan.job.runtime, folder)
    start = partial(_start_party, plan.parties, [roles[name] for name in plan.parties], folder)
    with closing(loopback.start_sites(start, len(plan.parties), route, folder)) as workers:
        relay = Relay(plan, keys, ("train",), loopback.silently, partial(workers.check, all_needed=True))
        with _open(plan, relay, keys, route, [loopback.HOST], loopback.SILENCE) as port:
            workers.hand_out(loopback.invite_texts(keys, plan.parties, route, port, _terms(plan)))
            return relay.hold(roles[COORDINATOR])


def _start_party(parties: list[str], roles: list[Role], folder: RunFolder, index: int) -> Callable[[str], None]:
    def play(text: str) -> None:
        invite = Invite.parse(text)
        connection, sent = loopback.enrolled(invite, private_folder(folder, invite.site))
        attendee = Attendee(invite.site, parties, invite.terms, connection, sent, loopback.silently)
        attendee.attend("train", loopback.WAIT_SECONDS, roles[index])

    return play


def _terms(plan: Plan) -> Terms:
    return Terms(plan.shared_values, {})


@contextmanager
def _open(
    plan: Plan, relay: Relay, keys: KeyFolder, route: Route, hosts: list[str], silence: float | None
) -> Iterator[int | None]:
    """Gives the port. If the run fails, the parties are told to stop; if it is only interrupted, they wait."""
    door = Door(keys, Offer(_terms(plan), "", plan.job.deploy.wait), relay.host)
    with route.listening(keys.server_credentials(hosts), hosts, silence, door.enter) as port:
        try:
            yield port
        except Exception as error:
            told = f". {error}" if isinstance(error, JointError) else ", and its operator has the details"
            relay.dismiss_all(f"the server has stopped the run{told.rstrip('.')}")
            door.let_go()
            raise
        door.let_go()
