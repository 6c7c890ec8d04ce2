"""`fedloom join` for a party, and its later meetings under `predict` and `evaluate`."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from fedloom import codec
from fedloom.deploy.invite import Invite
from fedloom.deploy.parties.attending import Attendee
from fedloom.deploy.protocol import Offer
from fedloom.deploy.secret_files import write_secret
from fedloom.deploy.site.connection import Connection, NoServer
from fedloom.deploy.site.consent import Acceptance, ask, heading
from fedloom.deploy.site.joining import FINISHED_WAIT, FIRST_WAIT, SiteOptions, route_for
from fedloom.deploy.site.membership import Membership
from fedloom.deploy.site.sent_log import SentLog
from fedloom.deploy.terms import Terms
from fedloom.errors import FedloomError
from fedloom.job.loading import load_job
from fedloom.job.settings import JobError
from fedloom.messages import Record
from fedloom.runs.folder import RunFolder
from fedloom.vertical.journal import Journal, Narrator
from fedloom.vertical.meeting import Answer, Query, who_learns_what
from fedloom.vertical.party import Party
from fedloom.vertical.plan import PARTY_KEYS, plan_of
from fedloom.vertical.post import Post

Confirm = Callable[[], bool] | None
_WAY_BACK = "way-back"


class WayBack(Record):
    """How the party reached the server, for when the parties meet again."""

    invite: str
    keys: str | None
    server: str | None
    proxy: str | None
    terms: Terms


def check(invite: Invite, options: SiteOptions) -> str:
    party = _read(invite.site, invite.terms, options)
    return f"{_disclosure(invite, invite.terms, party)}\n\nThe rows fit the job. Nothing was sent."


def join(invite: Invite, options: SiteOptions, out: Path, narrator: Narrator, confirm: Confirm) -> dict[str, Any]:
    """Returns the summary. Without `confirm`, the terms are accepted unasked."""
    folder, party = RunFolder(out), _read(invite.site, invite.terms, options)
    folder.check()
    with folder.locked():
        text, invite = invite.text(), dataclasses.replace(invite, route=route_for(invite.route, options))
        sent, membership = SentLog(folder.path / "sent.jsonl"), Membership(options.keys or folder.private, invite)
        membership.check_invite()
        connection = Connection(invite.route, membership, sent, narrator.say)
        if (offer := _first_offer(connection, folder.has_summary, options.wait)) is None:
            narrator.say("This party has finished. To go on to more rounds, run this again once the server is up.")
            return folder.read_summary()
        terms = offer.terms
        party = party if terms.job == invite.terms.job else _read(invite.site, terms, options)
        journal, data = Journal(party.plan, folder, party.contents, narrator), party.train.data
        columns = [own for own in (data.id, data.label, *(data.input or ())) if own]
        Acceptance(folder.private).obtain(terms, columns, _disclosure(invite, terms, party), confirm, sent)
        if not membership.is_enrolled:
            connection.persist(connection.enrol, options.wait or FIRST_WAIT)
        way = WayBack(
            text, str(options.keys.absolute()) if options.keys else None, options.server, options.proxy, terms
        )
        write_secret(folder.private / _WAY_BACK, b"".join(codec.encode(way)))

        def role(post: Post) -> dict[str, Any]:
            outcome = party.take_part(post, folder.private, journal)
            if outcome.part:
                outcome.part.save(folder.model)
            journal.finish(outcome.summary)
            return outcome.summary

        attendee = Attendee(invite.site, party.plan.parties, terms, connection, sent, narrator.say)
        return attendee.attend("train", offer.wait, role)


def meet(out: Path, query: Query, options: SiteOptions, narrator: Narrator, confirm: Confirm) -> Answer:
    """`out` is the folder with which the party joined."""
    folder, part = RunFolder(out), query.part
    if not (folder.private / _WAY_BACK).exists():
        raise FedloomError(
            f"{out} holds only the part of {part.party}. To meet the other parties, name the folder that fedloom join "
            "wrote; or copy their parts into this model."
        )
    with folder.locked():
        way: WayBack = codec.read(folder.private / _WAY_BACK)
        invite = Invite.parse(way.invite)
        options = dataclasses.replace(options, server=options.server or way.server, proxy=options.proxy or way.proxy)
        sent, membership = SentLog(folder.path / "sent.jsonl"), Membership(Path(way.keys or folder.private), invite)
        ask(f"Your rows: {len(query.holding.ids):,}, to {query.purpose}.\n{who_learns_what(part)}", confirm, sent)
        connection = Connection(route_for(invite.route, options), membership, sent, narrator.say)
        remedy = " The organiser must run fedloom serve again, with --meet."
        offer = connection.persist(connection.offer, FIRST_WAIT if options.wait is None else options.wait, remedy)
        attendee = Attendee(part.party, part.parties, way.terms, connection, sent, narrator.say)
        return attendee.attend(query.purpose, offer.wait, query.meet)


def _first_offer(connection: Connection, is_finished: bool, wait: float | None) -> Offer | None:
    with contextlib.suppress(*[NoServer] * is_finished):
        usual = FINISHED_WAIT if is_finished else FIRST_WAIT
        return connection.persist(connection.offer, usual if wait is None else wait, " --wait sets how long.")
    return None


def _read(name: str, terms: Terms, options: SiteOptions) -> Party:
    if options.names.columns or options.names.labels or options.code:
        raise FedloomError(
            "--column, --label and --code are not for a party. Name your columns as in --set data.id=key."
        )
    plan = plan_of(load_job(terms.job, _own_settings(name, terms, options.settings)))
    if name not in plan.parties:
        raise FedloomError(f"The server's job has no party {name}. Tell the organiser.")
    return Party.read(plan, name, list(options.data), list(options.test) or None)


def _own_settings(name: str, terms: Terms, settings: Mapping[str, Any]) -> dict[str, Any]:
    has_label = "label" in terms.job.get("parties", {}).get(name, {})
    allowed = [f"data.{key}" for key in PARTY_KEYS if has_label or key != "label"]
    for key in settings.keys() - set(allowed):
        raise JobError(f"--set {key}: that is for the organiser to set. A party may set {', '.join(allowed)}.")
    return {f"parties.{name}.{key.removeprefix('data.')}": value for key, value in settings.items()}


def _disclosure(invite: Invite, terms: Terms, party: Party) -> str:
    data, method, (leader, *helpers) = party.train.data, party.plan.method, party.plan.parties
    rows = f"{len(party.train.ids):,}, with ids in {data.id!r}" + f" and labels in {data.label!r}" * bool(data.label)
    lines = [
        heading(invite, terms, rows, data.input or [] if method.trains else []),
        "Ids leave only blinded. All parties learn which of their ids all have, and how many rows each has.",
        f"{leader} also learns which of its ids each other party has, and how that party writes its ids.",
    ]
    if method.trains:
        lines += [
            "Labels and gradients leave only encrypted. Columns, and this party's part of the model, stay here.",
            f"{leader} learns {method.leader_learns}.",
            f"{', '.join(helpers)} {'learn' if len(helpers) > 1 else 'learns'} {method.helper_learns}.",
            "All parties and the server learn the training loss, the classes, the test scores and input counts.",
        ]
    if method.needs_coordinator:
        lines += [
            "THE SERVER HOLDS THE KEY. It sees only masked sums, but together with any party it could read the labels. "
            "Take part only if a third organisation runs it."
        ]
    return "\n".join([*lines, "Letters between parties are sealed, and every message is logged in sent.jsonl."])
