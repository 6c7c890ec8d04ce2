"""Writing files so that a crash or a full disk leaves the old content or the new, never a mix."""

import hashlib
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from fedloom.errors import FedloomError


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Explains a failure to write `path`."""
    try:
        yield
    except OSError as error:
        raise FedloomError(
            f"Cannot write {path}: {error.strerror or error}. Mend that, then run the same command to resume."
        ) from error


def write_atomically(path: Path, pieces: Iterable[bytes | memoryview], secret: bool = False) -> None:
    """A secret file is never readable by anyone but its owner."""
    with drafting(path, secret) as draft, draft.open("wb") as file:
        file.writelines(pieces)


@contextmanager
def drafting(path: Path, secret: bool = False) -> Iterator[Path]:
    """An empty file that takes the place of `path` once it is written."""
    draft = path.with_name(f".{path.name}.draft")
    with writing(path):
        try:
            draft.unlink(missing_ok=True)
            draft.touch(0o600 if secret else 0o666, exist_ok=False)
            mode = draft.stat().st_mode
            yield draft
            draft.chmod(mode)  # a library may have put a file of its own there
            make_durable(draft)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
        make_durable(path.parent)


def make_durable(path: Path) -> None:
    """Waits until a file, or the list of a folder's files, would survive a power cut."""
    if os.name == "nt" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def safe_name(text: str) -> str:
    """Readable and safe. Where characters had to go, a digest keeps different texts apart."""
    safe = re.sub(r"[^a-z0-9_.=,+-]+", "-", text).lstrip(".")[:80]
    return safe if safe == text else f"{safe}-{hashlib.sha256(text.encode()).hexdigest()[:8]}"


def account_folder() -> Path:
    """For what belongs to this account, and to no run."""
    return Path(os.environ.get("XDG_STATE_HOME") or Path("~/.local/state").expanduser()) / "fedloom"
