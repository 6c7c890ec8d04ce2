"""Links over real connections and a real broker, and the decoder of what arrives on them."""

import contextlib
import hashlib
import heapq
import os
import queue
import random
import select
import socket
import subprocess

import numpy as np
import paho.mqtt.client as mqtt
import pytest
import torch
from federation import Broker, free_port, in_background, needs_broker, until
from hypothesis import given, settings
from hypothesis import strategies as st

from fedloom import codec
from fedloom.aggregation.lanes import Summand
from fedloom.aggregation.masking import Keys
from fedloom.crypto import certificates
from fedloom.deploy import protocol
from fedloom.deploy.route import Route
from fedloom.errors import FedloomError
from fedloom.transports.address import Address
from fedloom.transports.link import SERVER_NAME, BadFrame, Credentials, Link, LinkClosed, frame
from fedloom.transports.packets import Kind, Packet, Stream

ODD_TENSORS = {
    "bf16": torch.randn(7, 3).bfloat16(),
    "fp16": torch.tensor([float("nan"), -0.0, 6e-8, float("inf")], dtype=torch.float16),
    "bool": torch.tensor([True, False]),
    "scalar": torch.tensor(2**62),
    "empty": torch.empty(0, 4),
}


class Authority:
    def __init__(self):
        self.key = certificates.new_key()
        self.certificate = certificates.new_authority(self.key)

    def credentials(self, *hosts):
        public = certificates.public_key(key := certificates.new_key())
        names = [*hosts, SERVER_NAME] if hosts else []
        return Credentials(self.certificate, certificates.certify(self.certificate, self.key, public, "x", names), key)


AUTHORITY = Authority()


@pytest.fixture
def broker(tmp_path):
    yield (broker := Broker(tmp_path))
    broker.stop()


@contextlib.contextmanager
def server(route, hosts=("127.0.0.1",)):
    links = queue.Queue()
    with route.listening(AUTHORITY.credentials(*hosts), hosts, None, links.put):
        yield links


@contextlib.contextmanager
def linked(route):
    with server(route) as links, contextlib.closing(route.dial(AUTHORITY.credentials())) as site:
        yield links.get(timeout=10), site


@pytest.fixture(params=["grpc", pytest.param("mqtt", marks=needs_broker)])
def route(request):
    if request.param == "grpc":
        return Route(Address("127.0.0.1", free_port()))
    return Route.to_broker(request.getfixturevalue("broker").address, False, "secret")


def passed(sender, receiver, message):
    sender.send(codec.encode(message))
    return codec.decode(receiver.receive(lambda: 1 << 40))


def bits(tensor):
    return tensor.dtype, tensor.shape, hashlib.sha1(tensor.reshape(-1).view(torch.uint8).numpy()).digest()


def test_odd_tensors_and_a_large_one_arrive_bit_for_bit_both_ways(route):
    message = ODD_TENSORS | {"large": torch.randn(8_000_003)}
    with linked(route) as (ours, theirs):
        back = passed(theirs, ours, passed(ours, theirs, message))
    assert {name: bits(tensor) for name, tensor in back.items()} == {n: bits(t) for n, t in message.items()}


def test_a_message_of_over_two_gigabytes_arrives():
    tensor = torch.arange((1 << 28) + 12345, dtype=torch.int64)
    with linked(Route(Address("127.0.0.1", free_port()))) as (ours, theirs):
        assert torch.equal(passed(ours, theirs, tensor), tensor) and tensor.nbytes > 2**31


def test_last_words_arrive_and_then_the_link_ends(route):
    with linked(route) as (ours, theirs):
        ours.send([b"goodbye"])
        ours.finish()
        assert theirs.receive(lambda: 7) == b"goodbye"
        with pytest.raises(LinkClosed):
            theirs.receive(lambda: 7)


