"""Cuts text into words, also in scripts that are written without spaces."""

import unicodedata
from functools import cache
from typing import Any

from fedloom.errors import missing_extra

# In these scripts each character, with its marks, stands as a word.
UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}ー]"
_LETTERS = rf"[\w--{UNSPACED}]+"
_WORD = rf"{_LETTERS}(?:'{_LETTERS})*|[^\s\p{{C}}]\p{{M}}*"
_AFFIX = 3


@cache
def pattern(source: str) -> Any:
    with missing_extra("nlp", "Training on text"):
        import regex  # unlike re, it knows scripts, and keeps a vowel sign with its word
    return regex.compile(source, regex.V1)


def words_of(text: str) -> list[str]:
    return pattern(_WORD).findall(text.replace("\N{RIGHT SINGLE QUOTATION MARK}", "'"))


def entry(word: str) -> str:
    """A word as a vocabulary lists it."""
    return unicodedata.normalize("NFKC", word).lower()


def traits(word: str) -> tuple[str, str, str]:
    """Its shape, beginning and end, which tell something even of an unknown word. The spaces keep them from words."""
    kinds = ["A" if c.isupper() else "a" if c.isalpha() else "0" if c.isdigit() else c for c in word[:20]]
    shape = "".join(kind for kind, before in zip(kinds, ["", *kinds], strict=False) if kind != before)[:4]
    plain = entry(word)
    return f"shape {shape}", f"start {plain[:_AFFIX]}", f"end {plain[-_AFFIX:]}"
