"""The user's own code in a `model/` folder. It runs only if this account trained with it, or the user says so."""

import contextlib
import hashlib
from pathlib import Path

from fedloom import plugins
from fedloom.errors import FedloomError
from fedloom.storage import account_folder, write_atomically


def store_code(folder: Path, name: str, reference: str) -> str:
    """Copies the file of `reference` to `name`, and returns the reference to the copy."""
    file, _, function = reference.rpartition(":")
    source = Path(file).read_bytes()
    with contextlib.suppress(OSError):  # then loading asks for trust instead
        (mark := _trust_mark(source)).parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        mark.touch()
    write_atomically(folder / name, [source])
    return f"{name}:{function}"


def stored_code(folder: Path, name: str, reference: str, is_trusted: bool) -> str:
    """The full reference, once it may run."""
    if not (folder / name).is_file():
        raise FedloomError(f"{folder} is damaged: it lacks {name}.")
    if not is_trusted and not _trust_mark((folder / name).read_bytes()).exists():
        raise FedloomError(
            f"This model needs the code in {folder / name}, which this account has not trained with. "
            "Read it, then pass --trust-code, or trust_code=True in Python."
        )
    full = f"{(folder / name).absolute()}:{reference.rpartition(':')[2]}"
    plugins.load(full, with_neighbours=is_trusted)  # later loads find it done, and so import no file beside it
    return full


def _trust_mark(source: bytes) -> Path:
    """Outside the model's folder, so that whoever sends a folder cannot vouch for it."""
    return account_folder() / "trusted" / hashlib.sha256(source).hexdigest()
