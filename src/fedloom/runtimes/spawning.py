"""Hands a workload to worker processes that cannot be forked."""

import mmap
import pickle
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle

from fedloom.plugins import MODULE_PREFIX
from fedloom.storage import writing


@dataclass(frozen=True)
class Parcel:
    """Code goes to our own child through its start-up pipe. Only the bytes of arrays lie in a file, which all map."""

    code: bytes
    path: Path
    spans: list[tuple[int, int]]

    @classmethod
    def pack(cls, content: Any, path: Path) -> Parcel:
        code, buffers = pack_code(content)
        spans = []
        with writing(path), path.open("wb") as file:
            for buffer in buffers:
                spans.append((file.tell(), file.tell() + file.write(buffer)))
                file.write(bytes(64 - file.tell() % 64))
        return cls(code, path, spans)

    def unpack(self) -> Any:
        with self.path.open("rb") as file:
            mapped = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
        return unpack_code(self.code, [mapped[start:stop] for start, stop in self.spans])


def pack_code(content: Any) -> tuple[bytes, list[memoryview]]:
    """Only for workers that we start ourselves. The bytes of arrays stay apart, so that workers can share them."""
    for name, module in list(sys.modules.items()):
        if name.startswith(MODULE_PREFIX):
            cloudpickle.register_pickle_by_value(module)
    buffers: list[pickle.PickleBuffer] = []
    return cloudpickle.dumps(content, protocol=5, buffer_callback=buffers.append), [own.raw() for own in buffers]


def unpack_code(code: bytes, buffers: list[Any]) -> Any:
    return pickle.loads(code, buffers=buffers)
