"""A finished vertical model whose parts are all on this machine, or a student's own."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fedloom.data.table import Array
from fedloom.errors import FedloomError
from fedloom.vertical.meeting import Answer, Purpose, Query
from fedloom.vertical.part import load_parts
from fedloom.vertical.together import play


class JointModel:
    """Its methods take a dict with each party's data frame or file. A student's model takes its rows alone."""

    def __init__(self, model: Path, overrides: Mapping[str, Any] | None = None) -> None:
        self.parts, self._path = load_parts(model), model
        first = next(iter(self.parts.values()))
        self.parties, self._overrides = first.parties, dict(overrides or {})
        self.student = first.parties[1] if first.method.teaches else None

    def predict(self, rows: Any) -> Array:
        """For each row of the label holder or the student: its label or value, or None if another party lacks it."""
        return self.columns(rows)["prediction"]

    def probabilities(self, rows: Any) -> Array:
        """Rows x classes, with NaN where another party lacks the row."""
        if not (found := [own for name, own in self.columns(rows).items() if name.startswith("probability_")]):
            raise FedloomError("Only a model of classes gives probabilities. Use predict.")
        return (np.array(found, float) / np.array(found, float).sum(0)).T  # the columns are rounded

    def columns(self, rows: Any) -> dict[str, Array]:
        """What `fedloom predict` writes."""
        return self.answer("predict", rows).columns or {}

    def evaluate(self, rows: Any) -> dict[str, Any]:
        return self.answer("evaluate", rows).evaluation or {}

    def answer(self, purpose: Purpose, rows: Any) -> Answer:
        sources = self.by_party(rows)
        if self.student and (purpose == "predict" or len(sources) == 1) and self.student in sources:
            query = self.query(self.student, purpose, sources[self.student])
            if query.can_answer_alone:
                return query.answer_alone()
        if lacking := [name for name in self.parties if name not in sources]:
            raise FedloomError(f"The model needs rows from {', '.join(lacking)} too. Give PARTY=FILE for each party.")
        queries = {name: self.query(name, purpose, sources[name]) for name in self.parties}
        return play(self.parties, {name: query.meet for name, query in queries.items()})[self.parties[0]]

    def query(self, party: str, purpose: Purpose, source: Any) -> Query:
        if party not in self.parts:
            raise FedloomError(f"{self._path} lacks the part of {party}.")
        prefixes = ("data.", f"parties.{party}.")
        changes = {
            key.removeprefix(prefix): value
            for prefix in prefixes
            for key, value in self._overrides.items()
            if key.startswith(prefix)
        }
        return Query.read(self.parts[party], purpose, source, changes)

    def by_party(self, rows: Any) -> dict[str, Any]:
        """Files may also come as PARTY=FILE, or in the order of `parties`."""
        if isinstance(rows, Mapping):
            for name in rows.keys() - set(self.parties):
                raise FedloomError(f"The model has no party {name!r}. Its parties are {', '.join(self.parties)}.")
            return dict(rows)
        files = rows if isinstance(rows, Sequence) and not isinstance(rows, str) else [rows]
        pairs = [os.fspath(own).partition("=") if isinstance(own, str | os.PathLike) else ("", "", "") for own in files]
        named = [(name, path) for name, _, path in pairs if path and not Path(f"{name}={path}").exists()]
        if named and len(named) == len(pairs):
            if len(dict(named)) < len(named):
                raise FedloomError("A party is named twice. For several files, name their folder or a pattern.")
            return self.by_party(dict(named))
        if len(self.parts) == 1 or (self.student and len(files) == 1):
            return {self.student if self.student in self.parts else next(iter(self.parts)): rows}
        if len(files) != len(self.parties):
            raise FedloomError(f"Give a file for each party, as in {' '.join(f'{n}=FILE' for n in self.parties)}.")
        return dict(zip(self.parties, files, strict=True))
