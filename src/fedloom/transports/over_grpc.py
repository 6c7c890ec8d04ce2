"""Links over gRPC under mutual TLS: one long call for each site, which the site opens."""

import os
import re
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

from fedloom.errors import FedloomError
from fedloom.transports.address import Address
from fedloom.transports.link import SERVER_NAME, Credentials, Link, LinkClosed

# Read when grpc loads. Its log would repeat each refused handshake, and a forked child never uses its parent's calls.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")

import grpc

_SERVICE, _METHOD = "fedloom.Federation", "Link"
_CHUNK_BYTES = 1 << 20
_WINDOW_BYTES = 16 << 20  # enough for a gigabit line with a round trip of 100 ms
_MOST_LINKS = 20_000
_DIAL_SECONDS = 10.0
_SITE_SILENCE = 20.0
_NAME_MISMATCH = re.compile(r"(?i)hostname verification|not in peer certificate")
_STATUS_PREFIX = re.compile(r".*last error: [A-Z_]+: (ipv[46]:\S+: )?(Failed to connect to remote host: )?")
_OTHER_AUTHORITY = re.compile(r"CERTIFICATE_VERIFY_FAILED")


class _GrpcLink(Link):
    def __init__(self) -> None:
        super().__init__(_CHUNK_BYTES)
        self.incoming: Iterator[bytes] = iter(())
        self.cancel: Callable[[], object] = lambda: None

    def outgoing(self) -> Iterator[bytes]:
        for chunks in iter(self._outbox.get, None):
            yield from chunks

    def close(self) -> None:
        self.cancel()
        self.finish()

    def _next_chunk(self) -> bytes:
        try:
            return next(self.incoming)
        except StopIteration, grpc.RpcError:
            raise LinkClosed("the connection was lost") from None


@contextmanager
def listening(
    address: Address, credentials: Credentials, hosts: Sequence[str], silence: float, on_link: Callable[[Link], None]
) -> Iterator[int]:
    """Gives the port. `on_link` must return at once. A site that is silent for `silence` seconds is cut off."""

    def connected(incoming: Iterator[bytes], context: Any) -> Iterator[bytes]:
        link = _GrpcLink()
        link.incoming, link.cancel, link.peer = incoming, context.cancel, context.auth_context()["x509_pem_cert"][0]
        if context.add_callback(link.finish):
            context.send_initial_metadata([("hosts", " and ".join(hosts))])
            on_link(link)
            yield from link.outgoing()

    _allow_many_files()
    methods: dict[str, Any] = {_METHOD: grpc.stream_stream_rpc_method_handler(connected)}
    options = [*_options(silence), ("grpc.so_reuseport", 0), ("grpc.http2.max_ping_strikes", 0)]
    with ThreadPoolExecutor(_MOST_LINKS) as pool:
        handlers = [grpc.method_handlers_generic_handler(_SERVICE, methods)]
        server = grpc.server(pool, handlers, options=options, maximum_concurrent_rpcs=_MOST_LINKS)
        pair = credentials.key, credentials.certificate
        try:
            port = server.add_secure_port(
                str(address), grpc.ssl_server_credentials([pair], credentials.authority, require_client_auth=True)
            )
        except RuntimeError:
            raise FedloomError(
                f"Cannot listen on {address}. Stop whatever uses that port, or name another with --listen."
            ) from None
        server.start()
        try:
            yield port
        finally:
            server.stop(0).wait()


def dial(address: Address, credentials: Credentials, proxy: str | None) -> Link:
    """`proxy` is the URL of one that takes CONNECT."""
    try:
        return _open(address, credentials, proxy)[0]
    except LinkClosed as error:
        if _NAME_MISMATCH.search(str(error)):
            probe, hosts = _open(address, credentials, proxy, ("grpc.ssl_target_name_override", SERVER_NAME))
            probe.close()
            raise FedloomError(
                f"The server's certificate is for {hosts}, but it was dialled as {address.host}. Dial that name, "
                f"or ask the organiser to run fedloom invite with --host {address.host} and to restart the server."
            ) from None
        if _OTHER_AUTHORITY.search(str(error)):
            raise FedloomError(
                f"The server at {address} does not have the invite's fingerprint. Either the invite was made with "
                "other keys, or something in between intercepts TLS. Nothing was sent."
            ) from None
        raise


def _open(address: Address, credentials: Credentials, proxy: str | None, *extra: tuple[str, Any]) -> tuple[Link, str]:
    route = ("grpc.http_proxy", proxy) if proxy else ("grpc.enable_http_proxy", 0)
    # A pool of its own, so that a new attempt does not inherit an earlier one's back-off.
    options = [*_options(_SITE_SILENCE), route, ("grpc.use_local_subchannel_pool", 1), *extra]
    options += [("grpc.enable_retries", 0), ("grpc.service_config_disable_resolution", 1)]
    keys = grpc.ssl_channel_credentials(credentials.authority, credentials.key, credentials.certificate)
    channel = grpc.secure_channel(f"dns:///{address}", keys, options)
    link = _GrpcLink()
    method: Any = channel.stream_stream(f"/{_SERVICE}/{_METHOD}")
    call = method(link.outgoing())
    link.incoming, link.cancel = call, channel.close
    timer = threading.Timer(_DIAL_SECONDS, call.cancel)
    timer.start()
    try:
        greeting = dict(call.initial_metadata() or ())
    finally:
        timer.cancel()
    if "hosts" not in greeting:
        call.cancel()
        reason = "no answer" if call.code() == grpc.StatusCode.CANCELLED else call.details()
        link.close()
        raise LinkClosed(_STATUS_PREFIX.sub("", reason))
    return link, greeting["hosts"]


def _allow_many_files() -> None:
    """Each site takes a socket, and the usual limit is 1,024."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 2 * _MOST_LINKS)), hard))


def _options(silence: float) -> list[tuple[str, Any]]:
    """A peer that is merely busy is never taken for dead: its kernel, and gRPC's own threads, answer for it."""
    return [
        ("grpc.max_receive_message_length", _CHUNK_BYTES),
        ("grpc.keepalive_time_ms", round(silence * 250)),
        ("grpc.keepalive_timeout_ms", round(silence * 750)),  # for TCP's acknowledgements, so for a host that is gone
        ("grpc.http2.ping_timeout_ms", round(silence * 5000)),  # for a frozen process; pings queue behind data
        ("grpc.http2.bdp_probe", 0),  # it would let a fast peer fill over 100 MB of buffers
        ("grpc.http2.lookahead_bytes", _WINDOW_BYTES),
        ("grpc.http2.max_frame_size", _CHUNK_BYTES),
        ("grpc.http2.max_pings_without_data", 0),
    ]
