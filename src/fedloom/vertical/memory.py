"""What a party keeps so that a run can resume, and how the parties agree on where it does."""

import secrets
from pathlib import Path
from typing import Any

import numpy as np

from fedloom import codec
from fedloom.errors import FedloomError
from fedloom.messages import Record
from fedloom.storage import write_atomically, writing
from fedloom.vertical.basis import Tensors
from fedloom.vertical.letters import Opening, Start
from fedloom.vertical.post import COORDINATOR, JointError, Post


class PartyMemory(Record):
    """The leader stores a round last, so that the others are never behind it, and at most one round ahead."""

    identity: dict[str, Any]
    run: str
    train: np.ndarray  # the shared rows, in the common order
    test: np.ndarray
    states: dict[int, Tensors]  # of the last two rounds
    warnings: list[str]
    last_round: int | None = None  # once the method has nothing left to do
    history: tuple[dict[str, Any], ...] = ()  # at the leader

    @staticmethod
    def read(private: Path, identity: dict[str, Any]) -> PartyMemory | None:
        """None also for a run with other rows that never got past aligning."""
        memory: PartyMemory | None = codec.read(path) if (path := private / "memory").exists() else None
        if memory and memory.identity != identity and max(memory.states):
            raise FedloomError(f"{private} holds a run with other rows or settings. Choose another --out.")
        return memory if memory and memory.identity == identity else None

    def write(self, private: Path) -> None:
        with writing(private):
            private.mkdir(0o700, parents=True, exist_ok=True)
        write_atomically(private / "memory", codec.encode(self), secret=True)


def agree_on_start(post: Post, memory: PartyMemory | None, has_test: bool) -> Start:
    own = Opening(memory.run, list(memory.states), has_test) if memory else Opening("", [], has_test)
    if not post.leads:
        post.send(post.leader, own)

    def decide() -> Start:
        openings, history = {post.name: own} | post.gather(Opening), list(memory.history) if memory else []
        if len({opening.has_test for opening in openings.values()}) > 1:
            lacking = ", ".join(name for name, opening in openings.items() if not opening.has_test)
            raise JointError(f"Some parties name a test file, but not {lacking}. All or none need one.")
        if all(opening.run == own.run and len(history) in opening.rounds for opening in openings.values()):
            return Start(own.run, history, True)
        if ahead := [name for name, opening in openings.items() if max(opening.rounds, default=0)]:
            others = ", ".join(name for name, opening in openings.items() if opening.run != openings[ahead[0]].run)
            raise JointError(
                f"{ahead[0]} has trained in a run that {others or 'another party'} has not stored as far. To resume, "
                "each party needs the --out that it had before; to start anew, each needs a new one."
            )
        return Start(secrets.token_hex(16), [], False)

    return post.announce(decide, Start, also=[COORDINATOR])
