"""A link made of packets: TLS 1.3 from end to end, so whoever carries the packets reads and forges nothing."""

import queue
import ssl
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from fedloom.transports.link import SERVER_NAME, Credentials, Link, LinkClosed, Pieces
from fedloom.transports.packets import Kind, Packet, Stream

_CHUNK_BYTES = 112 << 10  # with all headers, under the 128 KB of the strictest hosted brokers


def tls_context(credentials: Credentials, is_server: bool) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if is_server else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version, context.verify_mode = ssl.TLSVersion.TLSv1_3, ssl.CERT_REQUIRED
    context.load_verify_locations(cadata=credentials.authority.decode())
    with tempfile.TemporaryDirectory() as folder:  # ssl takes keys only from files; only the owner can enter it
        (pair := Path(folder) / "pair").write_bytes(credentials.key + credentials.certificate)
        context.load_cert_chain(pair)
    return context


class Tunnel(Link):
    def __init__(
        self,
        session: bytes,
        context: ssl.SSLContext,
        publish: Callable[[Packet], None],
        silence: float,
        on_open: Callable[[Link], None],
    ) -> None:
        super().__init__(_CHUNK_BYTES)
        self._session, self._publish, self._silence, self._on_open = session, publish, silence, on_open
        self._lock = threading.RLock()
        self._stream = Stream(session, publish, time.monotonic())
        self._arrived, self._leaving = ssl.MemoryBIO(), ssl.MemoryBIO()
        is_server = context.protocol == ssl.PROTOCOL_TLS_SERVER
        self._tls = context.wrap_bio(self._arrived, self._leaving, is_server, None if is_server else SERVER_NAME)
        self._inbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._sending: Iterator[bytes] | None = iter(())  # None once the last message has gone
        self._is_open = False
        self.ended: str | None = None  # why

    def send(self, pieces: Pieces) -> None:
        super().send(pieces)
        self.advance()

    def finish(self) -> None:
        super().finish()
        self.advance()

    def close(self, reason: str = "the connection was closed") -> None:
        with self._lock:
            if not self.ended:
                self.ended = reason
                self._publish(Packet(Kind.CLOSE, self._session))
                self._inbox.put(None)

    def accept(self, packet: Packet) -> None:
        with self._lock:
            if packet.kind is Kind.CLOSE:
                self.close("the connection was lost")
            elif not self.ended:
                for payload in self._stream.accept(packet, time.monotonic()):
                    self._arrived.write(payload)
                self.advance()

    def tick(self) -> None:
        with self._lock:
            if time.monotonic() - self._stream.heard_at > self._silence:
                self.close(f"it was silent for {self._silence:.0f} s")
            elif not self.ended:
                self._stream.tick(time.monotonic())

    def advance(self) -> None:
        """Decrypts what has arrived, and sends as much as the stream has room for."""
        with self._lock:
            if self.ended:
                return
            try:
                self._decrypt()
                self._encrypt()
            except ssl.SSLError as error:
                self.close(f"TLS failed: {error.reason}")
            if self._sending is None and self._stream.is_settled:
                self.close("the connection was finished")

    def _decrypt(self) -> None:
        try:
            if not self._is_open:
                self._tls.do_handshake()
                self._is_open = True
                self.peer = ssl.DER_cert_to_PEM_cert(self._tls.getpeercert(binary_form=True) or b"").encode()
                self._on_open(self)
            while record := self._tls.read(1 << 14):
                self._inbox.put(record)
        except ssl.SSLWantReadError:
            pass

    def _encrypt(self) -> None:
        while self._stream.has_room:
            if self._leaving.pending:
                self._stream.send(self._leaving.read(), time.monotonic())
            elif not self._is_open or self._sending is None:
                return
            elif chunk := next(self._sending, None):
                self._tls.write(chunk)
            elif self._outbox.empty():
                return
            else:
                self._sending = self._outbox.get()

    def _next_chunk(self) -> bytes:
        if (chunk := self._inbox.get()) is None:
            self._inbox.put(None)
            raise LinkClosed(self.ended)
        return chunk
