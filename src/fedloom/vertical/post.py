"""One participant's view of a meeting: it sends letters to the others by name, and waits for theirs."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from fedloom import codec
from fedloom.crypto.masks import apply_masks, new_seed
from fedloom.data.table import Array
from fedloom.errors import FedloomError, printable
from fedloom.messages import is_well_formed
from fedloom.vertical.letters import Addend, Letter, MaskSeed, Objection, Total

COORDINATOR = "coordinator"
_FRACTION_BITS = 40
_MOST_ADDEND = 2.0**17  # so that 64 parties cannot overflow

Deliver = Callable[[str, Letter, bytes], None]  # to whom, what, and its encoding
Fetch = Callable[[], tuple[str, bytes]]  # waits for a letter, and says from whom; EOFError once all have finished


class JointError(FedloomError):
    """A problem whose message names no id or value, so that all participants are told it."""


class Post:
    def __init__(self, name: str, parties: Sequence[str], deliver: Deliver, fetch: Fetch) -> None:
        """The first of `parties` holds the labels, and leads."""
        self.name, self.parties, self.leader, self.helpers = name, list(parties), parties[0], list(parties[1:])
        self.leads = name == self.leader
        self.bytes_sent = 0
        self._deliver, self._fetch = deliver, fetch
        self._waiting: dict[str, deque[Letter]] = defaultdict(deque)

    def alone(self) -> Post:
        """For a meeting of this party with nobody."""
        return Post(self.name, [self.name], self._deliver, self._fetch)

    def send(self, to: str | Sequence[str], letter: Letter) -> None:
        data = b"".join(codec.encode(letter))
        for name in [to] if isinstance(to, str) else to:
            self.bytes_sent += len(data)
            self._deliver(name, letter, data)

    def receive[L: Letter](self, sender: str, *kinds: type[L]) -> L:
        while not self._waiting[sender]:
            name, data = self._fetch()
            self._waiting[name].append(_opened(name, data))
        if not isinstance(letter := self._waiting[sender].popleft(), kinds):
            raise JointError(f"{sender} does not keep to the protocol: it sent {type(letter).__name__} out of turn.")
        return letter

    def wait_out(self) -> None:
        """Until all have finished, in case one objects."""
        with suppress(EOFError):
            while True:
                _opened(*self._fetch())

    def gather[L: Letter](self, kind: type[L]) -> dict[str, L]:
        return {name: self.receive(name, kind) for name in self.helpers}

    def announce[L: Letter](self, letter: Callable[[], L], kind: type[L], also: Sequence[str] = ()) -> L:
        """The leader makes the letter, and all parties get it."""
        if not self.leads:
            return self.receive(self.leader, kind)
        self.send([*self.helpers, *also], made := letter())
        return made

    def sum_at_leader(self, values: Array) -> Array:
        """The sum over all parties. Helpers mask their shares in a ring, and get only their own back."""
        if self.leads:
            lanes = np.zeros(values.shape, np.uint64)
            for letter in self.gather(Addend).values():
                lanes += letter.values.astype(np.uint64, copy=False).reshape(values.shape)
            return values + lanes.view(np.int64) / 2**_FRACTION_BITS
        fixed = np.rint(values.clip(-_MOST_ADDEND, _MOST_ADDEND) * 2**_FRACTION_BITS).astype(np.int64)
        lanes = fixed.ravel().view(np.uint64)
        if len(self.helpers) > 1:
            place = self.helpers.index(self.name)
            self.send(self.helpers[place - 1], MaskSeed(own := new_seed()))
            apply_masks([lanes], [own], [self.receive(self.helpers[(place + 1) % len(self.helpers)], MaskSeed).seed])
        self.send(self.leader, Addend(lanes))
        return values

    def sum_for_all(self, values: Array) -> Array:
        total = self.sum_at_leader(values)
        return self.announce(lambda: Total(total), Total).values

    @contextmanager
    def sharing_objections(self) -> Iterator[None]:
        try:
            yield
        except JointError as error:
            self.send(COORDINATOR, Objection(str(error)))  # which tells the others, as it ends the meeting
            raise


def _opened(sender: str, data: bytes) -> Letter:
    try:
        letter: Any = codec.decode(bytearray(data))
    except codec.CodecError:
        letter = None
    if not (isinstance(letter, Letter) and is_well_formed(letter)):
        raise JointError(f"{sender} does not keep to the protocol: it sent a malformed message.")
    if isinstance(letter, Objection):
        raise JointError(printable(letter.reason))
    return letter
