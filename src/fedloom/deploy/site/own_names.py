"""Maps a site's names for columns and labels to the job's."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from fedloom.data.reading import Options
from fedloom.data.roles import loosely
from fedloom.data.table import HOLDER, Lists, Table, column_key
from fedloom.errors import FedloomError, suggest


@dataclass(frozen=True)
class OwnNames:
    """Each from the site's name to the job's."""

    columns: Mapping[str, str] = field(default_factory=dict)
    labels: Mapping[str, str] = field(default_factory=dict)

    def for_reading(self, options: Options) -> Options:
        own = {column_key(own) for own, name in self.columns.items() if column_key(name) in options.text_columns}
        mine, settings = {column_key(name): own for own, name in self.columns.items()}, options.settings
        roles: dict[str, Any] = {"input": [mine.get(column_key(name), name) for name in options.inputs] or None}
        for key, name in (("label", options.label), ("dialogue", settings.dialogue)):
            roles[key] = name and mine.get(column_key(name), name)
        return dataclasses.replace(
            options, settings=settings.model_copy(update=roles), text_columns=options.text_columns | own
        )

    def rename_columns(self, table: Table) -> Table:
        renamed = {}
        for own, name in self.columns.items():
            if (found := table.find(own)) is None:
                known = [column for column in table.columns if column != HOLDER]
                raise FedloomError(f"--column: {table.name} has no column {own!r}. {suggest(own, known, 'columns')}")
            renamed[found] = name
        names = [renamed.get(name, name) for name in table.columns]
        for name in renamed.values():
            if list(map(column_key, names)).count(column_key(name)) > 1:
                raise FedloomError(f"--column: {table.name} would have two columns {name!r}. Rename the other too.")
        keys = {column_key(own): column_key(name) for own, name in renamed.items()}
        sources = [dataclasses.replace(s, units={keys.get(k, k): u for k, u in s.units.items()}) for s in table.sources]
        return Table(dict(zip(names, table.columns.values(), strict=True)), sources, table.origin)

    def rename_labels(self, table: Table, label: str, strict: bool) -> Table:
        """If `strict`, a label to be renamed must occur."""
        if not self.labels:
            return table
        similar = {loosely(own): name for own, name in self.labels.items()}
        tags = table.lists(label) if isinstance(table.column(label), Lists) else None
        names = sorted({tag for row in tags for tag in row}) if tags else table.text(label).names
        for own in (own for own in self.labels if strict and loosely(own) not in map(loosely, names)):
            raise FedloomError(f"--label: {table.name} has no label {own!r}. {suggest(own, names, 'labels')}")
        rename = {own: self.labels.get(own, similar.get(loosely(own), own)) for own in names}.__getitem__
        return table.replacing(
            label, Lists.of(map(rename, row) for row in tags) if tags else table.text(label).renamed(rename)
        )


def parse_pairs(option: str, pairs: list[str] | None) -> dict[str, str]:
    parsed = {}
    for pair in pairs or []:
        own, _, name = (side.strip() for side in pair.rpartition("="))
        if not (own and name):
            raise FedloomError(f"{option} {pair}: write YOURS=THEIRS, your name first and then the job's.")
        parsed[own] = name
    return parsed
