"""One connected site, and the request that it owes a reply to."""

import time
from dataclasses import dataclass, field
from typing import Any

from fedloom.deploy.protocol import ENVELOPE_BYTES, Held, Message, Reply, Request, send
from fedloom.tasks.layout import Layout
from fedloom.transports.link import BadFrame, Link


@dataclass(eq=False)
class Seat:
    name: str
    key: str
    link: Link
    layout: Layout
    briefings: int = 0  # how many it has been sent
    can_score: list[str] = field(default_factory=list)
    is_gone: bool = False
    doing: str = ""  # empty when it owes nothing
    since: float = 0.0
    limit: int = ENVELOPE_BYTES
    reply: tuple[Any, int] | None = None  # with its size
    is_awaited: bool = False
    _number: int = 0
    _expected: tuple[type, ...] = ()

    def request(self, body: Message, expected: tuple[type, ...], allowance: int, doing: str) -> None:
        self._number += 1
        self._expected, self.limit, self.doing, self.since = (
            expected,
            allowance + ENVELOPE_BYTES,
            doing,
            time.monotonic(),
        )
        self.reply = None
        send(self.link, Request(self._number, allowance, body))

    def accept(self, message: Message) -> Any:
        """The body of a reply that was owed. Nothing else is taken, so nothing can be replayed or counted twice."""
        if not (self.doing and isinstance(message, Reply) and message.number == self._number):
            raise BadFrame("it sent a message that was not asked for")
        if not isinstance(message.body, (*self._expected, Held) if self.is_awaited else Message):
            raise BadFrame("it sent another kind of reply than was asked for")
        self.doing, self.limit = "", ENVELOPE_BYTES
        return message.body

    @property
    def status(self) -> str:
        seconds = time.monotonic() - self.since
        return self.doing + f" for {seconds:.0f} s" * (seconds >= 2) if self.doing else "waiting"
