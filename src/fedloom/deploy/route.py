"""Where sites and the server meet: at the server's own port, or at a broker."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

from fedloom.errors import missing_extra
from fedloom.transports.address import Address
from fedloom.transports.link import Credentials, Link

GRPC_PORT = 8443


def broker_port(tls: bool) -> int:
    return 8883 if tls else 1883


@dataclass(frozen=True)
class Route:
    address: Address
    secret: str | None = None  # it makes this a broker's address
    broker_tls: bool = False
    proxy: str | None = None

    @classmethod
    def to_broker(cls, broker: str, tls: bool, secret: str) -> Route:
        return cls(Address.parse(broker, broker_port(tls)), secret, tls)

    def dial(self, credentials: Credentials) -> Link:
        with missing_extra("deploy", "Joining"):
            if self.secret:
                from fedloom.transports import over_mqtt
            else:
                from fedloom.transports import over_grpc
        if self.secret:
            return over_mqtt.dial(over_mqtt.Broker(self.address, self.broker_tls, self.secret), credentials)
        return over_grpc.dial(self.address, credentials, self.proxy)

    def listening(
        self, credentials: Credentials, hosts: Sequence[str], silence: float | None, on_link: Callable[[Link], None]
    ) -> AbstractContextManager[int | None]:
        """Gives the port, if it is the server's own."""
        with missing_extra("deploy", "Serving"):
            if self.secret:
                from fedloom.transports import over_mqtt
            else:
                from fedloom.transports import over_grpc
        if self.secret:  # a broker reports a dead site by itself, and may take a while to restart
            broker = over_mqtt.Broker(self.address, self.broker_tls, self.secret)
            return over_mqtt.listening(broker, credentials, silence or 30.0, on_link)
        return over_grpc.listening(self.address, credentials, hosts, silence or 4.0, on_link)

    def __str__(self) -> str:
        return f"the broker at {self.address}" if self.secret else str(self.address)
