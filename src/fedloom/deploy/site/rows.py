"""A site's rows, and whether they fit the job."""

import hashlib
import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fedloom.data import roles
from fedloom.data.reading import LABEL, Options
from fedloom.data.sources import Loaded, load_files
from fedloom.data.table import HOLDER, Table, column_key
from fedloom.deploy.site.own_names import OwnNames
from fedloom.engine.dataset import layout_of, with_layout
from fedloom.engine.few_labels import with_empty_labels
from fedloom.engine.gathering import columns_of_names, text_columns
from fedloom.engine.holding_out import TooFewRows, hold_out
from fedloom.engine.parts import Parts
from fedloom.engine.splitting import set_unlabelled_aside
from fedloom.errors import FedloomError, suggest
from fedloom.job.settings import JobError
from fedloom.tasks.holder import Holder, number_places
from fedloom.tasks.layout import Field, Layout
from fedloom.tasks.learning import declared_classes, with_images_decoded
from fedloom.tasks.targets import Classes

log = logging.getLogger("fedloom")

_MAP_COLUMN = "If your column has another name, map it with --column YOURS=THEIRS."
_MAP_LABEL = "Map your spelling with --label YOURS=THEIRS, or ask the organiser to list the class in data.classes."
_KINDS = {
    "category": "names",
    "text": "text",
    "texts": "lists of texts",
    "date": "dates",
    "bytes": "images of bytes",
    "floats": "images of floats",
    "deep": "16-bit images",
}


class Rows:
    """Rows that are split already, and known to fit."""

    def __init__(self, tables: dict[str, Table], layout: Layout) -> None:
        self.tables, self.layout = tables, layout  # by split; and what the site has offered to use

    def take_columns(self, layout: Layout) -> None:
        self.tables = {name: with_images_decoded(table, layout) for name, table in self.tables.items()}

    def take_labels(self, names: list[str] | None, counts: list[int] | None) -> None:
        pass


class FileRows(Rows):
    def __init__(self, parts: Parts, train: Sequence[str], test: Sequence[str], own: OwnNames) -> None:
        self._declared, self._own = parts.job.data, own
        options = Options(self._declared, text_columns(self._declared, None))
        source = self._load("--data", train, options)
        table = own.rename_columns(source.table)
        # Columns that the job leaves out need not be here.
        present = {"ignore": [name for name in self._declared.ignore or [] if table.find(name)]}
        absent = {"id": None} if self._declared.id and not table.find(self._declared.id) else {}
        data = self._declared.model_copy(update=present | absent)
        self._keeps = parts.algorithm.keeps_unlabeled
        has_images = any(roles.holds_images(table, name) for name in table.columns)
        if data.task == "image-classification" or has_images:
            data = data.model_copy(update={k: None for k in ("label", "input") if not _has(table, getattr(data, k))})
        if self._keeps:
            data, table = with_empty_labels(data, table, lambda: LABEL if has_images else None)
        try:
            self._data = roles.assign_roles(data, table, None, keep_order=parts.model is not None)
        except JobError as error:
            raise FedloomError(f"{error} {_MAP_COLUMN}") from None
        self._read, sources = {"train": table}, [source]
        if test:
            held = self._load("--test", test, Options(self._data, options.text_columns | columns_of_names(table)))
            for path in held.files & source.files:
                raise FedloomError(f"{path} is in both --data and --test, so scores would mislead. Name them apart.")
            sources.append(held)
            self._read["test"] = own.rename_columns(held.table)
        label = str(self._data.label)
        self._read = {name: own.rename_labels(rows, label, name == "train") for name, rows in self._read.items()}
        super().__init__({}, layout_of(parts, self._data, self._read["train"]))
        self._decoded: dict[str, Table] = {}
        self._agreed: Layout | None = None
        read_as = [[source.digest() for source in sources], sorted(own.columns.items()), sorted(own.labels.items())]
        self.digest = hashlib.sha256(repr(read_as).encode()).hexdigest()

    @property
    def as_read(self) -> Table:
        return self._read["train"]

    def check(self) -> None:
        """All that can be checked without the other sites."""
        self.take_columns(self.layout)
        if (classes := declared_classes(self._declared)) or not self.layout.has_names:
            self.take_labels(classes, None)

    def take_columns(self, layout: Layout) -> None:
        if self._agreed is None or repr(self._agreed) != repr(layout):
            data = with_layout(self._data.model_copy(update={"task": None, "label": None, "input": None}), layout)
            tables = {name: self._fitted(table, layout) for name, table in self._read.items()}
            tables = set_unlabelled_aside(data, tables, Options(data), self._keeps)
            self._decoded = {name: with_images_decoded(tables[name], layout) for name in self._read}
            for table in self._decoded.values():
                _check_numbers(table, layout)
            self._agreed, self._agreed_data = layout, data
        self.tables = self._decoded

    def take_labels(self, names: list[str] | None, counts: list[int] | None) -> None:
        data, train = self._agreed_data, self._decoded["train"]
        classes = Classes(str(data.label), names) if names else None
        if classes:
            assert self._agreed
            # A tag that only held-out rows have is a miss, not a mistake.
            for table in self._decoded.values() if data.has_classes else [train]:
                classes.encode(self._agreed.labels(table), remedy=_MAP_LABEL)
            if counts:  # the classes are not settled yet
                _check_shared(self._agreed.labels(train), classes, counts)
                return
        data = data.model_copy(update={"test_fraction": None}) if "test" in self._decoded else data
        try:
            self.tables = self._decoded | hold_out(data, train, classes if data.has_classes else None)
        except TooFewRows:
            log.warning(f"{train.name} has too few rows to hold any out, so all are trained on.")

    def _load(self, option: str, paths: Sequence[str], options: Options) -> Loaded:
        absolute = [path if path.startswith("hf:") else str(Path(path).expanduser().absolute()) for path in paths]
        return load_files(option, absolute, self._own.for_reading(options))

    def _fitted(self, table: Table, layout: Layout) -> Table:
        offered = self.layout
        if layout.inputs[0].is_image and offered.inputs[0].is_image:  # formats name these two in their own ways
            _check_kind(table, offered.inputs[0], layout.inputs[0])
            for own, wanted in ((offered.inputs[0], layout.inputs[0]), (offered.label, layout.label)):
                table = table.replacing(wanted.name, table.column(own.name))
            return table
        if column_key(layout.label.name) != column_key(offered.label.name):
            raise FedloomError(f"The job's label is {layout.label.name!r}, not {offered.label.name!r}. {_MAP_COLUMN}")
        by_key = {column_key(field.name): field for field in offered.inputs}
        for wanted in layout.inputs:
            if field := by_key.get(column_key(wanted.name)):
                _check_kind(table, field, wanted)
            elif table.find(wanted.name):  # what the operator was not shown is never used
                raise FedloomError(
                    f"The job uses the column {wanted.name!r}, which this site took for an id or was told to ignore. "
                    "Ask the organiser to list the columns in data.input."
                )
            else:
                used = {column_key(field.name) for field in (*layout.inputs, layout.label)}
                spare = [name for name in table.columns if name != HOLDER and column_key(name) not in used]
                hint = suggest(wanted.name, spare, "other columns")
                raise FedloomError(
                    f"{table.name} has no column {wanted.name!r}, which the job uses. {hint} {_MAP_COLUMN}"
                )
        return table


