"""A site's part in a run, from joining to the final model."""

import threading
import time
from collections.abc import Callable
from typing import Any

from fedloom import codec
from fedloom.deploy.protocol import (
    ENVELOPE_BYTES,
    Ask,
    Briefed,
    Columns,
    Fetch,
    Final,
    Held,
    Input,
    Join,
    Labels,
    Leaving,
    Message,
    Offer,
    Reply,
    Request,
    Share,
    Step,
    Unmask,
)
from fedloom.deploy.site.connection import Connection
from fedloom.deploy.site.responder import Responder
from fedloom.deploy.site.sent_log import SentLog
from fedloom.deploy.site.work import OtherModel, Overreach, Work
from fedloom.errors import FedloomError, printable
from fedloom.transports.link import Link

_NEWS_SECONDS = 5.0
_COMPUTING = threading.Lock()  # sites that share a process share torch's generator


class Participant:
    def __init__(
        self, work: Work, responder: Responder, connection: Connection, sent: SentLog, say: Callable[[str], None]
    ):
        self._work, self._responder, self._connection, self._sent, self._say = work, responder, connection, sent, say
        self._held: Message | None = None
        self._told_at = -_NEWS_SECONDS
        self._is_done = False

    def run(self, wait: float, on_offer: Callable[[Offer], None], on_briefing: Callable[[Message], None]) -> None:
        """`on_briefing` is called once the site has taken one in, and must store the final model."""

        def check(offer: Offer) -> None:
            if self._work.terms.is_secure and not offer.terms.is_secure:
                raise Overreach("plain updates, though this site joined under secure aggregation")
            if offer.terms.digest != self._work.terms.digest:
                raise FedloomError("The server now runs another job. Run the same command again to see it.")
            on_offer(offer)

        self._on_briefing = on_briefing
        with self._connection.requests(Join(self._work.rows.layout), check, wait) as requests:
            while not self._is_done:
                self._serve(*next(requests))

    def _serve(self, link: Link, request: Request) -> None:
        body, held, self._held = request.body, self._held, None
        try:
            with _COMPUTING:
                reply = held if isinstance(body, Fetch) and held else self._reply_to(body)
            pieces = codec.encode(message := Reply(request.number, reply))
        except Exception as error:
            self._sent.send(link, Leaving(_cause(body, error)))
            raise
        if (size := sum(map(len, pieces))) > request.allowance + ENVELOPE_BYTES:
            self._held = reply
            self._sent.send(link, Reply(request.number, Held(size)), self._responder.about)
        else:
            self._sent.send(link, message, self._responder.about, pieces)

    def _reply_to(self, body: Message) -> Message:
        if isinstance(body, Ask):
            if isinstance(body.question, Step) and time.monotonic() - self._told_at >= _NEWS_SECONDS:
                self._say(f"Round {body.question.call.round}: {printable(body.question.call.step)}")
                self._told_at = time.monotonic()
            return self._responder.ask(body)
        if isinstance(body, Share | Input | Unmask):
            return self._responder.go_on(body)
        self._responder.forget()
        if not isinstance(body, Final):
            self._work.take(body)
        self._on_briefing(body)
        self._is_done = isinstance(body, Final)
        return Briefed(self._work.can_score)


def _cause(body: Message, error: Exception) -> Any:
    if isinstance(error, Overreach | OtherModel):
        return "refusal" if isinstance(error, Overreach) else "model"
    causes = {Columns: "columns", Labels: "labels"} if isinstance(error, FedloomError) else {}
    return causes.get(type(body), "failure")