def test_a_stranger_gets_no_link_and_a_site_cannot_pose_as_the_server(route, monkeypatch):
    monkeypatch.setattr("fedloom.transports.over_mqtt._DIAL_SECONDS", 1.0)
    stranger = Authority().credentials()
    with server(route) as links:
        with (
            pytest.raises(LinkClosed),
            contextlib.closing(
                route.dial(Credentials(AUTHORITY.certificate, stranger.certificate, stranger.key))
            ) as link,
        ):
            link.receive(lambda: 1)
        assert links.empty()
    with (
        route.listening(AUTHORITY.credentials(), ["127.0.0.1"], None, links.put),
        pytest.raises((FedloomError, LinkClosed)),
    ):
        route.dial(AUTHORITY.credentials())
    assert links.empty()


def test_grpc_needs_tls_with_a_certificate():
    import grpc

    route = Route(Address("127.0.0.1", free_port()))
    anonymous = grpc.ssl_channel_credentials(AUTHORITY.certificate)
    with server(route) as links:
        for channel in (grpc.insecure_channel(str(route.address)), grpc.secure_channel(str(route.address), anonymous)):
            with channel, pytest.raises(grpc.RpcError):
                next(channel.stream_stream("/fedloom.Federation/Link")(iter([b"x"]), timeout=5))
        assert links.empty()


def test_certificates_hold_for_names_and_addresses_and_a_mismatch_names_both():
    port = free_port()
    with server(Route(Address("localhost", port)), ["localhost"]):
        Route(Address("localhost", port)).dial(AUTHORITY.credentials()).close()
        with pytest.raises(FedloomError, match=r"is for localhost, but it was dialled as 127\.0\.0\.1"):
            Route(Address("127.0.0.1", port)).dial(AUTHORITY.credentials())
        with pytest.raises(FedloomError, match="does not have the invite's fingerprint"):
            Route(Address("localhost", port)).dial(Authority().credentials())
        with pytest.raises(FedloomError, match="Cannot listen"), server(Route(Address("localhost", port))):
            pass


def test_openssl_accepts_the_certificates(tmp_path):
    (tmp_path / "authority").write_bytes(AUTHORITY.certificate)
    (tmp_path / "server").write_bytes(AUTHORITY.credentials("fl.example.org", "2001:db8::1").certificate)
    verify = ["openssl", "verify", "-x509_strict", "-purpose", "sslserver", "-CAfile", "authority"]
    for check, status in (
        (["-verify_hostname", "fl.example.org"], 0),
        (["-verify_ip", "2001:db8::1"], 0),
        (["-verify_ip", "10.0.0.1"], 2),
    ):
        assert subprocess.run([*verify, *check, "server"], cwd=tmp_path, capture_output=True).returncode == status


def test_a_site_dials_through_a_proxy_that_sees_only_tls():
    port, seen = free_port(), bytearray()

    def proxy(listener):
        client = listener.accept()[0]
        request = client.recv(4096)
        with client, socket.create_connection(("127.0.0.1", port)) as onward:
            client.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            while data := (source := select.select([client, onward], [], [])[0][0]).recv(1 << 16):
                seen.extend(data)
                (onward if source is client else client).sendall(data)
        return request

    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        server(Route(Address("127.0.0.1", port)), ["fl.test"]) as links,
    ):
        request = in_background(proxy, listener)
        route = Route(Address("fl.test", port), proxy=f"http://me:word@127.0.0.1:{listener.getsockname()[1]}")
        with contextlib.closing(route.dial(AUTHORITY.credentials())) as link:
            assert passed(link, links.get(timeout=10), "a secret") == "a secret"
    assert request.result(10).startswith(f"CONNECT fl.test:{port}".encode()) and b"bWU6d29yZA==" in request.result()
    assert len(seen) > 1000 and b"a secret" not in seen


