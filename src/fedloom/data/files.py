"""Finds the files that a job names, and reads each with the reader for its format."""

import glob
import gzip
import hashlib
import importlib
import logging
import os
import re
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from fedloom.data import conll, fednlp, folders, image_lists, plain
from fedloom.data.arrays import read_npz
from fedloom.data.reading import Options
from fedloom.data.table import Table, natural_order
from fedloom.data.text_files import read_lines
from fedloom.errors import FedloomError, suggest
from fedloom.job.schema import TEXT_TASKS
from fedloom.job.settings import JobError

log = logging.getLogger("fedloom")

# Imported when needed: Arrow is slow to import, and jobs on npz files do without.
_READERS = {
    "delimited.read_delimited": (".csv", ".tsv", ".tab", ".psv", ".txt"),
    "excel.read_workbook": (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"),
    "records.read_json": (".json", ".jsonl", ".ndjson"),
    "arrow.read_parquet": (".parquet", ".pq"),
    "conll.read_conll": (".conll", ".conllu", ".conllup", ".conll03", ".iob", ".iob2", ".bio", ".bioes"),
    "fednlp.read_fednlp": fednlp.SUFFIXES,
}
_NOTE = re.compile(r"(?i)(readme|licen[cs]e|changelog|notice)\b|.*_partition\.h5|.*\.(md|py|sh|toml|ya?ml)$")
_GLANCE_CHARACTERS = 1 << 16
_SHARD = re.compile(r"-\d+-of-\d+|^part[-_.]\d")
_SPLITS = {"train": "train|training", "test": "test|testing", "validation": "val|valid|validation|dev"}


@dataclass(frozen=True)
class Holding:
    """Files that belong together: one table, or one folder. Where a job has several, each may be a client."""

    path: Path
    files: list[Path]
    are_documents: bool = False  # each file is one text, in a folder named for its class

    @property
    def is_shard(self) -> bool:
        return bool(_SHARD.search(self.path.name))

    def read(self, options: Options) -> list[Table]:
        if _mostly_images(self.files):
            return [folders.read_images(self.path if self.path.is_dir() else self.path.parent, self.files)]
        if self.are_documents:
            with _explaining(self.path):
                return [plain.read_documents(self.path, self.files, options)]
        return [_read_together(files, options) for files in _parallel_sets(self.files, options.task)]


def find_holdings(key: str, patterns: Sequence[str], task: str | None = None) -> list[Holding]:
    if not patterns:
        raise JobError(f"{key} is an empty list. Name a file.")
    holdings: list[Holding] = []
    for pattern in patterns:
        root, matches = _matches(key, Path(pattern), task)
        if len(matches) > 1 and _mostly_images(matches) and not any(map(Path.is_dir, matches)):
            holdings.append(Holding(root, matches))
        elif len(matches) > 1 and _are_class_folders(matches):
            holdings.append(
                Holding(matches[0].parent, [file for match in matches for file in folders.files_under(match)])
            )
        elif len(matches) > 1 and (documents := _documents(matches, task)):
            holdings.append(Holding(matches[0].parent, documents, are_documents=True))
        else:
            holdings += [
                h
                for match in matches
                for h in (_in_folder(key, match, task) if match.is_dir() else [Holding(match, [match])])
            ]
    if len(holdings) > 1 and all(folders.is_image(holding.path) for holding in holdings):  # as a shell expands *.png
        return [Holding(_common_folder([h.path for h in holdings]), [h.path for h in holdings])]
    by_path = {holding.path: holding for holding in holdings}
    for files in _parallel_sets([h.path for h in by_path.values() if h.files == [h.path]], task):
        by_path[files[0]] = Holding(files[0], files)
        for other in files[1:]:
            del by_path[other]
    return list(by_path.values())


def client_names(holdings: Sequence[Holding]) -> list[str]:
    """Each holding's name without the words train or test, or its folder's where that leaves them alike."""
    words = "|".join(_SPLITS.values())
    for level in range(4):
        parts = [_stem(holding.path) if level == 0 else holding.path.parts[:-1][-level:][0] for holding in holdings]
        names = [re.sub(rf"(?i)(^|[-_. ])({words})(?=$|[-_. ])", "", part).strip("-_. ") for part in parts]
        if all(names) and len(set(names)) == len(names):
            return names
    return [f"{number} {holding.path.name}" for number, holding in enumerate(holdings, 1)]


def split_named(path: Path) -> str | None:
    """Which of train, test and validation a file or folder is named for."""
    found = [
        split for split, words in _SPLITS.items() if re.search(rf"(?i)(^|[-_. ])({words})(set)?($|[-_. ])", _stem(path))
    ]
    return found[0] if len(found) == 1 else None


def files_digest(holdings: Sequence[Holding], images: Sequence[Path]) -> str:
    # Folder names are labels, so moving an image is a change too.
    layout = [[Path(os.path.relpath(f, h.path)).parent.as_posix() for f in h.files] for h in holdings]
    digest = hashlib.sha256(repr(layout).encode())
    for path in (*(file for holding in holdings for file in holding.files), *images):
        if path.is_file():  # a missing image is reported, with its row, when it is decoded
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def _matches(key: str, path: Path, task: str | None) -> tuple[Path, list[Path]]:
    # The part that exists is taken literally: a folder's name may hold [ or *.
    root = next(folder for folder in (path, *path.parents) if folder.exists())
    if root == path:
        return root, [path]
    found = glob.glob(str(path.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
    matches = [root / name for name in natural_order(found) if not folders.is_litter(Path(name).name)]
    if not matches:
        beside = [file.name for file in root.iterdir()] if root == path.parent and root.is_dir() else []
        hint = suggest(path.name, sorted(beside), "files there") if beside else ""
        raise JobError(f"{key}: no file matches {path}. Paths are relative to the job file. {hint}".strip())
    readable = set(_readable(matches, task))
    return root, [
        match for match in matches if match.is_dir() or match in readable or folders.is_image(match)
    ] or matches


def _readable(files: Sequence[Path], task: str | None) -> list[Path]:
    paired = {file for own in _parallel_sets(files, task) if len(own) > 1 for file in own}
    texts = [file for file in files if not (_NOTE.match(file.name) or folders.is_image(file))]
    known = [file for file in files if file in paired or (_is_table(file) and "_partition.h5" not in file.name)]
    if task not in TEXT_TASKS:
        return known
    return texts if task == "sequence-tagging" else [file for file in known if not _NOTE.match(file.name)] or texts


def _parallel_sets(files: Sequence[Path], task: str | None) -> list[list[Path]]:
    """The files one by one, but those that are sides of one corpus together."""
    sets: dict[object, dict[str, Path]] = {}
    for file in files:
        is_text = task in (None, "seq2seq") and (_suffix(file) == ".txt" or not _is_table(file))
        named = (
            plain.parallel_name(file) if is_text and not (_NOTE.match(file.name) or folders.is_image(file)) else None
        )
        stem, side = named if named and named[1] not in sets.get((named[0],), ()) else (None, "")
        sets.setdefault((stem,) if stem else file, {})[side] = file
    return [list(own.values()) for own in sets.values()]


def _documents(members: list[Path], task: str | None) -> list[Path]:
    """The files, if these are folders of plain texts to classify."""
    if task != "text-classification" or len({member.parent for member in members}) > 1:
        return []
    files = [file for member in members if member.is_dir() for file in folders.files_under(member)]
    return [] if any(_is_table(file) and _suffix(file) != ".txt" for file in files) else files


def _mostly_images(files: Sequence[Path]) -> bool:
    # Text files do not count against them: some tools put one beside each image.
    return sum(map(folders.is_image, files)) > sum(_is_table(file) and _suffix(file) != ".txt" for file in files)


def _are_class_folders(matches: list[Path]) -> bool:
    if len({match.parent for match in matches}) > 1 or not all(map(Path.is_dir, matches)):
        return False
    contents = [list(match.iterdir()) for match in matches]
    return all(_mostly_images(inside) and not any(map(Path.is_dir, inside)) for inside in contents)


def _in_folder(key: str, folder: Path, task: str | None) -> list[Holding]:
    files = folders.files_under(folder)
    of_images = _mostly_images(files)
    documents = _documents(sorted({folder / file.relative_to(folder).parts[0] for file in files}), task)
    used = documents or (list(filter(folders.is_image, files)) if of_images else _readable(files, task))
    if not documents and task not in ("sequence-tagging", "language-modeling"):
        used = [file for file in used if _suffix(file) != ".txt"] or used  # beside other tables, a .txt file is a note
    if not used:
        raise JobError(f"{key}: {folder} holds no table and no image. If it holds texts, set data.task.")
    names = {part for file in used for part in file.relative_to(folder).parts[: -1 if of_images or documents else None]}
    splits = {split_named(Path(name)) for name in names} - {None}
    if "train" in splits and len(splits) > 1:
        raise JobError(
            f"{key}: {folder} holds both training and held-out data. Name each apart, as in */train and */test."
        )
    if documents and not folders.holds_clients(folder, used):
        return [Holding(folder, documents, are_documents=True)]
    if of_images and not folders.holds_clients(folder, used):
        return [Holding(folder, files)]
    members: dict[Path, list[Path]] = {}
    for file in used:
        if (owner := folder / file.relative_to(folder).parts[0]).is_dir() or not of_images:
            members.setdefault(owner, []).append(file)
    if stray := set(files).difference(*members.values()):
        log.warning(f"{folder}: skipped {len(stray)} files that are no client's data, such as {min(stray).name}.")
    return [Holding(path, own, bool(documents)) for path, own in members.items()]


def _common_folder(paths: list[Path]) -> Path:
    return next(
        parent for parent, count in Counter(p for path in paths for p in path.parents).items() if count == len(paths)
    )


def _stem(path: Path) -> str:
    return path.name if path.is_dir() else Path(path.name.removesuffix(".gz")).stem


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _is_table(path: Path) -> bool:
    return (suffix := _suffix(path)) == ".npz" or any(suffix in suffixes for suffixes in _READERS.values())


def _read_together(files: list[Path], options: Options) -> Table:
    with _explaining(*files):
        if len(files) > 1:
            return plain.read_parallel({named[1]: f for f in files if (named := plain.parallel_name(f))}, options)
        if _suffix(files[0]) == ".npz":
            return read_npz(files[0])
        module, function = _reader(files[0], options).split(".")
        return getattr(importlib.import_module(f"fedloom.data.{module}"), function)(files[0], options)


def _reader(path: Path, options: Options) -> str:
    """By the suffix; but corpora come as .txt, .tsv and under suffixes of their own, so there by the content."""
    suffix, task = _suffix(path), options.task
    reader = next((reader for reader, suffixes in _READERS.items() if suffix in suffixes), None)
    if task in (None, "image-classification", *TEXT_TASKS) and (reader is None or suffix in (".txt", ".tsv", ".tab")):
        try:
            lines = read_lines(path, options.settings.encoding, _GLANCE_CHARACTERS)
        except FedloomError:
            if reader or task in TEXT_TASKS:
                raise
            lines = []
        reader = _reader_of_lines(lines, suffix, reader, options)
    if not reader:
        raise FedloomError(
            f"{path} is not of a type that fedloom reads. Save it as CSV, Excel, Parquet, JSON or npz; "
            "or set data.task, if it holds text."
        )
    return reader


def _reader_of_lines(lines: list[str], suffix: str, by_suffix: str | None, options: Options) -> str | None:
    task = options.task
    if task not in TEXT_TASKS and not options.settings.delimiter and image_lists.looks_like_image_list(lines):
        return "image_lists.read_image_list"
    if task == "image-classification":
        return by_suffix
    if suffix.endswith("conll") or (task in (None, "sequence-tagging") and conll.looks_like_conll(lines, bool(task))):
        return "conll.read_conll"
    if (suffix == ".txt" or (task and by_suffix is None)) and plain.looks_like_text(lines, options):
        return "plain.read_plain"
    return by_suffix or (task and "delimited.read_delimited")


@contextmanager
def _explaining(*paths: Path) -> Iterator[None]:
    name = " or ".join(map(str, paths))
    try:
        yield
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise FedloomError(f"{name} is damaged or cut short ({error}). Copy or export it again.") from None
    except OSError as error:
        raise FedloomError(f"Cannot read {error.filename or name}: {error.strerror or error}.") from None
