"""The server's side of a masked sum: four exchanges, begun again with fresh keys if too many sites go away."""

import logging
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from fedloom.aggregation.lanes import Form, Scale, read_sum
from fedloom.aggregation.masking import has_enough, neighbourhoods, strip_masks
from fedloom.aggregation.rules import FEWEST_SITES
from fedloom.crypto.masks import SEED_BYTES
from fedloom.data.table import Array
from fedloom.deploy.protocol import (
    GREETING_BYTES,
    Ask,
    Input,
    Masked,
    Message,
    Ready,
    Revealed,
    Share,
    Shared,
    Unmask,
    Unusable,
)
from fedloom.deploy.server.hub import Hub
from fedloom.deploy.server.tally import Poll, Tally, TooFewReplies
from fedloom.runtimes.calls import WRONG_SHAPE
from fedloom.transports.link import BadFrame

log = logging.getLogger("fedloom")

_MOST_STUMBLES = 2


class MaskedSum:
    def __init__(self, hub: Hub, poll: Poll, nonce: str) -> None:
        self._hub, self._poll, self._nonce = hub, poll, nonce
        self._stumbles = Counter[str]()
        self._tally = Tally()

    def run(self, sites: list[str], required: list[str] | None) -> Tally:
        """The sum over as many of `sites` as stay, or over exactly the `required`."""
        self._tally = Tally(bytes_up=self._tally.bytes_up)
        self._required = required
        ready = self._advertise({site: Ask(self._nonce, self._poll.question(site), masked=True) for site in sites})
        scale: Scale | None = None
        while len(ready) >= FEWEST_SITES:
            form, graph = next(iter(ready.values())).form, neighbourhoods(ready)
            shared, bounds = self._share(ready, graph, 0 if scale else form.bound_lanes())
            if scale:  # its bounds count sites that have gone, and may be far too large for narrow lanes
                scale = scale.replace(wide=True)
            elif len(shared) == len(ready) or not len(bounds):
                scale = Scale.of(form, bounds, len(ready))
            stayed = list(shared)
            if scale and self._suffices(graph, stayed):
                lanes, stayed = self._input(shared, graph, form, scale)
                is_fine_enough = scale.wide or not scale.bounds or len(stayed) == len(ready)
                if is_fine_enough and self._suffices(graph, stayed, among=list(shared)):
                    self._unmask(lanes, graph, {site: ready[site] for site in shared}, stayed)
                    self._tally.replies.append((form.key(), stayed, read_sum(form, scale, *lanes)))
                    self._tally.wrote_state = {site for site in stayed if ready[site].wrote_state}
                    break
            ready = self._advertise(dict.fromkeys(stayed, Ask(self._nonce, None, masked=True)))
        return self._tally

    def _advertise(self, asks: Mapping[str, Ask]) -> dict[str, Ready]:
        """The sites that can be summed. Fewer than three only if the others' replies are of no use."""
        ready: dict[str, Ready] = {}

        def take(site: str, reply: Ready) -> None:
            if not reply.form.is_sound() or 8 * sum(reply.form.lane_counts()) > self._poll.limit:
                raise BadFrame("it announced a malformed or oversized reply")
            ready[site] = reply

        self._exchange(asks, Ready, GREETING_BYTES, self._poll.doing, take)
        if cohorts := Counter(tuple(reply.unmasked_with) for reply in ready.values() if reply.unmasked_with):
            self._required = list(cohorts.most_common(1)[0][0])
        if self._required:
            if not ready.keys() >= set(self._required):
                raise TooFewReplies(self._required)
            if extra := sorted(ready.keys() - set(self._required)):
                log.warning(
                    f"A sum was unmasked before without {', '.join(extra)}, and is repeated for the same sites."
                )
            ready = {site: reply for site, reply in ready.items() if site in self._required}
        if len(ready) + len(self._tally.left_out) < self._poll.fewest and not self._required:
            raise TooFewReplies
        forms = {site: reply.form.key() for site, reply in ready.items()}
        usual = max(votes := Counter(forms.values()), key=votes.__getitem__, default=None)
        self._tally.left_out |= {site: WRONG_SHAPE for site, form in forms.items() if form != usual}
        return {site: reply for site, reply in ready.items() if forms[site] == usual}

    def _share(
        self, ready: Mapping[str, Ready], graph: Mapping[str, list[str]], bound_lanes: int
    ) -> tuple[dict[str, dict[str, bytes]], Array]:
        shared: dict[str, dict[str, bytes]] = {}
        bounds = np.zeros(bound_lanes, np.uint64)

        def take(site: str, reply: Shared) -> None:
            if reply.sealed.keys() != set(graph[site]) - {site}:
                raise BadFrame("it shared its seeds with the wrong sites")
            _add([bounds], [reply.bounds])
            shared[site] = reply.sealed

        requests = {site: Share({other: ready[other].keys for other in graph[site]}, bound_lanes > 0) for site in ready}
        self._exchange(requests, Shared, GREETING_BYTES, "sharing seeds", take)
        return shared, bounds

    def _input(
        self, shared: Mapping[str, dict[str, bytes]], graph: Mapping[str, list[str]], form: Form, scale: Scale
    ) -> tuple[list[Array], list[str]]:
        exact, rounded = form.lane_counts()
        lanes, arrived = [np.zeros(exact, np.uint64), np.zeros(rounded, scale.dtype)], list[str]()

        def take(site: str, reply: Masked) -> None:
            _add(lanes, [reply.exact, reply.rounded])
            arrived.append(site)

        requests = {
            site: Input(
                {other: shared[other][site] for other in graph[site] if other in shared and other != site}, scale
            )
            for site in shared
        }
        self._exchange(requests, Masked, sum(lane.nbytes for lane in lanes) + GREETING_BYTES, "masking", take)
        return lanes, arrived

    def _unmask(
        self, lanes: list[Array], graph: Mapping[str, list[str]], shared: Mapping[str, Ready], arrived: list[str]
    ) -> None:
        revealed: dict[str, dict[str, bytes]] = {}

        def take(site: str, reply: Revealed) -> None:
            if {own: len(share) for own, share in reply.shares.items()} != dict.fromkeys(
                shared.keys() & set(graph[site]), SEED_BYTES
            ):
                raise BadFrame("it revealed the wrong shares")
            revealed[site] = reply.shares

        self._exchange(dict.fromkeys(arrived, Unmask(arrived)), Revealed, GREETING_BYTES, "unmasking", take)
        if not strip_masks(lanes, graph, {site: reply.keys for site, reply in shared.items()}, set(arrived), revealed):
            raise TooFewReplies(arrived if revealed else self._required)

    def _suffices(self, graph: Mapping[str, list[str]], present: list[str], among: list[str] | None = None) -> bool:
        here = set(present)
        if len(here) + len(self._tally.left_out) < self._poll.fewest and not self._required:
            return False
        return here >= set(self._required or ()) and all(has_enough(graph[site], here) for site in among or present)

    def _exchange(
        self, requests: Mapping[str, Message], kind: type, limit: int, doing: str, take: Callable[[str, Any], None]
    ) -> None:
        def count(site: str, reply: Any, size: int) -> None:
            self._tally.bytes_up += size
            if not isinstance(reply, Unusable):
                return take(site, reply)
            # A site that has restarted has forgotten its keys, and gets another try.
            self._stumbles[site] += 1 if reply.cause == "protocol" else _MOST_STUMBLES
            if self._stumbles[site] >= _MOST_STUMBLES:
                self._tally.leave_out(site, reply)
            return None

        usable = {site: request for site, request in requests.items() if site not in self._tally.left_out}
        self._hub.ask(usable, (kind, Unusable), limit, doing, count)


def _add(totals: list[Array], lanes: list[Array]) -> None:
    if [(own.dtype, own.shape) for own in lanes] != [(total.dtype, total.shape) for total in totals]:
        raise BadFrame("it sent masked values of the wrong size")
    for total, own in zip(totals, lanes, strict=True):
        total += own
