"""A site's own key, and the certificate that the server gave it for an invite."""

import json
from datetime import UTC, datetime
from pathlib import Path

from fedloom.crypto import certificates
from fedloom.deploy.invite import Invite
from fedloom.deploy.secret_files import read_secret, write_secret
from fedloom.errors import FedloomError
from fedloom.transports.link import Credentials


class Membership:
    def __init__(self, folder: Path, invite: Invite) -> None:
        """Stores nothing yet. A newer invite for the same site leads to a new key."""
        self._path, self._invite = folder / "site.key", invite
        self._ticket = certificates.fingerprint(certificates.certified_key(invite.ticket))
        self._key, self._certificate = certificates.new_key(), b""
        if not self._path.exists():
            return
        try:
            stored = json.loads(read_secret(self._path))
            owner, ticket = (stored["site"], stored["authority"]), stored["ticket"]
            key, certificate = stored["key"].encode(), stored["certificate"].encode()
        except ValueError, KeyError, TypeError:
            raise FedloomError(f"{self._path} is damaged. Restore it, or remove it and ask for a new invite.") from None
        if owner != (invite.site, invite.fingerprint):
            raise FedloomError(f"{folder} belongs to {owner[0]}, under another invite. Choose another --out.")
        if ticket == self._ticket:
            self._key, self._certificate = key, certificate

    @property
    def is_enrolled(self) -> bool:
        return bool(self._certificate)

    @property
    def public_key(self) -> bytes:
        return certificates.public_key(self._key)

    @property
    def credentials(self) -> Credentials:
        own = Credentials(self._invite.authority, self._certificate, self._key)
        return own if self.is_enrolled else self._invite.credentials

    def check_invite(self) -> None:
        if not self.is_enrolled and (expires := self._invite.expires) <= datetime.now(UTC):
            raise FedloomError(f"The invite expired on {expires:%Y-%m-%d %H:%M} UTC. Ask for a new one.")

    def store(self, certificate: bytes = b"") -> None:
        """Call it before enrolling too, since the invite will work again only for this key."""
        self._certificate = certificate
        stored = {"site": self._invite.site, "authority": self._invite.fingerprint, "ticket": self._ticket}
        write_secret(
            self._path, json.dumps(stored | {"key": self._key.decode(), "certificate": certificate.decode()}).encode()
        )
