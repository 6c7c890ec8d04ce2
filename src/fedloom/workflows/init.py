"""`fedloom init`: looks at the user's data and writes a short job."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w

from fedloom.data import roles
from fedloom.data.files import split_named
from fedloom.data.reading import Options
from fedloom.data.sources import load_files
from fedloom.data.table import HOLDER, Table
from fedloom.engine import defaults
from fedloom.engine.dataset import Dataset, encode
from fedloom.engine.gathering import text_columns
from fedloom.engine.parts import Given, choose_parts
from fedloom.engine.splitting import divide
from fedloom.errors import FedloomError
from fedloom.job.loading import DATA_KEYS, assign, dotted, load_job, naming_job
from fedloom.job.schema import TEXT_TASKS, Data
from fedloom.storage import write_atomically, writing
from fedloom.tasks.features import ImageFeatures, TableFeatures
from fedloom.tasks.text.base import TextTask
from fedloom.tasks.text.tagging import Tags
from fedloom.workflows.init_parties import parties_in

_SHOWN = 8
_HINTS = """
# Everything else has a default that suits this data. To try others, add to `fedloom run`:
#   --set algorithm=fedprox              or fedavg, scaffold, fedopt, fednova
#   --set {}
#   --set stop.patience=10               stop once validation scores stall
"""
_CLASS_HINT = "clients.partition=dirichlet    simulated clients that differ in their classes"
_TEXT_HINT = "clients.partition=cluster      simulated clients that differ in their topics"


def write_job(paths: Sequence[str], overrides: Mapping[str, Any], out: Path) -> list[str]:
    """Returns what was guessed, a sentence each, and the next step."""
    if out.exists():
        raise FedloomError(f"{out} exists. Name another file with --out.")
    settings: dict[str, Any] = _by_split(paths) | dict(overrides)
    comments: dict[str, str] = {}
    with naming_job(None):
        job = load_job(settings, {}).job
        if "data.test" not in settings and (parties := parties_in(paths, job.data)):
            return _write_for_parties(parties, overrides, out)
        source = load_files("data.train", job.data.train or [], Options(job.data, text_columns(job.data, None)))
        if job.data.label is None:
            found, comments["data.label"] = _label(job.data, source.table)
            settings |= found
        if not (job.clients.partition or job.clients.count or source.are_clients):
            for column in _site_columns(source.table, settings.get("data.label"))[:1]:
                settings["clients.partition"] = {"name": "column", "column": column}
                comments["clients.partition"] = "a guess, from the column's name"
        parts = choose_parts(load_job(settings, {}), Given())
        division, tables = divide(parts, Given())
        dataset = encode(parts, division, tables)
    data = division.data
    settings["data.task"] = data.task
    if is_text := isinstance(dataset.task, TextTask):
        settings["data.input"] = data.input
        if data.task == "language-modeling":
            settings.pop("data.label", None)
        if job.model is None:
            settings["model.name"] = defaults.model(dataset.task, 0)["name"]
            comments["model.name"] = "or any fitting hf:NAME or hf:FOLDER"
    if data.group:
        settings["data.group"], comments["data.group"] = data.group, "its rows stay on one side of every split"
    findings = _findings(dataset, source.table, comments.get("data.label"))
    values: dict[str, Any] = {}
    for key, value in settings.items():
        assign(values, key, _relative(value, out) if key in DATA_KEYS else value)
    _write(out, findings, _commented(values, comments) + _HINTS.format(_TEXT_HINT if is_text else _CLASS_HINT))
    return [*findings, f"Wrote {out}. Next: fedloom compare {out} --out runs/compare"]


def _write_for_parties(parties: dict[str, dict[str, Any]], overrides: Mapping[str, Any], out: Path) -> list[str]:
    values: dict[str, Any] = {}
    for key in overrides.keys() - {"data.label", "data.id"}:
        assign(values, key, overrides[key])
    values["parties"] = {name: own | {"train": _relative(own["train"], out)} for name, own in parties.items()}
    findings = ["The files hold different columns about the same people, so each is a party."]
    findings += [f"Label: {own['label']}, at {name}." for name, own in parties.items() if "label" in own]
    _write(out, findings, tomli_w.dumps(values))
    return [*findings, f"Wrote {out}. Next: fedloom run {out} --out runs/joint"]


def _write(out: Path, findings: list[str], job: str) -> None:
    with writing(out):
        out.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(out, ["".join([*(f"# {_one_line(finding)}\n" for finding in findings), job]).encode()])


def _by_split(paths: Sequence[str]) -> dict[str, list[str]]:
    """Files and folders named for test or validation rows are taken as such."""
    if len(paths) == 1 and Path(paths[0]).is_dir():
        inside = sorted(
            path for path in Path(paths[0]).iterdir() if split_named(path) and not path.name.startswith(".")
        )
        if "train" in (found := set(map(split_named, inside))) and len(found) > 1:
            paths = [str(path) for path in inside]
    splits: dict[str, list[str]] = {}
    for path in paths:
        splits.setdefault(f"data.{split_named(Path(path)) or 'train'}", []).append(path)
    if "data.train" not in splits:
        return {"data.train": list(paths)}
    if "data.test" not in splits and "data.validation" in splits:
        splits["data.test"] = splits.pop("data.validation")
    return {key: splits[key] for key in DATA_KEYS if key in splits}


def _label(data: Data, table: Table) -> tuple[dict[str, Any], str]:
    """The settings that name it, and why."""
    try:
        found = roles.assign_roles(data, table, None, keep_order=False)
        return {"data.label": found.label} | (
            {"data.task": found.task} if found.task in TEXT_TASKS else {}
        ), "a guess, from its name"
    except roles.UnknownLabel:
        others = {HOLDER, *_site_columns(table, None)}
        usable = [name for name in table.columns if name not in others and not roles.is_id(table, name)]
        if len(usable) < 2:
            raise
    named = [name for name in usable if re.search(r"(?i)label|target|class|outcome|diagnosis|surviv|churn", name)]
    if len(named) == 1:
        return {"data.label": named[0]}, "a guess, from its name"
    return {"data.label": usable[-1]}, "only a guess, since it is the last column: check it"


def _site_columns(table: Table, label: str | None) -> list[str]:
    names = [name for name in table.columns if roles.names_a_place(name) and name != label]
    texts = {name: table.text(name) for name in names}
    return [name for name, text in texts.items() if text.codes.min() >= 0 and 2 <= len(text.names) <= len(table) // 10]


def _findings(dataset: Dataset, table: Table, why_label: str | None) -> list[str]:
    division, features = dataset.division, dataset.task.features
    data, clients = division.data, division.clients
    rows = ", ".join(f"{len(examples):,} {name}" for name, examples in dataset.examples.items())
    findings = [
        f"Task: {data.task}. Rows: {rows}.",
        *[f"Label: {data.label}" + (f" ({why_label})." if why_label else ".")] * (data.task != "language-modeling"),
    ]
    if isinstance(dataset.task.target, Tags):
        findings.append(_listed("Tags", dataset.task.target.names))
    if division.classes:
        counts = np.bincount(division.strata, minlength=division.classes.outputs)
        findings.append(
            _listed("Classes", [f"{n} ({c:,})" for n, c in zip(division.classes.names, counts, strict=True)])
        )
    used = data.input or []
    if isinstance(features, TableFeatures):
        kinds = {
            "Numbers": [column.name for column in features.numbers if not column.is_date],
            "Dates": [column.name for column in features.numbers if column.is_date],
            "Categories": [column.name for column in features.categories],
        }
        findings += [_listed(kind, names) for kind, names in kinds.items() if names]
        used = [name for names in kinds.values() for name in names]
    elif isinstance(features, ImageFeatures):
        channels, height, width = features.shape
        findings.append(
            f"Images: {'grey' if channels == 1 else 'colour'}, read at {width} x {height} (data.image_size)."
        )
    elif isinstance(dataset.task, TextTask):
        findings.append(
            _listed("Text", used) + f" Up to {dataset.task.features.max_length} tokens at once (data.max_length)."
        )
    if unused := [name for name in table.columns if name not in (*used, data.label, HOLDER)]:
        findings.append(_listed("Not used as inputs", unused))
    if data.group:
        findings.append(f"Group: {data.group} repeats, so its rows stay together.")
    assert clients.partition
    how = {
        "file": "one for each file or folder",
        "column": f"one for each {clients.partition.parameters.get('column')}",
    }
    return [
        *findings,
        f"Clients: {clients.count}, {how.get(clients.partition.name, 'simulated from the pooled rows')}.",
    ]


def _listed(title: str, names: list[str]) -> str:
    more = f" and {len(names) - _SHOWN:,} more" if len(names) > _SHOWN else ""
    return f"{title}: {', '.join(names[:_SHOWN])}{more}."


def _relative(paths: Any, job_file: Path) -> Any:
    listed = [paths] if isinstance(paths, str) else paths
    folder = job_file.resolve().parent
    moved = [
        p if p.startswith("hf:") else Path(os.path.relpath(Path(p).expanduser().resolve(), folder)).as_posix()
        for p in listed
    ]
    return moved[0] if len(moved) == 1 else moved


def _commented(values: dict[str, Any], comments: dict[str, str]) -> str:
    lines = []
    for table, content in sorted(values.items(), key=lambda item: (isinstance(item[1], dict), item[0] != "data")):
        lines += [f"\n[{table}]"] if isinstance(content, dict) else []
        for key, value in dotted(content) if isinstance(content, dict) else [(table, content)]:
            line = key + tomli_w.dumps({"_": value}).strip().removeprefix("_")
            comment = comments.get(f"{table}.{key}".removesuffix(".column"))
            lines.append(f"{line}  # {comment}" if comment else line)
    return "\n".join(lines) + "\n"


def _one_line(text: str) -> str:
    """A line break in a column's name would end the comment, and the rest would be read as settings."""
    return "".join(character if character.isprintable() else " " for character in text)
