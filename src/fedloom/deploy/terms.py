"""A job as sites see it: without paths, and with code named by its hash."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fedloom import plugins
from fedloom.engine.identity import lasting_settings
from fedloom.engine.parts import Given
from fedloom.errors import FedloomError
from fedloom.job.loading import CODE_KEYS, DATA_KEYS, LoadedJob, assign, lookup
from fedloom.job.schema import Job, Reading
from fedloom.job.settings import JobError, validate
from fedloom.messages import Record
from fedloom.models import hub
from fedloom.runs.export import tensors_digest
from fedloom.runtimes.host import Workload

_HUB_NAME = re.compile(r"hf:\w[\w.-]*(/\w[\w.-]*)?")
_PATH_KEYS = (*DATA_KEYS, "data.image_folder")
_KEPT_BY_SERVER: dict[str, Any] = {
    **dict.fromkeys(("compare", "tensorboard", "deploy", "stop", "server", "clients"), True),
    "data": {"train", "test", "validation", "image_folder", "imbalance", "shots"},
    "runtime": {"workers", "device", "batch_clients", "gpus", "address", "broker", "broker_tls"},
}
SITE_KEYS = (
    *(f"data.{key}" for key in (*Reading.model_fields, "id", "group", "ignore") if key != "preprocess"),
    "model.name",
    "model.trust_remote_code",
    *(f"runtime.{key}" for key in ("workers", "device", "precision")),
)


class Terms(Record):
    job: dict[str, Any]
    code: dict[str, str]  # SHA-256, by the job's key

    @property
    def is_secure(self) -> bool:
        return lookup(self.job, "privacy.secure_aggregation") is not False

    @property
    def dp_level(self) -> str | None:
        return lookup(self.job, "privacy.dp.level")

    @property
    def digest(self) -> str:
        """The same for a run that is continued to more rounds."""
        return hashlib.sha256(json.dumps([lasting_settings(self.job), self.code], sort_keys=True).encode()).hexdigest()


def shared_part(job: Job) -> dict[str, Any]:
    values = job.model_dump(exclude=_KEPT_BY_SERVER, exclude_defaults=True, exclude_none=True)
    for key in CODE_KEYS:
        if plugins.is_reference(reference := lookup(values, key) or ""):
            file, _, name = reference.rpartition(":")
            assign(values, key, f"{Path(file).name}:{name}")
    if model := values.get("model"):
        model["name"] = hub.without_folder(model["name"])
        if model["name"] in ("lstm", "auto"):  # they are sent as the first weights
            model.pop("vectors", None)
    return json.loads(json.dumps({key: value for key, value in values.items() if value != {}}, default=repr))


def at_site(
    values: Mapping[str, Any], code: Mapping[str, str], files: Sequence[Path], own: Mapping[str, Any], given: Given
) -> LoadedJob:
    """The server's job, with the site's `own` settings, and with code only from the site's `files`."""
    job = validate(Job, values)
    if named := [key for key in _PATH_KEYS if lookup(job.model_dump(), key)]:
        raise FedloomError(f"The server's job names a file ({named[0]}), which it must not. Tell the organiser.")
    local = job.model_dump(exclude=_KEPT_BY_SERVER, exclude_none=True)
    by_digest = {plugins.file_digest(f"{file}:"): file for file in files}
    for key in CODE_KEYS:
        part = key.removesuffix(".name")
        if plugins.is_reference(reference := lookup(local, key) or "") and not getattr(
            given, part.rpartition(".")[2], None
        ):
            if (file := by_digest.get(code.get(part, ""))) is None:
                found = "None of the files that --code names has that hash. " * bool(files)
                raise FedloomError(
                    f"The job runs custom code: {key} = {reference!r}, with SHA-256 {code.get(part)!r}. {found}"
                    "Get that file from the organiser, read it, and name your copy with --code FILE."
                )
            assign(local, key, f"{file.absolute()}:{reference.rpartition(':')[2]}")
    _check_pretrained(local.get("model", {}), own)
    for key, value in own.items():
        if key not in SITE_KEYS:
            raise JobError(f"--set {key}: that is for the organiser to set. A site may set {', '.join(SITE_KEYS)}.")
        assign(local, key, _absolute(key, value))
    return LoadedJob(validate(Job, local), frozenset())


def _check_pretrained(model: Mapping[str, Any], own: Mapping[str, Any]) -> None:
    """The server may name a model on the hub, but no folder, and may not have a model's code run."""
    name, copy = model.get("name", "auto"), own.get("model.name")
    if name in ("lstm", "auto") and "vectors" in model:
        raise FedloomError("The server's job names a file (model.vectors), which it must not. Tell the organiser.")
    if copy is not None and not (hub.is_pretrained(name) and hub.is_pretrained(str(copy))):
        raise JobError("--set model.name: a site may only name its own copy of the job's hf: model, as hf:FOLDER.")
    if hub.is_pretrained(name) and copy is None and (not _HUB_NAME.fullmatch(name) or Path(name[3:]).exists()):
        raise FedloomError(
            f"The job starts from a model in the organiser's folder {name!r}. "
            "Get a copy, and name it with --set model.name=hf:FOLDER."
        )
    if model.get("trust_remote_code") and own.get("model.trust_remote_code") is not True:
        raise FedloomError(
            f"The job runs the code that comes with {name}. Read it, then --set model.trust_remote_code=true."
        )


def _absolute(key: str, value: Any) -> Any:
    if key == "model.name" and (folder := Path(value.removeprefix(hub.PREFIX)).expanduser()).is_dir():
        return f"{hub.PREFIX}{folder.absolute()}"
    return str(Path(value).absolute()) if key == "data.image_folder" else value


def unsent_digest(work: Workload) -> str:
    """Of the shapes of the weights, the values of the frozen ones, and the tokenizer's words."""
    module, words = work.module, getattr(work.task.features, "digest", "")
    frozen = {name: tensor for name, tensor in module.named_parameters() if not tensor.requires_grad}
    shapes = [(name, tuple(getattr(tensor, "shape", ()))) for name, tensor in module.state_dict().items()]
    return hashlib.sha256(f"{shapes} {tensors_digest(frozen)}{words}".encode()).hexdigest()
