"""Commutative blinding of ids in the group ristretto255, through libsodium."""

import contextlib
import hashlib
import sys
from collections.abc import Callable, Sequence
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

import numpy as np
import rbcl
from loky import cpu_count
from numpy.typing import NDArray

POINT_BYTES = 32
_BLOCK = 512

with contextlib.suppress(OSError):  # rbcl unpacks its library anew for each process, and would leave the copy behind
    Path(sys.modules["rbcl._sodium"].lib_path).unlink()


class Blinder:
    """Holds a fresh secret scalar. Points are rows of bytes. Blinding by two holders gives the same in either order."""

    def __init__(self) -> None:
        self._scalar = rbcl.crypto_core_ristretto255_scalar_random()

    def blind(self, ids: Sequence[str], tag: bytes) -> NDArray[np.uint8]:
        def point(row: int) -> bytes:
            digest = hashlib.sha512(b"fedloom id " + tag + ids[row].encode(errors="surrogatepass")).digest()
            return rbcl.crypto_core_ristretto255_from_hash(digest)

        return self._raised(point, len(ids))

    def blind_again(self, points: NDArray[Any]) -> NDArray[np.uint8]:
        """Raises ValueError for bytes that are no point."""
        try:
            return self._raised(lambda row: points[row].tobytes(), len(points))
        except RuntimeError:
            raise ValueError("a blinded id is no point of the group") from None

    def _raised(self, point: Callable[[int], bytes], count: int) -> NDArray[np.uint8]:
        def block(start: int) -> bytes:
            rows = range(start, min(count, start + _BLOCK))
            return b"".join([rbcl.crypto_scalarmult_ristretto255(self._scalar, point(row)) for row in rows])

        with ThreadPool(cpu_count()) as pool:  # libsodium runs without the interpreter's lock
            blocks = pool.map(block, range(0, count, _BLOCK), chunksize=1)
        return np.frombuffer(b"".join(blocks), np.uint8).reshape(count, POINT_BYTES)
