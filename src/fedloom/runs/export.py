"""The `model/` folder: weights as safetensors, the network as source, and how to prepare inputs and read outputs."""

import contextlib
import hashlib
import json
import os
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from fedloom import plugins
from fedloom.errors import FedloomError
from fedloom.job.schema import Data, Reading
from fedloom.job.settings import Part, validate
from fedloom.models.catalog import MODELS, call_factory
from fedloom.models.source import as_source
from fedloom.runs.folder import FORMAT, as_json
from fedloom.storage import drafting, write_atomically, writing
from fedloom.tasks.predictor import Predictor
from fedloom.tasks.task import Task

_WEIGHTS, _CONFIG, _SOURCE = "model.safetensors", "config.json", "network.py"


def lasting_reading(data: Data) -> dict[str, Any]:
    """The settings for reading files that are likely to hold for later files too."""
    kept = {"encoding", "decimal", "day_first", "missing", *(["header_row"] if data.header_row == 0 else [])}
    return data.model_dump(include=kept, exclude_none=True)


def export_model(folder: Path, module: nn.Module, task: Task, model: Part, data: Data) -> None:
    stored = _tensors(module.state_dict())
    sharers = Counter(tensor.untyped_storage().data_ptr() for _, tensor in stored)
    # Copies where safetensors would refuse tied weights; loading into the module ties them again.
    tensors = {
        name: (t.clone() if sharers[t.untyped_storage().data_ptr()] > 1 else t).contiguous() for name, t in stored
    }
    name, source = model.name, as_source(module).encode() if model.name in MODELS else None
    if plugins.is_reference(name):
        file, _, function = name.rpartition(":")
        name, source = f"{_SOURCE}:{function}", Path(file).read_bytes()
        with contextlib.suppress(OSError):  # then loading asks for trust instead
            (mark := _trust_mark(source)).parent.mkdir(parents=True, exist_ok=True, mode=0o700)
            mark.touch()
    config = {
        "format": FORMAT,
        "model": {"name": name, **model.parameters},
        "input_shape": task.features.shape,
        "outputs": task.target.outputs,
        "task": task.config(),
        "reading": lasting_reading(data),
        "id": data.id or data.group or None,
    }
    with writing(folder):
        folder.mkdir(exist_ok=True)
    with drafting(folder / _WEIGHTS) as draft:
        try:
            safetensors.torch.save_file(tensors, draft, {"format": "pt"})
        except safetensors.SafetensorError as error:
            raise OSError(str(error)) from error
    if source:
        write_atomically(folder / _SOURCE, [source])
    write_atomically(folder / _CONFIG, [as_json(config, indent=1)])


def load(
    folder: str | os.PathLike[str],
    *,
    model: Callable[..., nn.Module] | nn.Module | None = None,
    trust_code: bool = False,
    overrides: Mapping[str, Any] | None = None,
) -> Predictor:
    """Opens a finished model.

    Args:
        folder: A run folder, or its `model/` folder, wherever that now is.
        model: The module, or the function that makes it, if it was passed from Python for training.
        trust_code: Run the folder's network.py even though this account did not train with that file.
        overrides: Keys for reading files, such as {"data.encoding": "cp1252"}.
    """
    path = Path(folder).expanduser()
    path = path if (path / _CONFIG).is_file() else path / "model"
    if not (path / _CONFIG).is_file():
        raise FedloomError(f"{folder} holds no finished model. Name a run folder, or the model/ folder of one.")
    try:
        config = json.loads((path / _CONFIG).read_bytes())
        if config["format"] > FORMAT:
            raise FedloomError(f"{path} has format {config['format']}, newer than this fedloom reads. Upgrade it.")
        task, part = Task.from_config(config["task"]), Part.model_validate(config["model"])
        tensors, reading, id_column = safetensors.torch.load_file(path / _WEIGHTS), config["reading"], config["id"]
    except (OSError, ValueError, KeyError, TypeError, safetensors.SafetensorError) as error:
        raise FedloomError(f"{path} is damaged or is not a fedloom model: {str(error)[:200]}") from None
    changes = {key.removeprefix("data."): value for key, value in (overrides or {}).items()}
    with torch.random.fork_rng([]):
        network = model if isinstance(model, nn.Module) else _build(path, part, task, model, trust_code)
    try:
        network.load_state_dict(tensors)
    except RuntimeError as error:
        raise FedloomError(f"The weights in {path} do not fit the model: {str(error)[:300]}") from None
    return Predictor(network, task, validate(Reading, reading | changes, "data"), id_column)


def tensors_digest(state: Mapping[str, Any]) -> str:
    """SHA-256 over each tensor's name, type, shape and bytes, in the order of the names."""
    digest = hashlib.sha256()
    for name, tensor in _tensors(state):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}\n".encode())
        digest.update(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _build(path: Path, part: Part, task: Task, factory: Callable[..., nn.Module] | None, trust_code: bool) -> nn.Module:
    shape, outputs = task.features.shape, task.target.outputs
    if factory is None and part.name in MODELS:
        return validate(MODELS[part.name], part.parameters, "model").build(shape, outputs)
    if factory is None:
        if not part.name.startswith(f"{_SOURCE}:") or not (path / _SOURCE).is_file():
            raise FedloomError(
                f"The code of this model ({part.name}) is not in {path}. "
                "Name it with --model FILE.py:FUNCTION, or with model= in Python."
            )
        if not trust_code and not _trust_mark((path / _SOURCE).read_bytes()).exists():
            raise FedloomError(
                f"This model needs the code in {path / _SOURCE}, which this account has not trained with. "
                "Read it, then pass --trust-code, or trust_code=True in Python."
            )
        factory = plugins.load(f"{path / _SOURCE}:{part.name.rpartition(':')[2]}", with_neighbours=trust_code)
    return call_factory(factory, part.parameters, shape, outputs).float()


def _trust_mark(source: bytes) -> Path:
    """Outside the model's folder, so that whoever sends a folder cannot vouch for it."""
    state = Path(os.environ.get("XDG_STATE_HOME") or Path("~/.local/state").expanduser())
    return state / "fedloom" / "trusted" / hashlib.sha256(source).hexdigest()


def _tensors(state: Mapping[str, Any]) -> list[tuple[str, Tensor]]:
    return [(name, state[name]) for name in sorted(state) if isinstance(state[name], Tensor)]
