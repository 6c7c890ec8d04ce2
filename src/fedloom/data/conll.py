"""A word on each line and an empty line after each sentence: CoNLL and its relatives."""

import re
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from fedloom.data.reading import TAG_NAMES, WORD_NAMES, Options
from fedloom.data.table import Column, Lists, Source, Table, column_key
from fedloom.data.text_files import read_lines
from fedloom.errors import FedloomError

SPAN_TAG = re.compile(r"[BIESLU][-_](\S+)")
_UNIVERSAL = ["id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc"]
_CHUNKS = {"NP", "VP", "PP", "ADVP", "ADJP", "SBAR", "PRT", "NC", "VC", "PC"}
_COMMENT = re.compile(r"# ?\w[\w.:-]*( \w+)? =( |$)|# (id|newdoc|newpar)\b|#(begin|end) document")
_DECLARATION = re.compile(r"# global\.columns = (.*)")
_NOT_A_WORD = re.compile(r"\d+[-.]\d+")  # CoNLL-U's multiword ranges and empty nodes
_BRACKETS = re.compile(r"(?:\(([A-Z_]+))?\*?(\))?")
_ONTONOTES = {3: "word", 4: "pos", 10: "ner"}
_SAMPLE_LINES = 2000

Sentence = list[tuple[int, list[str]]]  # each word's line number and cells


def looks_like_conll(lines: Sequence[str], is_tagging: bool) -> bool:
    """For a file whose name does not tell."""
    if any(line.startswith(("-DOCSTART-", "# sent_id", "# global.columns", "#begin document")) for line in lines):
        return True
    sentences = _sentences(lines)
    rows = [cells for sentence in sentences for _, cells in sentence if not cells[0].startswith("#")]
    width = _usual_width(rows)
    even = [cells for cells in rows if len(cells) == width]
    if not rows or len(even) < 0.8 * len(rows) or 2 * sum(" " in cells[0] for cells in even) > len(even):
        return False
    tags = [column for column in list(zip(*even, strict=True))[1:] if _holds_spans(column)]
    if not is_tagging:
        return len(sentences) > 1 and any(SPAN_TAG.fullmatch(tag) for column in tags for tag in column)
    return bool(tags) or (len(rows) > len(sentences) and (width == 1 or len(sentences) > 1))


def read_conll(path: Path, options: Options) -> Table:
    lines = read_lines(path, options.settings.encoding)
    declared = next((found[1].lower().split() for line in lines[:5] if (found := _DECLARATION.match(line))), None)
    sentences = _sentences(lines)
    counter = _counting_column(sentences)
    sentences = _words_only(sentences, has_counter=counter is not None, has_comments=bool(declared))
    if not sentences:
        raise FedloomError(f"{path} has no words.")
    is_ontonotes = counter == 2 and len(sentences[0][0][1]) > max(_ONTONOTES)
    if is_ontonotes:  # after these, a sentence has a column for each of its verbs
        sentences = [[(number, cells[: max(_ONTONOTES) + 1]) for number, cells in own] for own in sentences]
    width = len(declared or ()) or _usual_width(cells for sentence in sentences for _, cells in sentence)
    by_sentence = [list(zip(*(_even(path, *line, width) for line in own), strict=True)) for own in sentences]
    columns = [[sentence[index] for sentence in by_sentence] for index in range(width)]
    if is_ontonotes and width > max(_ONTONOTES):
        columns[-1] = list(map(_without_brackets, columns[-1]))
    names = dict(enumerate(declared or (_UNIVERSAL if counter == 0 and width == len(_UNIVERSAL) else [])))
    names = _ONTONOTES if is_ontonotes else names
    words = next(
        (i for i, name in names.items() if name == "form"), min(width - 1, 0 if counter is None else counter + 1)
    )
    places = np.array([f"line {sentence[0][0]}" for sentence in sentences], object)
    return Table.of(_named(columns, names, words, options), Source(str(path), places, task="sequence-tagging"))


def _sentences(lines: Sequence[str]) -> list[Sentence]:
    sample = [line.strip() for line in lines[:_SAMPLE_LINES] if line.strip() and not line.startswith("#")]
    by_tab = 2 * sum("\t" in line for line in sample) > len(sample)
    sentences: list[Sentence] = [[]]
    for number, line in enumerate(lines, 1):
        if not line.strip() or line.startswith("-DOCSTART-"):
            sentences += [[]] if sentences[-1] else []
        elif not _COMMENT.match(line):
            cells = [cell.strip(" ") or " " for cell in line.rstrip(" \t").split("\t")] if by_tab else _cut(line)
            is_header = number == 1 and column_key(cells[0]) in WORD_NAMES and column_key(cells[-1]) in TAG_NAMES
            sentences[-1] += [] if is_header else [(number, list(map(sys.intern, cells)))]
    return [sentence for sentence in sentences if sentence]