@contextlib.contextmanager
def eavesdropper(broker, on_message):
    client, subscribed = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2), []
    client.on_message = lambda client, _, message: on_message(client, message)
    client.on_subscribe = lambda *_: subscribed.append(True)
    client.connect("127.0.0.1", broker.port)
    client.subscribe("#")
    client.loop_start()
    until(lambda: subscribed)
    yield client
    client.disconnect()
    client.loop_stop()


@needs_broker
def test_whoever_can_use_the_broker_reads_nothing_and_changes_nothing(broker):
    heard, own = [], set()

    def meddle(client, message):
        if message.payload not in own:
            heard.append(message.payload)
            altered = bytearray(message.payload)
            altered[random.randrange(len(altered))] ^= 1
            for payload in (
                message.payload,
                bytes(altered),
                message.payload[:20],
                os.urandom(99),
                heard[len(heard) // 2],
            ):
                own.add(payload)
                client.publish(message.topic, payload)

    text = b"Jane has a rare disease. " * 100_000
    with eavesdropper(broker, meddle), linked(Route.to_broker(broker.address, False, "secret")) as (ours, theirs):
        for number in range(3):
            assert passed(ours, theirs, passed(theirs, ours, (number, text))) == (number, text)
    assert sum(map(len, heard)) > len(text) and not any(b"disease" in payload for payload in heard)


@needs_broker
def test_a_transfer_outlasts_a_broker_restart(broker):
    tensor = torch.randn(5_000_000)
    with linked(Route.to_broker(broker.address, False, "secret")) as (ours, theirs):
        theirs.send(codec.encode(tensor))
        broker.stop()
        broker.start()
        assert torch.equal(codec.decode(ours.receive(lambda: 1 << 30)), tensor)
        assert passed(theirs, ours, "the next") == "the next"


@needs_broker
def test_a_broker_with_tls_and_a_password(tmp_path, monkeypatch):
    own = AUTHORITY.credentials("127.0.0.1")
    for name, content in vars(own).items():
        (tmp_path / name).write_bytes(content)
    subprocess.run(["mosquitto_passwd", "-c", "-b", tmp_path / "users", "me", "word"], check=True)
    broker = Broker(
        tmp_path, f"certfile {tmp_path}/certificate\nkeyfile {tmp_path}/key\npassword_file {tmp_path}/users"
    )
    route = Route.to_broker(broker.address, True, "secret")
    try:
        with pytest.raises(FedloomError, match=r"not trusted.*SSL_CERT_FILE"):
            route.dial(AUTHORITY.credentials())
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "authority"))
        with pytest.raises(FedloomError, match="FEDLOOM_BROKER_USER"):
            route.dial(AUTHORITY.credentials())
        monkeypatch.setenv("FEDLOOM_BROKER_USER", "me")
        monkeypatch.setenv("FEDLOOM_BROKER_PASSWORD", "word")
        with linked(route) as (ours, theirs):
            assert torch.equal(passed(theirs, ours, tensor := torch.randn(500_000)), tensor)
    finally:
        broker.stop()


@given(st.floats(0, 0.4), st.floats(0, 0.3), st.integers(0, 999))
def test_a_stream_delivers_each_payload_once_and_in_order(loss, repeats, seed):
    rng, flying, now = random.Random(seed), [], 0.0

    def towards(end):
        def publish(packet):
            for _ in range((rng.random() >= loss) + (rng.random() < repeats)):
                heapq.heappush(flying, (now + rng.expovariate(20), rng.random(), end, packet.pack(b"key")))

        return publish

    streams = [Stream(bytes(16), towards(1 - end), now) for end in (0, 1)]
    wanted = [[b"%d" % number for number in range(count)] for count in (150, 40)]
    waiting, received = [list(own) for own in wanted], [[], []]
    while any(waiting) or not all(stream.is_settled for stream in streams):
        now += 0.1
        assert now < 2000
        while flying and flying[0][0] <= now:
            *_, end, data = heapq.heappop(flying)
            received[1 - end] += map(bytes, streams[end].accept(Packet.unpack(data, b"key"), now))
        for stream, own in zip(streams, waiting, strict=True):
            while own and stream.has_room:
                stream.send(own.pop(0), now)
            stream.tick(now)
    assert received == wanted


