"""Decides whether a table poses a text task, and which of its columns are that task's inputs and label."""

import logging
import re
from collections.abc import Iterable, Sequence
from typing import cast

import numpy as np

from fedloom.data import prose
from fedloom.data.reading import HISTORY, LABEL, LABEL_NAMES, PEOPLE, PLACES, TAG_NAMES, WORD_NAMES
from fedloom.data.table import Answers, Dates, Lists, Table, Text, Unusable, column_key
from fedloom.job.schema import Data, TextTaskName
from fedloom.job.settings import JobError

log = logging.getLogger("fedloom")

_TEXT_NAMES = ("text", "content", "body", "sentence", "document", "review", "message", "x")
_QUESTION_NAMES = ("question", "query")
_CONTEXT_NAMES = ("context", "passage", "paragraph", "document", "story", "text")
_ANSWER_NAMES = ("answers", "answer", "answertext")
_SOURCE_NAMES = (
    *("source", "src", "sourcetext", "input", "inputs", "inputtext", "mr", "meaningrepresentation", "dialogue"),
    *("dialog", "article", "document", "prompt", "instruction", "question", "text", "x"),
)
_TARGET_NAMES = (
    *("target", "tgt", "trg", "targettext", "output", "outputs", "outputtext", "ref", "reference", "humanreference"),
    *("summary", "highlights", "response", "reply", "completion", "translation", "answer"),
)
_CLASS_NAMES = ("sentiment", "category", "topic", "intent", "emotion", "polarity", "rating", "stars")
# Who wrote a text, where and when: neither its class nor a measurement.
_ABOUT = re.compile(
    rf"({PEOPLE}|{PLACES}|speaker|author|writer|character|sender|owner|device)(name)?|name|url|file(name)?|"
    r"lang(uage)?|split|turn|time(stamp)?|date|year"
)
_MOST_GUESSED_CLASSES = 50


