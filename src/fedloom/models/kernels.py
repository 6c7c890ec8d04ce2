"""Quicker ways to do a Transformer's arithmetic on a CPU."""

import contextlib
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")
_MOST_KEYS = 512  # beyond, the scores would take too much memory


class _QuickLinear(nn.Linear):
    """Scoring is in fp32, where oneDNN's product is twice as quick as torch's default on AMD's processors."""

    def forward(self, input: Tensor) -> Tensor:
        is_plain = input.is_cpu and input.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        if torch.is_grad_enabled() or not (is_plain and _HAS_ONEDNN) or input.numel() < 8 * self.in_features:
            return functional.linear(input, self.weight, self.bias)
        return torch.ops.mkldnn._linear_pointwise(input, self.weight, self.bias, "none", [], "")


def expect_many_shapes() -> None:
    """Texts rarely repeat a shape, and a thousand cached kernels would pin gigabytes of the heap between them.

    It takes effect only before the process's first oneDNN kernel.
    """
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "48")


def quicken_linear_layers(module: nn.Module) -> None:
    for layer in module.modules():
        if type(layer) is nn.Linear:
            layer.__class__ = _QuickLinear


def quick_attention() -> contextlib.AbstractContextManager[Any]:
    """In bf16, two plain products are three times as quick as torch's fused attention."""
    return _PlainAttention() if torch.is_autocast_enabled("cpu") else contextlib.nullcontext()


class _PlainAttention(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_attention = func is functional.scaled_dot_product_attention
        if (
            is_attention
            and len(args) >= 3
            and args[1].shape[-2] <= _MOST_KEYS
            and args[0].shape[:-2] == args[1].shape[:-2]
        ):
            func = _attention
        return func(*args, **kwargs or {})


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    scores = (query * (scale or query.shape[-1] ** -0.5)) @ key.transpose(-2, -1)
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
    if attn_mask is not None:
        scores += (
            (attn_mask.to(scores.dtype) - 1) * 1e30
            if attn_mask.dtype == torch.bool
            else attn_mask.clamp(min=-1e30).to(scores.dtype)
        )
    return functional.dropout(scores.softmax(-1), dropout_p, training=dropout_p > 0) @ value
