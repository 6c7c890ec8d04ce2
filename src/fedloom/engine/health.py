"""Watches the training loss for a run that diverges or does not learn."""

import itertools
import statistics

from fedloom.engine.accounts import Accounts
from fedloom.messages import Record
from fedloom.runtimes.calls import NOT_FINITE

_EXPLOSION = 100  # times the untrained model's loss
_BAD_ROUNDS = 3
_BAD_REPLIES = 10  # so that one broken client, drawn a few times running, does not end the run
_EARLY_ROUNDS = 10


class Health(Record):
    baseline: float | None = None  # the untrained model's loss
    early_losses: tuple[float, ...] = ()
    good_rounds: int = 0
    bad_rounds: int = 0  # in a row, up to now
    bad_replies: int = 0
    symptom: str = ""
    exploded: bool = False

    def after(self, accounts: Accounts) -> Health:
        if not accounts.used and NOT_FINITE in accounts.left_out.values():
            return self._worse(len(accounts.left_out), "the clients' updates held NaN or infinity", self.exploded)
        if not accounts.used and accounts.left_out:
            return self._worse(len(accounts.left_out), "every client's update had the wrong shape", self.exploded)
        if not (accounts.used or accounts.losses or accounts.is_secret):
            return self
        healthy = Health(self.baseline, self.early_losses, self.good_rounds + 1)
        if (losses := accounts.mean_losses()) is None:
            return healthy
        loss, baseline = losses[0], losses[1] if self.baseline is None else self.baseline
        if loss > _EXPLOSION * max(1, abs(baseline)):
            symptom = f"the training loss rose from {baseline:.3g} to {loss:.3g}"
            return self.replace(baseline=baseline)._worse(len(accounts.used), symptom, True)
        return healthy.replace(baseline=baseline, early_losses=(*self.early_losses, loss)[:_EARLY_ROUNDS])

    def has_diverged(self, clients: int, is_last_round: bool) -> bool:
        if is_last_round and self.bad_rounds and (self.exploded or not self.good_rounds):
            return True
        return self.bad_rounds >= _BAD_ROUNDS and self.bad_replies >= min(_BAD_REPLIES, _BAD_ROUNDS * clients)

    def stall(self, is_last_round: bool) -> str | None:
        """A warning, given once, if the first rounds taught the model nothing."""
        losses = self.early_losses
        due = self.good_rounds == _EARLY_ROUNDS or (is_last_round and self.good_rounds < _EARLY_ROUNDS)
        if not due or len(losses) < 3 or not self.baseline:
            return None
        before, after = statistics.fmean(losses[: len(losses) // 2]), statistics.fmean(losses[len(losses) // 2 :])
        noise = statistics.pstdev(b - a for a, b in itertools.pairwise(losses))  # from one cohort to the next
        if before - after > max(1e-3 * abs(before), 1.5 * noise) or self.baseline - after > 0.1 * abs(self.baseline):
            return None
        return (
            f"The training loss has not fallen in {len(losses)} rounds (it stays near {after:.3g}). "
            "Try another train.lr, and check that the labels fit the inputs."
        )

    def _worse(self, replies: int, symptom: str, exploded: bool) -> Health:
        return self.replace(
            bad_rounds=self.bad_rounds + 1, bad_replies=self.bad_replies + replies, symptom=symptom, exploded=exploded
        )
