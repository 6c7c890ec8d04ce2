"""The one encoding of messages, for the wire and the checkpoint. Decoding runs no code and copies no tensor.

Layout: b"FLM", a version byte, the header's length as 4 little-endian bytes, a JSON header, then each tensor's
little-endian bytes, starting at multiples of 64.
"""

import json
import math
import struct
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedloom.errors import FedloomError
from fedloom.messages import RECORD_TYPES, Record, formed

VERSION = 1
_PREFIX = struct.Struct("<3sBI")
_MAGIC = b"FLM"
_ALIGNMENT = 64
_DTYPES: dict[str, torch.dtype] = {
    name: getattr(torch, name)
    for kind in ("bool", "bfloat16", "float16 float32 float64", "int8 int16 int32 int64", "uint8 uint16 uint32 uint64")
    for name in kind.split()
}
_SCALARS = frozenset([type(None), bool, int, float, str])
_SEQUENCES = {"list": list, "tuple": tuple}
_MAPPINGS = {"dict": dict, "counter": Counter}

Pieces = list[bytes | memoryview]


class CodecError(FedloomError):
    """Bytes that are not a message, or a value that no message can hold."""


class _Body:
    def __init__(self) -> None:
        self.pieces: Pieces = []
        self._size = 0

    def _store(self, tensor: Tensor) -> list[Any]:
        dtype = str(tensor.dtype).removeprefix("torch.")
        if dtype not in _DTYPES:
            raise CodecError(f"A message cannot hold a tensor of type {dtype}.")
        flat = tensor.detach().cpu().contiguous().as_strided([tensor.numel()], [1])
        return [dtype, list(tensor.shape), self._append(flat.view(torch.uint8).numpy().data)]

    def _append(self, content: bytes | memoryview) -> int:
        offset, padding = self._size, bytes(-len(content) % _ALIGNMENT)
        self.pieces += filter(None, [content, padding])
        self._size += len(content) + len(padding)
        return offset

    def describe(self, node: Any) -> Any:
        if type(node) in _SCALARS:
            return node
        if isinstance(node, bytes):
            return ["bytes", ["uint8", [len(node)], self._append(node)]]
        node = node.item() if isinstance(node, np.generic) else formed(node)
        if isinstance(node, bool | int | float | str):
            return node
        if isinstance(node, Tensor):
            return ["tensor", self._store(node)]
        if isinstance(node, np.ndarray) and node.dtype.name in _DTYPES:
            return ["array", self._store(torch.from_numpy(np.require(node, node.dtype.name, ["C", "W"])))]
        if isinstance(node, Record):
            return ["record", [node.type_name(), {name: self.describe(value) for name, value in vars(node).items()}]]
        if isinstance(node, dict):
            pairs = [[self.describe(key), self.describe(value)] for key, value in node.items()]
            return ["counter" if isinstance(node, Counter) else "dict", pairs]
        if type(node) in _SEQUENCES.values():
            return [type(node).__name__, [self.describe(child) for child in node]]
        raise CodecError(
            f"A message or state cannot hold a {type(node).__name__}. "
            "Use tensors, arrays, numbers, text, bytes, lists, dicts or a subclass of fedloom.Record."
        )


def encode(message: Any) -> Pieces:
    """Buffers to write one after another. They share memory with the message's tensors."""
    body = _Body()
    header = json.dumps(body.describe(message), separators=(",", ":")).encode()
    header += b" " * (-(_PREFIX.size + len(header)) % _ALIGNMENT)
    return [_PREFIX.pack(_MAGIC, VERSION, len(header)) + header, *body.pieces]


def decode(data: bytearray | memoryview) -> Any:
    """The message in `data`. Its tensors are views of `data`, on the CPU."""
    try:
        magic, version, header_size = _PREFIX.unpack_from(data)
        if magic != _MAGIC:
            raise ValueError("unknown format")
        if version > VERSION:
            raise CodecError(f"The data has format {version}, newer than this fedloom reads. Upgrade fedloom.")
        view = memoryview(data)[_PREFIX.size :]
        return _build(json.loads(bytes(view[:header_size])), view[header_size:])
    except (ValueError, TypeError, LookupError, RuntimeError, OverflowError, AttributeError, struct.error) as error:
        raise CodecError(f"The data is damaged or is not fedloom's ({error}).") from error


def read(path: Path) -> Any:
    try:
        return decode(np.fromfile(path, np.uint8).data)
    except CodecError as error:
        raise CodecError(f"{path}: {error}") from None


def _build(node: Any, body: memoryview) -> Any:
    if type(node) in _SCALARS:
        return node
    kind, content = node
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](_build(child, body) for child in content)
    if kind in _MAPPINGS:
        return _MAPPINGS[kind]({_build(key, body): _build(value, body) for key, value in content})
    if kind == "record":
        name, fields = content
        if name not in RECORD_TYPES:
            raise CodecError(f"The data holds a record of type {name}, which no loaded code defines.")
        return RECORD_TYPES[name](**{field: _build(value, body) for field, value in fields.items()})
    dtype, shape, offset = content
    stored = _stretch(body, _DTYPES[dtype].itemsize, shape, offset)
    if kind == "bytes":
        return bytes(stored)
    if kind not in ("tensor", "array"):
        raise ValueError(f"unknown kind {kind!r}")
    flat = (
        torch.frombuffer(stored, dtype=_DTYPES[dtype]) if stored else torch.empty(0, dtype=_DTYPES[dtype], device="cpu")
    )
    return flat.view(shape) if kind == "tensor" else flat.view(shape).numpy()


def _stretch(body: memoryview, itemsize: int, shape: list[int], offset: int) -> memoryview:
    if not all(type(number) is int and number >= 0 for number in [*shape, offset]) or offset % _ALIGNMENT:
        raise ValueError("impossible shape or offset")
    if (end := offset + math.prod(shape) * itemsize) > len(body):
        raise ValueError("cut short")
    return body[offset:end]
