"""`fedloom join`: from an invite to a finished run folder."""

import contextlib
import dataclasses
import urllib.request
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from fedloom.allocator import keeping_freed_memory
from fedloom.deploy.invite import Invite
from fedloom.deploy.protocol import Columns, Final, Labels, Message, Offer, Setup
from fedloom.deploy.route import Route
from fedloom.deploy.site.allowance import Allowance, marks_of
from fedloom.deploy.site.connection import Connection, NoServer
from fedloom.deploy.site.consent import Acceptance, disclosure
from fedloom.deploy.site.enlistment import Enlistment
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
from fedloom.storage import account_folder
from fedloom.transports.address import Address
from fedloom.transports.link import LinkClosed

FIRST_WAIT = 300.0
FINISHED_WAIT = 15.0  # long enough for a server that was started at the same moment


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
    wait: float | None = None
    budget: float | None = None

    def localise(self, terms: Terms, values: Mapping[str, Any]) -> LoadedJob:
        for file in (file for file in self.code if not file.is_file()):
            raise FedloomError(f"--code: {file} does not exist.")
        return at_site(values, terms.code, self.code, self.settings, Given())

    def rows(self, terms: Terms) -> FileRows:
        if self.budget is not None and terms.dp_level != "record":
            raise FedloomError(
                "--budget cannot be kept, since the job has no record-level privacy.dp. Ask the organiser."
            )
        rows = FileRows(choose_parts(self.localise(terms, terms.job), Given()), self.data, self.test, self.names)
        rows.check()
        return rows


def check(invite: Invite, options: SiteOptions) -> str:
    """What `join` would show, or the error that it would give. Connects to nothing, and writes nothing."""
    terms, rows = invite.terms, options.rows(invite.terms)
    keys = ["data.input"] + ["data.classes"] * rows.layout.has_names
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
    with repeatable(), keeping_freed_memory(), folder.locked():
        invite = dataclasses.replace(invite, route=route_for(invite.route, options))
        return _Site(invite, options, folder, narrator, confirm).join()


