"""What a reader is told about the files that it reads."""

import re
from dataclasses import dataclass

from fedloom.data.table import column_key
from fedloom.job.schema import Reading

# In a column of numbers or dates, none of these can be a value.
_SURE_GAPS = ("", "na", "n/a", "n.a.", "nan", "null", "#n/a", "#na", "<na>", "nat", "\\n", "?", "(null)", "(blank)")
_LIKELY_GAPS = ("none", "nil", "missing", "-", "--", "---", "\N{EN DASH}", "\N{EM DASH}", ".", "n/d", "k.a.", "n.d.")
_WORDS_FOR_GAPS = ("unknown", "not available", "#div/0!", "#value!", "#num!", "#null!")
_ID_WORDS = re.compile(r"(^|[\W_])(id|uuid|guid|mrn|ssn)$|^(id[\W_].*|idx|index|unnamed: \d+|row[ _]?(number|no\.?)?)$")
PEOPLE = "patient|subject|person|participant|customer|user|member|account|employee|student|passenger"


def is_id_name(name: str) -> bool:
    spaced = re.sub(r"(?<=[a-z])(?=I[dD]$)", " ", name.strip()).casefold()
    return bool(
        _ID_WORDS.search(spaced)
        or re.fullmatch(
            rf"({PEOPLE}|record|sample|case|pat|nhs|encounter|policy)(id|no\.?|nr|num|number)", column_key(name)
        )
    )


@dataclass(frozen=True)
class Options:
    settings: Reading
    text_columns: frozenset[str] = frozenset()  # by key

    def keeps_text(self, name: str) -> bool:
        return column_key(name) in self.text_columns or is_id_name(name)

    @property
    def number_gaps(self) -> list[str]:
        return [*self.category_gaps, *_WORDS_FOR_GAPS]

    @property
    def category_gaps(self) -> list[str]:
        return [*self.label_gaps, *_LIKELY_GAPS]

    @property
    def label_gaps(self) -> list[str]:
        return [*_SURE_GAPS, *(str(value).strip().lower() for value in self.settings.missing or [])]
