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


def read_lines(path: Path, encoding: str | None, most_characters: int = -1) -> list[str]:
    """Only a line feed ends a line, as for `wc -l`: texts hold other breaks, which would put parallel files askew."""
    with open_text(path, encoding) as file:
        content = file.read(most_characters)
    check_encoding(path, encoding, content, is_free_text=True)
    lines = content.replace("\r\n", "\n").split("\n" if "\n" in content else "\r")
    return lines[:-1] if not lines[-1] or (len(content) == most_characters and len(lines) > 1) else lines


def check_encoding(path: Path, encoding: str | None, content: str, is_free_text: bool) -> None:
    """UTF-16 without a mark passes for UTF-8 that is full of NUL. Free text may hold a few of its own."""
    if content.count("\0") > is_free_text * len(content) // 10:
        raise FedloomError(f'{path} is not {encoding or "UTF-8"} text. If it is UTF-16, set data.encoding = "utf-16".')
