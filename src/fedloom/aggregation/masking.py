"""Secure aggregation that survives drop-outs (Bonawitz et al. 2017, with the sparse graph of Bell et al. 2020).

A site sends its lanes plus a mask of its own, plus or minus one mask for each neighbour. The pairs' masks cancel. For
each site, its neighbours later reveal either the seed of its own mask, if its lanes arrived, or else the seed of its
pairs' masks; never both. A site that breaks a rule here raises ValueError.
"""

import random
from collections.abc import Collection, Mapping, Sequence

from fedloom.aggregation.rules import FEWEST_SITES
from fedloom.crypto import masks
from fedloom.crypto.masks import SEED_BYTES, KeyPair
from fedloom.data.table import Array
from fedloom.messages import Record

_REACH = 23  # neighbours on each side of the ring


class Keys(Record):
    channel: bytes
    mask: bytes


def threshold(neighbours: int) -> int:
    """A majority, so that no two stories about who dropped out can each collect enough shares."""
    return neighbours // 2 + 1


def has_enough(neighbourhood: Collection[str], present: Collection[str]) -> bool:
    return sum(site in present for site in neighbourhood) >= max(FEWEST_SITES, threshold(len(neighbourhood)))


def neighbourhoods(sites: Collection[str]) -> dict[str, list[str]]:
    """Each site's neighbours and itself, sorted: everyone, or a stretch of a secretly shuffled ring."""
    ring = random.SystemRandom().sample(sorted(sites), len(sites))
    steps = range(-min(_REACH, len(ring)), min(_REACH, len(ring)) + 1)
    return {site: sorted({ring[(place + step) % len(ring)] for step in steps}) for place, site in enumerate(ring)}


class Masker:
    """One site's part in one attempt at one sum. Each step can be taken once, and only in order."""

    def __init__(self, site: str, context: str) -> None:
        self._site, self._context = site, context
        self._own_seed, self._pair_seed = masks.new_seed(), masks.new_seed()
        self._channel, self._pairs = KeyPair(masks.new_seed()), KeyPair(self._pair_seed)
        self.keys = Keys(self._channel.public, self._pairs.public)
        self._steps = iter(["share", "mask", "unmask"])
        self._shares: dict[str, bytes] = {}  # of each neighbour's two seeds

    def share(self, neighbours: Mapping[str, Keys], bounds: Array) -> dict[str, bytes]:
        """A sealed share for each neighbour. Masks `bounds` in place, so that they add up if all neighbours answer."""
        self._begin("share")
        if len(neighbours) < FEWEST_SITES or vars(neighbours.get(self._site, self)) != vars(self.keys):
            raise ValueError(f"a masked sum of fewer than {FEWEST_SITES} sites, or one that lacks this site's keys")
        self._neighbours = dict(sorted(neighbours.items()))
        others = {site: keys for site, keys in neighbours.items() if site != self._site}
        self._secrets = {site: self._channel.agree(keys.channel, b"channel") for site, keys in others.items()}
        halves = (
            masks.split(s, threshold(len(neighbours)), len(neighbours)) for s in (self._own_seed, self._pair_seed)
        )
        shares = {site: own + pair for site, own, pair in zip(self._neighbours, *halves, strict=True)}
        self._shares[self._site] = shares[self._site]
        if len(bounds):
            keys = {site: masks.derive(secret, b"bounds") for site, secret in self._secrets.items()}
            masks.apply_masks([bounds], *_signed(self._site, keys))
        return {site: masks.seal(self._secrets[site], shares[site], self._route(self._site, site)) for site in others}

    def mask(self, sealed: Mapping[str, bytes], lanes: Sequence[Array]) -> None:
        """In place. `sealed` has what each neighbour that is still there made for this site."""
        self._begin("mask")
        if not (sealed.keys() <= self._secrets.keys() and has_enough(self._neighbours, [self._site, *sealed])):
            raise ValueError("masks shared with too few sites")
        for site, share in sealed.items():
            self._shares[site] = masks.unseal(self._secrets[site], share, self._route(site, self._site))
        added, taken = _signed(self._site, {s: self._pairs.agree(self._neighbours[s].mask, b"pair") for s in sealed})
        masks.apply_masks(lanes, [*added, masks.derive(self._own_seed, b"own")], taken)

    def unmask(self, arrived: Collection[str]) -> dict[str, bytes]:
        self._begin("unmask")
        if self._site not in arrived or not has_enough(self._neighbours, self._shares.keys() & set(arrived)):
            raise ValueError("the unmasking of a sum of too few sites")
        return {
            site: both[:SEED_BYTES] if site in arrived else both[SEED_BYTES:] for site, both in self._shares.items()
        }

    def _begin(self, step: str) -> None:
        if next(self._steps, None) != step:
            self._steps = iter([])
            raise ValueError("a step of secure aggregation twice, or out of order")

    def _route(self, sender: str, receiver: str) -> bytes:
        return repr((self._context, sender, receiver)).encode()


def strip_masks(
    lanes: Sequence[Array],
    graph: Mapping[str, Sequence[str]],
    keys: Mapping[str, Keys],
    arrived: Collection[str],
    revealed: Mapping[str, Mapping[str, bytes]],
) -> bool:
    """The server's part, in place. `keys` has the sites that shared. False if too few shares were revealed."""
    added: list[bytes] = []
    taken: list[bytes] = []
    for site in keys:
        circle = graph[site]
        shares = [(place, revealed[other][site]) for place, other in enumerate(circle) if other in revealed]
        if len(shares) < threshold(len(circle)):
            return False
        seed = masks.combine(dict(shares[: threshold(len(circle))]))
        if site in arrived:
            taken.append(masks.derive(seed, b"own"))
            continue
        if (pair := KeyPair(seed)).public != keys[site].mask:
            return False
        # What the missing site would have applied cancels what its neighbours did.
        more, fewer = _signed(
            site, {other: pair.agree(keys[other].mask, b"pair") for other in circle if other in arrived}
        )
        added, taken = added + more, taken + fewer
    masks.apply_masks(lanes, added, taken)
    return True


def _signed(site: str, keys: Mapping[str, bytes]) -> tuple[list[bytes], list[bytes]]:
    """The masks that `site` adds, and those that it subtracts."""
    return [key for other, key in keys.items() if site < other], [key for other, key in keys.items() if site > other]