def test_a_packet_needs_its_own_directions_key():
    data = Packet(Kind.CLOSE, bytes(16)).pack(b"up")
    assert Packet.unpack(data, b"up").kind is Kind.CLOSE and Packet.unpack(data, b"down") is None


class Recorded(Link):
    def __init__(self, chunks):
        super().__init__(1)
        self._chunks = iter(chunks)

    def _next_chunk(self):
        if (chunk := next(self._chunks, None)) is None:
            raise LinkClosed
        return chunk


SAMPLES = [
    protocol.Hello("1", b"key"),
    protocol.Reply(1, protocol.Plain((torch.ones(3), {"a": np.arange(2)}), True)),
    protocol.Reply(2, protocol.Ready(Summand.of((torch.ones(2), 1)).form, Keys(b"a", b"b"), ["x"], False)),
    protocol.Reply(3, protocol.Masked(np.ones(2, np.uint64), np.ones(2, np.uint32))),
]


@given(st.sampled_from(SAMPLES), st.integers(1, 99))
def test_frames_survive_any_cutting(message, size):
    link = Recorded([*frame(codec.encode(message), size), b"", *frame(codec.encode(message), 1000)])
    assert [repr(protocol.receive(link)[0]) for _ in range(2)] == [repr(message)] * 2


@settings(max_examples=1500)
@given(st.sampled_from(SAMPLES), st.data())
def test_a_damaged_frame_is_a_message_or_is_refused(message, data):
    raw = bytearray(b"".join(frame(codec.encode(message), 1 << 20)))
    words = st.sampled_from([b"null", b"-1", b"1e999", b"[]", b"{}", b'"Hello"', b'"record"', b"9" * 30, b"[" * 5000])
    for _ in range(data.draw(st.integers(1, 3))):
        start, new = data.draw(st.integers(0, len(raw) - 1)), data.draw(words | st.binary(max_size=4))
        raw[start : start + data.draw(st.sampled_from([len(new), 0, 1]))] = new
    with contextlib.suppress(LinkClosed):
        assert isinstance(protocol.receive(Recorded([bytes(raw)]))[0], protocol.Message)


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=3) | st.binary(max_size=3) | st.sampled_from(SAMPLES),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=4,
)


@settings(max_examples=300)
@given(VALUES, VALUES)
def test_a_field_of_the_wrong_type_is_refused(size, shares):
    def passes(body):
        with contextlib.suppress(BadFrame):
            return bool(protocol.parse(memoryview(bytearray().join(codec.encode(protocol.Reply(1, body))))))
        return False

    assert passes(protocol.Held(size)) == (type(size) is int)
    assert passes(protocol.Revealed(shares)) == (
        type(shares) is dict and all(type(v) is bytes for v in shares.values())
    )


def test_an_oversized_frame_is_refused_before_it_is_read():
    with pytest.raises(BadFrame, match="at most 10 are allowed"):
        Recorded([b"FLF1" + (2**62).to_bytes(8, "little")]).receive(lambda: 10)


@pytest.mark.parametrize(
    ("text", "parsed"),
    [
        ("FL.Example.org.", "fl.example.org:1"),
        ("köln.de:9", "xn--kln-sna.de:9"),
        ("::1", "[::1]:1"),
        ("[::1]:9", "[::1]:9"),
    ],
)
def test_addresses(text, parsed):
    assert str(Address.parse(text, 1)) == parsed


@pytest.mark.parametrize("text", ["", "https://a.org", "a b", "a:99999", "unix:/tmp/x", "-a", "a..b"])
def test_what_is_no_address_is_refused(text):
    with pytest.raises(FedloomError, match="is not a host"):
        Address.parse(text, 1)
