"""Lets sites in: checks their keys, shows the offer, and enrols those that come with an invite."""

import logging
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from fedloom.crypto.certificates import certified_key, fingerprint, issued_to
from fedloom.deploy.protocol import (
    Enrol,
    Enrolled,
    Hello,
    Message,
    Offer,
    Refused,
    receive,
    send,
)
from fedloom.deploy.server.keys import KeyFolder, Unwelcome
from fedloom.errors import FedloomError, printable
from fedloom.transports.link import BadFrame, Link, LinkClosed
from fedloom.version import __version__

log = logging.getLogger("fedloom")

_GREETING_SECONDS = 60.0
_HELLO_BYTES = 4096
_PARTING_SECONDS = 3.0


class Guest(NamedTuple):
    name: str
    key: str  # the fingerprint of the one that it has proved
    link: Link
    wish: Message


class Door:
    def __init__(self, keys: KeyFolder, offer: Offer, host: Callable[[Guest], None]) -> None:
        """`host` listens to a guest for as long as it stays. It may raise Unwelcome or BadFrame to refuse one."""
        self._keys, self._offer, self._host = keys, offer, host
        self._threads: list[threading.Thread] = []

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
                guest = self._greet(link)
            if guest:
                self._host(guest)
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

    def _greet(self, link: Link) -> Guest | None:
        keys, shown = self._keys, fingerprint(certified_key(link.peer))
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
        if is_invited:
            raise BadFrame(f"{name} neither enrolled with its invite nor joined with its own key")
        return Guest(name, shown, link, wish)
