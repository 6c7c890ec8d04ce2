"""A pool of MPI ranks. Rank 0 is the server, and each other rank is a host."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from fedloom import codec
from fedloom.runtimes.pool import unless_failed

if TYPE_CHECKING:
    from fedloom.transports.over_mpi import Ranks


class MpiPool:
    shares_disk = False

    def __init__(self, ranks: Ranks) -> None:
        self._ranks, self.count = ranks, ranks.size - 1
        self._owing: list[int] = []

    def map(self, requests: Sequence[Any]) -> Iterator[Any]:
        for rank, request in enumerate(requests, 1):
            self._ranks.send([rank], codec.encode(request))
            self._owing.append(rank)
        while self._owing:
            yield unless_failed(codec.decode(self._ranks.receive(self._owing.pop(0))))

    def dismiss(self, farewell: Any) -> None:
        while self._owing:  # after one rank's failure, the others still wait to hand in their results
            self._ranks.receive(self._owing.pop())
        self._ranks.send(range(1, self._ranks.size), codec.encode(farewell))
