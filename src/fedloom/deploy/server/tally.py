"""A question to sites, and what came of it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from fedloom.aggregation.total import is_finite
from fedloom.deploy.protocol import Score, Statistic, Step, Unusable
from fedloom.messages import flatten
from fedloom.runtimes.calls import NOT_FINITE, WRONG_SHAPE

_CAUSES = {
    "values": NOT_FINITE,
    "shapes": WRONG_SHAPE,
    "protocol": "it could not take part in the masking",
    "budget": "its privacy budget is spent",
}


@dataclass(frozen=True)
class Poll:
    question: Callable[[str], Statistic | Step | Score]  # for each site
    sites: list[str]
    fewest: int
    doing: str
    limit: int  # on the bytes of a reply
    fault: Callable[[Any], str | None]  # why a plain reply cannot be used
    summed: bool = True
    can_wait: bool = True  # for particular sites
    opened: Callable[[Any], Any] = lambda content: content  # a plain reply, as it is used; or raises ValueError


@dataclass
class Tally:
    replies: list[tuple[str, list[str], Any]] = field(default_factory=list)  # the form, the sites and the content
    left_out: dict[str, str] = field(default_factory=dict)
    wrote_state: set[str] = field(default_factory=set)
    bytes_up: int = 0

    def leave_out(self, site: str, reply: Unusable) -> None:
        self.left_out[site] = _CAUSES[reply.cause]

    @property
    def sites(self) -> list[str]:
        return [site for _, sites, _ in self.replies for site in sites]


def fault_unless_finite(content: Any) -> str | None:
    return None if all(map(is_finite, flatten(content)[0])) else NOT_FINITE


class TooFewReplies(Exception):
    """Sites went away. Nothing has been unmasked, or `required` says for whom."""

    def __init__(self, required: list[str] | None = None) -> None:
        self.required = required