class _Site:
    def __init__(
        self,
        invite: Invite,
        options: SiteOptions,
        folder: RunFolder,
        narrator: Narrator,
        confirm: Callable[[], bool] | None,
    ) -> None:
        self._invite, self._options, self._folder, self._narrator, self._confirm = (
            invite,
            options,
            folder,
            narrator,
            confirm,
        )
        self._keys, self._sent = options.keys or folder.private, SentLog(folder.path / "sent.jsonl")
        self._membership, self._acceptance = Membership(self._keys, invite), Acceptance(folder.private)
        self._connection = Connection(invite.route, self._membership, self._sent, narrator.say)
        self._enlisted = Enlistment.read(folder.private)
        self._run = ""

    def join(self) -> dict[str, Any]:
        if (offer := self._first_offer()) is None:
            return self._finish_without_server()
        self._check_offer(offer, is_asked=self._confirm is not None)
        terms, rows = offer.terms, self._rows(offer.terms)
        columns = [field.name for field in (*rows.layout.inputs, rows.layout.label)]
        (work, results), shown = self._work(terms, rows), disclosure(self._invite, terms, rows)
        if work.allowance:
            spent = work.allowance.spent(lookup(terms.job, "privacy.dp.delta"), in_this_run=False)
            shown += (
                f"\nThese rows have spent epsilon {spent:.3g} in other runs, of a budget of {work.allowance.limit:g}."
            )
        self._acceptance.obtain(terms, columns, shown, self._confirm, self._sent)
        if not self._membership.is_enrolled:
            self._connection.persist(self._connection.enrol, self._options.wait or FIRST_WAIT)
        briefings: dict[type, Any] = {}

        def on_briefing(briefing: Message) -> None:
            briefings[type(briefing)] = briefing
            if isinstance(briefing, Setup):
                settled = briefings[Columns], briefings[Labels], briefing
                Enlistment(self._run, rows.digest, terms, settled).write(self._folder.private)
            elif isinstance(briefing, Final):
                results.store(briefings.pop(Final), self._run)

        responder = Responder(self._invite.site, work, Ledger(self._keys, terms.digest))
        participant = Participant(work, responder, self._connection, self._sent, self._narrator.say)
        participant.run(offer.wait, self._check_offer, on_briefing)
        results.add_alone(self._narrator)
        return results.summary

    def _first_offer(self) -> Offer | None:
        """None for a site that has finished, if no server offers more."""
        invite, is_new, wait = self._invite, not self._membership.is_enrolled, self._options.wait
        self._membership.check_invite()
        with contextlib.suppress(LinkClosed):
            return self._connection.offer()
        if self._folder.has_summary and not is_new:
            with contextlib.suppress(NoServer):
                return self._connection.persist(self._connection.offer, FINISHED_WAIT if wait is None else wait)
            return None
        if is_new:
            self._options.rows(invite.terms)  # a mistake is told before the wait
        return self._connection.persist(
            self._connection.offer, FIRST_WAIT if wait is None else wait, " --wait sets how long."
        )

    def _finish_without_server(self) -> dict[str, Any]:
        self._narrator.say("This site has finished. To go on to more rounds, run this again once the server is up.")
        summary, enlisted = self._folder.read_summary(), self._enlisted
        if "alone" in summary or not summary["test"] or enlisted is None:
            return summary
        self._run = enlisted.run
        work, results = self._work(enlisted.terms, self._rows(enlisted.terms))
        for briefing in enlisted.briefings:
            work.take(briefing)
        results.add_alone(self._narrator)
        return results.summary

    def _rows(self, terms: Terms) -> FileRows:
        rows = self._options.rows(terms)
        if self._enlisted and self._enlisted.run == self._run and self._enlisted.rows != rows.digest:
            raise FedloomError(
                "These are not the rows, or the --column and --label, that this site has trained with in this run, so "
                "its held-out rows would change. Use the same as before; or, to go on with these, choose another --out "
                f"and pass --keys {self._keys}."
            )
        return rows

    def _work(self, terms: Terms, rows: FileRows) -> tuple[Work, Results]:
        work = Work(terms, rows, partial(self._options.localise, terms), Given(), self._folder.client_states)
        if terms.dp_level == "record":
            marks, limit = marks_of(rows.as_read, [field.name for field in rows.layout.inputs]), self._options.budget
            limit = lookup(terms.job, "privacy.dp.epsilon") if limit is None else limit
            work.allowance = Allowance(account_folder() / "budgets", self._run, marks, limit)
        return work, Results(self._invite.site, work, self._folder, self._sent)

    def _check_offer(self, offer: Offer, is_asked: bool = True) -> None:
        anew = f"choose another --out, and pass --keys {self._keys}"
        if self._acceptance.was_secure and not offer.terms.is_secure:
            raise FedloomError(
                "This site joined under secure aggregation, but the server now asks for plain updates. They are "
                f"refused. To accept that as a new job, {anew}."
            )
        if self._invite.terms.is_secure and not offer.terms.is_secure and not is_asked:
            raise FedloomError(
                "The invite promises secure aggregation, but the server asks for plain updates. --yes does not accept "
                "that. Ask for a new invite, or leave --yes out and read what would leave this site."
            )
        promised, offered = (lookup(own.job, "privacy.dp") for own in (self._invite.terms, offer.terms))
        if promised and promised != offered and not is_asked:
            raise FedloomError(
                "The server asks for another privacy.dp than the invite promises. --yes does not accept that. "
                "Ask for a new invite, or leave --yes out and read the change."
            )
        if self._folder.has_summary and self._folder.read_identity().get("run") != offer.run:
            raise FedloomError(f"{self._folder.path} holds the model of another run. To join this one, {anew}.")
        self._run = offer.run


def route_for(route: Route, options: SiteOptions) -> Route:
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
