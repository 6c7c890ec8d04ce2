"""Hosts and ports as people write them."""

import ipaddress
import re
from dataclasses import dataclass

from fedloom.errors import FedloomError

_HOST_NAME = re.compile(r"(?!-)[a-z0-9_-]{1,63}(\.[a-z0-9_-]{1,63})*")


@dataclass(frozen=True)
class Address:
    host: str
    port: int

    @classmethod
    def parse(cls, text: str, port: int) -> Address:
        """HOST, HOST:PORT, an IPv6 address or [IPV6]:PORT. `port` is the default."""
        host = text.strip()
        if found := re.fullmatch(r"(\[.*\]|[^:]*):([0-9]{1,5})", host):
            host, port = found[1], int(found[2])
        host = host.removeprefix("[").removesuffix("]")
        try:
            host = str(ipaddress.ip_address(host))
        except ValueError:
            try:
                host = host.removesuffix(".").encode("idna").decode().lower()
            except UnicodeError:
                host = ""
            host = host if _HOST_NAME.fullmatch(host) else ""
        if not host or port > 65535:
            raise FedloomError(f"{text!r} is not a host. Write a name or an address, such as fl.example.org:8443.")
        return cls(host, port)

    @property
    def is_loopback(self) -> bool:
        return self.host in ("localhost", "::1") or bool(re.fullmatch(r"127(\.\d+){3}", self.host))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"
