"""SecureBoost (Cheng et al. 2021) on packed BFV, with the label holder's key.

Unlike in the paper, no other party is told which rows a node has, since rows that share a leaf mostly share a label.
The encrypted gradients of the rows outside a node are zero instead.
"""

import itertools
from collections.abc import Iterator
from typing import Annotated

import numpy as np
from pydantic import Field

from fedloom import seeds
from fedloom.crypto import bfv
from fedloom.data.table import Array
from fedloom.job.schema import NonNegative, Positive
from fedloom.vertical import trees
from fedloom.vertical.basis import Tensors
from fedloom.vertical.letters import Chosen, Count, Encrypted, Key, Products, Sides
from fedloom.vertical.method import Labels, Method, Round, Study
from fedloom.vertical.post import Post
from fedloom.vertical.splits import NO_SPLITS, goes_left, possible_splits, some_splits

Offer = tuple[Array, Array, bool]  # the rows and splits among which a tree is sought, and whether they are new
_LEAST_NODE_ROWS = 40  # sums over fewer would tell the leader single rows' sides
_LEAST_SHARE = 1e-6


class SecureBoost(Method):
    depth: Annotated[int, Field(ge=1, le=8)] = 3
    lr: Annotated[float, Field(gt=0, le=1)] = 0.3
    bins: Annotated[int, Field(ge=2, le=256)] = 32
    l2: Positive = 1.0
    least_weight: NonNegative = 2.0
    search_rows: Annotated[int, Field(ge=100, le=1 << 20)] = 32_768
    search_splits: Annotated[int, Field(ge=1, le=100_000)] = 600

    usual_rounds = 30
    leader_learns = (
        "for each unnamed split of the others, sums of its own gradients over each node's rows; and for the splits "
        "that it chooses, the side on which each shared row lies"
    )
    helper_learns = "which of its own splits are chosen, the number of nodes on each level, and the number of classes"

    def rounds(self, post: Post, study: Study, state: Tensors, done: int) -> Iterator[Round]:
        offers = self._offers(study, done)
        if study.labels:
            return self._lead(post, study.shared, study.labels, offers, state)
        return self._help(post, study.shared, offers, state.get("splits", NO_SPLITS))

    def model(self, post: Post, study: Study, state: Tensors) -> Tensors:
        return {name: own for name, own in state.items() if name != "margins"}

    def outputs(self, post: Post, model: Tensors, inputs: Array) -> Array:
        own = goes_left(inputs, model["splits"])
        if not post.leads:
            post.send(post.leader, _sides_letter(own))
            return own
        sides = [own, *(_sides_in(letter, len(inputs)) for letter in post.gather(Sides).values())]
        pairs = zip(model["nodes"], model["leaves"], strict=True)
        margins = model["start"] + sum(leaves[trees.leaves_of(nodes, sides)] for nodes, leaves in pairs)
        return trees.as_logits(margins) if model["has_classes"][0] else margins

    def facts(self, state: Tensors) -> dict[str, int]:
        return {"splits": len(state["splits"])}

    def _offers(self, study: Study, done: int) -> Iterator[Offer]:
        possible, count = possible_splits(study.shared, self.bins), len(study.shared)
        varies = count > self.search_rows or len(possible) > self.search_splits
        for tree in itertools.count(done):
            rng = seeds.stream(study.seed, "tree", tree)
            rows = np.sort(rng.permutation(count)[: self.search_rows])
            yield rows, some_splits(possible, self.search_splits, rng), varies or tree == done

    def _help(self, post: Post, inputs: Array, offers: Iterator[Offer], used: Array) -> Iterator[Round]:
        key = bfv.PublicKey(post.receive(post.leader, Key).key)
        for rows, splits, is_new in offers:
            post.send(post.leader, Count(len(splits)))
            if is_new:
                matrix = _matrix(goes_left(inputs[rows], splits))
            for _ in range(self.depth):
                vectors = post.receive(post.leader, Encrypted).vectors
                post.send(post.leader, Products([matrix.times(own, key, is_hidden=False)[0] for own in vectors]))
                chosen = splits[post.receive(post.leader, Chosen).candidates]
                post.send(post.leader, _sides_letter(goes_left(inputs, chosen)))
                used = np.concatenate([used, chosen])
            yield Round({"splits": used})

    def _lead(
        self, post: Post, inputs: Array, labels: Labels, offers: Iterator[Offer], state: Tensors
    ) -> Iterator[Round]:
        secret, targets = bfv.SecretKey(), labels.columns(labels.shared)
        post.send(post.helpers, Key(secret.public))
        state = state or self._start(targets, labels.has_classes)
        for rows, splits, _ in offers:
            gradients, weights, _ = trees.derivatives(state["margins"], targets, labels.has_classes)
            search = _Search(post, secret, inputs, rows, splits, trees.Moments.of(gradients[rows], weights[rows]))
            nodes, leaves, own = self._grow(search, state["nodes"])
            values = self.lr * trees.leaf_values(leaves, 2**self.depth, gradients, weights, self.l2)
            grown = {"splits": own, "nodes": nodes[None], "leaves": values[None]}
            state = state | {name: np.concatenate([state[name], more]) for name, more in grown.items()}
            state["margins"] = state["margins"] + values[leaves]
            yield Round(state, trees.derivatives(state["margins"], targets, labels.has_classes)[2])

    def _start(self, targets: Array, has_classes: bool) -> Tensors:
        start, outputs = targets.mean(0), targets.shape[1]
        if has_classes:
            start = np.log(start + _LEAST_SHARE) - (np.log(1 - start + _LEAST_SHARE) if outputs == 1 else 0)
        return {
            "has_classes": np.array([has_classes]),
            "start": start,
            "margins": np.broadcast_to(start, targets.shape),
            "splits": NO_SPLITS,
            "nodes": np.zeros((0, 2**self.depth - 1, 2), np.int64),
            "leaves": np.zeros((0, 2**self.depth, outputs)),
        }

    def _grow(self, search: _Search, earlier: Array) -> tuple[Array, Array, Array]:
        """The tree's nodes, each row's leaf, and the leader's own splits in it."""
        nodes, places = np.full((2**self.depth - 1, 2), -1), np.zeros(len(search.inputs), np.int64)
        numbers = [itertools.count(np.count_nonzero(earlier[..., 0] == party)) for party in range(len(search.counts))]
        own, level, sums, units = [NO_SPLITS], [0], dict[int, Array](), search.moments.units
        for _ in range(self.depth):
            members = {node: places[search.rows] == node for node in level}
            level = [node for node in level if members[node].sum() >= _LEAST_NODE_ROWS]
            # A right child's sums are its parent's less its sibling's.
            asked = [node for node in level if node % 2 or node - 1 not in level]
            sums |= zip(asked, search.sums([members[node] for node in asked]), strict=True)
            sums |= {node: sums[(node - 1) // 2] - sums[node - 1] for node in level if node not in asked}
            best = {}
            for node in level:
                whole = search.moments.values[members[node]].sum(0) * units
                if (found := trees.best_split(sums[node] * units, whole, self.l2, self.least_weight)) is not None:
                    best[node] = search.owner_of(found)
            is_right = np.zeros(len(places), bool)
            for (node, (party, split)), is_left in zip(best.items(), search.sides(list(best.values())), strict=True):
                nodes[node] = party, next(numbers[party])
                own += [search.splits[[split]]] if party == 0 else []
                is_right |= (places == node) & ~is_left
            places = 2 * places + 1 + is_right
            level = [2 * node + child for node in best for child in (1, 2)]
        return nodes, places - len(nodes), np.concatenate(own)


class _Search:
    """The leader's questions, for one tree, about the splits of all parties laid end to end."""

    def __init__(
        self, post: Post, secret: bfv.SecretKey, inputs: Array, rows: Array, splits: Array, moments: trees.Moments
    ) -> None:
        self.inputs, self.rows, self.splits, self.moments = inputs, rows, splits, moments
        self.counts = [len(splits), *(letter.count for letter in post.gather(Count).values())]
        self._post, self._secret, self._key = post, secret, bfv.PublicKey(secret.public)
        self._own_sides = goes_left(inputs[rows], splits)

    def owner_of(self, place: int) -> tuple[int, int]:
        """The party, and its own number for the split."""
        party = int(np.searchsorted(np.cumsum(self.counts), place, side="right"))
        return party, place - sum(self.counts[:party])

    def sums(self, nodes: list[Array]) -> list[Array]:
        """For each node, given as a mask of rows: the moments' sums to the left of each split."""
        vectors = [vector for node in nodes for vector in self.moments.packed(node)]
        helpers = zip(self._post.helpers, self.counts[1:], strict=True)
        shapes = {name: (count, bfv.best_repeats(len(self.rows), count)) for name, count in helpers}
        for name, (_, repeats) in shapes.items():
            self._post.send(name, Encrypted([self._key.encrypt(own, repeats) for own in vectors]))
        parts = [[self.moments.sums(self._own_sides, node) for node in nodes]]
        for name, (count, repeats) in shapes.items():
            sums = [self._secret.sums(own, repeats)[:count] for own in self._post.receive(name, Products).vectors]
            parts.append(list(map(trees.unpacked, np.reshape(sums, (len(nodes), self.moments.outputs, count)))))
        return list(map(np.concatenate, zip(*parts, strict=True)))

    def sides(self, chosen: list[tuple[int, int]]) -> list[Array]:
        """For each party and split: which of all training rows go left."""
        own, *others = ([split for owner, split in chosen if owner == party] for party in range(len(self.counts)))
        for name, splits in zip(self._post.helpers, others, strict=True):
            self._post.send(name, Chosen(splits))
        letters = self._post.gather(Sides).values()
        sides = [goes_left(self.inputs, self.splits[own]), *(_sides_in(own, len(self.inputs)) for own in letters)]
        waiting = [iter(own.T) for own in sides]
        return [next(waiting[party]) for party, _ in chosen]


def _matrix(sides: Array) -> bfv.Matrix:
    return bfv.Matrix(lambda rows, splits: sides[rows, splits], sides.shape, bfv.best_repeats(*sides.shape))


def _sides_letter(sides: Array) -> Sides:
    return Sides(np.packbits(sides, axis=0))


def _sides_in(letter: Sides, rows: int) -> Array:
    return np.unpackbits(letter.bits, axis=0)[:rows].astype(bool)
