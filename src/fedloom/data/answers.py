"""The gold answers of questions, checked against their contexts."""

import re

from fedloom.data.table import Answers, Lists, Table, column_key
from fedloom.data.values import answer_pairs, values_of

_START_NAMES = ("answerstart", "answerstarts", "answersstart", "start", "startchar")


def gold_answers(table: Table, context: str, label: str) -> list[list[tuple[str, int]]]:
    """Each row's pairs of text and first character. Those that are not in the context come last, and start at -1."""
    result = []
    for row, (passage, given) in enumerate(zip(table.texts(context), as_answers(table, label).pairs(), strict=True)):
        pairs = []
        for text, start in given:
            if start >= 0 and not passage.startswith(text, start):
                raise table.error_at(row, _misplaced(table, row, passage, text, start))
            if text.strip():
                pairs.append((text, start) if start >= 0 else _located(passage, text.strip()))
        result.append(sorted(dict.fromkeys(pairs), key=lambda pair: pair[1] < 0))
    return result


def as_answers(table: Table, label: str) -> Answers:
    """The column, with the offsets that a column beside it gives."""
    if isinstance(column := table.column(label), Answers):
        return column
    texts = column.rows if isinstance(column, Lists) else table.texts(label)
    beside = next((name for name in table.columns if column_key(name) in _START_NAMES), None)
    starts = values_of(table.columns[beside], len(table)) if beside else [None] * len(table)
    return Answers.placed(answer_pairs({"text": t, "answer_start": s}) for t, s in zip(texts, starts, strict=True))


def _located(passage: str, text: str) -> tuple[str, int]:
    """As a whole word before a part of one, so that "art" is not found in "party"."""
    start = first = passage.find(text)
    while start >= 0 and (passage[start - 1 : start].isalnum() or passage[start + len(text) :][:1].isalnum()):
        start = passage.find(text, start + 1)
    if start < 0 and text.lower() in passage.lower():
        found = re.search(rf"(?<!\w){re.escape(text)}(?!\w)", passage, re.IGNORECASE)
        if found:
            return found[0], found.start()
    return text, first if start < 0 else start


def _misplaced(table: Table, row: int, passage: str, text: str, start: int) -> str:
    has_id = table.find("id") and not isinstance(table.sources[0].places[0], str)  # else its place names it
    whose = f" to question {table.texts('id')[row]}" if has_id else ""
    there = passage[start : start + len(text)]
    found = [match.start() for match in re.finditer(re.escape(text), passage)]
    remedy = (
        f"It occurs at {min(found, key=lambda place: abs(place - start))}. Correct the offset: it counts characters "
        "from 0."
        if found
        else "It occurs nowhere in the context. Correct the answer."
    )
    stands = f"where the context has {there[:60]!r}" if there else f"but the context has {len(passage)} characters"
    return f"the answer {text[:60]!r}{whose} is said to start at {start}, {stands}. {remedy}"
