"""Messages between MPI ranks, as plain bytes."""

import time
from collections.abc import Callable, Sequence

import numpy as np
from mpi4py import MPI

from fedloom.transports.link import Pieces

_CHUNK_BYTES = 1 << 28  # MPI counts in 32 bits
_LONGEST_NAP = 0.002


class Ranks:
    def __init__(self) -> None:
        self._world = MPI.COMM_WORLD.Dup()  # so that the caller's own messages do not mix with ours
        self.rank, self.size = self._world.rank, self._world.size

    def send(self, ranks: Sequence[int], pieces: Pieces) -> None:
        views = [memoryview(own)[at : at + _CHUNK_BYTES] for own in pieces for at in range(0, len(own), _CHUNK_BYTES)]
        size = np.array([sum(map(len, views))], np.int64)
        sending = [self._world.Isend([part, MPI.BYTE], rank) for rank in ranks for part in (size, *views)]
        _patiently(lambda: MPI.Request.Testall(sending), longest_nap=0.0002)

    def receive(self, rank: int) -> memoryview:
        _patiently(lambda: self._world.Iprobe(rank), _LONGEST_NAP)
        self._world.Recv([size := np.empty(1, np.int64), MPI.BYTE], rank)
        rest = buffer = np.empty(size[0], np.uint8).data
        status = MPI.Status()
        while rest:
            self._world.Recv([rest[:_CHUNK_BYTES], MPI.BYTE], rank, status=status)
            rest = rest[status.Get_count(MPI.BYTE) :]
        return buffer

    def close(self) -> None:
        self._world.Free()


def _patiently(is_done: Callable[[], bool], longest_nap: float) -> None:
    """MPI's own waiting spins, and would take a core from the ranks that work."""
    began = time.monotonic()
    while not is_done():
        time.sleep(min(longest_nap, (time.monotonic() - began) / 20))
