"""What a trial pass shows about a model: that it fits the task, what it costs, and which fast modes it takes."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fedloom.errors import FedloomError, blaming_user_code
from fedloom.tasks.targets import Classes, Target
from fedloom.tasks.task import Batch
from fedloom.training.lesson import Step

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


@dataclass(frozen=True)
class Profile:
    products: int  # multiply-adds for one row
    activations: int  # values that the layers produce for one row
    channels_last: bool
    takes_bf16: bool


def laid_out(inputs: Tensor, channels_last: bool) -> Tensor:
    if not channels_last:
        return inputs.contiguous()
    # Explicit strides, since a single channel counts as either layout.
    _, channels, height, width = inputs.shape
    strides = (channels * height * width, 1, channels * width, channels)
    return inputs.contiguous(memory_format=torch.channels_last).as_strided(inputs.shape, strides)


def check_fit(module: nn.Module, batch: Batch, target: Target) -> None:
    """Also makes lazy layers take their shapes."""
    shape = list(batch.inputs.shape)
    try:
        with blaming_user_code(), torch.no_grad():
            outputs = module.eval()(batch.inputs.contiguous())
    except Exception as error:
        raise FedloomError(f"The model cannot take a batch of shape {shape}: {error}") from error
    finally:
        module.train()
    if not isinstance(outputs, Tensor):
        raise FedloomError(f"The model returns a {type(outputs).__name__}. It should return one tensor.")
    if isinstance(target, Classes):
        fits = outputs.ndim == 2 and len(outputs) == shape[0] and outputs.shape[1] >= target.outputs
    else:
        fits = outputs.shape[:1] == (shape[0],) and outputs.numel() == batch.targets.numel()
    if not fits:
        raise FedloomError(
            f"For {shape[0]} rows the model returns shape {list(outputs.shape)}, but the task needs "
            f"{[shape[0], target.outputs]}: one output for each value to predict, or for each class. "
            "Whole labels count from 0 unless data.classes lists them."
        )


def count_work(module: nn.Module, inputs: Tensor) -> tuple[int, int]:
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
        trial(inputs.contiguous())
    return products // len(inputs), activations // len(inputs)


def profile(module: nn.Module, batch: Batch, step: Step, try_bf16: bool) -> Profile:
    work, trial = count_work(module, batch.inputs), copy.deepcopy(module)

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
        loss = step(trial, batch.inputs.contiguous(), batch.targets)
    if not (isinstance(loss, Tensor) and loss.numel() == 1 and loss.requires_grad):
        raise FedloomError("The loss or step should return one number, as a tensor computed from the model's output.")
    convolves = batch.inputs.ndim == 4 and any(isinstance(layer, nn.Conv2d) for layer in trial.modules())
    channels_last = convolves and works(channels_last=True, bf16=False)
    return Profile(*work, channels_last, try_bf16 and works(channels_last, bf16=True))
