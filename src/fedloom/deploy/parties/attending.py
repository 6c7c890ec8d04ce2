"""A party's side of a meeting: it seals its letters to the others, and starts again whenever the server does."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from fedloom.crypto.masks import KeyPair, new_seed, seal, unseal
from fedloom.deploy.protocol import Attend, Begin, Done, Offer, Parcel, Pause, Reply, Request
from fedloom.deploy.site.connection import Connection
from fedloom.deploy.site.sent_log import SentLog
from fedloom.deploy.terms import Terms
from fedloom.errors import FedloomError, printable
from fedloom.transports.link import Link
from fedloom.vertical.letters import Letter
from fedloom.vertical.post import COORDINATOR, Post

Requests = Iterator[tuple[Link, Request]]


class _Restart(Exception):
    """Carries the request that has ended an attempt."""


@dataclass(frozen=True)
class Attendee:
    name: str
    parties: Sequence[str]
    terms: Terms
    connection: Connection
    sent: SentLog
    say: Callable[[str], None]

    def attend[T](self, purpose: Literal["train", "predict", "evaluate"], wait: float, role: Callable[[Post], T]) -> T:
        pair = KeyPair(new_seed())
        with self.connection.requests(Attend(purpose, pair.public), self._check, wait) as requests:
            link, request = next(requests)
            while True:
                if isinstance(request.body, Pause):
                    self.say(printable(request.body.reason))
                if not isinstance(request.body, Begin):
                    link, request = next(requests)
                    continue
                attempt = _Attempt(self, pair, link, request, requests)
                self.say(f"All parties are here. Code, for them to compare over another channel: {attempt.code}")
                try:
                    result = role(Post(self.name, self.parties, attempt.deliver, attempt.fetch))
                except _Restart as restart:
                    link, request = restart.args
                    continue
                self.sent.send(link, Reply(request.number, Done()))
                return result

    def _check(self, offer: Offer) -> None:
        if offer.terms.digest != self.terms.digest or offer.terms.job.get("rounds") != self.terms.job.get("rounds"):
            raise FedloomError("The server now runs another job. Run the same command again to see it.")


class _Attempt:
    def __init__(self, attendee: Attendee, pair: KeyPair, link: Link, request: Request, requests: Requests) -> None:
        begin: Begin = request.body
        self._name, self._sent, self._link, self._number = attendee.name, attendee.sent, link, request.number
        self._requests, self._counts = requests, Counter[tuple[str, str]]()
        if begin.keys.keys() != set(attendee.parties) or begin.keys[self._name] != pair.public:
            raise FedloomError("The server does not keep to the protocol: it sent other keys than the parties'.")
        self._keys = {name: pair.agree(key, b"letters " + begin.nonce) for name, key in begin.keys.items()}
        digits = hashlib.sha256(b"".join(begin.keys[name] for name in attendee.parties)).hexdigest()
        self.code = " ".join(digits[start : start + 8] for start in range(0, 32, 8))

    def deliver(self, to: str, letter: Letter, data: bytes) -> None:
        content = data if to == COORDINATOR else seal(self._keys[to], data, self._context(self._name, to))
        self._sent.send_letter(self._link, Reply(self._number, Parcel(to, content)), letter, letter.meaning, to)

    def fetch(self) -> tuple[str, bytes]:
        link, request = next(self._requests)
        if link is not self._link or request.number != self._number or not isinstance(parcel := request.body, Parcel):
            raise _Restart(link, request)
        if parcel.party == COORDINATOR:
            return COORDINATOR, parcel.content
        try:
            context = self._context(parcel.party, self._name)
            return parcel.party, unseal(self._keys[parcel.party], parcel.content, context)
        except KeyError, ValueError:
            raise FedloomError(f"A letter from {printable(parcel.party)} was changed on its way.") from None

    def _context(self, sender: str, receiver: str) -> bytes:
        """Numbers the letters, so that none can be dropped, repeated or turned back."""
        self._counts[sender, receiver] += 1
        return f"{sender} {receiver} {self._counts[sender, receiver]}".encode()
