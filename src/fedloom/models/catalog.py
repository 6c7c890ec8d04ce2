"""Models by name."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from fedloom.errors import FedloomError, blaming_user_code, suggest
from fedloom.job.loading import choose
from fedloom.job.settings import JobError
from fedloom.models import hub
from fedloom.models.architecture import Architecture
from fedloom.models.plain import AlexNet, ResNet9
from fedloom.models.pretrained import Pretrained
from fedloom.models.recurrent import Lstm
from fedloom.models.resnet import ResNet8, ResNet18, ResNet50
from fedloom.models.simple import Cnn, Linear, Mlp

MODELS: dict[str, type[Architecture]] = {
    "linear": Linear,
    "mlp": Mlp,
    "cnn": Cnn,
    "resnet8": ResNet8,
    "resnet18": ResNet18,
    "resnet50": ResNet50,
    "resnet9": ResNet9,
    "alexnet": AlexNet,
    "lstm": Lstm,
}


def is_named(name: str) -> bool:
    """As opposed to a model of the user's own."""
    return name in MODELS or hub.is_pretrained(name)


def architecture_of(name: str) -> type[Architecture]:
    if "/" in name and not hub.is_pretrained(name):
        raise JobError(f'model.name = {name!r} is unknown. For a Hugging Face model, write "hf:{name}".')
    return Pretrained if hub.is_pretrained(name) else choose("model.name", name, MODELS)


def call_factory(
    factory: Callable[..., Any], parameters: Mapping[str, Any], input_shape: list[int], outputs: int
) -> nn.Module:
    """Calls a user's function with the job's parameters, and with `input_shape` and `outputs` if it names them."""
    signature = inspect.signature(factory)
    offered = {"input_shape": tuple(input_shape), "outputs": outputs}
    arguments = {name: value for name, value in offered.items() if name in signature.parameters} | dict(parameters)
    name = getattr(factory, "__name__", "the model function")
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values()):
        for key in parameters.keys() - signature.parameters.keys():
            raise JobError(f"unknown key 'model.{key}'. {suggest(key, signature.parameters, f'arguments of {name}')}")
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise JobError(
            f"cannot call {name}: {error}. Give it under [model]; input_shape and outputs are supplied."
        ) from None
    with blaming_user_code():
        module = factory(**arguments)
    if not isinstance(module, nn.Module):
        raise FedloomError(f"{name} returned {type(module).__name__}, but should return a torch.nn.Module.")
    return module
