"""Dates and times as people write them."""

import calendar
import datetime
import re
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedloom.data.table import Array

_TIME = (
    r"^(?P<date>.*?)(?:(?:T|,? | at )(?P<hour>[01]?\d|2[0-3]):(?P<minute>[0-5]\d)(?::(?P<second>[0-6]\d(?:\.\d+)?))?"
    r"\p{Zs}?(?P<half>[AaPp][Mm])? ?(?:Z|UTC|GMT|(?P<sign>[+-])(?P<zone_hour>\d\d):?(?P<zone_minute>\d\d)?)?)?$"
)
_YEAR_FIRST = re.compile(r"(\d{4})([-/.])(\d\d?)\2(\d\d?)")
_YEAR_LAST = re.compile(r"(\d\d?)([-/.]) ?(\d\d?)\2 ?(\d{4}|\d\d)")
_MONTH_NAMES = "january february march april may june july august september october november december"
_MONTHS = {name[:size]: number for number, name in enumerate(_MONTH_NAMES.split(), 1) for size in (3, 4, 9)}
_NAMED = re.compile(
    r"(?:[a-z]+day,? |(?:mon|tue|wed|thu|fri|sat|sun),? )?"
    r"(?:(?P<day>\d\d?)(?:st|nd|rd|th|\.)?[- /]?(?P<month>[a-z]+)\.?"
    r"|(?P<month2>[a-z]+)\.?[- /](?P<day2>\d\d?)(?:st|nd|rd|th)?)"
    r"(?:,? |[-/])?(?P<year>(?<!\d)\d{4}|(?<!\d)\d\d)"
)
_LAST_SHORT_YEAR = 39  # 39 is 2039, and 40 is 1940


@dataclass(frozen=True)
class Candidates:
    """Distinct cells as seconds since 1970, or NaN, under each order of day and month."""

    seconds: dict[bool, Array]  # by whether the day comes first

    @classmethod
    def of(cls, cells: pa.Array) -> Candidates:
        parts = pc.extract_regex(cells, _TIME)

        def field(name: str) -> pa.Array:
            return pc.struct_field(parts, name).fill_null("")

        def number(name: str) -> Array:
            return pc.utf8_lpad(field(name), 1, "0").cast(pa.float64()).to_numpy()

        half = pc.utf8_lower(field("half")).to_numpy(zero_copy_only=False)
        hour = np.where(half == "", number("hour"), number("hour") % 12 + 12 * (half == "pm"))
        zone = (60 * number("zone_hour") + number("zone_minute")) * np.where(pc.equal(field("sign"), "-"), -1, 1)
        time = 60 * (60 * hour + number("minute") - zone) + number("second")
        dates = field("date").dictionary_encode()
        texts, codes = dates.dictionary.to_pylist(), dates.indices.to_numpy()
        return cls(
            {first: np.array([_midnight(text, first) for text in texts])[codes] + time for first in (True, False)}
        )

    def votes(self, counts: Array) -> dict[bool, int]:
        """For each order, how many rows can be read in it alone."""
        fits = {first: ~np.isnan(seconds) for first, seconds in self.seconds.items()}
        return {first: int(counts[fits[first] & ~fits[not first]].sum()) for first in fits}


def _midnight(text: str, day_first: bool) -> float:
    text = text.strip().lower()
    if found := _YEAR_FIRST.fullmatch(text):
        year, month, day = found[1], int(found[3]), int(found[4])
    elif found := _YEAR_LAST.fullmatch(text):
        if found[2] == "." and len(found[4]) == 2 and len(found[1] + found[3]) < 4:
            return np.nan  # a version number
        year, month, day = found[4], int(found[3]), int(found[1])
        if not day_first and found[2] != ".":  # where dots are used, the day comes first
            month, day = day, month
    elif found := _NAMED.fullmatch(text):
        year, month, day = (
            found["year"],
            _MONTHS.get(found["month"] or found["month2"], 0),
            int(found["day"] or found["day2"]),
        )
    else:
        return np.nan
    century = 0 if len(year) == 4 else 2000 if int(year) <= _LAST_SHORT_YEAR else 1900
    try:
        return calendar.timegm(datetime.date(century + int(year), month, day).timetuple())
    except ValueError:
        return np.nan
