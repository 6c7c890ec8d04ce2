"""Reads a classifier's features, which are what its last linear layer takes."""

import copy
import itertools
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from fedloom.tasks.examples import Batch
from fedloom.tasks.task import Task
from fedloom.training.layers import has_hooks


def find_last_layer(module: nn.Module, batch: Batch, task: Task) -> str | None:
    """The name of the linear layer that runs last, if it trains and gives the model's outputs."""
    called: list[str] = []
    layers = {name: layer for name, layer in module.named_modules() if isinstance(layer, nn.Linear)}
    hooks = [layer.register_forward_hook(partial(_note, called, name)) for name, layer in layers.items()]
    try:
        with torch.no_grad():
            outputs = task.outputs(module.eval(), batch.inputs.contiguous(), batch.targets)
    finally:
        module.train()
        for hook in hooks:
            hook.remove()
    if not called or not isinstance((last := layers[called[-1]]).weight, nn.Parameter):
        return None
    return called[-1] if last.out_features == outputs.shape[-1] and last.weight.requires_grad else None


def _note(called: list[str], name: str, *_: Any) -> None:
    called.append(name)


class Probe(nn.Module):
    """Gives each row's outputs followed by its features, as one vector. `apart` separates them."""

    def __init__(self, module: nn.Module, last_layer: str) -> None:
        super().__init__()
        self.module, self._last_layer = module, last_layer
        self.width = self._head.in_features

    @property
    def _head(self) -> Any:
        return self.module.get_submodule(self._last_layer)

    def forward(self, inputs: Tensor) -> Tensor:
        seen: list[Tensor] = []

        def watch(_: nn.Module, given: tuple[Tensor], outputs: Tensor) -> Tensor | None:
            if outputs.ndim > 2:  # the model pools after this layer, and will pool the features in the same way
                return torch.cat([outputs, given[0].to(outputs.dtype)], -1)
            seen[:] = given
            return None

        with self._head.register_forward_hook(watch):
            outputs = self.module(inputs)
        return torch.cat([outputs.float(), *(own.float() for own in seen)], 1)

    def apart(self, joined: Tensor) -> tuple[Tensor, Tensor]:
        return joined[..., : -self.width], joined[..., -self.width :]


def frozen_copy(module: nn.Module, bf16: bool, channels_last: bool) -> nn.Module:
    """A copy that only predicts, and does so quickly. It shares the weights that never train."""
    shared = {id(own): own for own in module.parameters() if not own.requires_grad}
    frozen = copy.deepcopy(module, dict(shared)).eval()
    for chain in [own for own in frozen.modules() if type(own) is nn.Sequential]:
        for (first, layer), (second, norm) in itertools.pairwise(list(chain._modules.items())):
            if type(layer) is nn.Conv2d and type(norm) is nn.BatchNorm2d and _can_fold(layer, norm):
                setattr(chain, first, fuse_conv_bn_eval(layer, norm))
                setattr(chain, second, nn.Identity())
    for layer in frozen.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            for tensor in [own for own in layer.parameters(recurse=False) if id(own) not in shared]:
                layout = torch.channels_last if channels_last and tensor.ndim == 4 else torch.preserve_format
                tensor.data = tensor.data.to(torch.bfloat16 if bf16 else tensor.dtype, memory_format=layout)
    return frozen.requires_grad_(False)


def _can_fold(layer: nn.Conv2d, norm: nn.BatchNorm2d) -> bool:
    return norm.running_var is not None and not (has_hooks(layer) or has_hooks(norm))
