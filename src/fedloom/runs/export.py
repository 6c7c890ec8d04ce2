"""The `model/` folder: weights as safetensors, and what is needed to prepare inputs and read outputs."""

import dataclasses
import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from fedloom import plugins
from fedloom.runs.folder import FORMAT, as_json
from fedloom.storage import write_atomically, writing
from fedloom.tasks.task import Task


def export_model(folder: Path, module: nn.Module, task: Task, model: Mapping[str, Any]) -> None:
    # Copies, because safetensors refuses tied weights; loading into the module ties them again.
    tensors = {name: t.clone(memory_format=torch.contiguous_format) for name, t in _tensors(module.state_dict())}
    name = Path(model["name"]).name if plugins.is_reference(model["name"]) else model["name"]
    config = {
        "format": FORMAT,
        "model": {**model, "name": name},
        "input_shape": task.features.shape,
        "outputs": task.target.outputs,
        "task": dataclasses.asdict(task),
    }
    with writing(folder):
        folder.mkdir(exist_ok=True)
    write_atomically(folder / "model.safetensors", [safetensors.torch.save(tensors, {"format": "pt"})])
    write_atomically(folder / "config.json", [as_json(config, indent=1)])


def tensors_digest(state: Mapping[str, Any]) -> str:
    """SHA-256 over each tensor's name, type, shape and bytes, in the order of the names."""
    digest = hashlib.sha256()
    for name, tensor in _tensors(state):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}\n".encode())
        digest.update(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _tensors(state: Mapping[str, Any]) -> list[tuple[str, Tensor]]:
    return [(name, state[name]) for name in sorted(state) if isinstance(state[name], Tensor)]
