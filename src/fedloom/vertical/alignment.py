"""Private set intersection by Diffie-Hellman blinding, between the leader and each other party."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedloom.crypto.blinding import Blinder
from fedloom.data.table import Array
from fedloom.vertical.ids import Spelling, likely_cause, mismatch
from fedloom.vertical.letters import BlindedIds, SharedIds, Tags
from fedloom.vertical.post import JointError, Post

log = logging.getLogger("fedloom")

_TAG_BYTES = 16


@dataclass(frozen=True)
class Alignment:
    rows: Array  # this party's, in the order of the ids, which is the same at all parties
    found: dict[str, Array]  # at the leader: which of its rows each other party has
    warnings: list[str]  # at the leader


def align(post: Post, ids: Sequence[str], run: str, least: int) -> Alignment:
    """Refuses fewer than `least` shared ids, before any party but the leader learns which they are."""
    blinder, spelling = Blinder(), Spelling.of(ids)
    points = blinder.blind(ids, run.encode())
    order = np.argsort(_tags(points))  # a secret order, since the points look random
    letter = BlindedIds(points[order], sorted(spelling.traits), spelling.length)
    post.send(post.helpers if post.leads else post.leader, letter)
    found, warnings = dict[str, Array](), list[str]()
    if post.leads:
        shared, found, warnings = _match(post, blinder, order, spelling, least)
    else:
        theirs = blinder.blind_again(post.receive(post.leader, BlindedIds).points)
        post.send(post.leader, Tags(theirs[:, :_TAG_BYTES]))
        shared = order[post.receive(post.leader, SharedIds).places]
    return Alignment(np.array(sorted(shared.tolist(), key=ids.__getitem__), np.int64), found, warnings)


def _match(
    post: Post, blinder: Blinder, order: Array, own: Spelling, least: int
) -> tuple[Array, dict[str, Array], list[str]]:
    letters, places = post.gather(BlindedIds), {}
    for name, letter in letters.items():
        theirs, ours = _tags(blinder.blind_again(letter.points)), _tags(post.receive(name, Tags).tags)
        _, here, there = np.intersect1d(ours, theirs, assume_unique=True, return_indices=True)
        places[name] = np.full(len(order), -1)
        places[name][order[here]] = there
    found = {name: own >= 0 for name, own in places.items()}
    shared = np.flatnonzero(np.all(list(found.values()), axis=0))
    spellings = {post.name: own} | {name: Spelling(frozenset(x.traits), x.length) for name, x in letters.items()}
    sizes = {post.name: len(order)} | {name: len(letter.points) for name, letter in letters.items()}
    counts = f"The parties share {len(shared):,} ids ({', '.join(f'{name} has {n:,}' for name, n in sizes.items())})"
    may_miss, warnings = len(shared) < min(sizes.values()), []
    if len(shared) < least:
        cause = likely_cause(spellings) if may_miss else "No id is missed, so the files need more rows."
        raise JointError(f"{counts}, but need at least {least:,}. {cause}")
    if not len(shared) or (may_miss and mismatch(spellings)):
        warnings.append(f"{counts}, and may miss some. {likely_cause(spellings)}")
        log.warning(warnings[0])
    for name, there in places.items():
        post.send(name, SharedIds(np.sort(there[shared])))
    return shared, found, warnings


def _tags(points: Array) -> Array:
    return np.ascontiguousarray(points[:, :_TAG_BYTES]).view(f"S{_TAG_BYTES}").ravel()
