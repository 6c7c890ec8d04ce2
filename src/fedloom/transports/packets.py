"""Makes an ordered stream of packets that may be lost, repeated, reordered or altered on their way."""

import hmac
import struct
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum

SESSION_BYTES = 16
_TAG_BYTES = 16
_HEADER = struct.Struct(f"<B{SESSION_BYTES}sQQ")
_WINDOW = 32
_RECEIPT_EVERY = 8  # a receipt for each packet would wake Nagle's algorithm at the broker
_FIRST_RETRY, _LAST_RETRY = 0.75, 4.0
_PULSE_SECONDS = 2.0


class Kind(IntEnum):
    DATA = 0
    RECEIPT = 1
    CLOSE = 2


@dataclass(frozen=True)
class Packet:
    kind: Kind
    session: bytes
    number: int = 0  # of the data; in a receipt, one past the highest that has arrived
    wanted: int = 0  # all below this has arrived
    payload: bytes | memoryview = b""

    def pack(self, key: bytes) -> bytes:
        body = _HEADER.pack(self.kind, self.session, self.number, self.wanted) + self.payload
        return body + _tag(key, body)

    @classmethod
    def unpack(cls, data: bytes, key: bytes) -> Packet | None:
        """None unless a holder of `key` made it. So what outsiders publish or alter counts as lost."""
        body = memoryview(data)[:-_TAG_BYTES]
        if len(body) < _HEADER.size or not hmac.compare_digest(data[-_TAG_BYTES:], _tag(key, body)):
            return None
        kind, session, number, wanted = _HEADER.unpack_from(body)
        return cls(Kind(kind), session, number, wanted, body[_HEADER.size :]) if kind <= max(Kind) else None


class Stream:
    """One end. The caller passes the time, and keeps calls from overlapping."""

    def __init__(self, session: bytes, publish: Callable[[Packet], None], now: float) -> None:
        self._session, self._publish = session, publish
        self._unconfirmed: dict[int, bytes] = {}
        self._early: dict[int, bytes | memoryview] = {}
        self._sent = self._wanted = self._confirmed_to_peer = 0
        self._repeated = -1
        self._retry, self._progress_at, self._spoke_at = _FIRST_RETRY, now, now
        self.heard_at = now

    @property
    def has_room(self) -> bool:
        return len(self._unconfirmed) < _WINDOW

    @property
    def is_settled(self) -> bool:
        return not self._unconfirmed

    def send(self, payload: bytes, now: float) -> None:
        if self.is_settled:
            self._progress_at = now
        self._unconfirmed[self._sent] = payload
        self._sent += 1
        self._emit(Kind.DATA, self._sent - 1, payload, now)

    def accept(self, packet: Packet, now: float) -> list[bytes | memoryview]:
        """The payloads that are now in order."""
        self.heard_at = now
        for number in [number for number in self._unconfirmed if number < packet.wanted]:
            del self._unconfirmed[number]
            self._retry, self._progress_at = _FIRST_RETRY, now
        if packet.kind is Kind.RECEIPT:
            if packet.number > packet.wanted != self._repeated and packet.wanted in self._unconfirmed:
                self._repeat(packet.wanted, now)
            return []
        if self._wanted <= packet.number < self._wanted + _WINDOW:
            self._early[packet.number] = packet.payload
        payloads = []
        while self._wanted in self._early:
            payloads.append(self._early.pop(self._wanted))
            self._wanted += 1
        if self._early or not payloads or self._wanted - self._confirmed_to_peer >= _RECEIPT_EVERY:
            self._confirm(now)
        return payloads

    def tick(self, now: float) -> None:
        if self._unconfirmed and now - self._progress_at >= self._retry:
            self._retry, self._progress_at = min(2 * self._retry, _LAST_RETRY), now
            # With the last one in hand, the peer can tell of every gap before it.
            for number in sorted({min(self._unconfirmed), max(self._unconfirmed)}, reverse=True):
                self._repeat(number, now)
        if self._wanted > self._confirmed_to_peer or (self._wanted and now - self._spoke_at >= _PULSE_SECONDS):
            self._confirm(now)

    def _repeat(self, number: int, now: float) -> None:
        self._repeated = number
        self._emit(Kind.DATA, number, self._unconfirmed[number], now)

    def _confirm(self, now: float) -> None:
        self._emit(Kind.RECEIPT, max(self._early, default=self._wanted - 1) + 1, b"", now)

    def _emit(self, kind: Kind, number: int, payload: bytes, now: float) -> None:
        self._confirmed_to_peer, self._spoke_at = self._wanted, now
        self._publish(Packet(kind, self._session, number, self._wanted, payload))


def _tag(key: bytes, body: bytes | memoryview) -> bytes:
    return hmac.digest(key, body, "sha256")[:_TAG_BYTES]
