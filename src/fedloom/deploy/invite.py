"""The invite: a TOML file that can travel by e-mail. It holds no lasting key."""

import re
import tomllib
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

import tomli_w
from pydantic import AwareDatetime

from fedloom.crypto import certificates
from fedloom.deploy.route import GRPC_PORT, Route
from fedloom.deploy.terms import Terms
from fedloom.errors import FedloomError
from fedloom.job.settings import Settings, validate
from fedloom.transports.address import Address
from fedloom.transports.link import Credentials

SITE_NAME = r"\w[\w.-]{0,59}"
_FORMAT = 1
_MOST_BYTES = 16 << 20
_HEADER = """\
# An invitation to train a model together. Until it has been used, keep it as you would a password.
#   fedloom join THIS_FILE --data YOUR_ROWS --check      checks your rows, without connecting
#   fedloom join THIS_FILE --data YOUR_ROWS --out DIR    shows what would leave your site, and asks

"""


class _File(Settings):
    format: Literal[1]
    site: str
    server: str | None = None
    broker: str | None = None
    broker_tls: bool = False
    broker_secret: str = ""
    fingerprint: str
    token: str
    expires: AwareDatetime
    authority: str
    ticket: str
    job: dict[str, Any]
    code: dict[str, str]


@dataclass(frozen=True)
class Invite:
    site: str
    route: Route
    authority: bytes
    token: str = field(repr=False)
    ticket: bytes  # a certificate for the token, good only for enrolling
    expires: datetime
    terms: Terms  # as they stood when the invite was made

    @property
    def fingerprint(self) -> str:
        return fingerprint_of(self.authority)

    @property
    def credentials(self) -> Credentials:
        return Credentials(self.authority, self.ticket, certificates.key_from_token(self.token))

    def text(self) -> str:
        route: dict[str, Any] = {"server": str(self.route.address)}
        if self.route.secret:
            route = {"broker": route["server"], "broker_tls": self.route.broker_tls, "broker_secret": self.route.secret}
        values = {"format": _FORMAT, "site": self.site, **route, "fingerprint": self.fingerprint, "token": self.token}
        values |= {"expires": self.expires, "authority": self.authority.decode(), "ticket": self.ticket.decode()}
        return _HEADER + tomli_w.dumps(values | vars(self.terms), multiline_strings=True)

    @classmethod
    def parse(cls, text: str) -> Invite:
        file = validate(_File, tomllib.loads(text))
        if file.broker is None:
            route = Route(Address.parse(file.server or "", GRPC_PORT))
        else:
            route = Route.to_broker(file.broker, file.broker_tls, file.broker_secret)
        terms = Terms(file.job, file.code)
        invite = cls(file.site, route, file.authority.encode(), file.token, file.ticket.encode(), file.expires, terms)
        if invite.fingerprint != file.fingerprint:
            raise ValueError("its fingerprint is not its authority's")
        if certificates.certified_key(invite.ticket) != certificates.public_key(invite.credentials.key):
            raise ValueError("its token is not its ticket's")
        if certificates.issued_to(invite.ticket) != invite.site:
            raise ValueError("its site is not its ticket's")
        return invite

    @classmethod
    def read(cls, path: Path) -> Invite:
        if not path.is_file():
            raise FedloomError(f"The invite {path} does not exist. Check the path.")
        try:
            if path.stat().st_size > _MOST_BYTES:
                raise ValueError("it is far too large")
            return cls.parse(path.read_text(encoding="utf-8-sig"))
        except (ValueError, FedloomError, RecursionError) as error:
            reason = re.split(r"\.(?: |$)", str(error))[0][:120]
            raise FedloomError(f"{path} is damaged or is no invite ({reason}). Ask for it as an attachment.") from None


def fingerprint_of(authority: bytes) -> str:
    """In groups, to be read out over the telephone."""
    digits = certificates.fingerprint(certificates.certified_key(authority))
    return " ".join(digits[start : start + 8] for start in range(0, len(digits), 8))
