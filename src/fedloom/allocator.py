"""What glibc does with freed memory. Elsewhere these do nothing."""

import ctypes
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4
_LONG_WORK = 5.0  # seconds; beside it, faulting memory in again costs little
_LIBC = libc if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim") else None


def return_freed_memory() -> None:
    if _LIBC:
        _LIBC.malloc_trim(0)


@contextmanager
def returning_memory_after_long_work() -> Iterator[None]:
    """Else what comes next, in blocks of other sizes, would add to the heap that this work has left."""
    began = time.perf_counter()
    yield
    if time.perf_counter() - began > _LONG_WORK:
        return_freed_memory()


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """Large blocks go back to the kernel at once by default, and each training step would fault them in again."""
    _set({_TRIM_THRESHOLD: 2**31 - 1, _MMAP_MAX: 0})
    try:
        yield
    finally:  # the values that glibc's own adjustment ends at
        _set({_TRIM_THRESHOLD: 64 << 20, _MMAP_THRESHOLD: 32 << 20, _MMAP_MAX: 65536})


def _set(options: dict[int, int]) -> None:
    if _LIBC:
        for option, value in options.items():
            _LIBC.mallopt(option, value)
    return_freed_memory()
