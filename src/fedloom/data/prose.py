"""Tells free text from names, codes and numbers."""

import re
from collections.abc import Sequence

_SAMPLE = 300
_FEWEST_WORDS = 3.5
_LONGEST = 2000
# Chinese, Japanese and Thai leave no spaces: two of their characters count as a word.
_WORD = re.compile(r"[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]{1,2}|(?<!\S)[^\w\s]*[^\W\d_]")


def spaced(count: int) -> slice:
    """Picks a sample from that many rows."""
    return slice(None, None, 1 + count // _SAMPLE)


def mean_words(texts: Sequence[str | None]) -> float:
    sample = _sample(texts)
    return sum(len(_WORD.findall(text[:_LONGEST])) for text in sample) / max(1, len(sample))


def mostly_distinct(texts: Sequence[str | None]) -> bool:
    return 2 * len(set(sample := _sample(texts))) > len(sample)


def is_prose(texts: Sequence[str | None]) -> bool:
    return mostly_distinct(texts) and mean_words(texts) >= _FEWEST_WORDS


def _sample(texts: Sequence[str | None]) -> list[str]:
    return [text for text in texts[spaced(len(texts))] if text]
