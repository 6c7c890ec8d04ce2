"""Links through an MQTT broker, which is trusted with nothing. Sites publish on one topic, and each has its own."""

import hmac
import os
import secrets
import socket
import ssl
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import Any

from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion

from fedloom.errors import FedloomError
from fedloom.transports.address import Address
from fedloom.transports.link import Credentials, Link, LinkClosed
from fedloom.transports.packets import SESSION_BYTES, Kind, Packet
from fedloom.transports.tunnel import Tunnel, tls_context

_TICK_SECONDS = 0.2
_DIAL_SECONDS = 10.0
_SITE_SILENCE = 60.0
_MOST_LINKS = 20_000
_QUICK_ACK = getattr(socket, "TCP_QUICKACK", None)


@dataclass(frozen=True)
class Broker:
    address: Address
    tls: bool
    secret: str = field(repr=False)  # every invite has it; it names the topics and keeps outsiders' packets out

    def key(self, direction: str) -> bytes:
        return hmac.digest(self.secret.encode(), direction.encode(), "sha256")

    def topic(self, session: bytes = b"") -> str:
        """A site's, or the server's."""
        return f"fedloom/{self.key('topic')[:8].hex()}/{session.hex() or 'server'}"


class _Subscription:
    """One connection to the broker, which comes back by itself after the broker restarts."""

    def __init__(self, broker: Broker, session: bytes, on_packet: Callable[[Packet], None], tick: Callable[[], None]):
        """`session` is the site's, or empty for the server."""
        self._broker, self._session, self._on_packet, self._tick = broker, session, on_packet, tick
        self._own_key, self._peer_key = map(broker.key, ("up", "down") if session else ("down", "up"))
        self._answered, self._closed = threading.Event(), threading.Event()
        self._refusal: str | None = None
        client = self._client = Client(CallbackAPIVersion.VERSION2, f"fedloom{secrets.token_hex(8)}")
        client.on_connect, client.on_message, client.on_socket_open = self._connected, self._received, _without_delay
        client.on_subscribe = self._subscribed
        client.reconnect_delay_set(1, 2)
        if session:  # the broker then tells the server at once if this process dies
            client.will_set(broker.topic(), Packet(Kind.CLOSE, session).pack(self._own_key))
        if user := os.environ.get("FEDLOOM_BROKER_USER"):
            client.username_pw_set(user, os.environ.get("FEDLOOM_BROKER_PASSWORD"))
        if broker.tls:
            client.tls_set_context(ssl.create_default_context())

    def open(self) -> None:
        address = self._broker.address
        try:
            self._client.connect(address.host, address.port)
        except ssl.SSLCertVerificationError as error:
            raise FedloomError(
                f"The broker at {address} is not trusted: {error.verify_message}. "
                "Name its authority's certificate in the environment variable SSL_CERT_FILE."
            ) from None
        except OSError as error:
            raise LinkClosed(str(error.strerror or error)) from None
        self._client.loop_start()
        if not self._answered.wait(_DIAL_SECONDS):
            raise LinkClosed("no answer; check runtime.broker_tls")
        if self._refusal:
            raise FedloomError(
                f"The broker at {address} refuses: {self._refusal}. "
                "Set FEDLOOM_BROKER_USER and FEDLOOM_BROKER_PASSWORD to an account that may use the topics fedloom/#."
            )
        threading.Thread(target=self._keep_time, daemon=True).start()

    def publish(self, packet: Packet) -> None:
        self._client.publish(self._broker.topic(b"" if self._session else packet.session), packet.pack(self._own_key))

    def close(self) -> None:
        self._closed.set()
        self._client.disconnect()
        self._client.loop_stop()

    def _keep_time(self) -> None:
        while not self._closed.wait(_TICK_SECONDS):
            self._tick()

    def _connected(self, client: Client, _: Any, flags: Any, reason: Any, properties: Any) -> None:
        if reason.is_failure:
            self._subscribed(client, None, 0, [reason], None)
        else:
            client.subscribe(self._broker.topic(self._session))

    def _subscribed(self, client: Client, _: Any, number: int, reasons: list[Any], properties: Any) -> None:
        self._refusal = str(reasons[0]) if reasons[0].is_failure else None
        self._answered.set()

    def _received(self, client: Client, _: Any, message: Any) -> None:
        if _QUICK_ACK:  # else the broker holds its next small packet back for 40 ms; Linux resets this as it pleases
            client.socket().setsockopt(socket.IPPROTO_TCP, _QUICK_ACK, 1)  # type: ignore[union-attr]
        packet = Packet.unpack(message.payload, self._peer_key)
        if packet and self._session in (b"", packet.session):
            self._on_packet(packet)


@contextmanager
def listening(
    broker: Broker, credentials: Credentials, silence: float, on_link: Callable[[Link], None]
) -> Iterator[None]:
    """`on_link` must return at once."""
    context, tunnels = tls_context(credentials, is_server=True), dict[bytes, Tunnel]()

    def received(packet: Packet) -> None:
        is_first = packet.kind is Kind.DATA and packet.number == packet.wanted == 0
        if is_first and packet.session not in tunnels and len(tunnels) < _MOST_LINKS:
            tunnels[packet.session] = Tunnel(packet.session, context, subscription.publish, silence, on_link)
        if tunnel := tunnels.get(packet.session):
            tunnel.accept(packet)
        elif packet.kind is not Kind.CLOSE:  # a site that still speaks to the server before this one
            subscription.publish(Packet(Kind.CLOSE, packet.session))

    def tick() -> None:
        for session, tunnel in tunnels.copy().items():
            tunnel.tick()
            if tunnel.ended:
                del tunnels[session]

    with closing(subscription := _Subscription(broker, b"", received, tick)):
        try:
            subscription.open()
        except LinkClosed as error:
            raise FedloomError(
                f"Cannot reach the broker at {broker.address} ({error}). Start it, or correct runtime.broker."
            ) from None
        try:
            yield
        finally:
            for tunnel in tunnels.copy().values():
                tunnel.close()


class _Dialled(Tunnel):
    def __init__(self, broker: Broker, credentials: Credentials) -> None:
        session = secrets.token_bytes(SESSION_BYTES)
        self.subscription, self.opened = _Subscription(broker, session, self.accept, self.tick), threading.Event()
        context = tls_context(credentials, is_server=False)
        super().__init__(session, context, self.subscription.publish, _SITE_SILENCE, lambda _: self.opened.set())

    def close(self, reason: str | None = None) -> None:
        super().close(reason or "the connection was closed")
        if reason is None:  # else this may be the subscription's own thread
            self.subscription.close()


def dial(broker: Broker, credentials: Credentials) -> Link:
    link = _Dialled(broker, credentials)
    try:
        link.subscription.open()
        link.advance()
        if not link.opened.wait(_DIAL_SECONDS):
            raise LinkClosed(link.ended or "no server with the invite's keys is behind it")
    except BaseException:
        link.close()
        raise
    return link


def _without_delay(client: Client, _: Any, connection: Any) -> None:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
