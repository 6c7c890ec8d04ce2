"""Errors that reach the user as one message."""

import difflib
import sysconfig
import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

_LIBRARY_FOLDERS = (
    str(Path(__file__).parent),
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    "<frozen",
    "<eval_with_key",
)


class FedloomError(Exception):
    """A problem that the user can mend. Its message names the cause and the remedy."""


class DivergedError(FedloomError):
    """Training left the range of finite, useful numbers."""


class ReportedElsewhere(FedloomError):
    """Another process of the same command tells the user."""


def is_library_file(path: str) -> bool:
    return path.startswith(_LIBRARY_FOLDERS)


def suggest(word: str, known: Iterable[str], kind: str = "choices") -> str:
    """A sentence that offers the nearest known word, or else lists them."""
    words = list(known)
    by_lower = {known_word.lower(): known_word for known_word in words}
    if nearest := difflib.get_close_matches(word.lower(), by_lower, n=1):
        return f"Did you mean {by_lower[nearest[0]]!r}?"
    if not words:
        return f"There are no {kind} here."
    return f"The {kind} are: {', '.join(words[:30])}{', ...' if len(words) > 30 else ''}."


def listed(names: Sequence[str], most: int = 20) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def printable(text: str) -> str:
    """A peer's text, made safe for a terminal."""
    return "".join(letter if letter.isprintable() else "?" for letter in text[:2000])


@contextmanager
def missing_extra(extra: str, purpose: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise FedloomError(f'{purpose} needs an extra. In the fedloom folder, run: pip install ".[{extra}]"') from error


@contextmanager
def blaming_user_code(passing: type[Exception] = FedloomError) -> Iterator[None]:
    """Turns an exception that passed through the user's own code into a message with its file and line."""
    try:
        yield
    except FedloomError, passing:
        raise
    except Exception as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if not is_library_file(f.filename)]
        if not frames:
            raise
        place = frames[-1]
        raise FedloomError(f"{place.filename}, line {place.lineno}: {type(error).__name__}: {error}") from error
