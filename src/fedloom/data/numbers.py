"""Numbers as people write them: either decimal mark, grouped thousands, currency, per cent and units."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedloom.data.table import Array

_SHAPE = r"^[+-]?((\d+|[1-9]\d{0,2}([GROUP ']\d{3})+|[1-9]\d?(GROUP\d\d)+GROUP\d{3})(MARK\d*)?|MARK\d+)([eE][+-]?\d+)?$"
_PATTERNS = {
    ".": _SHAPE.replace("MARK", r"\.").replace("GROUP", ","),
    ",": _SHAPE.replace("MARK", ",").replace("GROUP", r"\."),
}
_CURRENCY = r"[$€£¥₹]|USD|EUR|GBP|CHF"
_PARTS = rf"^(?P<sign>[+-]?) ?(?P<before>{_CURRENCY})? ?(?P<digits>.*?)(?P<after> ?(?:{_CURRENCY}|%)| [\pL°/]+\d?)?$"
_EXACT_FROM = 1 << 20


@dataclass(frozen=True)
class Candidates:
    """Distinct cells, taken apart."""

    digits: pa.Array
    units: Array
    fits: dict[str, Array]  # by decimal mark

    @classmethod
    def of(cls, cells: pa.Array) -> Candidates:
        cells = pc.utf8_normalize(cells, "NFKC")
        for pattern, replacement in (
            ("\N{MINUS SIGN}|^\N{EN DASH}", "-"),
            ("\N{RIGHT SINGLE QUOTATION MARK}", "'"),
            (r"^\((.*)\)$", r"-\1"),  # as accountants write it
            (r"^([\d.,' ]*\d)-$", r"-\1"),
        ):
            cells = pc.replace_substring_regex(cells, pattern, replacement)
        parts = pc.extract_regex(cells, _PARTS)
        sign, before, digits, after = (pc.struct_field(parts, index).fill_null("") for index in range(4))
        digits = pc.binary_join_element_wise(sign, digits, "")
        units = pc.utf8_trim_whitespace(pc.binary_join_element_wise(before, after, ""))
        fits = {mark: matches(digits, pattern) for mark, pattern in _PATTERNS.items()}
        return cls(digits, units.to_numpy(zero_copy_only=False), fits)

    def votes(self, counts: Array) -> dict[str, int]:
        """For each decimal mark, how many rows can be read with it alone."""
        return {mark: int(counts[self.fits[mark] & ~self.fits[other]].sum()) for mark, other in (".,", ",.")}

    def values(self, mark: str, readable: Array) -> Array:
        digits = pc.replace_substring_regex(self.digits, r"^\+|[ ']|" + ("," if mark == "." else r"\."), "")
        numbers = pc.if_else(readable, pc.replace_substring(digits, ",", "."), None).cast(pa.float64())
        return numbers.to_numpy(zero_copy_only=False) / np.where(self.units == "%", 100, 1)


def matches(cells: pa.Array, pattern: str) -> Array:
    return pc.match_substring_regex(cells, pattern).fill_null(False).to_numpy(zero_copy_only=False)


def narrowed(values: Array) -> Array:
    """In float32 where that is safe. Large values, such as time stamps, keep all their digits.

    Each value is treated alone, so the result does not depend on the format or on how rows are cut into files.
    """
    with np.errstate(over="ignore"):
        single = values.astype(np.float32)
    large = abs(single) >= _EXACT_FROM
    if not large.any() or (single[large] == values[large]).all():
        return single
    return np.where(large, values, single)