def _cut(line: str) -> list[str]:
    return re.split(r"[ \t]+", line.strip(" \t"))  # a no-break space may be part of a word


def _usual_width(rows: Iterable[list[str]]) -> int:
    widths = Counter(map(len, rows))
    return max(widths, key=lambda width: (widths[width], width), default=0)


def _counting_column(sentences: list[Sentence]) -> int | None:
    """The column that numbers each sentence's words. The words follow it."""
    sample = [[cells for _, cells in own if not cells[0].startswith("#")] for own in sentences[:100]]
    for index in range(3):
        columns = [[cells[index] if len(cells) > index + 1 else "" for cells in own] for own in sample if own]
        counts = [[cell for cell in column if not _NOT_A_WORD.fullmatch(cell)] for column in columns]
        in_order = sum(any(own == [str(n) for n in range(i, i + len(own))] for i in (0, 1)) for own in counts)
        if 2 * in_order > len(counts):
            return index
    return None


def _words_only(sentences: list[Sentence], has_counter: bool, has_comments: bool) -> list[Sentence]:
    """Where words come first, # and #hashtag are words; a remark then stands above a sentence, and does not fit."""
    width = _usual_width(cells for sentence in sentences for _, cells in sentence)

    def is_word(position: int, cells: list[str]) -> bool:
        if has_counter or has_comments:
            return not (cells[0].startswith("#") or (has_counter and _NOT_A_WORD.fullmatch(cells[0])))
        return not (position == 0 and cells[0].split(" ")[0] == "#" and width not in (len(cells), len(_cut(cells[0]))))

    kept = [[line for position, line in enumerate(own) if is_word(position, line[1])] for own in sentences]
    return [sentence for sentence in kept if sentence]


def _even(path: Path, number: int, cells: list[str], width: int) -> list[str]:
    if len(cells) == width or len(cells := _cut(" ".join(cells))) == width:
        return cells
    raise FedloomError(
        f"{path}, line {number}: {' '.join(cells)[:60]!r} has {len(cells)} of the {width} columns that other lines "
        "have. Give each word a line with all its tags, and leave an empty line between sentences."
        if len(cells) < width
        else f"{path}, line {number}: {' '.join(cells)[:60]!r} has {len(cells)} columns, but other lines have {width}. "
        "Give each word a line of its own; if words hold spaces, put tabs between the columns."
    )


def _without_brackets(cells: tuple[str, ...]) -> tuple[str, ...]:
    """OntoNotes writes (PERSON* * *) for B-PERSON I-PERSON I-PERSON."""
    tags, inside = [], None
    for cell in cells:
        if not (found := _BRACKETS.fullmatch(cell)):
            return cells
        tags.append(f"B-{found[1]}" if found[1] else f"I-{inside}" if inside else "O")
        inside = None if found[2] else found[1] or inside
    return tuple(tags)


def _holds_spans(tags: Sequence[str]) -> bool:
    return sum(tag == "O" or bool(SPAN_TAG.fullmatch(tag)) for tag in tags) >= 0.9 * len(tags)


def _named(
    columns: list[list[tuple[str, ...]]], names: dict[int, str], words: int, options: Options
) -> dict[str, Column]:
    """`tokens` and `tags`, then the others by the name that the format gives them, or by their number from 1."""
    after = {i: [tag for own in columns[i][:500] for tag in own] for i in range(words + 1, len(columns))}
    spans = [index for index, tags in after.items() if _holds_spans(tags)]
    chunks = [i for i in spans if 2 * sum(tag[2:] in _CHUNKS for tag in after[i]) > len(after[i]) - after[i].count("O")]
    if not names and chunks == [2] and words == 0:
        names = {1: "pos", 2: "chunk"}
    universal = [index for index, name in names.items() if name == "upos"]
    tags = [index for index in spans if index not in chunks] or universal or list(after)[-1:]
    places = {"tokens": words} | ({"tags": tags[0]} if tags else {})
    places |= {names.get(index, str(index + 1)): index for index in after if index in names or index not in tags[:1]}
    # A job, or a model that was trained on a table, may know these two by other names.
    for name, role in ((options.only_input, "tokens"), (options.label, "tags")):
        if name and column_key(name) not in map(column_key, places):
            if name.isdecimal() and 1 <= int(name) <= len(columns):
                places[name] = int(name) - 1
            elif role in places and (role == "tokens" or column_key(name) in TAG_NAMES):
                places[name] = places[role]
    return {name: Lists.of(columns[index]) for name, index in places.items()}
