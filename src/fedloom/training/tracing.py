"""Splits a model into a head that many clients can share a step of, and a stem that runs for each client.

The head is the longest run of linear layers, element-wise activations and dropout that ends the model. The stem is
everything before it, and may hold any layer.
"""

import copy
import random
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from fedloom.training.layers import QuickDropout, QuickFlatten, has_hooks

_ACTIVATION_LAYERS = (nn.ReLU, nn.LeakyReLU, nn.ReLU6, nn.ELU, nn.SELU, nn.GELU, nn.SiLU, nn.Mish, nn.Tanh, nn.Sigmoid)
_ACTIVATION_NAMES = ("relu", "leaky_relu", "relu6", "elu", "selu", "gelu", "silu", "mish", "tanh", "sigmoid")
_ACTIVATIONS = {
    getattr(owner, name) for owner in (functional, torch) for name in _ACTIVATION_NAMES if hasattr(owner, name)
}
_RESHAPES = ("flatten", "view", "reshape", torch.flatten, torch.reshape)
_PROBE_ROWS = 3


@dataclass(frozen=True)
class LinearLayer:
    weight: str
    bias: str | None


HeadLayer = LinearLayer | QuickDropout | Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class SplitModel:
    stem: nn.Module | None  # None if the head takes the flattened input
    head: list[HeadLayer]


class _Tracer(fx.Tracer):
    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return isinstance(m, QuickDropout | QuickFlatten) or super().is_leaf_module(m, module_qualified_name)


def split_model(module: nn.Module, sample: Tensor) -> SplitModel | None:
    """None if the model has no such head, or if a trace might not behave as the model does."""
    traced = _trace(module)
    if traced is None:
        return None
    runner = fx.Interpreter(copy.deepcopy(traced), garbage_collect_values=False)
    with torch.no_grad():
        runner.run(sample[[0] * _PROBE_ROWS])
    values = {node.name: value for node, value in runner.env.items()}
    *_, output = nodes = list(traced.graph.nodes)
    chain: list[tuple[fx.Node, HeadLayer]] = []
    node = output.args[0]
    while isinstance(node, fx.Node) and len(node.users) == 1 and (layer := _head_layer(traced, node, values)):
        chain.insert(0, (node, layer))
        node = node.all_input_nodes[0]
    while chain and not isinstance(chain[0][1], LinearLayer):
        chain.pop(0)
    if not chain:
        return None
    entry = chain[0][0].all_input_nodes[0]
    head = [layer for _, layer in chain]
    before = [node for node in nodes if node is not output and node not in dict(chain)]
    if all(_only_reshapes(traced, node, values) for node in before):
        return SplitModel(None, head)
    output.args = (entry,)
    for node, _ in reversed(chain):
        traced.graph.erase_node(node)
    _pool_before_relu(traced)
    traced.delete_all_unused_submodules()
    traced.recompile()
    return SplitModel(traced, head)


def _trace(module: nn.Module) -> fx.GraphModule | None:
    if any(has_hooks(part) for part in module.modules()):
        return None
    if len(list(module.parameters())) < len(list(module.named_parameters(remove_duplicate=False))):
        return None  # tied
    if len(list(module.buffers())) < len(list(module.named_buffers(remove_duplicate=False))):
        return None
    model = copy.deepcopy(module, {id(part.noise): part.noise for part in module.modules() if hasattr(part, "noise")})
    model.train()
    state, randomness = _python_state(model), _random_state()
    try:
        with warnings.catch_warnings(action="ignore"):
            traced = fx.GraphModule(model, _Tracer().trace(model))
    except Exception:  # anything may go wrong in a forward that was not written for tracing
        return None
    # A trace freezes whatever forward counts, draws or stores in Python, so such a model trains as it is.
    if _python_state(model) != state or _random_state() != randomness:
        return None
    buffers = dict(model.named_buffers())
    if any(node.op == "get_attr" and node.target in buffers for node in traced.graph.nodes):
        return None
    inputs = [node for node in traced.graph.nodes if node.op == "placeholder"]
    same_tensors = traced.state_dict().keys() == module.state_dict().keys()
    return traced if len(inputs) == 1 and same_tensors else None


def _python_state(model: nn.Module) -> str:
    return repr(
        [{k: v for k, v in vars(part).items() if k not in ("_parameters", "_modules")} for part in model.modules()]
    )


def _random_state() -> Any:
    legacy: Any = np.random.get_state()
    return random.getstate(), legacy[1].tobytes(), legacy[2], torch.get_rng_state().numpy().tobytes()


def _head_layer(traced: fx.GraphModule, node: fx.Node, values: dict[str, Any]) -> HeadLayer | None:
    if len(node.all_input_nodes) != 1 or node.args[:1] != (node.all_input_nodes[0],):
        return None
    given = values[node.all_input_nodes[0].name]
    if not isinstance(given, Tensor) or given.ndim != 2 or len(given) != _PROBE_ROWS:
        return None
    layer = _module(traced, node)
    if type(layer) is nn.Linear:
        used_once = (
            sum(
                str(other.target).startswith(f"{node.target}.") or other.target == node.target
                for other in traced.graph.nodes
                if other.op in ("call_module", "get_attr")
            )
            == 1
        )
        if used_once and all(parameter.requires_grad for parameter in layer.parameters()):
            return LinearLayer(f"{node.target}.weight", None if layer.bias is None else f"{node.target}.bias")
    elif isinstance(layer, QuickDropout):
        return layer if 0 < layer.p < 1 else nn.Identity() if layer.p == 0 else None
    elif type(layer) in (*_ACTIVATION_LAYERS, nn.Identity) and layer is not None:
        layer = copy.copy(layer)
        layer.inplace = False  # type: ignore[assignment]
        return layer
    elif node.op == "call_method" and node.target in _ACTIVATION_NAMES:
        return getattr(torch, str(node.target))
    elif node.op == "call_function" and node.target in _ACTIVATIONS and len(node.args) <= 2:
        function: Any = node.target
        # The head needs each linear layer's output intact.
        arguments = [argument for argument in node.args[1:] if not isinstance(argument, bool)]
        options = {key: value for key, value in node.kwargs.items() if key != "inplace"}
        return lambda x: function(x, *arguments, **options)
    elif node.target in (functional.log_softmax, torch.log_softmax) and node.kwargs.get("dim") in (1, -1):
        return lambda x: x.float().log_softmax(-1)
    return None


def _module(traced: fx.GraphModule, node: fx.Node) -> nn.Module | None:
    return traced.get_submodule(str(node.target)) if node.op == "call_module" else None


def _only_reshapes(traced: fx.GraphModule, node: fx.Node, values: dict[str, Any]) -> bool:
    if node.op == "placeholder" or isinstance(values[node.name], int | torch.Size):
        return True
    return isinstance(_module(traced, node), nn.Flatten) or (node.op != "call_module" and node.target in _RESHAPES)


def _pool_before_relu(traced: fx.GraphModule) -> None:
    """The two commute, and the pooled tensor is several times smaller."""
    for pool in traced.graph.nodes:
        layer = _module(traced, pool)
        if type(layer) is nn.MaxPool2d and not layer.return_indices and pool.args:
            relu = pool.args[0]
            if type(_module(traced, relu)) is nn.ReLU and len(relu.users) == 1 and len(relu.args[0].users) == 1:
                relu.target, pool.target = pool.target, relu.target
