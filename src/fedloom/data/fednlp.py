"""FedNLP's HDF5 data files, in which each example is a data set of its own, named by its number."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from fedloom.data.limits import check_unpacked, open_seekable
from fedloom.data.reading import HISTORY, Options
from fedloom.data.squad import says_the_same
from fedloom.data.table import Answers, Column, Lists, Source, Table
from fedloom.data.values import text_of
from fedloom.errors import FedloomError, missing_extra

SUFFIXES = (".h5", ".hdf5")
EXAMPLE = "example_id"  # the numbers by which partition files know a row
_SHARD = 1_000_000
_EXTRAS = {"label_index_list": "source", "source_list": "source", "doc_index": "title", "movie": "movie"}


@contextmanager
def opened(path: Path) -> Iterator[Any]:
    with missing_extra("nlp", "Reading an HDF5 file"):
        import h5py
    try:
        with h5py.File(open_seekable(path) if path.suffix.lower() == ".gz" else path, "r") as file:
            yield file
    except (OSError, RuntimeError, KeyError, ValueError, TypeError, IndexError, AttributeError) as error:
        raise FedloomError(  # the library has all these kinds for one damaged block
            f"{path} is damaged, cut short or not laid out as FedNLP's files are ({str(error)[:150]}). "
            "Copy or download it again."
        ) from None


def holds_test_rows(path: Path) -> bool:
    if not path.name.lower().removesuffix(".gz").endswith(SUFFIXES):
        return False
    with opened(path) as file:
        return bool(_attributes(path, file).get("test_index_list"))


def read_fednlp(path: Path, options: Options) -> Table:
    with opened(path) as file:
        attributes = _attributes(path, file)
        ids = [int(number) for number in _listed(attributes, options.split)]
        if not ids:
            raise FedloomError(f"{path} has no rows.")
        task, columns = _columns(path, file, attributes, ids)
        columns = {EXAMPLE: np.array(ids), **_extras(attributes, ids), **columns}
    places = np.array([f"example {number}" for number in ids], object)
    table = Table.of(columns, Source(str(path), places, task=task))
    return _one_row_for_each_question(table) if "id" in columns else table


def read_members(path: Path, group: Any, names: Sequence[object]) -> list[Any]:
    """Through h5py's low-level calls, which take a fraction of the time for such small data sets."""
    from h5py import h5d, h5s

    found, parent = [], group.id
    for name in names:
        try:
            member = h5d.open(parent, str(name).encode())
        except KeyError:
            raise FedloomError(f"{path} lacks {group.name}/{name}, or is damaged there. Download it again.") from None
        shape, kind = member.shape, member.dtype
        check_unpacked(path, kind.itemsize * sum(shape))
        values = np.empty(shape, kind)
        if values.size:
            member.read(h5s.ALL, h5s.ALL, values)
        found.append(_decoded(values.tolist()))
    return found


def _decoded(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_decoded, value))
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _attributes(path: Path, file: Any) -> dict[str, Any]:
    if "attributes" not in file:
        if any(hasattr(group, "keys") and "partition_data" in group for group in file.values()):
            raise FedloomError(
                f"{path} holds partitions, not rows. Name the file that ends in _data.h5 here, and this one in "
                'clients.partition = { name = "stored", file = "..." }.'
            )
        raise FedloomError(f"{path} is not one of FedNLP's data files. Save its rows as Parquet, JSON or npz.")
    return dict(json.loads(read_members(path, file, ["attributes"])[0]))


def _listed(attributes: dict[str, Any], split: str) -> list[int]:
    train, test = (attributes.get(f"{side}_index_list") or [] for side in ("train", "test"))
    everything = attributes.get("index_list") or train + test
    if split == "all" or not test:
        return everything
    return test if split == "test" else train or sorted(set(everything) - set(test))


def _columns(path: Path, file: Any, attributes: dict[str, Any], ids: list[int]) -> tuple[str, dict[str, Column]]:
    def read(group: str) -> list[Any]:
        return read_members(path, file[group], ids)

    if "context_X" in file:
        contexts, texts = read("context_X"), read("Y_answer") if "Y_answer" in file else [None] * len(ids)
        answers = Answers.placed(map(_answer, contexts, read("Y"), texts, strict=False))
        named = {"id": text_of(read("question_ids"))} if "question_ids" in file else {}
        questions = text_of(read("question_X"))
        return "question-answering", {**named, "question": questions, "context": text_of(contexts), "answers": answers}
    inputs = read("X") if "X" in file else read_members(path, file, [f"X_{n // _SHARD}/X/{n}" for n in ids])
    if "Y" not in file:
        return "language-modeling", {"text": text_of(inputs)}
    if any(isinstance(words, list) for words in inputs):
        return "sequence-tagging", {"tokens": Lists.of(inputs), "tags": Lists.of(read("Y"))}
    if attributes.get("task_type") == "text_classification" or attributes.get("label_vocab"):
        return "text-classification", {"text": text_of(inputs), "label": text_of(read("Y"))}
    earlier = {HISTORY: Lists.of(read("history"))} if "history" in file else {}
    return "seq2seq", {**earlier, "source": text_of(inputs), "target": text_of(read("Y"))}


def _answer(context: str, span: list[int], text: str | None) -> list[tuple[str, int]]:
    start, end = map(int, span)
    there = context[start:end] if start >= 0 else ""
    if not there:
        return [(text or "?", start)] if text or end > start >= 0 else []  # outside the context, as the check will say
    return [(there, start), *([(text, -1)] if text and not says_the_same(text, there) else [])]


def _extras(attributes: dict[str, Any], ids: list[int]) -> dict[str, Column]:
    """Where an example comes from, for dealing rows by it."""
    columns: dict[str, Column] = {}
    for key, name in _EXTRAS.items():
        values = attributes.get(key) or {}
        by_id = values if isinstance(values, dict) else {str(number): value for number, value in enumerate(values)}
        if all(str(number) in by_id for number in ids):
            columns[name] = text_of([str(by_id[str(number)]).strip() for number in ids])
    return columns


def _one_row_for_each_question(table: Table) -> Table:
    """FedNLP repeats a question for each of its answers."""
    rows: dict[object, list[int]] = {}
    for row, key in enumerate(zip(*map(table.texts, ("id", "question", "context")), strict=True)):
        rows.setdefault(key, []).append(row)
    answers, numbers = table.columns["answers"], table.texts(EXAMPLE)
    assert isinstance(answers, Answers)
    pairs = answers.pairs()
    first = np.array([own[0] for own in rows.values()])
    merged = {
        "answers": Answers.placed([pair for row in own for pair in pairs[row]] for own in rows.values()),
        EXAMPLE: Lists.of([numbers[row] for row in own] for own in rows.values()),
    }
    source = table.sources[0]
    places = np.asarray(source.places)[first]
    return Table.of({**table.take(first).columns, **merged}, Source(source.name, places, task=source.task))
