"""Clients' state on disk: one file for each client and version.

A call writes a new version and never touches the old one. Only the server's table of versions makes it count, so a
call that is repeated, or lost in a crash, leaves no trace.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import Any

from fedloom import codec
from fedloom.errors import FedloomError
from fedloom.storage import make_durable, writing


class StatesElsewhere:
    """For a process whose clients' states lie on other machines. It only knows which versions the checkpoint names."""

    saved: Mapping[int, int] = MappingProxyType({})

    def read(self, client: int, version: int) -> Any:
        raise NotImplementedError

    def write(self, client: int, version: int, state: Any) -> None:
        raise NotImplementedError

    def restore(self, versions: Mapping[int, int]) -> None:
        self.saved = versions

    after_checkpoint = restore

    def note_written(self, clients: Iterable[int], version: int) -> None:
        pass

    def drop_outdated(self, versions: Mapping[int, int]) -> None:
        pass

    def before_checkpoint(self) -> None:
        pass


@dataclass
class ClientStates:
    folder: Path
    _saved: set[tuple[int, int]] = field(default_factory=set)  # those that the checkpoint names
    _unsaved: set[tuple[int, int]] = field(default_factory=set)

    def read(self, client: int, version: int) -> Any:
        if version and not (path := self._path(client, version)).exists():
            raise FedloomError(f"{path} is missing, so this client's part in the run cannot go on. Restore it.")
        return codec.read(path) if version else None

    def write(self, client: int, version: int, state: Any) -> None:
        path, pieces = self._path(client, version), codec.encode(state)
        with writing(path), path.open("wb") as file:
            file.writelines(pieces)

    def restore(self, versions: Mapping[int, int]) -> None:
        """Goes back to a checkpoint."""
        with writing(self.folder):
            self.folder.mkdir(exist_ok=True)
        self._saved = set(versions.items())
        wanted, present = {self._path(*entry) for entry in self._saved}, set(self.folder.iterdir())
        for path in wanted - present:
            raise FedloomError(f"{path} is missing, so the run cannot resume. Restore it or choose another --out.")
        for path in present - wanted:
            path.unlink()

    def note_written(self, clients: Iterable[int], version: int) -> None:
        self._unsaved.update((client, version) for client in clients)

    def drop_outdated(self, versions: Mapping[int, int]) -> None:
        self._unsaved -= self._drop(self._unsaved, versions)

    def before_checkpoint(self) -> None:
        with writing(self.folder):
            for entry in self._unsaved:
                make_durable(self._path(*entry))
            if self._unsaved:
                make_durable(self.folder)

    def after_checkpoint(self, versions: Mapping[int, int]) -> None:
        self._drop(self._saved | self._unsaved, versions)
        self._saved, self._unsaved = set(versions.items()), set()

    def keep_from(self, client: int, oldest: int, newest: int) -> None:
        """For a site, which hears of checkpoints only with calls: makes `newest` last, and drops the outdated."""
        with writing(self.folder):
            make_durable(self._path(client, newest))
            make_durable(self.folder)
            for path in self.folder.iterdir():
                if int(path.suffix[1:]) < oldest:
                    path.unlink()

    def newest(self) -> tuple[int, int]:
        """A site's client and version, or zeros."""
        found = ((int(path.stem), int(path.suffix[1:])) for path in self.folder.iterdir())
        return max(found, key=lambda entry: entry[1], default=(0, 0))

    def _drop(self, entries: set[tuple[int, int]], versions: Mapping[int, int]) -> set[tuple[int, int]]:
        outdated = {(client, version) for client, version in entries if versions.get(client) != version}
        for entry in outdated:
            self._path(*entry).unlink()
        return outdated

    def _path(self, client: int, version: int) -> Path:
        return self.folder / f"{client}.{version}"


States = ClientStates | StatesElsewhere
