"""Everything that parties and the coordinator say to each other. `meaning` is for a party's log of what it sent."""

from typing import Any, ClassVar

import numpy as np

from fedloom.messages import Message


class Letter(Message):
    meaning: ClassVar[str]


class Objection(Letter):
    meaning = "why the parties cannot go on"
    reason: str


class Opening(Letter):
    meaning = "which run and rounds this party has stored, and whether it has a test file"
    run: str
    rounds: list[int]
    has_test: bool


class Start(Letter):
    meaning = "the run's random name, and its rounds so far"
    run: str
    history: list[dict[str, Any]]
    is_aligned: bool


class BlindedIds(Letter):
    meaning = "blinded ids, and how the ids are written: letter case, leading zeros, the usual length"
    points: np.ndarray
    traits: list[str]
    length: int


class Tags(Letter):
    meaning = "the other party's blinded ids, blinded again"
    tags: np.ndarray


class SharedIds(Letter):
    meaning = "which of the other party's blinded ids all parties have"
    places: np.ndarray


class Count(Letter):
    meaning = "a number of columns, splits or outputs"
    count: int


class Key(Letter):
    meaning = "a public key"
    key: bytes


class Encrypted(Letter):
    meaning = "encrypted vectors"
    vectors: list[list[bytes]]


class Products(Letter):
    meaning = "encrypted and masked sums over rows"
    vectors: list[list[bytes]]


class Decrypt(Letter):
    meaning = "that a step begins, and its size"
    repeats: int
    most: int  # ciphertexts from each party


class MaskedSums(Letter):
    meaning = "the other party's sums, decrypted but still masked"
    sums: np.ndarray


class MaskSeed(Letter):
    meaning = "the seed of a mask"
    seed: bytes


class Addend(Letter):
    meaning = "a share of a row's score or of a step's length; masked if there are three parties or more"
    values: np.ndarray


class Total(Letter):
    meaning = "numbers that give a step's length"
    values: np.ndarray


class Chosen(Letter):
    meaning = "which of the other party's splits a tree uses"
    candidates: list[int]


class Sides(Letter):
    meaning = "for each split that a tree uses, the side on which each shared row lies"
    bits: np.ndarray


class Legend(Letter):
    meaning = "the label's name and classes, and how scores become predictions"
    target: dict[str, Any]
    tensors: dict[str, np.ndarray]


class Stored(Letter):
    meaning = "that the round is stored, and its bytes"
    sent: int


class RoundLine(Letter):
    meaning = "a round's training loss, seconds and bytes"
    line: dict[str, Any]


class Closing(Letter):
    meaning = "this party's numbers of rows and columns, and a hash of its part of the model"
    facts: dict[str, int]
    digest: str


class Ending(Letter):
    meaning = "the summary: counts, and scores over all test rows"
    summary: dict[str, Any]