def _has(table: Table, names: str | list[str] | None) -> bool:
    return all(table.find(name) for name in ([names] if isinstance(names, str) else names or []))


def _check_kind(table: Table, own: Field, wanted: Field) -> None:
    if own.is_empty or (own.is_image and wanted.is_image and own.kind == wanted.kind):
        return
    if own.kind == "category" and wanted.kind == "number":
        table.numbers(own.name)  # names the row
    if (own.kind, own.shape) != (wanted.kind, wanted.shape):
        remedy = "Write it alike, or ask the organiser to list it in data.categorical." * (wanted.kind == "category")
        raise FedloomError(
            f"{table.name}: column {own.name!r} holds {_described(own)}, but at other sites {_described(wanted)}. "
            + (remedy or "Write it alike.")
        )
    if own.unit and wanted.unit and own.unit != wanted.unit:
        raise FedloomError(
            f"{table.name}: column {own.name!r} is in {own.unit}, but at other sites in {wanted.unit!r}."
        )


def _described(field: Field) -> str:
    return _KINDS.get(field.kind) or (f"arrays of shape {list(field.shape)}" if field.shape else "numbers")


def _check_numbers(table: Table, layout: Layout) -> None:
    for subject in ("inputs", "label") if layout.label.kind == "number" else ("inputs",):
        width = max((place.stop for _, place in number_places(layout, subject)), default=0)
        Holder(table, layout).sums(subject, np.zeros(width, bool))


def _check_shared(table: Table, classes: Classes, counts: list[int]) -> None:
    """Two spellings of one class would be learnt as two classes."""
    own = np.bincount(classes.encode(table) + 1, minlength=classes.outputs + 1)[1:]
    only_here = [name for name, mine, total in zip(classes.names, own, counts, strict=True) if mine == total]
    others = [name for name in classes.names if name not in only_here]
    if others and 1 < len(only_here) == np.count_nonzero(own):
        raise FedloomError(
            f"{table.name}: no other site has any of the labels {', '.join(map(repr, only_here[:10]))}. "
            f"They have {', '.join(map(repr, others[:10]))}. {_MAP_LABEL}"
        )
    if others and only_here:
        log.warning(f"No other site has the label {only_here[0]!r}. If they spell it otherwise, map it with --label.")
