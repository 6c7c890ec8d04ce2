"""Every message between the server and a site.

A site says Hello and gets the Offer. With an invite it may then Enrol; with its own key it may Join. From there on the
server sends one Request at a time, and the site one Reply to each.
"""

from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from fedloom import codec
from fedloom.aggregation.lanes import Form, Scale
from fedloom.aggregation.masking import Keys
from fedloom.aggregation.rules import FEWEST_SITES
from fedloom.algorithms.base import Split
from fedloom.deploy.terms import Terms
from fedloom.messages import Message as Message
from fedloom.messages import is_well_formed
from fedloom.runtimes.calls import Call
from fedloom.tasks.layout import Layout
from fedloom.transports.link import BadFrame, Link
from fedloom.weights import Weights

GREETING_BYTES = 16 << 20
ENVELOPE_BYTES = 1 << 14  # a reply may always have so many more than its allowance
MOST_BYTES = 64 << 30
FEWEST_ROWS = 10  # in any statistic


# Getting in. Hello and Refused must keep their form in every version.


class Hello(Message):
    version: str
    key: bytes  # the site's own public key


class Refused(Message):
    """The site should stop, and not come back by itself."""

    reason: str


class Offer(Message):
    terms: Terms
    run: str
    wait: float


class Enrol(Message):
    pass


class Enrolled(Message):
    certificate: bytes


class Join(Message):
    layout: Layout


class Leaving(Message):
    """The details stay at the site."""

    cause: Literal["columns", "labels", "model", "refusal", "failure"]


# Briefings, which every site gets in order whenever it joins.


class Columns(Message):
    layout: Layout


class Labels(Message):
    names: list[str] | None
    counts: list[int] | None = None  # over all sites, while the classes are being found


class Setup(Message):
    job: dict[str, Any]  # every default filled in
    task: dict[str, Any]
    model: str  # a digest of all that is never sent


class Final(Message):
    weights: Weights
    history: list[dict[str, Any]]
    summary: dict[str, Any]


class Briefed(Message):
    can_score: list[str]


# Questions, whose answers are added up.


class Statistic(Message):
    name: str
    arguments: tuple[Any, ...]


class Step(Message):
    call: Call
    client: int
    saved_version: int  # of the site's state, in the server's checkpoint


class Score(Message):
    weights: Weights
    split: Split


class Ask(Message):
    nonce: str  # asked again under the same one, a site repeats its answer without working it out anew
    question: Statistic | Step | Score | None
    masked: bool


class Plain(Message):
    content: Any
    wrote_state: bool


class Unusable(Message):
    cause: Literal["values", "shapes", "protocol", "budget"]


# The steps of a masked sum, each followed by its reply.


class Ready(Message):
    form: Form
    keys: Keys
    unmasked_with: list[str]  # the only cohort that this site will unmask this sum for, if it has done so before
    wrote_state: bool


class Share(Message):
    neighbours: dict[str, Keys]
    with_bounds: bool


class Shared(Message):
    sealed: dict[str, bytes]
    bounds: np.ndarray


class Input(Message):
    sealed: dict[str, bytes]
    scale: Scale


class Masked(Message):
    exact: np.ndarray
    rounded: np.ndarray


class Unmask(Message):
    arrived: list[str]


class Revealed(Message):
    shares: dict[str, bytes]


# Meetings of a job's parties. Each attempt has a number, which all its requests and replies carry.


class Attend(Message):
    """In place of Join."""

    purpose: Literal["train", "predict", "evaluate"]
    key: bytes  # for sealing letters


class Begin(Message):
    keys: dict[str, bytes]
    nonce: bytes


class Parcel(Message):
    """A letter. One between two parties is sealed, so that the server cannot read it."""

    party: str  # to whom it goes; once it is passed on, from whom it is
    content: bytes


class Pause(Message):
    reason: str


class Done(Message):
    pass


# Envelopes.


class Fetch(Message):
    pass


class Held(Message):
    """In place of a reply above the allowance. The server fetches those one by one, so its memory stays flat."""

    size: int


class Request(Message):
    number: int
    allowance: int
    body: Any


class Reply(Message):
    number: int
    body: Any


def send(link: Link, message: Message) -> None:
    link.send(codec.encode(message))


def receive(link: Link, limit: Callable[[], int] = lambda: GREETING_BYTES) -> tuple[Message, int]:
    """The next message, and its size."""
    data = link.receive(limit)
    return parse(data), len(data)


def parse(data: memoryview) -> Message:
    """Every field has its declared type, or BadFrame is raised."""
    try:
        message = codec.decode(data)
    except codec.CodecError:
        raise BadFrame("it sent a malformed message") from None
    for part in (message, message.body) if isinstance(message, Request | Reply) else (message,):
        if not isinstance(part, Message):
            raise BadFrame("it sent something that is no message of the protocol")
        if not is_well_formed(part):
            raise BadFrame("it sent a malformed message")
    return message


def fewest_to_score(secure: bool) -> tuple[int, int]:
    """Sites, and held-out rows at each, so that a score covers FEWEST_ROWS."""
    return (FEWEST_SITES, 4) if secure else (2, 5)
