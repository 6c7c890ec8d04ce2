"""The server's key folder: the authority that signs every certificate, and the roster of sites."""

import re
import secrets
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path

import filelock
from pydantic import BaseModel, ValidationError

from fedloom.crypto import certificates
from fedloom.crypto.certificates import fingerprint, public_key
from fedloom.data.table import natural_order
from fedloom.deploy.invite import SITE_NAME, Invite
from fedloom.deploy.route import Route
from fedloom.deploy.secret_files import read_secret, write_secret
from fedloom.deploy.terms import Terms
from fedloom.errors import FedloomError, suggest
from fedloom.storage import writing
from fedloom.transports.link import SERVER_NAME, Credentials

_LOCK_SECONDS = 30


class Unwelcome(Exception):
    """Why a peer is refused, in words for that peer."""


class Entry(BaseModel):
    ticket: str  # the fingerprint of the key that the invite's token stands for
    expires: datetime
    is_used: bool = False
    key: str | None = None  # the fingerprint of the site's own key
    is_revoked: bool = False


class Roster(BaseModel):
    format: int = 1
    hosts: list[str] = []
    port: int = 0
    broker: str | None = None  # where the invites point to one
    broker_secret: str
    sites: dict[str, Entry] = {}

    def welcome(self) -> list[str]:
        """Sites that have joined, or still can."""
        now = datetime.now(UTC)
        return natural_order([n for n, e in self.sites.items() if not e.is_revoked and (e.key or e.expires > now)])


class KeyFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._roster, self._key, self._certificate = (
            path / "roster.json",
            path / "authority.key",
            path / "authority.pem",
        )
        self._turn = threading.Lock()  # threads that all polled the file's lock would starve each other
        self._cached: tuple[object, Roster] | None = None

    def create_if_missing(self) -> None:
        with self._locked():
            if not self.exists:
                if not self._certificate.exists():
                    write_secret(self._key, key := certificates.new_key())
                    write_secret(self._certificate, certificates.new_authority(key))
                write_secret(self._roster, Roster(broker_secret=secrets.token_hex(16)).model_dump_json().encode())

    @property
    def exists(self) -> bool:
        return self._roster.is_file()

    @property
    def authority(self) -> bytes:
        return self._certificate.read_bytes()

    def roster(self) -> Roster:
        """As it is now: another command may change it while the server runs."""
        if not self.exists:
            raise FedloomError(f"{self.path} holds no keys. Run fedloom invite first, or correct --keys.")
        stat = self._roster.stat()
        stamp, cached = (stat.st_ino, stat.st_mtime_ns, stat.st_size), self._cached
        if cached is None or cached[0] != stamp:
            cached = self._cached = stamp, self._read()
        return cached[1]

    def server_credentials(self, hosts: Sequence[str]) -> Credentials:
        """A new key for each start, which never touches this folder."""
        key = certificates.new_key()
        return Credentials(self.authority, self._certify(public_key(key), "server", [*hosts, SERVER_NAME]), key)

    def invite(
        self, names: Sequence[str], route: Route, host: str | None, lifetime: timedelta, terms: Terms
    ) -> list[Invite]:
        """A site's earlier invite stops working. Its key, if it has one, works until the new invite is used."""
        invites, expires = [], (datetime.now(UTC) + lifetime).replace(microsecond=0)
        with self._changing() as roster:
            check_names(names, list(roster.sites))
            roster.hosts += [host] if host and host not in roster.hosts else []
            roster.port, roster.broker = route.address.port, str(route.address) if route.secret else None
            for name in names:
                ticket = public_key(certificates.key_from_token(token := secrets.token_hex(24)))
                earlier = roster.sites.get(name)
                kept = earlier.key if earlier and not earlier.is_revoked else None
                roster.sites[name] = Entry(ticket=fingerprint(ticket), expires=expires, key=kept)
                invites.append(Invite(name, route, self.authority, token, self._certify(ticket, name), expires, terms))
        return invites

    def revoke(self, names: Sequence[str]) -> None:
        self.roster()
        with self._changing() as roster:
            for name in names:
                if name not in roster.sites:
                    raise FedloomError(f"{self.path} has no site {name!r}. {suggest(name, roster.sites, 'sites')}")
                roster.sites[name].is_revoked = True

    def identify(self, shown: str, own: str) -> tuple[str, bool]:
        """The site that has proved the key `shown` and calls `own` its key, and whether it has yet to enrol."""
        return _identify(self.roster(), shown, own)

    def enrol(self, shown: str, own: bytes) -> bytes:
        with self._changing() as roster:
            name, _ = _identify(roster, shown, key := fingerprint(own))
            if any(key in (e.ticket, e.key if n != name else None) for n, e in roster.sites.items()):
                raise Unwelcome("its key is another site's. Give each site its own --out and --keys")
            roster.sites[name].is_used, roster.sites[name].key = True, key
        return self._certify(own, name)

    @contextmanager
    def serving(self) -> Iterator[None]:
        try:
            with filelock.FileLock(self.path / "serve.lock", timeout=1, mode=0o600):
                yield
        except filelock.Timeout:
            raise FedloomError(f"Another server is running with the keys in {self.path}. Stop it first.") from None

    def _certify(self, public: bytes, name: str, hosts: Sequence[str] = ()) -> bytes:
        return certificates.certify(self.authority, read_secret(self._key), public, name, hosts)

    def _read(self) -> Roster:
        try:
            return Roster.model_validate_json(read_secret(self._roster))
        except ValidationError:
            raise FedloomError(f"{self._roster} is damaged. Restore it, or invite all sites with new keys.") from None

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with writing(self.path):
            self.path.mkdir(0o700, parents=True, exist_ok=True)
        try:
            with filelock.FileLock(self.path / "roster.lock", timeout=_LOCK_SECONDS, mode=0o600):
                yield
        except filelock.Timeout:
            raise FedloomError(f"Another command has been changing {self._roster} for {_LOCK_SECONDS} s.") from None

    @contextmanager
    def _changing(self) -> Iterator[Roster]:
        with self._turn, self._locked():
            yield (roster := self._read())
            write_secret(self._roster, roster.model_dump_json().encode())
            self._cached = None


def check_names(names: Sequence[str], known: Sequence[str] = ()) -> None:
    spellings = {name.casefold(): name for name in known}
    for place, name in enumerate(names):
        if not re.fullmatch(SITE_NAME, name) or len(name.encode()) > 64:  # the most that a certificate holds
            raise FedloomError(
                f"{name!r} cannot name a site. Use up to 60 letters, digits, dots, dashes or underscores."
            )
        if spellings.setdefault(name.casefold(), name) != name or name in names[:place]:
            raise FedloomError(f"The site {spellings[name.casefold()]} is named twice. Give each a name of its own.")


def _identify(roster: Roster, shown: str, own: str) -> tuple[str, bool]:
    for name, entry in roster.sites.items():
        if shown not in (entry.key, entry.ticket):
            continue
        if entry.is_revoked:
            raise Unwelcome("it has been revoked")
        if shown == entry.key:
            return name, False
        if entry.is_used and own != entry.key:
            raise Unwelcome(
                f"the invite of {name} has already been used. If that was you, use the same --out, or name its "
                "private folder with --keys. If not, tell the organiser at once"
            )
        if not entry.is_used and entry.expires <= datetime.now(UTC):
            raise Unwelcome(f"the invite of {name} expired on {entry.expires:%Y-%m-%d %H:%M} UTC. Ask for a new one")
        return name, True
    raise Unwelcome("its key is unknown: it was revoked, or replaced by a newer invite. Ask for a new invite")
