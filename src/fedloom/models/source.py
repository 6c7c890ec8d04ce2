"""Writes a built-in model as Python source that needs torch alone."""

import inspect
import textwrap

from torch import nn

from fedloom.models.recurrent import BiLstm, Keyboard
from fedloom.models.resnet import Residual

_DOCSTRING = '"""The network of model.safetensors: build().load_state_dict(safetensors.torch.load_file(...))."""\n\n'


def as_source(module: nn.Module) -> str:
    if isinstance(module, BiLstm | Keyboard):
        imports = "import torch\nfrom torch import Tensor, nn\nfrom torch.nn import functional\n"
        call = f"{type(module).__name__}(nn.{module.table!r}, {', '.join(map(repr, module.arguments))})"
        return "\n\n".join(
            [_DOCSTRING + imports, inspect.getsource(type(module)), f"def build():\n    return {call}\n"]
        )
    uses_residual = any(isinstance(part, Residual) for part in module.modules())
    return "\n\n".join(
        [
            _DOCSTRING + f"from torch import {'Tensor, ' * uses_residual}nn\n",
            *([inspect.getsource(Residual)] if uses_residual else []),
            f"def build():\n{textwrap.indent(f'return {_expression(module)}', '    ')}\n",
        ]
    )


def _expression(module: nn.Module) -> str:
    if not isinstance(module, nn.Sequential | Residual):
        return f"nn.{module!r}"  # the layers that we use print as their own constructor calls
    children = "".join(f"{_expression(child)},\n" for child in module.children())
    return f"{'nn.' * isinstance(module, nn.Sequential)}{type(module).__name__}(\n{textwrap.indent(children, '    ')})"
