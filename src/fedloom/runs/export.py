"""The `model/` folder: weights as safetensors, the network as source, and how to prepare inputs and read outputs."""

import contextlib
import dataclasses
import hashlib
import json
import os
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from fedloom import plugins
from fedloom.errors import FedloomError
from fedloom.job.schema import Data, Reading
from fedloom.job.settings import Part, validate
from fedloom.models import hub
from fedloom.models.catalog import MODELS, architecture_of, call_factory, is_named
from fedloom.models.source import as_source
from fedloom.models.transformer import Adapter
from fedloom.runs.folder import FORMAT, as_json
from fedloom.runs.trusted_code import store_code, stored_code
from fedloom.storage import drafting, write_atomically, writing
from fedloom.tasks.learning import restore_task
from fedloom.tasks.predictor import Predictor
from fedloom.tasks.task import Task
from fedloom.tasks.text.base import TextTask
from fedloom.tasks.text.predictor import TextPredictor

_WEIGHTS, _CONFIG, _SOURCE = "model.safetensors", "config.json", "network.py"
_BESIDE_HUB_CONFIG = "fedloom.json"  # config.json is then the library's
_CODE = {"preprocess": "preprocess.py", "own_task": "task.py"}


def lasting_reading(data: Data) -> dict[str, Any]:
    """The settings for reading files that are likely to hold for later files too."""
    kept = {"encoding", "decimal", "day_first", "missing", "dialogue", *["header_row"] * (data.header_row == 0)}
    return data.model_dump(include=kept, exclude_none=True)


def predictor(network: nn.Module, task: Task, reading: Reading, id_column: str | None) -> Predictor:
    return (TextPredictor if isinstance(task, TextTask) else Predictor)(network, task, reading, id_column)


def export_model(folder: Path, module: nn.Module, task: Task, model: Part, data: Data) -> None:
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    name = hub.without_folder(model.name)
    if isinstance(module, Adapter):
        _save_pretrained(folder, module)
    else:
        _save_weights(folder, module)
    if plugins.is_reference(name):
        name = store_code(folder, _SOURCE, name)
    elif name in MODELS:
        write_atomically(folder / _SOURCE, [as_source(module).encode()])
    code = {key: store_code(folder, file, getattr(data, key)) for key, file in _CODE.items() if getattr(data, key)}
    config = {
        "format": FORMAT,
        "model": {"name": name, **{k: v for k, v in model.parameters.items() if (name, k) != ("lstm", "vectors")}},
        "input_shape": task.features.shape,
        "outputs": task.target.outputs,
        "task": task.config(),
        "reading": lasting_reading(data),
        "id": data.id or data.group or None,
        **({"code": code} if code else {}),
    }
    write_atomically(
        folder / (_BESIDE_HUB_CONFIG if isinstance(module, Adapter) else _CONFIG), [as_json(config, indent=1)]
    )


def _save_weights(folder: Path, module: nn.Module) -> None:
    stored = _tensors(module.state_dict())
    sharers = Counter(tensor.untyped_storage().data_ptr() for _, tensor in stored)
    # Copies where safetensors would refuse tied weights; loading into the module ties them again.
    tensors = {
        name: (t.clone() if sharers[t.untyped_storage().data_ptr()] > 1 else t).contiguous() for name, t in stored
    }
    with drafting(folder / _WEIGHTS) as draft, _as_os_error():
        safetensors.torch.save_file(tensors, draft, {"format": "pt"})


def _save_pretrained(folder: Path, module: Adapter) -> None:
    with writing(folder), _as_os_error(), tempfile.TemporaryDirectory(prefix=".draft", dir=folder) as draft:
        module.save(Path(draft))
        for file in filter(Path.is_file, Path(draft).iterdir()):
            file.replace(folder / file.name)


@contextlib.contextmanager
def _as_os_error() -> Iterator[None]:
    try:
        yield
    except safetensors.SafetensorError as error:
        raise OSError(str(error)) from error


def load(
    folder: str | os.PathLike[str],
    *,
    model: Callable[..., nn.Module] | nn.Module | None = None,
    trust_code: bool = False,
    overrides: Mapping[str, Any] | None = None,
) -> Predictor:
    path = Path(folder).expanduser()
    path = path if (path / _CONFIG).is_file() else path / "model"
    if not (path / _CONFIG).is_file():
        raise FedloomError(f"{folder} holds no finished model. Name a run folder, or the model/ folder of one.")
    try:
        config = json.loads(
            (path / (_BESIDE_HUB_CONFIG if (path / _BESIDE_HUB_CONFIG).exists() else _CONFIG)).read_bytes()
        )
        if config["format"] > FORMAT:
            raise FedloomError(f"{path} has format {config['format']}, newer than this fedloom reads. Upgrade it.")
        part, reading, id_column = Part.model_validate(config["model"]), config["reading"], config["id"]
        if is_pretrained := hub.is_pretrained(part.name):  # all that it needs is in the folder, whatever it began as
            part = Part.model_validate({"name": f"hf:{path.absolute()}", "trust_remote_code": trust_code})
        code = {key: stored_code(path, _CODE[key], own, trust_code) for key, own in config.get("code", {}).items()}
        task = restore_task(config["task"], part, code.get("own_task"))
        tensors = None if is_pretrained else safetensors.torch.load_file(path / _WEIGHTS)
    except (OSError, ValueError, KeyError, TypeError, AttributeError, safetensors.SafetensorError) as error:
        raise FedloomError(f"{path} is damaged or is not a fedloom model: {str(error)[:200]}") from None
    reading |= {"preprocess": code.get("preprocess")}
    changes = {key.removeprefix("data."): value for key, value in (overrides or {}).items()}
    with torch.random.fork_rng([]):
        network = model if isinstance(model, nn.Module) else _build(path, part, task, model, trust_code)
    try:
        if tensors is not None:
            network.load_state_dict(tensors)
    except RuntimeError as error:
        raise FedloomError(f"The weights in {path} do not fit the model: {str(error)[:300]}") from None
    return predictor(network, task, validate(Reading, reading | changes, "data"), id_column)


def tensors_digest(state: Mapping[str, Any]) -> str:
    """SHA-256 over each tensor's name, type, shape and bytes, in the order of the names."""
    digest = hashlib.sha256()
    for name, tensor in _tensors(state):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}\n".encode())
        digest.update(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _build(path: Path, part: Part, task: Task, factory: Callable[..., nn.Module] | None, trust_code: bool) -> nn.Module:
    if factory is None and is_named(part.name):
        need = dataclasses.replace(task.need, is_trained=True)
        return validate(architecture_of(part.name), part.parameters, "model").build_for(part.name, need)
    if factory is None:
        if not part.name.startswith(f"{_SOURCE}:") or not (path / _SOURCE).is_file():
            raise FedloomError(
                f"The code of this model ({part.name}) is not in {path}. "
                "Name it with --model FILE.py:FUNCTION, or with model= in Python."
            )
        factory = plugins.load(stored_code(path, _SOURCE, part.name, trust_code))
    return call_factory(factory, part.parameters, task.features.shape, task.target.outputs).float()


def _tensors(state: Mapping[str, Any]) -> list[tuple[str, Tensor]]:
    return [(name, state[name]) for name in sorted(state) if isinstance(state[name], Tensor)]
