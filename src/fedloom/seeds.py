"""Repeatable random streams. Never use them for keys, masks or privacy noise."""

import zlib

import numpy as np


def stream(seed: int, purpose: str, *position: int) -> np.random.Generator:
    """The generator for one purpose at one position, such as a round and a client."""
    # The length is part of the key because numpy pads it with zeros.
    key = np.array([seed & 0xFFFFFFFF, seed >> 32, zlib.crc32(purpose.encode()), len(position), *position], np.uint32)
    return np.random.Generator(np.random.PCG64(key))
