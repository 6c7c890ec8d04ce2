"""The coordinator's way through a run. In regression it holds the key; otherwise it only keeps the journal."""

from typing import Any

import numpy as np

from fedloom.crypto import bfv
from fedloom.vertical.journal import Journal
from fedloom.vertical.letters import Decrypt, Ending, Key, Letter, MaskedSums, Products, RoundLine, Start
from fedloom.vertical.plan import Plan
from fedloom.vertical.post import JointError, Post


def coordinate(post: Post, plan: Plan, journal: Journal) -> dict[str, Any]:
    """Returns the summary. Each meeting has a key of its own."""
    history = post.receive(post.leader, Start).history
    journal.begin(history)
    secret = bfv.SecretKey() if plan.method.needs_coordinator else None
    if secret:
        post.send(post.parties, Key(secret.public))
    allowed = 1 if history else 2  # the first round also takes the first gradient
    while True:
        letter: Letter = post.receive(post.leader, Decrypt, RoundLine, Ending)
        if isinstance(letter, Ending):
            return letter.summary
        if isinstance(letter, RoundLine):
            history.append(letter.line)
            journal.add(letter.line)
            allowed = 1
        elif isinstance(letter, Decrypt):
            if not (secret and allowed and len(history) < plan.rounds):
                raise JointError(f"{post.leader} asks for more decryptions than the job has steps.")
            allowed -= 1
            _decrypt(post, secret, letter)


def _decrypt(post: Post, secret: bfv.SecretKey, step: Decrypt) -> None:
    for name in post.parties:
        vectors = post.receive(name, Products).vectors
        if sum(map(len, vectors)) > step.most:
            raise JointError(f"{name} asks for more decryptions than it has inputs.")
        post.send(name, MaskedSums(np.array([secret.sums(own, step.repeats) for own in vectors])))
