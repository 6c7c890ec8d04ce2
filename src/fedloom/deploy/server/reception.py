"""Seats each site that joins, and listens to it for as long as it stays."""

from fedloom.deploy.protocol import Join, Leaving, receive
from fedloom.deploy.server.door import Guest
from fedloom.deploy.server.hub import Hub
from fedloom.deploy.server.seat import Seat
from fedloom.transports.link import BadFrame, LinkClosed

_CAUSES = {
    "columns": "its columns do not fit",
    "labels": "its labels do not fit: it spells them otherwise, or has a rare class that data.classes must list",
    "model": "its model or code is not the server's",
    "refusal": "it refused a request",
    "failure": "it failed, and its operator has the details",
}


class Reception:
    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self.is_closing = False

    def host(self, guest: Guest) -> None:
        if not isinstance(guest.wish, Join):
            raise BadFrame(f"{guest.name} neither enrolled with its invite nor joined with its own key")
        if not guest.wish.layout.is_sound():
            raise BadFrame(f"{guest.name} described its columns in an impossible way")
        self._hub.seat(seat := Seat(guest.name, guest.key, guest.link, guest.wish.layout))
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
