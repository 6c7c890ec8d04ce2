"""Settings of the whole process, held for the length of a run and then put back."""

import ctypes
import platform
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4


@contextmanager
def repeatable() -> Iterator[None]:
    """One thread and deterministic kernels; the caller's random generators are left as they were."""
    threads, cudnn = torch.get_num_threads(), torch.backends.cudnn.deterministic
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    torch.set_num_threads(1)
    torch.backends.cudnn.deterministic = True
    try:
        with torch.enable_grad():
            yield
    finally:
        torch.set_num_threads(threads)
        torch.backends.cudnn.deterministic = cudnn
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """glibc hands large blocks back to the kernel at once, and each training step would fault them in again."""
    if platform.system() != "Linux" or not hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        yield
        return
    libc.malloc_trim(0)
    libc.mallopt(_TRIM_THRESHOLD, 2**31 - 1)
    libc.mallopt(_MMAP_MAX, 0)
    try:
        yield
    finally:  # the values that glibc's own adjustment ends at
        for option, value in ((_TRIM_THRESHOLD, 64 << 20), (_MMAP_THRESHOLD, 32 << 20), (_MMAP_MAX, 65536)):
            libc.mallopt(option, value)
        libc.malloc_trim(0)
