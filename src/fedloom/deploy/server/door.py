"""Lets sites in, and listens to each for as long as it stays."""

import logging
import threading
import time

from fedloom.crypto.certificates import certified_key, fingerprint, issued_to
from fedloom.deploy.protocol import (
    Enrol,
    Enrolled,
    Hello,
    Join,
    Leaving,
    Offer,
    Refused,
    printable,
    receive,
    send,
)
from fedloom.deploy.server.hub import Hub
from fedloom.deploy.server.keys import Unwelcome
from fedloom.deploy.server.seat import Seat
from fedloom.errors import FedloomError
from fedloom.transports.link import BadFrame, Link, LinkClosed
from fedloom.version import __version__

log = logging.getLogger("fedloom")

_GREETING_SECONDS = 60.0
_HELLO_BYTES = 4096
_PARTING_SECONDS = 3.0
_CAUSES = {
    "columns": "its columns do not fit",
    "labels": "its labels do not fit: it spells them otherwise, or has a rare class that data.classes must list",
    "model": "its model or code is not the server's",
    "refusal": "it refused a request",
    "failure": "it failed, and its operator has the details",
}


class Door:
    def __init__(self, hub: Hub, offer: Offer) -> None:
        self._hub, self._offer = hub, offer
        self._threads: list[threading.Thread] = []
        self.is_closing = False

    def enter(self, link: Link) -> None:
        thread = threading.Thread(target=self._attend, args=(link,), daemon=True)
        thread.start()
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]

    def let_go(self) -> None:
        """Gives last words a moment to arrive."""
        deadline = time.monotonic() + _PARTING_SECONDS
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))

    def _attend(self, link: Link) -> None:
        try:
            with link.closing_after(_GREETING_SECONDS):
                seat = self._greet(link)
            if seat:
                self._listen(seat)
        except (Unwelcome, BadFrame) as refusal:
            log.warning(f"Refused {printable(issued_to(link.peer))}: {refusal}.")
            send(link, Refused(str(refusal)))
        except FedloomError as error:  # the key folder's, and so not the peer's business
            log.warning(f"Cannot let a site in: {error}")
        except LinkClosed:
            pass
        finally:
            link.finish()
            link.await_end(_PARTING_SECONDS)

    def _greet(self, link: Link) -> Seat | None:
        keys, shown = self._hub.keys, fingerprint(certified_key(link.peer))
        hello, _ = receive(link, lambda: _HELLO_BYTES)
        if not isinstance(hello, Hello):
            raise BadFrame("it did not say hello")
        try:
            name, is_invited = keys.identify(shown, fingerprint(hello.key))
        except ValueError:
            raise BadFrame("it sent a malformed key") from None
        if hello.version != __version__:
            raise Unwelcome(
                f"{name} runs fedloom {printable(hello.version)[:40]}, but the server runs {__version__}. "
                "Install the server's version"
            )
        send(link, self._offer)
        wish, _ = receive(link)
        if is_invited and isinstance(wish, Enrol):
            send(link, Enrolled(keys.enrol(shown, hello.key)))
            return None
        if is_invited or not isinstance(wish, Join):
            raise BadFrame(f"{name} neither enrolled with its invite nor joined with its own key")
        if not wish.layout.is_sound():
            raise BadFrame(f"{name} described its columns in an impossible way")
        return Seat(name, shown, link, wish.layout)

    def _listen(self, seat: Seat) -> None:
        self._hub.seat(seat)
        try:
            while not seat.is_gone:
                self._hear(seat)
        except BadFrame as error:
            self._hub.unseat(seat, str(error), refuse=True)
        except LinkClosed as error:
            self._hub.unseat(seat, str(error), quietly=self.is_closing)
        finally:
            self._hub.unseat(seat, "the server could not take its message")

    def _hear(self, seat: Seat) -> None:
        """A function of its own, so that no reply outlives its use."""
        message, size = receive(seat.link, lambda: seat.limit)
        if isinstance(message, Leaving):
            self._hub.unseat(seat, _CAUSES[message.cause])
        else:
            self._hub.deliver(seat, message, size)
