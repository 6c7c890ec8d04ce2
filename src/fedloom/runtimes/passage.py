"""What becomes of a reply on its way from the client to the sum."""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from fedloom.aggregation.compression import Packed
from fedloom.aggregation.stages import Clip, Stage, mean_norm
from fedloom.algorithms.client import Client
from fedloom.errors import FedloomError
from fedloom.job.schema import Compress
from fedloom.messages import Weighted, formed, map_parts
from fedloom.privacy.contribution import Contribution
from fedloom.runtimes.calls import Call
from fedloom.weights import Update

_SLACK = 1 - 1e-5  # so that rounding cannot carry a change past the clip


@dataclass(frozen=True)
class Passage:
    stages: tuple[Stage, ...] = ()
    compress: Compress | None = None

    def acts_on(self, call: Call) -> bool:
        return bool(self.stages or self.compress or call.clip is not None)

    def sent(self, reply: Any, call: Call, client: Client) -> Any:
        reply = self._staged(reply)
        if call.clip is not None:
            if not isinstance(reply, Update):
                raise FedloomError(
                    f"Under client-level privacy.dp, the step {call.step} must reply with an Update alone, since "
                    "nothing else gets noise. Return trained.update()."
                )
            reply = _contribution(reply, 0.5 if mean_norm(reply.change) <= call.clip else -0.5, call.clip)
        places = itertools.count()
        if self.compress:
            reply = map_parts(Update, lambda own: self._packed(own, client, f"{call.step} {next(places)}"), reply)
        return reply

    def received(self, reply: Any, call: Call, size: int) -> Any:
        """Bounds it anew, since a site may not have, and rounding may have lengthened it.

        Raises ValueError for a reply of the wrong form.
        """
        reply = map_parts(Packed, lambda own: own.vector(size), reply)
        if call.clip is None:
            return self._staged(reply)
        if not (isinstance(reply, Contribution) and reply.vote in (-0.5, 0.5)):
            raise ValueError("no contribution")
        return _contribution(reply.update, reply.vote, call.clip)

    def blank(self, shapes: tuple[Any, Any]) -> Contribution:
        """As large as any other."""
        change: Any = torch.zeros(shapes[0])
        change = Packed.of(change, self.compress, np.random.default_rng(0)) if self.compress else change
        return Contribution(Update(Weighted(change, 0.0), Weighted(torch.zeros(shapes[1]).double(), 0.0)), 0.0)

    def _staged(self, reply: Any) -> Any:
        for stage in self.stages:
            reply = map_parts(Update, stage.prepare, reply)
        return reply

    def _packed(self, update: Update, client: Client, place: str) -> Update:
        """With feedback, what is left out now is added to the client's next change."""
        assert self.compress
        (total, weight), key = (formed(update.change.total).float(), update.change.weight), f"unsent {place}"
        has_feedback = self.compress.top and self.compress.feedback and weight
        if has_feedback and (unsent := client.recall(key)) is not None:
            total = total.add(unsent, alpha=weight)
        packed = Packed.of(total, self.compress, client.rng)
        if has_feedback:
            client.keep(key, ((total - packed.vector(len(total))) / weight).bfloat16())
        return update.replace(change=Weighted(packed, weight))


def _contribution(update: Update, vote: float, clip: float) -> Contribution:
    """Buffers get no noise, so they do not leave."""
    total, weight = update.change.total, update.change.weight
    once = Update(Weighted(total / (abs(weight) or 1), 1.0), Weighted(update.statistics.total * 0, 1.0))
    return Contribution(Clip(clip * _SLACK).prepare(once), vote)
