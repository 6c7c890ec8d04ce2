"""Text without columns: lines, paragraphs, parallel files, and folders with a document in each file."""

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fedloom.data.folders import UNLABELLED_FOLDERS
from fedloom.data.prose import mean_words
from fedloom.data.reading import Options
from fedloom.data.table import Column, Source, Table, column_key
from fedloom.data.text_files import read_lines
from fedloom.data.values import text_of
from fedloom.errors import FedloomError

_SOURCES, _TARGETS = ("src", "source"), ("tgt", "trg", "target")
_SIDE = "|".join((*_SOURCES, *_TARGETS))
_PARALLEL_NAMES = (
    re.compile(rf"(?P<side>{_SIDE})([-_.](?P<stem>.+?))??(\.txt)?"),
    re.compile(rf"(?P<stem>.+)[-_.](?P<side>{_SIDE})(\.txt)?"),
    re.compile(r"(?P<stem>.+)\.(?P<side>[a-z]{2}([-_][A-Za-z]{2,4})?|[a-z]{3}_[A-Z][a-z]{3})(\.txt)?"),
    re.compile(r"(?P<stem>.+)\.(?P<side>(?!txt|dev|val|log|bak|zip|pdf|ids)[a-z]{3})"),
)
_MOST_PARAGRAPH_LINES = 25


def looks_like_text(lines: Sequence[str], options: Options) -> bool:
    """For a .txt file, which may as well hold a table."""
    if options.settings.delimiter or options.settings.header_row is not None:
        return False
    filled = [line for line in lines if line.strip()]
    wanted = {column_key(name) for name in (*options.inputs, options.label or "", "text") if name}
    header = [column_key(cell.strip('"')) for cell in re.split(r"[\t;|,]", filled[0])] if filled else []
    if len(header) > 1 and wanted.intersection(header):
        return False
    for mark in (r"\t", r"\|", r";(?! )", r",(?! )"):  # in a sentence, a space follows these two
        counts = Counter(len(re.findall(mark, re.sub(r'"[^"]*"', "", line))) for line in filled)
        if len(filled) > 1 and any(count and lines >= 0.8 * len(filled) for count, lines in counts.items()):
            return options.task == "language-modeling"
    return options.task is not None or mean_words(filled) >= 3


def read_plain(path: Path, options: Options) -> Table:
    """A row for each line. To model language, paragraphs are kept whole where empty lines mark them."""
    numbered = list(enumerate(_lines(path, options), 1))
    if options.task in (None, "language-modeling"):
        runs = [list(run) for filled, run in itertools.groupby(numbered, lambda n: bool(n[1].strip())) if filled]
        if len(runs) > 2 and sum(map(len, runs)) <= _MOST_PARAGRAPH_LINES * len(runs):
            runs = [[(run[0][0], "\n".join(line for _, line in run))] for run in runs]
        numbered = [line for run in runs for line in run]
    places = np.array([f"line {number}" for number, _ in numbered], object)
    column = text_of([line for _, line in numbered])
    return Table.of({options.only_input or "text": column}, Source(str(path), places, task="language-modeling"))


def parallel_name(path: Path) -> tuple[Path, str] | None:
    """What train.de shares with train.en, and its side."""
    found = next(filter(None, (pattern.fullmatch(path.name.removesuffix(".gz")) for pattern in _PARALLEL_NAMES)), None)
    return (path.parent / (found["stem"] or "-"), found["side"]) if found else None


def read_parallel(sides: dict[str, Path], options: Options) -> Table:
    """A column for each file, the source first."""
    names = sorted(sides, key=lambda side: (side in _TARGETS) - (side in _SOURCES))
    lines = {side: read_lines(sides[side], options.settings.encoding) for side in names}
    count = max(len(_without_empty_end(own)) for own in lines.values())
    if short := next((side for side in names if len(lines[side]) < count), None):
        longest = max(names, key=lambda side: len(_without_empty_end(lines[side])))
        raise FedloomError(
            f"{sides[longest]} has {count:,} lines, but {sides[short]} has {len(lines[short]):,}. "
            "Each line needs its counterpart on the same line of the other file."
        )
    columns: dict[str, Column] = {side: text_of(own[:count]) for side, own in lines.items()}
    name = f"{sides[names[0]]} and {', '.join(sides[side].name for side in names[1:])}"
    return Table.of(columns, Source(name, range(1, count + 1), task="seq2seq"))


def read_documents(folder: Path, files: Sequence[Path], options: Options) -> Table:
    """CLASS/FILE, as for images."""
    paths = [file.relative_to(folder) for file in files]
    texts = ["\n".join(_lines(file, options)) for file in files]
    labels = [path.parts[0] if path.parts[0].lower() not in UNLABELLED_FOLDERS else None for path in paths]
    columns = {options.only_input or "text": text_of(texts), options.label or "label": text_of(labels)}
    return Table.of(columns, Source(str(folder), np.array([path.as_posix() for path in paths], object)))


def _lines(path: Path, options: Options) -> list[str]:
    return _without_empty_end(read_lines(path, options.settings.encoding))


def _without_empty_end(lines: list[str]) -> list[str]:
    return lines[: next((count for count in range(len(lines), 0, -1) if lines[count - 1].strip()), 0)]
