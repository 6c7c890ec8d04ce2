"""Opens a file as text."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fedloom.data.limits import open_binary
from fedloom.errors import FedloomError


@contextmanager
def open_text(path: Path, encoding: str | None) -> Iterator[io.TextIOWrapper]:
    try:
        with io.TextIOWrapper(open_binary(path), encoding or "utf-8-sig", newline="") as file:
            yield file
    except UnicodeError as error:
        raise FedloomError(
            f"{path} is not {encoding or 'UTF-8'} text ({getattr(error, 'reason', error)}). Set data.encoding to its "
            'encoding, such as "cp1252" or "utf-16", or save it as UTF-8.'
        ) from None
