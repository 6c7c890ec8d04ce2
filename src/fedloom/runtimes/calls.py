"""The seam under all server code: a call to clients, and the answer."""

from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np
from torch import Tensor

from fedloom.algorithms.base import Split
from fedloom.messages import Record
from fedloom.tasks.targets import Sums
from fedloom.training.learner import Learner
from fedloom.weights import Weights

NOT_FINITE = "it holds NaN or infinity"
WRONG_SHAPE = "its shapes are wrong"


class Call(Record):
    step: str
    round: int
    turn: int  # counts the calls within the round
    number: int  # counts the calls of the run, and names the version of any state that this one writes
    summed: bool
    message: Any
    own_messages: dict[int, Any]  # these clients get their own instead
    state_versions: Mapping[int, int]  # the committed version, for clients that have a state
    ratios: Tensor | None = None  # for the ratio loss
    clip: float | None = None  # under client-level DP

    def for_clients(self, clients: list[int]) -> Call:
        own, versions = self.own_messages, self.state_versions
        return self.replace(
            own_messages={client: own[client] for client in clients if client in own},
            state_versions={client: versions[client] for client in clients if client in versions} if versions else {},
        )


class Replies(Record):
    """One client's reply, or the sum of the replies of one form. Each is a tuple: the reply, then its accounts."""

    form: str
    clients: list[int]
    content: Any  # a sum is a Subtotal until the runtime has merged its hosts' answers


class Answer(Record):
    replies: list[Replies]
    left_out: dict[int, str]  # with the reason
    wrote_state: list[int]
    bytes_up: int
    states: dict[int, Any] | None = None  # those written, from a host that was handed them
    dropped: tuple[int, ...] = ()  # asked, but not heard


class Runtime(Protocol):
    processes: int

    @property
    def learner(self) -> Learner:
        """For the server's own use."""

    def muster(self, drawn: list[int], rng: np.random.Generator) -> list[int]:
        """The round's cohort. Real sites may be absent, and others may stand in for them."""

    def run(self, call: Call, clients: list[int]) -> Answer:
        """The answer depends on the call alone, not on the order in which clients finish."""

    def score(self, weights: Weights, split: Split) -> Sums:
        """Raises NothingToAverage if too few sites hold such rows."""
