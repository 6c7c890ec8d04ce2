"""The parties meet again, each with its part of a finished model and its new rows."""

import logging
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from fedloom.data.table import Array
from fedloom.vertical.alignment import align
from fedloom.vertical.basis import linear_scores
from fedloom.vertical.holding import Holding
from fedloom.vertical.letters import Opening, Start
from fedloom.vertical.linear import calibrated
from fedloom.vertical.part import ModelPart
from fedloom.vertical.post import JointError, Post
from fedloom.vertical.scoring import scores, spread_out

log = logging.getLogger("fedloom")

Purpose = Literal["predict", "evaluate"]


@dataclass(frozen=True)
class Answer:
    """All but the count are for the party that holds the target."""

    shared: int
    columns: dict[str, Array] | None = None
    evaluation: dict[str, Any] | None = None


@dataclass(frozen=True)
class Query:
    part: ModelPart
    purpose: Purpose
    holding: Holding
    inputs: Array

    @classmethod
    def read(cls, part: ModelPart, purpose: Purpose, source: Any, changes: dict[str, Any]) -> Query:
        leads, target = part.party == part.parties[0], part.target
        is_alone = purpose == "predict" and not leads and target is not None
        holding = Holding.read(f"{part.party}'s rows", source, part.data(changes), needs_ids=not is_alone)
        if purpose == "evaluate" and target and (leads or holding.table.find(target.column)):
            holding = holding.labelled(keeps_all=False)
            target.encode(holding.table)
        inputs = part.columns.encode(holding.table)
        for surprise in part.columns.surprises(inputs):
            log.warning(f"{holding.table.name}: {surprise}.")
        return cls(part, purpose, holding, inputs)

    @property
    def can_answer_alone(self) -> bool:
        """A student's model needs no other party, unless for the labels."""
        part = self.part
        if part.party == part.parties[0] or part.target is None:
            return False
        return self.purpose == "predict" or self.holding.table.find(part.target.column) is not None

    def meet(self, post: Post) -> Answer:
        with post.sharing_objections():
            run = self._agree(post)
            alignment = align(post, self.holding.ids, run, least=int(self.purpose == "evaluate"))
            outputs = self.part.method.outputs(post, self.part.tensors, self.inputs[alignment.rows])
        if not post.leads:
            return Answer(len(alignment.rows))
        lacking = np.array([~own for own in alignment.found.values()]).T
        kinds, places = np.unique(lacking, axis=0, return_inverse=True)
        reasons = [", ".join(np.compress(kind, post.helpers).tolist()) for kind in kinds]
        notes = np.array([f"no row with this id at {own}" if own else None for own in reasons], object)
        return self._answer(outputs, alignment.rows, {"reason": notes[places.ravel()]})

    def answer_alone(self) -> Answer:
        outputs = calibrated(self.part.tensors, linear_scores(self.part.tensors, self.inputs))
        return self._answer(outputs, np.arange(len(outputs)), {})

    def _agree(self, post: Post) -> str:
        if not post.leads:
            post.send(post.leader, Opening(self.part.run, [], False))

        def start() -> Start:
            if others := [name for name, own in post.gather(Opening).items() if own.run != self.part.run]:
                raise JointError(f"The part of {', '.join(others)} is of another model than that of {post.name}.")
            return Start(self.part.run, [], False)

        return post.announce(start, Start).run

    def _answer(self, outputs: Array, rows: Array, notes: dict[str, Array]) -> Answer:
        holding, target = self.holding, self.part.target
        assert target
        if self.purpose == "evaluate":
            evaluation = {"rows": len(rows)} | scores(target, outputs, holding.table.take(rows))
            return Answer(len(rows), evaluation=evaluation)
        ids = {str(holding.data.id): np.array(holding.ids, object)} if holding.ids else {}
        return Answer(len(rows), ids | spread_out(target, outputs, rows, len(holding.table)) | notes)


def who_learns_what(part: ModelPart) -> str:
    leader, *helpers = part.parties
    shown = "the sum of the others' scores" if part.method.shows_scores else "its side of each split that the trees use"
    return (
        f"{leader} learns which of its ids are in the file of {', '.join(helpers)}, how many rows each file has, "
        f"and for each shared row {shown}. It alone gets the result. The others learn which of their ids all parties "
        f"have, and how many rows {leader} has. Nobody learns any other id."
    )
