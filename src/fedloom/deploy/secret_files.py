"""Files that only their owner may read."""

import os
from pathlib import Path

from fedloom.errors import FedloomError
from fedloom.storage import write_atomically, writing


def write_secret(path: Path, content: bytes) -> None:
    with writing(path):
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
    write_atomically(path, [content], secret=True)


def read_secret(path: Path) -> bytes:
    if os.name == "posix" and path.stat().st_mode & 0o077:
        raise FedloomError(f"Others can read or change {path}. If they cannot have done so, run: chmod 600 {path}")
    return path.read_bytes()
