"""Clients' state on disk: one file for each client and version.

A call writes a new version and never touches the old one. Only the server's table of versions makes it count, so a
call that is repeated, or lost in a crash, leaves no trace.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fedloom import codec
from fedloom.errors import FedloomError
from fedloom.storage import make_durable, writing


@dataclass
class ClientStates:
    folder: Path
    _saved: set[tuple[int, int]] = field(default_factory=set)  # those that the checkpoint names
    _unsaved: set[tuple[int, int]] = field(default_factory=set)

    def read(self, client: int, version: int) -> Any:
        return codec.read(self._path(client, version)) if version else None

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

    def _drop(self, entries: set[tuple[int, int]], versions: Mapping[int, int]) -> set[tuple[int, int]]:
        outdated = {(client, version) for client, version in entries if versions.get(client) != version}
        for entry in outdated:
            self._path(*entry).unlink()
        return outdated

    def _path(self, client: int, version: int) -> Path:
        return self.folder / f"{client}.{version}"
