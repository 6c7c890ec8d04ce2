"""What a trial pass shows about a model: that it fits the task, what it costs, and which fast modes it takes."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fedloom.errors import FedloomError, blaming_user_code
from fedloom.tasks.examples import Batch, laid_out
from fedloom.tasks.targets import Values
from fedloom.tasks.task import Task
from fedloom.tasks.text.base import Tallied
from fedloom.training.lesson import Step

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_VECTOR_LANES = 16


@dataclass(frozen=True)
class Profile:
    products: int  # multiply-adds for one row
    activations: int  # values that the layers produce for one row
    channels_last: bool
    takes_bf16: bool


def check_fit(module: nn.Module, batch: Batch, task: Task) -> None:
    """Also makes lazy layers take their shapes."""
    shape, target = list(batch.inputs.shape), task.target
    try:
        with blaming_user_code(), torch.no_grad():
            outputs = task.outputs(module.eval(), batch.inputs.contiguous(), batch.targets)
    except Exception as error:
        raise FedloomError(f"The model cannot take a batch of shape {shape}: {error}") from error
    finally:
        module.train()
    if not isinstance(outputs, Tensor):
        raise FedloomError(f"The model returns a {type(outputs).__name__}. It should return one tensor.")
    if isinstance(target, Tallied):
        needed = [
            *(batch.targets if task.name == "seq2seq" else batch.inputs).shape[:2],
            target.outputs or task.features.shape[0],
        ]
        if list(outputs.shape[:-1]) != needed[:2] or outputs.shape[-1] < needed[2] * (task.name != "seq2seq"):
            raise FedloomError(f"The model returns shape {list(outputs.shape)}, but {task.name} needs {needed}.")
        return
    if not isinstance(target, Values):
        fits = outputs.ndim == 2 and len(outputs) == shape[0] and outputs.shape[1] >= target.outputs
    else:
        fits = outputs.shape[:1] == (shape[0],) and outputs.numel() == batch.targets.numel()
    if not fits:
        raise FedloomError(
            f"For {shape[0]} rows the model returns shape {list(outputs.shape)}, but the task needs "
            f"{[shape[0], target.outputs]}: one output for each value to predict, or for each class. "
            "Whole labels count from 0 unless data.classes lists them."
        )


def count_work(module: nn.Module, batch: Batch, task: Task) -> tuple[int, int]:
    """For one row: the multiply-adds, and the values that the layers produce."""
    products = activations = 0

    def count(layer: nn.Module, _: Any, output: Any) -> None:
        nonlocal products, activations
        output = output[0] if isinstance(output, tuple) else output
        if isinstance(output, Tensor):
            activations += output.numel()
            if isinstance(layer, (nn.Linear, *_CONVOLUTIONS)):
                products += output.numel() * layer.weight[0].numel()

    trial = copy.deepcopy(module).eval()
    for layer in trial.modules():
        if not list(layer.children()):
            layer.register_forward_hook(count)
    with torch.no_grad():
        task.outputs(trial, batch.inputs.contiguous(), batch.targets)
    return products // len(batch.inputs), activations // len(batch.inputs)


def profile(module: nn.Module, batch: Batch, work: tuple[int, int], step: Step, try_bf16: bool) -> Profile:
    trial = copy.deepcopy(module)

    def works(channels_last: bool, bf16: bool) -> bool:
        trial.zero_grad()
        try:
            with torch.autocast(batch.inputs.device.type, torch.bfloat16, enabled=bf16):
                loss = step(trial, laid_out(batch.inputs, channels_last), batch.targets)
            loss.backward()
        except Exception:  # such as `view` after a convolution, or an operation with no bf16 kernel
            return False
        return True

    with blaming_user_code():
        loss = step(trial, laid_out(batch.inputs, False), batch.targets)
    if not (isinstance(loss, Tensor) and loss.numel() == 1 and loss.requires_grad):
        raise FedloomError("The loss or step should return one number, as a tensor computed from the model's output.")
    layers = [layer for layer in trial.modules() if isinstance(layer, nn.Conv2d)]
    may_convert = batch.inputs.ndim == 4 and bool(layers) and not any(map(_overruns_channels_last, layers))
    channels_last = may_convert and works(channels_last=True, bf16=False)
    return Profile(*work, channels_last, try_bf16 and works(channels_last, bf16=True))


def _overruns_channels_last(layer: nn.Conv2d) -> bool:
    """oneDNN's gradient of such a layer writes past its buffer, and then crashes or is silently wrong."""
    return layer.kernel_size == (1, 1) and max(layer.stride) > 1 and layer.in_channels // layer.groups < _VECTOR_LANES
