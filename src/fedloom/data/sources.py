"""Rows from wherever a job or a caller points: files, a hub name, or objects in memory."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fedloom.data.files import client_names, files_digest, find_holdings
from fedloom.data.joining import concatenate
from fedloom.data.memory import from_memory, table_digest
from fedloom.data.preparing import prepared
from fedloom.data.reading import Options
from fedloom.data.table import HOLDER, Pictures, Table, Text


@dataclass(frozen=True)
class Loaded:
    table: Table
    digest: Callable[[], str]  # identifies the content; slow, and only a run needs it
    files: frozenset[Path] = frozenset()
    are_clients: bool = False  # the holders look like owners, not like pieces of one export


def load_files(key: str, patterns: Sequence[str], options: Options) -> Loaded:
    """`key` names the files in messages, and picks the rows where one source holds several splits."""
    split = next((name for name in ("test", "validation") if key.endswith(name)), "train")
    if len(patterns) == 1 and patterns[0].startswith("hf:"):
        from fedloom.data.arrow import read_hub

        table, fingerprint = read_hub(patterns[0], split, options)
        return Loaded(_joined({"": [prepared(table, options)]}, options), lambda: fingerprint)
    options = options if split == "train" else dataclasses.replace(options, split="test")
    holdings = find_holdings(key, patterns, options.task)
    tables = ([prepared(table, options) for table in holding.read(options)] for holding in holdings)
    table = _joined(dict(zip(client_names(holdings), tables, strict=True)), options)
    files = frozenset(file for holding in holdings for file in holding.files)
    listed = [column.files for column in table.columns.values() if isinstance(column, Pictures)]
    images = [file for column in listed for file in column if isinstance(file, Path) and file not in files]
    are_clients = len(holdings) > 1 and not any(holding.is_shard for holding in holdings)
    return Loaded(table, partial(files_digest, holdings, images), files, are_clients)


def load_objects(name: str, data: Any, options: Options) -> Loaded:
    tables = from_memory(data, name, options)
    table = _joined({holder: [table] for holder, table in tables.items()}, options)
    return Loaded(table, partial(table_digest, table), are_clients=list(tables) != [""])


def _joined(holders: dict[str, list[Table]], options: Options) -> Table:
    table = concatenate([table for tables in holders.values() for table in tables])
    sizes = [sum(map(len, tables)) for tables in holders.values()]
    holder = Text(np.repeat(np.arange(len(holders), dtype=np.int32), sizes), list(holders), declared=True)
    lazy = options.settings.lazy_images
    columns = {n: Pictures(own.files, lazy) if isinstance(own, Pictures) else own for n, own in table.columns.items()}
    return dataclasses.replace(table, columns={**columns, HOLDER: holder})
