"""Questions nested under their contexts: SQuAD 1.1 and 2, and MRQA."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from fedloom.data.table import Answers, Column, Source, Table
from fedloom.data.values import answer_pairs, text_of
from fedloom.errors import FedloomError


def begins_questions(record: Any) -> bool:
    """Whether a file's first record is an article, a paragraph or MRQA's header."""
    if not isinstance(record, dict):
        return False
    paragraphs = record.get("paragraphs")
    is_article = isinstance(paragraphs, list) and any(isinstance(p, dict) and "qas" in p for p in paragraphs)
    return is_article or isinstance(record.get("qas"), list) or _is_header(record)


def read_questions(path: Path, records: Iterable[tuple[int, Any]]) -> Table:
    rows: list[dict[str, Any]] = []
    shared: dict[str, Any] = {}
    for place, record in records:
        try:
            if _is_header(record):  # files that were joined have several
                shared = {"source": record["header"].get("dataset")}
            else:
                rows += [shared | row for row in _questions(record)]
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            problem = f"{error} is missing" if isinstance(error, KeyError) else "it is not laid out as in SQuAD"
            raise FedloomError(
                f"{path}, record {place}: {problem}. Each paragraph needs a context and a list qas, in which each "
                "entry has a question and a list of answers."
            ) from None
    names = [name for name in ("id", "title", "source") if any(row.get(name) for row in rows)]
    columns: dict[str, Column] = {n: text_of([row.get(n) for row in rows]) for n in (*names, "question", "context")}
    places = [f"question {row['id'] or f'number {number}'}" for number, row in enumerate(rows, 1)]
    if any(row["answers"] is not None for row in rows):
        if bare := [place for place, row in zip(places, rows, strict=True) if row["answers"] is None]:
            raise FedloomError(f'{path}, {bare[0]}: it has no answers. If the context holds none, write "answers": [].')
        columns["answers"] = Answers.placed(row["answers"] for row in rows)
    return Table.of(columns, Source(str(path), np.array(places, object), task="question-answering"))


def says_the_same(*texts: str) -> bool:
    """Without regard to case, articles and punctuation, as answers are matched to their spans."""
    return len({re.sub(r"\b(a|an|the)\b|[\W_]", "", text.casefold()) for text in texts}) == 1


def _is_header(record: Any) -> bool:
    return isinstance(record, dict) and list(record) == ["header"] and isinstance(record["header"], dict)


def _questions(record: dict[str, Any]) -> Iterator[dict[str, Any]]:
    for paragraph in record.get("paragraphs", [record]):
        for entry in paragraph["qas"]:
            if not (isinstance(paragraph["context"], str) and isinstance(entry["question"], str)):
                raise TypeError
            yield {
                "id": entry.get("qid") or entry.get("id"),
                "title": record.get("title"),
                "question": entry["question"],
                "context": paragraph["context"],
                "answers": _answers(entry, paragraph["context"]),
            }


def _answers(entry: dict[str, Any], context: str) -> list[tuple[str, int]] | None:
    if entry.get("is_impossible") is True:
        return []
    if (listed := entry.get("answers")) is None and "detected_answers" not in entry:
        return None
    pairs = [_detected(answer, context) for answer in entry.get("detected_answers", []) if answer["char_spans"]]
    for answer in listed if isinstance(listed, list) else [listed or ""]:
        if not isinstance(answer, str):
            pairs += answer_pairs({"text": answer["text"], "answer_start": answer.get("answer_start")})
        elif answer.casefold() not in [text.casefold() for text, _ in pairs]:
            pairs += answer_pairs({"text": answer})
    return pairs


def _detected(answer: dict[str, Any], context: str) -> tuple[str, int]:
    """MRQA's spans include their last character."""
    first, last = map(int, answer["char_spans"][0])
    there = context[first : last + 1]
    return there if there and says_the_same(there, answer["text"]) else answer["text"], first
