"""`fedloom join`: from an invite to a finished run folder."""

import dataclasses
import urllib.request
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

from fedloom.allocator import keeping_freed_memory
from fedloom.deploy.invite import Invite
from fedloom.deploy.protocol import Offer
from fedloom.deploy.route import Route
from fedloom.deploy.site.connection import Connection
from fedloom.deploy.site.consent import Acceptance, disclosure
from fedloom.deploy.site.ledger import Ledger
from fedloom.deploy.site.membership import Membership
from fedloom.deploy.site.own_names import OwnNames
from fedloom.deploy.site.participant import Participant
from fedloom.deploy.site.responder import Responder
from fedloom.deploy.site.results import Results
from fedloom.deploy.site.rows import FileRows
from fedloom.deploy.site.sent_log import SentLog
from fedloom.deploy.site.work import Work
from fedloom.deploy.terms import Terms, at_site
from fedloom.engine.parts import Given, choose_parts
from fedloom.engine.rounds import Narrator
from fedloom.errors import FedloomError
from fedloom.job.loading import LoadedJob, lookup
from fedloom.runs.folder import RunFolder
from fedloom.runtimes.process import repeatable
from fedloom.transports.address import Address
from fedloom.transports.link import LinkClosed


@dataclass(frozen=True)
class SiteOptions:
    data: Sequence[str]
    test: Sequence[str] = ()
    names: OwnNames = field(default_factory=OwnNames)
    code: Sequence[Path] = ()
    settings: Mapping[str, Any] = field(default_factory=dict)
    keys: Path | None = None
    server: str | None = None
    proxy: str | None = None
    wait: float = 300.0

    def localise(self, terms: Terms, values: Mapping[str, Any]) -> LoadedJob:
        for file in (file for file in self.code if not file.is_file()):
            raise FedloomError(f"--code: {file} does not exist.")
        return at_site(values, terms.code, self.code, self.settings, Given())

    def rows(self, terms: Terms) -> FileRows:
        rows = FileRows(choose_parts(self.localise(terms, terms.job), Given()), self.data, self.test, self.names)
        rows.check()
        return rows


def check(invite: Invite, options: SiteOptions) -> str:
    """What `join` would show, or the error that it would give. Connects to nothing, and writes nothing."""
    terms, rows = invite.terms, options.rows(invite.terms)
    keys = ["data.input"] + ["data.classes"] * (rows.layout.task != "tabular-regression")
    unknown = [key for key in keys if not lookup(terms.job, key)]
    later = f" The job leaves {' and '.join(unknown)} open, so the other sites' rows will settle that." * bool(unknown)
    return f"{disclosure(invite, terms, rows)}\n\nThe rows fit the job. Nothing was sent.{later}"


def join(
    invite: Invite, options: SiteOptions, out: Path, narrator: Narrator, confirm: Callable[[], bool] | None
) -> dict[str, Any]:
    """Returns the site's summary. Without `confirm`, the terms are accepted unasked."""
    folder = RunFolder(out)
    folder.check()
    if (folder.private / "checkpoint").exists():
        raise FedloomError(f"{out} holds a run that is not a site's. Choose another --out.")
    invite = dataclasses.replace(invite, route=_route(invite.route, options))
    with repeatable(), keeping_freed_memory(), folder.locked():
        keys, sent = options.keys or folder.private, SentLog(out / "sent.jsonl")
        membership, acceptance = Membership(keys, invite), Acceptance(folder.private)
        if not membership.is_enrolled and invite.expires <= datetime.now(UTC):
            raise FedloomError(f"The invite expired on {invite.expires:%Y-%m-%d %H:%M} UTC. Ask for a new one.")
        connection = Connection(invite.route, membership, sent, narrator.say)
        try:
            offer = connection.offer()
        except LinkClosed:
            if folder.has_summary and membership.is_enrolled:
                narrator.say("This site has finished, and no server offers more rounds.")
                return folder.read_summary()
            if not membership.is_enrolled:
                options.rows(invite.terms)  # a mistake is told before the wait
            offer = connection.persist(connection.offer, options.wait, " --wait sets how long.")
        terms = offer.terms
        _check_offer(offer, invite, folder, acceptance, is_asked=confirm is not None)
        rows = options.rows(terms)
        if not acceptance.covers(terms, rows.layout):
            print(disclosure(invite, terms, rows), flush=True)
            if confirm and not confirm():
                raise FedloomError("Not joined; nothing about the rows was sent. To accept unasked, pass --yes.")
            acceptance.store(terms, rows.layout)
        if not membership.is_enrolled:
            connection.persist(connection.enrol, options.wait)
        work = Work(terms, rows, partial(options.localise, terms), Given(), folder.client_states)
        results, runs = Results(invite.site, work, folder, sent), [offer.run]
        responder = Responder(invite.site, work, Ledger(keys, terms.digest))

        def on_offer(offer: Offer) -> None:
            _check_offer(offer, invite, folder, acceptance, is_asked=True)
            runs.append(offer.run)

        participant = Participant(work, responder, connection, sent, narrator.say)
        participant.run(offer.wait, on_offer, lambda final: results.store(final, runs[-1]))
        results.add_alone(narrator)
        return results.summary


def _check_offer(offer: Offer, invite: Invite, folder: RunFolder, acceptance: Acceptance, is_asked: bool) -> None:
    if acceptance.was_secure and not offer.terms.is_secure:
        raise FedloomError(
            "This site joined under secure aggregation, but the server now asks for plain updates. They are refused. "
            f"To accept that as a new job, choose another --out, and pass --keys {folder.private}."
        )
    if lookup(invite.terms.job, "privacy.secure_aggregation") and not offer.terms.is_secure and not is_asked:
        raise FedloomError(
            "The invite promises secure aggregation, but the server asks for plain updates. --yes does not accept "
            "that. Ask for a new invite, or leave --yes out and read what would leave this site."
        )
    if folder.has_summary and folder.read_identity().get("run") != offer.run:
        raise FedloomError(
            f"{folder.path} holds the model of another run. Choose another --out, and pass --keys {folder.private}."
        )


def _route(route: Route, options: SiteOptions) -> Route:
    address = Address.parse(options.server, route.address.port) if options.server else route.address
    usual = None if urllib.request.proxy_bypass(str(address)) else urllib.request.getproxies().get("https")
    proxy = options.proxy or usual
    if options.proxy and route.secret:
        raise FedloomError("--proxy is for gRPC, but this invite leads to an MQTT broker.")
    if proxy and not route.secret:
        proxy = proxy if "://" in proxy else f"http://{proxy}"
        if not proxy.startswith("http://"):
            raise FedloomError("The proxy must be an http:// address. It carries the TLS connection through CONNECT.")
    return dataclasses.replace(route, address=address, proxy=proxy)
