"""Preprocessing under privacy.dp: from the job, the server's own files and constants, never from the clients."""

import logging
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from fedloom.data.partitions import Population
from fedloom.data.table import Table, natural_order
from fedloom.errors import listed
from fedloom.job.schema import TEXT_TASKS, Data, Server
from fedloom.job.settings import JobError, Part
from fedloom.models import hub
from fedloom.tasks.declared import declaration
from fedloom.tasks.holder import Holder
from fedloom.tasks.layout import Layout
from fedloom.tasks.learning import checked_classes, declared_classes, distinct_classes, learn_task, with_images_decoded
from fedloom.tasks.statistics import Survey
from fedloom.tasks.targets import Classes
from fedloom.tasks.task import Task

log = logging.getLogger("fedloom")

_OR_FILE = "or give the server rows of its own in data.test"
_TEXT_BYTES = 300


def public_table(data: Data, server: Server, tables: Mapping[str, Table]) -> Table | None:
    """The largest that comes from a file of the server's. Rows held out from the clients' are not public."""
    names = [name for name in ("test", "validation") if not getattr(data, f"{name}_fraction")]
    own = [tables[name] for name in names + ["server"] * bool(server.labeled) if name in tables]
    return max(own, key=len, default=None)


def without_scores_at_clients(data: Data, given: Collection[str]) -> Data:
    """`given` names the splits that come from files of their own."""
    for key in (key for key in ("test_fraction", "validation_fraction") if getattr(data, key)):
        raise JobError(
            f"data.{key} would score on the clients' own rows, which client-level privacy.dp keeps secret. "
            f"Remove it, and name rows of the server's own in data.{key.partition('_')[0]}."
        )
    if "test" not in given:
        log.warning("The model is not scored, since the clients' rows are secret. Name the server's in data.test.")
    return data.filled(**{f"{name}_fraction": 0.0 for name in ("test", "validation") if name not in given})


def public_classes(data: Data, label: str, labels: Table | None) -> Classes:
    """`labels` is a public table."""
    if names := declared_classes(data):
        return checked_classes(label, names, "data.classes")
    if labels is None:
        raise JobError(
            f"under privacy.dp the classes cannot come from the clients' rows. List them in data.classes, {_OR_FILE}."
        )
    text = labels.text(label)
    names = text.names if text.declared else list(distinct_classes(text.counts()))
    return checked_classes(label, names if data.has_classes else natural_order(names), labels.name)


def public_task(layout: Layout, data: Data, table: Table | None, classes: Classes | None, model: Part) -> Task:
    if table is not None:
        # Each row counts as an owner, since a word of a single owner would be kept out of the vocabulary.
        holder = Holder(with_images_decoded(table, layout), layout, Population.from_owners(np.arange(len(table))))
        return learn_task(Survey(layout, holder.answer), data, classes, model, table.name)
    _check_declared(layout, data, model)
    return learn_task(Survey(layout, _constant_answer), data, classes, model, "The job")


def _check_declared(layout: Layout, data: Data, model: Part) -> None:
    unknown = "under privacy.dp, {} cannot come from the clients' rows. {}, " + _OR_FILE + "."
    if layout.task in TEXT_TASKS:
        if model.name != "auto" and not hub.is_pretrained(model.name):
            raise JobError(unknown.format("the vocabulary", "Use an hf: model"))
        return
    fields = [*layout.inputs, *[layout.label] * (not layout.has_names and not data.own_task)]
    if dates := [field.name for field in fields if field.kind == "date"]:
        raise JobError(unknown.format(f"the scale of the dates in {listed(dates)}", "List them in data.ignore"))
    scaled = [own.name for own in fields if data.scale and own.kind in ("number", "floats", "deep")]
    wanted = {
        "ranges": [name for name in scaled if not declaration(data.ranges, name)],
        "categories": [own.name for own in layout.of_kind("category") if not declaration(data.categories, own.name)],
    }
    forms = {"ranges": "[LOW, HIGH]", "categories": '["NAME", ...]'}
    if wanted := {key: names for key, names in wanted.items() if names}:
        facts = " and ".join(f"the {key} of {listed(names, 10)}" for key, names in wanted.items())
        remedy = " and ".join(f'data.{key} = {{ "{names[0]}" = {forms[key]}, ... }}' for key, names in wanted.items())
        raise JobError(unknown.format(facts, f"Declare {remedy}"))


def _constant_answer(question: str, *arguments: Any) -> Any:
    if question == "sums":
        return 0, np.zeros(len(arguments[1])), np.zeros(len(arguments[1]))
    if question == "squares":
        return np.zeros(len(arguments[1]))
    if question == "pixels":
        return 1, np.array([120.0]), np.array([120.0**2 + 64.0**2])
    return np.array([1, _TEXT_BYTES, 1, 0, 0]) if question == "text_counts" else np.zeros((1, 1), np.int64)
