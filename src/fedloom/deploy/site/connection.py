"""A site's way to the server. It dials again by itself, even while the site is busy."""

import queue
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

from fedloom.deploy.protocol import (
    MOST_BYTES,
    Enrol,
    Enrolled,
    Hello,
    Message,
    Offer,
    Refused,
    Request,
    receive,
)
from fedloom.deploy.route import Route
from fedloom.deploy.site.membership import Membership
from fedloom.deploy.site.sent_log import SentLog
from fedloom.errors import FedloomError, printable
from fedloom.transports.link import BadFrame, Link, LinkClosed
from fedloom.version import __version__

_GREETING_SECONDS = 60.0
_SHORTEST_PAUSE, _USUAL_PAUSE, _LONGEST_PAUSE = 0.1, 1.0, 10.0


class NoServer(FedloomError):
    pass


class Connection:
    def __init__(self, route: Route, membership: Membership, sent: SentLog, say: Callable[[str], None]) -> None:
        self._route, self._membership, self._sent, self._say = route, membership, sent, say
        self._inbox: queue.SimpleQueue[tuple[Link, Request] | Exception] = queue.SimpleQueue()
        self._stopped = threading.Event()
        self.link: Link | None = None

    def offer(self) -> Offer:
        """One attempt. It does not use the invite up."""
        with self._greeted() as (_, offer):
            return offer

    def enrol(self) -> None:
        self._membership.store()
        with self._greeted() as (link, _):
            self._sent.send(link, Enrol())
            self._membership.store(_expect(link, Enrolled).certificate)

    def persist[T](self, attempt: Callable[[], T], seconds: float, remedy: str = "") -> T:
        """Tries until the server answers."""
        began, has_told = time.monotonic(), False
        while True:
            try:
                return attempt()
            except LinkClosed as error:
                waited, reason = time.monotonic() - began, printable(str(error)).rstrip(".")
                if waited >= seconds or self._stopped.is_set():
                    raise NoServer(
                        f"No server answered at {self._route} in {seconds:,.0f} s ({reason}). "
                        f"Run the same command to try again.{remedy}"
                    ) from None
                if not has_told:
                    self._say(f"Waiting up to {seconds:,.0f} s for {self._route} ({reason}).")
                has_told = True
                longest = max(_USUAL_PAUSE, min(_LONGEST_PAUSE, waited / 60))
                self._stopped.wait(min(longest, _SHORTEST_PAUSE + waited / 2))

    @contextmanager
    def requests(
        self, wish: Message, check: Callable[[Offer], None], wait: float
    ) -> Iterator[Iterator[tuple[Link, Request]]]:
        """Requests, each with the link that its reply belongs on. Each new link begins with `check` and `wish`."""
        listener = threading.Thread(target=self._stay, args=(wish, check, wait), daemon=True)
        listener.start()
        try:
            yield iter(self._next, None)
        finally:
            self._stopped.set()
            if link := self.link:
                link.finish()  # the server hangs up once it has read the last word
                listener.join(5)
                link.close()

    def _next(self) -> tuple[Link, Request]:
        while True:
            if isinstance(item := self._inbox.get(), Exception):
                raise item
            if item[0] is self.link:  # else nobody waits for the reply
                return item

    def _stay(self, wish: Message, check: Callable[[Offer], None], wait: float) -> None:
        def joined() -> Link:
            link, offer = self._greet()
            try:
                check(offer)
            except FedloomError:
                link.close()
                raise
            self._sent.send(link, wish)
            return link

        try:
            while not self._stopped.is_set():
                with closing(link := self.persist(joined, wait)):
                    self.link = link
                    self._say(f"Connected to {self._route}.")
                    self._listen(link)
                self._stopped.wait(_SHORTEST_PAUSE)
        except Exception as error:
            self._inbox.put(error)

    def _listen(self, link: Link) -> None:
        try:
            while True:
                self._inbox.put((link, _expect(link, Request, MOST_BYTES)))
        except LinkClosed as error:
            if not self._stopped.is_set():
                self._say(f"Lost the server: {error}.")
        finally:
            self.link = None

    @contextmanager
    def _greeted(self) -> Iterator[tuple[Link, Offer]]:
        link, offer = self._greet()
        with closing(link), link.closing_after(_GREETING_SECONDS):
            yield link, offer

    def _greet(self) -> tuple[Link, Offer]:
        link = self._route.dial(self._membership.credentials)
        try:
            with link.closing_after(_GREETING_SECONDS):
                self._sent.send(link, Hello(__version__, self._membership.public_key))
                return link, _expect(link, Offer)
        except BaseException:
            link.close()
            raise


def _expect[M: Message](link: Link, kind: type[M], limit: int = 1 << 26) -> M:
    try:
        message, _ = receive(link, lambda: limit)
    except BadFrame as error:
        raise FedloomError(f"The server does not keep to the protocol: {error}.") from None
    if isinstance(message, Refused):
        raise FedloomError(f"The server has turned this site away: {printable(message.reason)}.")
    if not isinstance(message, kind):
        raise FedloomError(f"The server does not keep to the protocol: it sent {type(message).__name__} out of turn.")
    return message
