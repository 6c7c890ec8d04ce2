"""The connected sites: who is there, briefing them, asking them, and waiting for them."""

import logging
import threading
import time
from collections.abc import Callable, Collection, Mapping
from typing import Any

from fedloom.deploy.protocol import Briefed, Fetch, Held, Message, Refused, send
from fedloom.deploy.server.keys import KeyFolder, Unwelcome
from fedloom.deploy.server.seat import Seat
from fedloom.errors import FedloomError, listed
from fedloom.job.schema import Deploy
from fedloom.transports.link import BadFrame

log = logging.getLogger("fedloom")

_BUFFERED_BYTES = 128 << 20  # of replies that wait for their turn
_POLL_SECONDS = 0.5
_REMIND_SECONDS = 30.0
_SETTLE_SECONDS = 5.0

Alarm = Callable[[bool], None]  # a rehearsal's watch on its processes: told whether the run is paused, it may raise


class MissingSites(FedloomError):
    """A wait ran out."""


class Hub:
    """Each site has a thread that calls `seat`, `deliver` and `unseat`. All else is for the job's thread."""

    def __init__(self, keys: KeyFolder, deploy: Deploy, say: Callable[[str], None], alarm: Alarm | None) -> None:
        assert deploy.quorum is not None
        self.keys, self.deploy, self.quorum = keys, deploy, deploy.quorum
        self._alarm = alarm or (lambda paused: None)
        # In a rehearsal, only a departure is news.
        self._say_departure, self.say = say, (lambda text: None) if alarm else say
        self._changed = threading.Condition()
        self._seats: dict[str, Seat] = {}
        self._briefings: list[tuple[Message, str]] = []
        self._checked_at = 0.0
        self.absences: dict[str, str] = {}  # of those that have been here
        self.briefed: set[str] = set()  # those that have taken in the latest briefing
        self.dismissal: str | None = None

    def seat(self, seat: Seat) -> None:
        with self._changed:
            if earlier := self._seats.get(seat.name):
                self.unseat(earlier, "a newer connection with its key has taken its place", refuse=True)
            self.say(f"{seat.name} {'is back' if self.absences.pop(seat.name, None) else 'has joined'}.")
            self._seats[seat.name] = seat
            if self.dismissal:
                self.unseat(seat, self.dismissal, refuse=True)
            self._brief(seat)
            self._changed.notify_all()

    def deliver(self, seat: Seat, message: Message, size: int) -> None:
        with self._changed:
            body = seat.accept(message)
            if seat.is_awaited:
                seat.reply = body, size
            else:  # to a briefing, or too late
                if isinstance(body, Briefed):
                    seat.can_score = body.can_score
                    self.briefed.update([seat.name] * (seat.briefings == len(self._briefings)))
                self._brief(seat)
            self._changed.notify_all()

    def unseat(self, seat: Seat, reason: str, refuse: bool = False, quietly: bool = False) -> None:
        """A site that is refused stops. Any other dials again."""
        with self._changed:
            if seat.is_gone:
                return
            seat.is_gone, self.absences[seat.name] = True, reason
            del self._seats[seat.name]
            if not (quietly or self.dismissal):
                self._say_departure(f"{seat.name} has left: {reason}.")
            self._changed.notify_all()
        if refuse:
            send(seat.link, Refused(reason))
            seat.link.finish()
        else:
            seat.link.close()

    def dismiss_all(self, reason: str) -> None:
        with self._changed:
            self.dismissal = reason
            for seat in self.seats().values():
                self.unseat(seat, reason, refuse=True)

    def seats(self) -> dict[str, Seat]:
        return self._seats.copy()  # without the lock: the display asks while others, holding it, write to the display

    def ready(self) -> list[str]:
        with self._changed:
            return [name for name, seat in self._seats.items() if not seat.doing]

    def statuses(self) -> dict[str, str]:
        seats, invited = self.seats(), self.keys.roster().welcome()
        return {n: seats[n].status if n in seats else self.absences.get(n, "not yet connected") for n in invited}

    def described(self, names: Collection[str]) -> str:
        statuses = self.statuses()
        return listed([f"{name} ({statuses.get(name, 'revoked, or its invite expired')})" for name in sorted(names)])

    def brief(self, briefing: Message, doing: str) -> None:
        """For every site, now or when it joins. A site is ready only once it has taken in all briefings."""
        with self._changed:
            self._briefings.append((briefing, doing))
            self.briefed.clear()
            for seat in self._seats.values():
                self._brief(seat)

    def ask(
        self,
        bodies: Mapping[str, Message],
        expected: tuple[type, ...],
        limit: int,
        doing: str,
        take: Callable[[str, Any, int], object],
    ) -> None:
        """Hands `take` each reply that comes in time, and its size, in the order of `bodies`. It may raise BadFrame."""
        self._check(paused=False)
        with self._changed:
            seats = [seat for name in bodies if (seat := self._seats.get(name)) and not seat.doing]
            for seat in seats:
                seat.is_awaited = True
                seat.request(bodies[seat.name], expected, min(limit, _BUFFERED_BYTES // len(seats)), doing)
        deadline = time.monotonic() + self.deploy.deadline
        for seat in seats:
            try:
                self._collect(seat, deadline, expected, limit, take)
            except BadFrame as error:
                self.unseat(seat, str(error), refuse=True)

    def wait(self, lacking: Callable[[], Collection[str]], seconds: float, purpose: str, paused: bool = False) -> bool:
        """Whether `lacking` became empty in time."""
        began = reminded = time.monotonic()
        with self._changed:
            while missing := lacking():
                if (now := time.monotonic()) - began >= seconds:
                    return False
                if now - reminded >= min(600, max(_REMIND_SECONDS, reminded - began)):
                    reminded = now
                    self.say(f"Waiting {purpose}: {self.described(missing)}.")
                self._changed.wait(min(_POLL_SECONDS, seconds - (now - began)))
                if time.monotonic() - self._checked_at >= _POLL_SECONDS / 5:
                    self._check(paused)
        return True

    def pause(self, lacking: Callable[[], Collection[str]], purpose: str, remedy: str = "") -> None:
        """Waits for sites that the run cannot do without."""
        if missing := lacking():
            self.say(f"Waiting {purpose}, for up to {self.deploy.wait:,.0f} s: {self.described(missing)}.{remedy}")
        if not self.wait(lacking, self.deploy.wait, purpose, paused=True):
            raise MissingSites(
                f"Waited {self.deploy.wait:,.0f} s (deploy.wait) {purpose}. Missing: {self.described(lacking())}. "
                f"Run the same command to resume.{remedy}"
            )

    def await_quorum(self) -> set[str]:
        """The sites that are ready, once they are enough."""
        while len(ready := set(self.ready())) < self.quorum:
            self.pause(lambda: self._short_of_quorum(self.ready()), f"for {self.quorum} sites")
            # Whatever parted them, such as a broker's restart, may have parted the others too.
            self.wait(lambda: self.absences.keys() | self._busy(), _SETTLE_SECONDS, "for the others")
        return ready

    def assemble(self, expected: Collection[str], grace: float) -> None:
        """Waits for the quorum, then for the expected for `grace` seconds, then for all to take in their briefings."""
        self.pause(lambda: self._short_of_quorum(self._seats), f"for {self.quorum} sites")

        def absent() -> set[str]:
            return (set(expected) & set(self.keys.roster().welcome())) - self._seats.keys()

        self.allow(absent, grace)
        self.await_briefed()

    def allow(self, lacking: Callable[[], Collection[str]], grace: float) -> bool:
        """Waits for sites that the run can do without. Whether they came."""
        if grace and (missing := lacking()):
            self.say(f"Going on in {grace:,.0f} s (deploy.grace), or as soon as these join: {self.described(missing)}.")
        return self.wait(lacking, grace, "to go on")

    def await_briefed(self) -> None:
        self.wait(self._busy, self.deploy.deadline, "for sites to prepare")

    def _busy(self) -> set[str]:
        return {name for name, seat in self._seats.items() if seat.doing}

    def _short_of_quorum(self, present: Collection[str]) -> Collection[str]:
        if len(present) >= self.quorum:
            return ()
        return set(self.keys.roster().welcome()) - set(present) or set(self.keys.roster().sites) - set(present)

    def _collect(
        self,
        seat: Seat,
        deadline: float,
        expected: tuple[type, ...],
        limit: int,
        take: Callable[[str, Any, int], object],
    ) -> None:
        reply = self._reply(seat, deadline)
        if reply and isinstance(held := reply[0], Held):
            if not 0 <= held.size <= limit:
                raise BadFrame(f"its reply has {held.size:,} bytes, where at most {limit:,} are allowed")
            with self._changed:
                seat.is_awaited = True
                seat.request(Fetch(), expected, held.size, "sending")
            if (reply := self._reply(seat, time.monotonic() + self.deploy.deadline)) and isinstance(reply[0], Held):
                raise BadFrame("it withheld its reply")
        if reply:
            take(seat.name, *reply)

    def _reply(self, seat: Seat, deadline: float) -> tuple[Any, int] | None:
        def lacking() -> Collection[str]:
            return (
                () if seat.reply or seat.is_gone else {s.name for s in self._seats.values() if s.is_awaited and s.doing}
            )

        with self._changed:
            if not self.wait(lacking, deadline - time.monotonic(), "for replies"):
                log.warning(f"{seat.name} missed the deadline of {self.deploy.deadline:g} s (deploy.deadline).")
            reply, seat.reply, seat.is_awaited = seat.reply, None, False
        return reply

    def _brief(self, seat: Seat) -> None:
        if not (seat.doing or seat.is_gone) and seat.briefings < len(self._briefings):
            briefing, doing = self._briefings[seat.briefings]
            seat.briefings += 1
            seat.request(briefing, (Briefed,), 0, doing)

    def _check(self, paused: bool) -> None:
        self._checked_at = time.monotonic()
        self._alarm(paused)
        sites = self.keys.roster().sites
        for seat in self.seats().values():
            entry = sites.get(seat.name)
            if entry is None or entry.is_revoked or entry.key != seat.key:
                try:
                    self.keys.identify(seat.key, seat.key)
                except Unwelcome as refusal:
                    self.unseat(seat, str(refusal), refuse=True)
