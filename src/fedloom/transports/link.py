"""A link: an ordered, encrypted stream of messages between a site and the server, each of which has shown a key."""

import contextlib
import queue
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

SERVER_NAME = "server.fedloom.invalid"  # in every server's certificate, beside its hosts
_HEADER = struct.Struct("<4sQ")
_MAGIC = b"FLF1"

Pieces = Sequence[bytes | memoryview]


@dataclass(frozen=True)
class Credentials:
    authority: bytes
    certificate: bytes
    key: bytes = field(repr=False)


class LinkClosed(Exception):
    """The link is lost or could not be made. Dialling again may help."""


class BadFrame(LinkClosed):
    """The peer sent something that is no message, or is too large."""


class Link:
    """One thread receives; any may send. A transport moves chunks, whose boundaries mean nothing."""

    peer = b""  # on the server: the site's certificate

    def __init__(self, chunk_bytes: int) -> None:
        self._chunk_bytes = chunk_bytes
        self._outbox: queue.SimpleQueue[Iterator[bytes] | None] = queue.SimpleQueue()  # None ends it
        self._unread = memoryview(b"")

    def send(self, pieces: Pieces) -> None:
        """Queues one message and returns. The pieces must not change while they wait."""
        self._outbox.put(frame(pieces, self._chunk_bytes))

    def receive(self, limit: Callable[[], int]) -> memoryview:
        """The next message. `limit` is asked for the most bytes allowed once the message begins."""
        magic, size = _HEADER.unpack(self._read(_HEADER.size))
        if magic != _MAGIC:
            raise BadFrame("it sent something that is not a fedloom message")
        if size > (most := limit()):
            raise BadFrame(f"it sent a message of {size:,} bytes, where at most {most:,} are allowed")
        return self._read(size)

    def finish(self) -> None:
        """Ends the link once all that is queued has gone."""
        self._outbox.put(None)

    def await_end(self, seconds: float) -> None:
        """After `finish`: gives the peer time to read what was sent and to hang up, then closes."""
        with self.closing_after(seconds), contextlib.suppress(LinkClosed):
            while True:
                self._next_chunk()
        self.close()

    @contextlib.contextmanager
    def closing_after(self, seconds: float) -> Iterator[None]:
        """A deadline for whatever is received inside."""
        timer = threading.Timer(seconds, self.close)
        timer.daemon = True
        timer.start()
        try:
            yield
        finally:
            timer.cancel()

    def close(self) -> None:
        """Ends the link now. A `receive` under way raises LinkClosed."""
        raise NotImplementedError

    def _next_chunk(self) -> bytes:
        raise NotImplementedError

    def _read(self, size: int) -> memoryview:
        rest = buffer = np.empty(size, np.uint8).data
        while rest:
            self._unread = self._unread or memoryview(self._next_chunk())
            count = min(len(rest), len(self._unread))
            rest[:count] = self._unread[:count]
            rest, self._unread = rest[count:], self._unread[count:]
        return buffer


def frame(pieces: Pieces, chunk_bytes: int) -> Iterator[bytes]:
    """A message with its header, in chunks. Each is copied only when it is asked for."""
    gathered: list[memoryview] = []
    room = chunk_bytes
    for piece in [memoryview(own) for own in (_HEADER.pack(_MAGIC, sum(map(len, pieces))), *pieces)]:
        while piece:
            gathered.append(piece[:room])
            piece, room = piece[room:], room - len(gathered[-1])
            if not room:
                yield b"".join(gathered)
                gathered, room = [], chunk_bytes
    if gathered:
        yield b"".join(gathered)
