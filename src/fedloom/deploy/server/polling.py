"""Puts a question to sites until enough of them have answered."""

import secrets
import time
from typing import Any

from fedloom.aggregation.total import Total, form_of, is_summable
from fedloom.deploy.protocol import Ask, Plain, Unusable
from fedloom.deploy.server.hub import Hub
from fedloom.deploy.server.masked_sum import MaskedSum
from fedloom.deploy.server.tally import Poll, Tally, TooFewReplies
from fedloom.errors import FedloomError
from fedloom.messages import flatten
from fedloom.runtimes.calls import WRONG_SHAPE

_MOST_FUTILE_ATTEMPTS = 5
_SAME_SITES = "for the only sites that this sum may be made of, since leaving one out would reveal it"
_REMEDY = " If a site is gone for good, set rounds to the rounds done so far, or start a run with another seed."


def take_poll(hub: Hub, poll: Poll, masked: bool, required: list[str] | None = None) -> Tally:
    """Empty if too few of the poll's sites are there, though the run has its quorum. No reply counts twice."""
    nonce, futile = secrets.token_hex(8), 0
    masked_sum = MaskedSum(hub, poll, nonce)
    while True:
        if required and poll.can_wait:
            hub.pause(lambda: set(required or ()) - set(hub.ready()), _SAME_SITES, _REMEDY)  # noqa: B023
        ready, seats = hub.await_quorum(), hub.seats()
        sites = [site for site in required or poll.sites if site in ready]
        if len(sites) < (len(required) if required else poll.fewest):
            if required and poll.can_wait:
                continue
            return Tally()
        try:
            return masked_sum.run(sites, required) if masked else _plainly(hub, poll, nonce, sites, required)
        except TooFewReplies as shortfall:
            required = shortfall.required or required
        # With nobody gone and nobody late, asking again is unlikely to help.
        futile += all(not (seats[site].is_gone or seats[site].doing) for site in sites if site in seats)
        if futile >= _MOST_FUTILE_ATTEMPTS:
            raise FedloomError(f"The sites cannot complete a sum ({poll.doing}): {', '.join(sites)}.{_REMEDY}")
        time.sleep(0.05)


def _plainly(hub: Hub, poll: Poll, nonce: str, sites: list[str], required: list[str] | None) -> Tally:
    tally, sums = Tally(), dict[str, tuple[Total, list[str]]]()

    def take(site: str, reply: Any, size: int) -> None:
        tally.bytes_up += size
        if isinstance(reply, Unusable):
            return tally.leave_out(site, reply)
        try:
            reply = reply.replace(content=poll.opened(reply.content))
        except ValueError:
            tally.left_out[site] = WRONG_SHAPE
            return None
        leaves, outline = flatten(reply.content)
        if fault := WRONG_SHAPE if poll.summed and not all(map(is_summable, leaves)) else poll.fault(reply.content):
            tally.left_out[site] = fault
            return None
        form = repr((form_of(leaves, outline), [getattr(leaf, "dtype", None) for leaf in leaves]))
        if poll.summed:
            total, members = sums.setdefault(form, (Total(), []))
            total.add_leaves(leaves, outline)
            members.append(site)
        else:
            tally.replies.append((form, [site], reply.content))
        return tally.wrote_state.update([site] * reply.wrote_state)

    asks = {site: Ask(nonce, poll.question(site), masked=False) for site in sites}
    hub.ask(asks, (Plain, Unusable), poll.limit, poll.doing, take)
    tally.replies += [(form, members, total.result()) for form, (total, members) in sums.items()]
    if len(tally.sites) + len(tally.left_out) < (len(required) if required else poll.fewest):
        raise TooFewReplies(required)
    return tally