class TextColumns:
    """`free` are the columns that are neither ids nor have another role."""

    def __init__(self, data: Data, table: Table, free: Sequence[str]) -> None:
        self._data, self._table = data, table
        self._free = [name for name in free if name not in (data.input or [])]
        self._texts = [name for name in data.input or free if name != data.label and self._is_text(name)]
        self._prose = [name for name in self._texts if prose.is_prose(self._sample(name))]

    def guess_task(self) -> TextTaskName | None:
        data, label = self._data, self._data.label or self._usual_label()
        if stated := self._table.sources[0].task:
            return cast(TextTaskName, stated)
        if self._poses_questions():
            return "question-answering"
        if self._poses_tagging():
            return "sequence-tagging"
        if data.label and data.input == [data.label]:
            return "language-modeling"
        if data.dialogue or (not data.own_task and self._poses_pairs(label)):
            return "seq2seq"
        label = label or self._class_column()
        texts = [name for name in self._prose if name != label]
        if not texts and [column_key(name) for name in data.input or self._free if name != label] == ["text"]:
            texts = [name for name in self._texts if name != label and prose.mostly_distinct(self._sample(name))]
        rest = [name for name in data.input or self._free if name not in (*texts, label)]
        if not texts or any(data.input or self._is_useful(name) for name in rest):
            return None
        if label or any(map(self._could_be_class, self._free)):
            return "text-classification"
        return "language-modeling"

    def roles(self, task: str) -> tuple[list[str], str | None]:
        """The inputs and the label. A label is None where the table has none that could be meant."""
        if task == "text-classification":
            label = self._data.label or self._usual_label() or self._class_column()
            inputs = self._data.input or [n for n in self._prose if n != label] or [self._input(_TEXT_NAMES, label)]
            return inputs, label
        if task == "sequence-tagging":
            label = self._tags()
            return [self._only(self._input(WORD_NAMES, label), "the words")], label
        if task == "question-answering":
            return self._question_and_context(), self._answers()
        if task == "seq2seq":
            return self._source_and_target()
        text = self._data.label if self._data.label and not self._data.input else self._input(_TEXT_NAMES, None)
        if self._data.label not in (None, text):
            raise JobError(f"language-modeling learns the text {text!r} itself, and has no label. Remove data.label.")
        return [self._only(text, "the text")], text

    def _poses_questions(self) -> bool:
        label = self._answers()
        if label and isinstance(self._table.columns[label], Answers):
            return True
        question, context = _first(_QUESTION_NAMES, self._texts), _first(_CONTEXT_NAMES, self._texts)
        if not (label and question and context and self._is_text(label)):
            return False
        pairs = list(zip(self._sample(label), self._sample(context), strict=True))
        return 2 * sum(a.split("\n")[0].lower() in passage.lower() for a, passage in pairs) > len(pairs)

    def _poses_tagging(self) -> bool:
        label = self._tags()
        words = label and (_first(WORD_NAMES, self._texts) or next((n for n in self._texts if n != label), None))
        if not (label and words and words != label):
            return False
        if isinstance(column := self._table.columns[label], np.ndarray):  # sentences of one length, with numbered tags
            return column.ndim == 2 and isinstance(self._table.columns[words], Lists)
        if not self._is_text(label):
            return False
        head = self._table.take(prose.spaced(len(self._table)))
        pairs = [(w, t) for w, t in zip(head.lists(words), head.lists(label), strict=True) if t]
        if 2 * sum(len(w) == len(t) > 1 for w, t in pairs) <= len(pairs):
            return False
        kinds = [len({item for pair in pairs for item in pair[side]}) for side in (0, 1)]
        return isinstance(column, Lists) or column_key(label) in ("tags", "nertags") or 3 * kinds[1] < kinds[0]

    def _poses_pairs(self, label: str | None) -> bool:
        target = label or _first(_TARGET_NAMES, self._free)
        if target is None:
            return len(self._prose) == len(self._free) == 2
        sources = [name for name in self._texts if name != target]
        if not (sources and self._is_text(target)) or self._data.classes or target in (self._data.categorical or []):
            return False
        sample = self._sample(target)
        # A few rows may each have a class of their own, so short targets must also be many.
        is_open = prose.mostly_distinct(sample) and len(set(sample)) > _MOST_GUESSED_CLASSES
        if _first(_SOURCE_NAMES, sources):
            return is_open or prose.is_prose(sample)
        return prose.is_prose(sample) and any(prose.mean_words(self._sample(name)) >= 3 for name in sources)

    def _usual_label(self) -> str | None:
        found = [name for name in self._free if column_key(name) in LABEL_NAMES]
        return LABEL if LABEL in self._free else found[0] if len(found) == 1 else None

    def _class_column(self) -> str | None:
        found = [name for name in self._free if self._could_be_class(name)]
        return found[0] if len(found) == 1 else _first(_CLASS_NAMES, self._free)

    def _tags(self) -> str | None:
        lists = [name for name in self._free if isinstance(self._table.columns[name], Lists)]
        return self._data.label or _first((LABEL, *TAG_NAMES), self._free) or next(iter(lists[1:][-1:]), None)

    def _answers(self) -> str | None:
        placed = (name for name in self._free if isinstance(self._table.columns[name], Answers))
        return self._data.label or next(placed, None) or _first((LABEL, *_ANSWER_NAMES), self._free)

    def _question_and_context(self) -> list[str]:
        given = self._data.input
        found = [_first(_QUESTION_NAMES, self._texts), _first(_CONTEXT_NAMES, self._texts)]
        if found[0] and found[1] and len(given or found) == 2:
            return [found[0], found[1]]
        if given and len(given) == 2:
            return given
        raise JobError(
            f"question-answering reads two columns of {self._table.name}. "
            'Name them, the question first, as in data.input = ["question", "context"].'
        )

    def _source_and_target(self) -> tuple[list[str], str | None]:
        data, history = self._data, self._table.find(HISTORY)
        history = history if history and isinstance(self._table.columns[history], Lists) else None
        free = [name for name in self._free if name != history and self._is_text(name)]
        label = data.label or _first((LABEL, *_TARGET_NAMES), free) or self._usual_label()
        wordy = [name for name in free if name in self._prose]
        if label is None and len(pair := [*(data.input or []), *(wordy if len(wordy) == 2 else free)]) == 2:
            label = pair[1]
            if not data.input:
                log.warning(
                    f"{pair[0]!r} is taken as the source and {label!r} as the target. data.label can swap them."
                )
        sources = [name for name in data.input or [] if name != history] or [self._input(_SOURCE_NAMES, label, history)]
        uses_history = data.dialogue or history in (data.input or self._free)
        return [history, *sources] if history and uses_history else sources, label

    def _input(self, usual: Sequence[str], *taken: str | None) -> str:
        """By its name, or else the column with the most words."""
        names = self._data.input or [name for name in self._texts if name not in taken]
        if not names:
            raise JobError(f"{self._table.name} has no column of text to learn from. Name one in data.input.")
        return _first(usual, names) or max(names, key=lambda name: prose.mean_words(self._sample(name)))

    def _only(self, name: str, what: str) -> str:
        if len(self._data.input or []) > 1:
            raise JobError(f"data.input names several columns, but this task reads one: {what}. Keep that one.")
        return name

    def _is_text(self, name: str) -> bool:
        column = self._table.columns[name]
        return isinstance(column, Lists) or (isinstance(column, Text) and not column.problem)

    def _sample(self, name: str) -> list[str]:
        return self._table.take(np.arange(len(self._table))[prose.spaced(len(self._table))]).texts(name)

    def _could_be_class(self, name: str) -> bool:
        column = self._table.columns[name]
        if _ABOUT.fullmatch(column_key(name)) or not (isinstance(column, Text) or getattr(column, "ndim", 0) == 1):
            return False
        return 2 <= len(self._table.text(name).counts()) <= min(_MOST_GUESSED_CLASSES, len(self._table) // 2)

    def _is_useful(self, name: str) -> bool:
        """Whether a model of tables could learn from it."""
        column = self._table.columns[name]
        if _ABOUT.fullmatch(column_key(name)) or isinstance(column, Dates | Lists | Unusable):
            return False
        if isinstance(column, Text):
            return len(column.names) > 1 and not prose.mostly_distinct(self._sample(name))
        return not isinstance(column, np.ndarray) or len(np.unique(column[column == column])) > 1


def _first(usual: Sequence[str], names: Iterable[str]) -> str | None:
    """The column that has the earliest of the usual names."""
    by_key = {column_key(name): name for name in names}
    return next((by_key[key] for key in usual if key in by_key), None)
