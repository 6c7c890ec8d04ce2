"""From a TOML file or a dict, with overrides, to a validated job."""

import glob
import os
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedloom import plugins
from fedloom.errors import FedloomError, suggest
from fedloom.job.schema import Job
from fedloom.job.settings import JobError, Part, Settings, validate

DATA_KEYS = ("data.train", "data.test", "data.validation", "server.labeled", "server.unlabeled")
CODE_KEYS = ("model.name", "algorithm.name", "train.loss", "train.step", "data.preprocess", "data.own_task")
FILE_KEYS = ("data.image_folder", "model.vectors", "clients.partition.file")
_PARTS = ("model", "algorithm", "clients.partition", "clients.faulty", "aggregation.rule", "personal")


@dataclass(frozen=True)
class LoadedJob:
    job: Job
    leftovers: frozenset[str]  # parameters of a part whose name an override has changed

    def configure[S: Settings](self, key: str, part: Part, kind: type[S]) -> S:
        """Builds a part from its table. Leftovers that the part does not take are dropped."""
        return validate(kind, self.parameters(key, part, list(kind.model_fields)), key)

    def parameters(self, key: str, part: Part, accepted: list[str]) -> dict[str, Any]:
        return {k: v for k, v in part.parameters.items() if k in accepted or f"{key}.{k}" not in self.leftovers}


def choose(key: str, name: str, catalog: Mapping[str, Any]) -> Any:
    if name not in catalog:
        raise JobError(f"{key} = {name!r} is unknown. {suggest(name, catalog)}")
    return catalog[name]


def parse_override(text: str) -> tuple[str, Any]:
    """Reads KEY=VALUE, where the value is TOML or else a plain string."""
    key, equals, value = (piece.strip() for piece in text.partition("="))
    if not (key and equals):
        raise FedloomError(f"--set {text}: write KEY=VALUE, such as --set train.lr=0.1.")
    return key, parse_value(value)


def parse_value(text: str) -> Any:
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text


@contextmanager
def naming_job(source: object) -> Iterator[None]:
    """Puts the job file's name before a mistake in it."""
    try:
        yield
    except JobError as error:
        raise JobError(
            f"{os.fspath(source)}: {error}" if isinstance(source, str | os.PathLike) else str(error)
        ) from None


def load_job(source: str | os.PathLike[str] | Mapping[str, Any], overrides: Mapping[str, Any]) -> LoadedJob:
    """Paths in the result are absolute."""
    if isinstance(source, Mapping):
        values, folder = _expanded(source), Path.cwd()
    else:
        values, folder = _read_toml(Path(source)), Path(source).parent.resolve()
    for key in _PARTS:
        if isinstance(name := lookup(values, key), str):
            assign(values, key, {"name": name})
    _anchor_paths(values, [folder])
    before = dict(dotted(values))
    for key, value in overrides.items():
        assign(values, key, {"name": value} if key in _PARTS and isinstance(value, str) else _plain(value))
    # A shell completes paths from the working folder, so overrides may use that too.
    _anchor_paths(values, [folder, Path.cwd()])
    renamed = [part for part in _PARTS if lookup(values, f"{part}.name") != before.get(f"{part}.name")]
    leftovers = {key for key in before if key.rpartition(".")[0] in renamed and key not in overrides}
    for chosen, displaced in (("steps", "epochs"), ("epochs", "steps")):
        if f"train.{chosen}" in overrides and f"train.{displaced}" not in overrides:
            values["train"].pop(displaced, None)
    usual_algorithm = "secureboost" if "parties" in values else "fedavg"
    for key in ("model", "algorithm"):  # parameters alone tune the default part
        if isinstance(values.get(key), dict):
            values[key].setdefault("name", "auto" if key == "model" else usual_algorithm)
    return LoadedJob(validate(Job, values), frozenset(leftovers))


def dotted(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from dotted(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def lookup(values: Any, key: str) -> Any:
    for name in key.split("."):
        values = values.get(name) if isinstance(values, dict) else None
    return values


def assign(values: dict[str, Any], key: str, value: Any) -> None:
    *tables, last = key.split(".")
    for name in tables:
        values = values.setdefault(name, {})
        if not isinstance(values, dict):
            raise JobError(f"cannot set {key}: {name} is not a table.")
    values[last] = value


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise JobError(f"cannot read the job file: {error.strerror}. Check the path.") from None
    except ValueError as error:
        raise JobError(f"not valid TOML: {error}.") from None


def _expanded(source: Mapping[str, Any]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in source.items():
        assign(values, key, _plain(value))
    return values


def _plain(value: Any) -> Any:
    """Python callers pass paths, tuples and numpy numbers where TOML has text, lists and numbers."""
    if isinstance(value, Mapping):
        return _expanded(value)
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.tolist() if hasattr(value, "tolist") else value


def _anchor_paths(values: dict[str, Any], folders: list[Path]) -> None:
    def anchored(text: Any) -> Any:
        if not isinstance(text, str) or text.startswith("hf:"):
            return text
        path = Path(text).expanduser()
        found = (f for f in folders if (f / path).exists() or glob.glob(str(path), root_dir=f))  # noqa: PTH207
        return os.path.normpath(next(found, folders[0]) / path)

    parties = values["parties"] if isinstance(values.get("parties"), dict) else {}
    for key in (*DATA_KEYS, *(f"parties.{name}.{split}" for name in parties for split in ("train", "test"))):
        if (paths := lookup(values, key)) is not None:
            assign(values, key, [anchored(path) for path in (paths if isinstance(paths, list) else [paths])])
    for key in FILE_KEYS:
        # A model of the user's own may have a parameter of that name.
        if (file := lookup(values, key)) and (key != "model.vectors" or lookup(values, "model.name") in (None, "lstm")):
            assign(values, key, anchored(file))
    for key in ("model.name", "clients.partition.model"):
        if isinstance(name := lookup(values, key), str) and name.startswith("hf:"):
            path = anchored(name[3:])
            is_folder = Path(path).is_dir() or name[3:].startswith((".", "~")) or name.count("/") > 1
            assign(values, key, f"hf:{path}" if is_folder else name)
    for key in CODE_KEYS:
        if isinstance(reference := lookup(values, key), str) and plugins.is_reference(reference):
            file, _, name = reference.rpartition(":")
            assign(values, key, f"{anchored(file)}:{name}")
