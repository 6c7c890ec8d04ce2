"""Settings of the whole process, held for the length of a run and then put back."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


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
