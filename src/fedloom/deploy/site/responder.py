"""Turns the server's questions into replies, and sees to it that nothing leaves unmasked that should not."""

import logging
from dataclasses import dataclass

from fedloom.aggregation.lanes import OutOfRange, Summand
from fedloom.aggregation.masking import Masker
from fedloom.deploy.protocol import (
    Ask,
    Input,
    Masked,
    Message,
    Plain,
    Ready,
    Revealed,
    Share,
    Shared,
    Unmask,
    Unusable,
)
from fedloom.deploy.site.ledger import Ledger
from fedloom.deploy.site.work import Outcome, Overreach, Work
from fedloom.errors import printable

log = logging.getLogger("fedloom")


@dataclass
class _Pending:
    nonce: str
    label: str
    outcome: Outcome
    summand: Summand | None = None
    masker: Masker | None = None


class Responder:
    def __init__(self, site: str, work: Work, ledger: Ledger) -> None:
        self._site, self._work, self._ledger = site, work, ledger
        self._pending: _Pending | None = None

    @property
    def about(self) -> str:
        return self._pending.label if self._pending else ""

    def forget(self) -> None:
        self._pending = None

    def ask(self, request: Ask) -> Message:
        if self._work.terms.is_secure and not request.masked:
            raise Overreach("a plain answer, though this site joined under secure aggregation")
        if self._pending is None or self._pending.nonce != request.nonce:
            self.forget()
            if request.question is None:
                return Unusable("protocol")
            self._pending = _Pending(
                request.nonce, self._work.label(request.question), self._work.answer(request.question)
            )
        pending, outcome = self._pending, self._pending.outcome
        if outcome.fault:
            return Unusable(outcome.fault)
        if not request.masked:
            return Plain(outcome.content, outcome.wrote_state)
        try:
            pending.summand = pending.summand or Summand.of(outcome.content)
        except OutOfRange:
            return Unusable("values")
        pending.masker = Masker(self._site, request.nonce)
        return Ready(pending.summand.form, pending.masker.keys, self._ledger.cohort(pending.label), outcome.wrote_state)

    def go_on(self, request: Share | Input | Unmask) -> Message:
        """Another site's fault can break a step too, so a refusal here does not end this site's part in the run."""
        pending = self._pending
        if pending is None or pending.masker is None or pending.summand is None:
            return Unusable("protocol")
        masker, summand = pending.masker, pending.summand
        try:
            if isinstance(request, Share):
                if (cohort := self._ledger.cohort(pending.label)) and not request.neighbours.keys() <= set(cohort):
                    raise ValueError(f"the masking of {pending.label} with other sites than before")
                bounds = summand.bound_lanes()[: None if request.with_bounds else 0]
                return Shared(masker.share(request.neighbours, bounds), bounds)
            if isinstance(request, Input):
                masker.mask(request.sealed, lanes := summand.lanes(request.scale))
                return Masked(*lanes)
            shares = masker.unmask(set(request.arrived))
            self._ledger.commit(pending.label, request.arrived)
            return Revealed(shares)
        except ValueError as error:
            pending.masker = None
            log.warning(f"Refused the server's request: {printable(str(error))}.")
            return Unusable("protocol")
