"""What a reader is told about the files that it reads."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from fedloom.data.prose import is_prose
from fedloom.data.table import column_key
from fedloom.job.schema import TEXT_TASKS, Data, Reading

LABEL = "(label)"  # the column for labels that come beside a data frame
HISTORY = "history"  # a dialogue's earlier turns
# Usual names of columns, by key.
LABEL_NAMES = ("label", "labels", "y", "target", "class", "finelabel", "outcome")
WORD_NAMES = ("tokens", "words", "token", "word", "sentence", "text", "x")
TAG_NAMES = ("tags", "nertags", "ner", "labels", "label", "tag", "y", "upos", "postags", "pos")

# In a column of numbers or dates, none of these can be a value.
_SURE_GAPS = ("", "na", "n/a", "n.a.", "nan", "null", "#n/a", "#na", "<na>", "nat", "\\n", "?", "(null)", "(blank)")
_LIKELY_GAPS = ("none", "nil", "missing", "-", "--", "---", "\N{EN DASH}", "\N{EM DASH}", ".", "n/d", "k.a.", "n.d.")
_WORDS_FOR_GAPS = ("unknown", "not available", "#div/0!", "#value!", "#num!", "#null!")
_ID_WORDS = re.compile(r"(^|[\W_])(id|uuid|guid|mrn|ssn)$|^(id[\W_].*|idx|index|unnamed: \d+|row[ _]?(number|no\.?)?)$")
PEOPLE = "patient|subject|person|participant|customer|user|member|account|employee|student|passenger"
PLACES = "site|hospital|clinic|cent(er|re)|client|branch|institution|facility"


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
    split: Literal["train", "test", "all"] = "train"  # the rows to take from a file that holds both kinds

    @property
    def task(self) -> str | None:
        return self.settings.task if isinstance(self.settings, Data) else None

    @property
    def inputs(self) -> list[str]:
        return (self.settings.input or []) if isinstance(self.settings, Data) else []

    @property
    def label(self) -> str | None:
        return self.settings.label if isinstance(self.settings, Data) else None

    @property
    def only_input(self) -> str | None:
        """The name for texts that come without one."""
        names = [name for name in self.inputs if name != HISTORY]
        return names[0] if len(names) == 1 else None

    def keeps_text(self, name: str) -> bool:
        return column_key(name) in self.text_columns or is_id_name(name)

    def is_free_text(self, name: str, sample: Callable[[], Sequence[str | None]]) -> bool:
        """Whether a column must stay as it is written. Where the job does not tell, a sample of its cells does."""
        if self.task not in (None, *TEXT_TASKS):
            return False
        key = column_key(name.removesuffix(".text") if self.task == "question-answering" else name)
        labels = [column_key(self.label)] if self.label else LABEL_NAMES
        if self.task and key in map(column_key, self.inputs):
            return True
        if self.task and key in labels:
            return self.task != "text-classification"
        if self.keeps_text(name):
            return False
        if self.task is None or self.settings.preprocess:
            # A context recurs for each of its questions, and their offsets count its characters.
            return is_prose(texts := sample()) or (key in ("context", "passage") and is_prose(list(set(texts))))
        return not (self.inputs and (self.label or self.task in ("text-classification", "language-modeling")))

    @property
    def number_gaps(self) -> list[str]:
        return [*self.category_gaps, *_WORDS_FOR_GAPS]

    @property
    def category_gaps(self) -> list[str]:
        return [*self.label_gaps, *_LIKELY_GAPS]

    @property
    def label_gaps(self) -> list[str]:
        return [*_SURE_GAPS, *(str(value).strip().lower() for value in self.settings.missing or [])]
