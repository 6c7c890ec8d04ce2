"""The server's half of the federated preprocessing step: statistics from the sums of the owners' answers."""

import logging
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedloom.data.table import Array
from fedloom.tasks.holder import COMMON, HASH_BITS, Subject, name_fields, name_hash, number_places
from fedloom.tasks.layout import Layout

log = logging.getLogger("fedloom")


@dataclass(frozen=True)
class Survey:
    layout: Layout
    ask: Callable[..., Any]  # puts a question of `Holder`, with its arguments, to all owners, and adds their answers
    fewest_rows: int = 0  # no statistic of fewer rows is asked for


def scaling(survey: Survey, subject: Subject) -> dict[str, tuple[Array, Array, Array]]:
    """For each column of numbers: the mean, the standard deviation (1 where constant) and whether there are gaps."""
    if not (places := list(number_places(survey.layout, subject))):
        return {}
    wanted = np.ones(places[-1][1].stop, bool)
    if survey.fewest_rows:
        wanted = survey.ask("sums", subject, ~wanted)[1] >= survey.fewest_rows
    rows, counts, totals = survey.ask("sums", subject, wanted)
    means = totals / np.maximum(counts, 1)
    # A second pass, because sums of raw squares cancel for values such as time stamps.
    deviations = np.sqrt(survey.ask("squares", subject, wanted, means) / np.maximum(counts, 1))
    deviations = np.where(deviations > 1e-12 * abs(means), deviations, 1.0)
    deviations[~wanted & (counts > 0)] = sys.float_info.max  # which scales every value to nothing
    if scarce := [field.name for field, place in places if counts[place].any() and not wanted[place].any()]:
        log.warning(f"Not used, since fewer than {survey.fewest_rows} rows have a value: {', '.join(scarce)}.")
    return {field.name: (means[place], deviations[place], counts[place] < rows) for field, place in places}


def pixel_scaling(survey: Survey) -> tuple[Array, Array]:
    """Each channel's mean and standard deviation."""
    count, total, squares = survey.ask("pixels")
    deviation = np.sqrt((squares / count - (total / count) ** 2).clip(min=0))
    return total / count, np.where(deviation > 1e-3 * abs(total / count), deviation, 1.0)


def common_names(survey: Survey, subject: Subject) -> dict[str, dict[str, int]]:
    """For each column of names, the count of each that is seen `COMMON` times or more. No other is ever spelt."""
    fields = name_fields(survey.layout, subject)
    found: dict[str, dict[str, int]] = {field.name: {} for field in fields}
    hashes = np.zeros(1 if fields else 0, np.int64)
    for level in range(len(HASH_BITS)):
        if not len(hashes):
            return found
        table = survey.ask("name_counts", subject, level, hashes)
        prefixes, endings = np.nonzero(table >= COMMON)
        hashes, counts = hashes[prefixes] * table.shape[1] + endings, table[prefixes, endings]
    if not len(hashes):
        return found
    lengths = survey.ask("name_lengths", subject, hashes) // counts
    letters = survey.ask("name_letters", subject, hashes, lengths) // counts.repeat(lengths)
    for own, count, word in zip(hashes, counts, np.split(letters.astype(np.uint8), lengths.cumsum()), strict=False):
        if name_hash(text := word.tobytes()) == own:  # else two names share all 42 bits
            index, _, name = text.decode().partition(" ")
            found[fields[int(index)].name][name] = int(count)
    return found


def common_words(survey: Survey, with_traits: bool) -> dict[str, int]:
    """The count of each word that is seen `COMMON` times or more, and by more than one owner."""
    subject: Subject = "words and traits" if with_traits else "words"
    (words,) = common_names(survey, subject).values()
    by_hash = dict(sorted((name_hash(f"0 {word}".encode()), word) for word in words))
    totals = survey.ask("name_totals", subject, np.array(list(by_hash), np.int64)).tolist() if words else []
    return dict(zip(by_hash.values(), totals, strict=True))
