"""The server's side of a meeting: waits for all parties, passes letters on, and starts again if a party is lost."""

import queue
import secrets
import threading
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

from fedloom.deploy.protocol import Attend, Begin, Done, Message, Parcel, Pause, Refused, Reply, Request, receive, send
from fedloom.deploy.server.door import Guest
from fedloom.deploy.server.keys import KeyFolder, Unwelcome
from fedloom.errors import FedloomError
from fedloom.transports.link import BadFrame, Link, LinkClosed
from fedloom.vertical.plan import Plan
from fedloom.vertical.post import COORDINATOR, JointError, Post

_MOST_BYTES = 2 << 30
_POLL_SECONDS = 0.5


class _Interrupted(Exception):
    """A party has left, or has come anew."""


@dataclass(eq=False)
class _Seat:
    key: str
    link: Link
    wish: Attend
    is_done: bool = False


class Relay:
    def __init__(
        self,
        plan: Plan,
        keys: KeyFolder,
        purposes: Collection[str],
        say: Callable[[str], None],
        alarm: Callable[[], None],
    ) -> None:
        """`alarm` is called now and then, and may raise."""
        self._plan, self._keys, self._purposes, self._say, self._alarm = plan, keys, purposes, say, alarm
        self._lock = threading.RLock()
        self._seats: dict[str, _Seat] = {}
        self._waiting: set[str] = set()  # the parties that have not finished this attempt
        self._attempt, self._is_running, self._is_over = 0, False, False
        self._news = queue.SimpleQueue[tuple[int, str, Any]]()  # the attempt, the party, and its message or None

    def host(self, guest: Guest) -> None:
        """Runs on the guest's own thread."""
        name, wish = guest.name, guest.wish
        if not isinstance(wish, Attend) or name not in self._plan.parties:
            raise Unwelcome(f"{name} is no party of the server's job")
        if wish.purpose not in self._purposes:
            flag = "without" if wish.purpose == "train" else "with"
            raise Unwelcome(f"{name} has come to {wish.purpose}, for which the server must run {flag} --meet")
        seat = _Seat(guest.key, guest.link, wish)
        with self._lock:
            if earlier := self._seats.get(name):
                self._unseat(name, earlier, "a newer connection with its key has taken its place", refuse=True)
            self._seats[name] = seat
            self._say(f"{name} has joined.")
            self._news.put((0, name, None))
        try:
            while True:
                self._pass_on(name, seat, receive(seat.link, lambda: _MOST_BYTES)[0])
        except LinkClosed as error:
            self._unseat(name, seat, str(error), refuse=isinstance(error, BadFrame))

    def hold[T](self, role: Callable[[Post], T]) -> T:
        """Plays the coordinator's role until an attempt gets through, and all parties have finished."""
        while True:
            attempt = self._begin()
            try:
                post = Post(
                    COORDINATOR, self._plan.parties, partial(self._deliver, attempt), partial(self._fetch, attempt)
                )
                result = role(post)
                post.wait_out()
            except _Interrupted:
                continue
            self._is_over = True
            return result

    def dismiss_all(self, reason: str) -> None:
        with self._lock:
            self._is_over, self._is_running = True, False
            for name, seat in list(self._seats.items()):
                self._unseat(name, seat, reason, refuse=True)

    def _begin(self) -> int:
        wait, told = self._plan.job.deploy.wait, None
        deadline = time.monotonic() + wait
        while True:
            with self._lock:
                seats = {name: seat for name, seat in self._seats.items() if not seat.is_done}
                if not (missing := ", ".join(name for name in self._plan.parties if name not in seats)):
                    return self._start(seats)
                if missing != told:
                    self._say(f"Waiting for {missing}, for up to {wait:,.0f} s.")
                    self._tell_all(Pause(f"Waiting for {missing}."))
            if time.monotonic() > deadline:
                raise FedloomError(f"Waited {wait:,.0f} s (deploy.wait) for {missing}. Run the same command to resume.")
            told = missing
            self._next_news()

    def _start(self, seats: dict[str, _Seat]) -> int:
        if len({seat.wish.purpose for seat in seats.values()}) > 1:
            wishes = ", ".join(f"{name} to {seat.wish.purpose}" for name, seat in seats.items())
            raise JointError(f"The parties have come for different things: {wishes}. All need the same command.")
        self._attempt, self._is_running = self._attempt + 1, True
        self._waiting = set(seats)
        self._tell_all(Begin({name: seat.wish.key for name, seat in seats.items()}, secrets.token_bytes(16)))
        return self._attempt

    def _tell_all(self, message: Message) -> None:
        for seat in self._seats.values():
            send(seat.link, Request(self._attempt, 0, message))

    def _pass_on(self, name: str, seat: _Seat, message: Message) -> None:
        if not (isinstance(message, Reply) and isinstance(body := message.body, Parcel | Done)):
            raise BadFrame("it sent a message that was not asked for")
        with self._lock:
            if message.number != self._attempt or not self._is_running or self._seats.get(name) is not seat:
                return
            seat.is_done |= isinstance(body, Done)
            if isinstance(body, Done) or body.party == COORDINATOR:
                self._news.put((self._attempt, name, body))
            elif other := self._seats.get(body.party):
                send(other.link, Request(self._attempt, 0, Parcel(name, body.content)))

    def _unseat(self, name: str, seat: _Seat, reason: str, refuse: bool) -> None:
        with self._lock:
            if self._seats.get(name) is not seat:
                return
            del self._seats[name]
            if not (seat.is_done or self._is_over):
                self._is_running = False
                self._news.put((self._attempt, name, reason))
        if refuse:
            send(seat.link, Refused(reason))
        seat.link.finish()

    def _deliver(self, attempt: int, to: str, _: object, data: bytes) -> None:
        with self._lock:
            if self._is_running and (seat := self._seats.get(to)):
                send(seat.link, Request(attempt, 0, Parcel(COORDINATOR, data)))

    def _fetch(self, attempt: int) -> tuple[str, bytes]:
        while self._waiting:
            number, name, body = self._next_news()
            if number == attempt and isinstance(body, Parcel):
                return name, body.content
            if number == attempt and isinstance(body, str):
                raise _Interrupted
            self._waiting -= {name} if number == attempt else set()
        raise EOFError

    def _next_news(self) -> tuple[int, str, Any]:
        """Also shuts out whoever has been revoked."""
        self._alarm()
        for name, seat in self._seats.copy().items():
            try:
                self._keys.identify(seat.key, seat.key)
            except Unwelcome as refusal:
                self._unseat(name, seat, str(refusal), refuse=True)
        try:
            number, name, body = self._news.get(timeout=_POLL_SECONDS)
        except queue.Empty:
            return 0, "", None
        if isinstance(body, str):  # told here, so that an objection before it comes first
            self._say(f"{name} has left: {body}.")
        return number, name, body
