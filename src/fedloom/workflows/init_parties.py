"""`fedloom init` for files that hold different columns about the same people."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fedloom.data.reading import LABEL_NAMES, Options, is_id_name
from fedloom.data.sources import load_files
from fedloom.data.table import HOLDER, column_key
from fedloom.engine.gathering import text_columns
from fedloom.errors import FedloomError
from fedloom.job.schema import Data
from fedloom.workflows.aligning import party_name

_MOST_FILES = 8


def parties_in(paths: Sequence[str], data: Data) -> dict[str, dict[str, Any]] | None:
    """Each party's table. None unless the files have other columns, and half of their ids in common."""
    names = list(map(party_name, paths))
    if not (2 <= len(set(names)) == len(paths) <= _MOST_FILES and all(Path(path).is_file() for path in paths)):
        return None
    parties, columns, ids = dict[str, dict[str, Any]](), dict[str, dict[str, str]](), []
    for name, path in zip(names, paths, strict=True):
        table = load_files(name, [str(Path(path).absolute())], Options(data, text_columns(data, None))).table
        found = [table.find(data.id)] if data.id else list(filter(is_id_name, table.columns))
        if len(found) != 1 or found[0] is None:
            return None
        parties[name] = {"train": [path], "id": found[0]}
        columns[name] = {column_key(own): own for own in table.columns if own not in (HOLDER, found[0])}
        ids.append(set(table.text(found[0]).names))
    wanted = {column_key(data.label)} if data.label else set(LABEL_NAMES)
    labels = [(name, own[key]) for name, own in columns.items() for key in own.keys() & wanted]
    are_alike = len({frozenset(own) for own in columns.values()}) == 1 or len({name for name, _ in labels}) > 1
    if are_alike or 2 * len(set.intersection(*ids)) < min(map(len, ids)):
        return None
    if len(labels) != 1:
        raise FedloomError("The files hold different columns about the same people. Name the label with --label.")
    parties[labels[0][0]]["label"] = labels[0][1]
    return parties
