"""A party's ids, and what their spelling tells about why two parties' ids do not meet."""

import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from fedloom.data.table import Table
from fedloom.errors import FedloomError

MOST_IDS = 50_000_000
_TRAITS = {
    "zeros": r"^0\d+$",
    "capitals": r"[A-Z]",
    "small letters": r"[a-z]",
    "fraction": r"^\d+[.,]0+$",
    "exponent": r"^\d[.,]\d*[Ee]\+?\d+$",
    "other signs": r"[^0-9\n]",
}
_SHORTENED = re.compile(r"^\d([.,]\d+)?[Ee]\+[1-9]\d$")
_ROUNDED = re.compile(r"^\d{15}0+$")
_AS_TEXT = "Export the ids again, as text."


@dataclass(frozen=True)
class Spelling:
    traits: frozenset[str]
    length: int  # the commonest

    @classmethod
    def of(cls, ids: Sequence[str]) -> Spelling:
        lines = "\n".join(ids)
        traits = frozenset(name for name, pattern in _TRAITS.items() if re.search(pattern, lines, re.MULTILINE))
        lengths = Counter(map(len, ids))
        return cls(traits, max(sorted(lengths), key=lengths.__getitem__))


def read_ids(table: Table, column: str) -> list[str]:
    """Ids are compared as text in Unicode's form NFC, without the spaces around them."""
    if len(table) > MOST_IDS:
        raise FedloomError(f"{table.name} has {len(table):,} rows. A party can have at most {MOST_IDS:,}.")
    if isinstance(numbers := table.column(column), np.ndarray) and numbers.dtype.kind == "f":
        is_rounded = abs(numbers) >= 2 ** (np.finfo(numbers.dtype).nmant + 1)
        table.refuse(is_rounded, f"the id in {column!r} is stored as a number that has lost digits. {_AS_TEXT}")
    normal = partial(unicodedata.normalize, "NFC")
    text = table.text(column).renamed(lambda name: normal(name.strip()) or None)
    if (is_empty := text.codes < 0).any():
        raise table.error_at(
            int(is_empty.argmax()),
            f"the id in {column!r} is empty. In all, {is_empty.sum():,} of {len(table):,} rows have none; a total, a "
            "note or a failed lookup leaves such rows. Fill them in, or remove them.",
        )
    if any(_SHORTENED.search(name) for name in text.names):
        is_shortened = np.array([bool(_SHORTENED.search(name)) for name in text.names])[text.codes]
        raise table.error_at(
            int(is_shortened.argmax()),
            f"the id in {column!r} has lost digits, as a long number does in a spreadsheet. "
            f"In all, {is_shortened.sum():,} rows have such an id. {_AS_TEXT}",
        )
    is_repeat = np.ones(len(table), bool)
    is_repeat[np.unique(text.codes, return_index=True)[1]] = False
    if is_repeat.any():
        name = text.names[text.codes[row := int(is_repeat.argmax())]]
        cause = (
            f"A spreadsheet has probably rounded them. {_AS_TEXT}"
            if _ROUNDED.search(name)
            else "If the file has several rows for one person, merge them into one; or name another column in data.id."
        )
        raise table.error_at(
            row, f"the id {name[:60]!r} is repeated. In all, {is_repeat.sum():,} rows repeat an earlier id. {cause}"
        )
    return text.values().tolist()


def mismatch(spellings: Mapping[str, Spelling]) -> str | None:
    """A sentence on how the first party's ids are written otherwise than another's."""
    (first, own), *others = spellings.items()
    for second, other in others:
        for (one, has), (two, lacks) in (((first, own), (second, other)), ((second, other), (first, own))):
            only = has.traits - lacks.traits
            if "exponent" in only or "fraction" in only:
                form = "1.2E+17" if "exponent" in only else "7.0"
                return f"{one} has ids in the form {form}, as a spreadsheet or a data frame writes numbers. {_AS_TEXT}"
            if "zeros" in only and "other signs" not in lacks.traits:
                return f"{one} has ids with leading zeros and {two} has none, as if lost in a spreadsheet. {_AS_TEXT}"
            if (case := only & {"capitals", "small letters"}) and lacks.traits & {"capitals", "small letters"}:
                return f"The letter case may differ: ids have {min(case)} at {one}, but none at {two}."
    return None


def likely_cause(spellings: Mapping[str, Spelling]) -> str:
    if cause := mismatch(spellings):
        return cause
    if len({own.length for own in spellings.values()}) > 1:
        lengths = ", ".join(f"{own.length} at {name}" for name, own in spellings.items())
        return f"Most ids have so many characters: {lengths}. Check for a prefix, or for another kind of id."
    return "Check that all parties use the same kind of id, and write it alike: letter case and leading zeros count."
