"""What servers and clients say to each other.

A message is a tree: records, dicts, lists and tuples, with tensors, arrays, numbers, text, bytes, counters and None as
leaves.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, Protocol, Self, dataclass_transform

import torch
from pydantic import ConfigDict, TypeAdapter, ValidationError
from torch import Tensor

RECORD_TYPES: dict[str, type[Record]] = {}


@dataclass_transform(frozen_default=True, eq_default=False)
class Record:
    """Base of typed messages and states. A subclass is a frozen dataclass that can be sent, summed and stored."""

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, eq=False)(cls)
        RECORD_TYPES[cls.type_name()] = cls

    @classmethod
    def type_name(cls) -> str:
        """The name on the wire and on disk. Ours leave out the module, so that moving one breaks no stored run."""
        return cls.__name__ if cls.__module__.startswith("fedloom.") else f"{cls.__module__}.{cls.__name__}"

    def replace(self, **changes: Any) -> Self:
        return type(self)(**(vars(self) | changes))


class Message(Record):
    """A record from a peer that is not trusted to keep to the fields' types."""

    __pydantic_config__ = ConfigDict(strict=True, revalidate_instances="always", arbitrary_types_allowed=True)


def is_well_formed(message: Message) -> bool:
    try:
        _adapter(type(message)).validate_python(message)  # type: ignore[arg-type]
    except ValidationError:
        return False
    return True


@cache
def _adapter(kind: type[Message]) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


class Vectors(Protocol):
    """One vector for each of several clients, in whatever form is cheapest to keep."""

    size: int

    def combine(self, members: Sequence[int], scales: Sequence[float]) -> Tensor:
        """The sum of these members' vectors, each times its scale."""

    def norm(self, member: int) -> float: ...

    def is_finite(self, member: int) -> bool: ...


@dataclasses.dataclass(frozen=True, slots=True)
class LazyVector:
    """A float32 vector that can be scaled, measured and summed without being formed. `tensor()` forms it."""

    source: Vectors
    member: int
    scale: float = 1.0

    def tensor(self) -> Tensor:
        return self.source.combine([self.member], [self.scale])

    def norm(self) -> float:
        return abs(self.scale) * self.source.norm(self.member)

    def is_finite(self) -> bool:
        return math.isfinite(self.scale) and self.source.is_finite(self.member)

    def __mul__(self, factor: float) -> LazyVector:
        return LazyVector(self.source, self.member, self.scale * float(factor))

    __rmul__ = __mul__

    def __truediv__(self, divisor: float) -> LazyVector:
        return self * (1 / divisor)

    def __neg__(self) -> LazyVector:
        return self * -1


def formed(value: Any) -> Any:
    return value.tensor() if isinstance(value, LazyVector) else value


class NothingToAverage(Exception):
    """No usable reply arrived. The round then leaves the state as it was."""


class CohortLost(NothingToAverage):
    """The round's sites went away before anything was summed. The round starts again with those that are there."""


class Weighted(Record):
    """A value with a weight. Sums of these give the weighted mean."""

    total: Any
    weight: float

    @classmethod
    def of(cls, value: Any, weight: float) -> Weighted:
        return cls(value * weight, float(weight))

    @property
    def mean(self) -> Any:
        if self.weight == 0:
            raise NothingToAverage
        return formed(self.total / self.weight)


def flatten(message: Any) -> tuple[list[Any], Any]:
    """The leaves of a message in order, and a hashable outline from which `unflatten` rebuilds it."""
    leaves: list[Any] = []
    return leaves, _outline(message, leaves)


def unflatten(leaves: Sequence[Any], outline: Any) -> Any:
    return _build(outline, iter(leaves))


# Not nested: a closure that calls itself is a cycle, and would hold whole models until the garbage collector ran.
def _outline(node: Any, leaves: list[Any]) -> Any:
    if isinstance(node, Record):
        return type(node), None, tuple([_outline(child, leaves) for child in vars(node).values()])
    if type(node) is dict:
        keys = tuple(sorted(node, key=repr))
        return dict, keys, tuple([_outline(node[key], leaves) for key in keys])
    if type(node) in (list, tuple):
        return type(node), None, tuple([_outline(child, leaves) for child in node])
    leaves.append(node)
    return None


def _build(node: Any, leaves: Iterator[Any]) -> Any:
    if node is None:
        return next(leaves)
    kind, keys, outlines = node
    children = [_build(child, leaves) for child in outlines]
    if kind is dict:
        return dict(zip(keys, children, strict=True))
    return kind(*children) if issubclass(kind, Record) else kind(children)


def map_parts(kind: type | tuple[type, ...], change: Callable[..., Any], *messages: Any) -> Any:
    """The first message with each part of type `kind` replaced. `change` gets that part from every message."""
    first = messages[0]
    if isinstance(first, kind):
        return change(*messages)
    if isinstance(first, Record):
        return type(first)(**map_parts(kind, change, *map(vars, messages)))
    if type(first) is dict:
        return {key: map_parts(kind, change, *(message[key] for message in messages)) for key in first}
    if type(first) in (list, tuple):
        return type(first)(map_parts(kind, change, *parts) for parts in zip(*messages, strict=True))
    return first


def payload_bytes(leaves: Sequence[Any]) -> int:
    """The bytes of content in these leaves, without framing."""
    total = 0
    for leaf in leaves:
        if isinstance(leaf, LazyVector):
            total += leaf.source.size * torch.float32.itemsize
        elif isinstance(leaf, str | bytes):
            total += len(leaf)
        elif isinstance(leaf, dict):
            total += payload_bytes([*leaf, *leaf.values()])
        elif leaf is not None:
            total += getattr(leaf, "nbytes", 8)
    return total
