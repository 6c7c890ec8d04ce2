"""Finds the files that a job names, and reads each with the reader for its format."""

import glob
import gzip
import hashlib
import importlib
import logging
import re
import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fedloom.data import folders
from fedloom.data.arrays import read_npz
from fedloom.data.reading import Options
from fedloom.data.table import Table, natural_order
from fedloom.errors import FedloomError, suggest
from fedloom.job.settings import JobError

log = logging.getLogger("fedloom")

# Imported when needed: Arrow is slow to import, and jobs on npz files do without.
_READERS = {
    "delimited.read_delimited": (".csv", ".tsv", ".tab", ".psv", ".txt"),
    "excel.read_workbook": (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"),
    "records.read_json": (".json", ".jsonl", ".ndjson"),
    "arrow.read_parquet": (".parquet", ".pq"),
    "conll.read_conll": (".conll", ".conllu", ".conllup", ".conll03", ".iob", ".iob2", ".bio", ".bioes"),
}
_SHARD = re.compile(r"-\d+-of-\d+|^part[-_.]\d")
_SPLITS = {"train": "train|training", "test": "test|testing", "validation": "val|valid|validation|dev"}


@dataclass(frozen=True)
class Holding:
    """Files that belong together: one table, or one folder. Where a job has several, each may be a client."""

    path: Path
    files: list[Path]

    @property
    def is_shard(self) -> bool:
        return bool(_SHARD.search(self.path.name))

    def read(self, options: Options) -> list[Table]:
        if _mostly_images(self.files):
            return [folders.read_images(self.path if self.path.is_dir() else self.path.parent, self.files)]
        return [_read_file(file, options) for file in self.files]


def find_holdings(key: str, patterns: Sequence[str]) -> list[Holding]:
    if not patterns:
        raise JobError(f"{key} is an empty list. Name a file.")
    holdings: list[Holding] = []
    for pattern in patterns:
        root, matches = _matches(key, Path(pattern))
        if len(matches) > 1 and _mostly_images(matches) and not any(map(Path.is_dir, matches)):
            holdings.append(Holding(root, matches))
        elif len(matches) > 1 and _are_class_folders(matches):
            holdings.append(
                Holding(matches[0].parent, [file for match in matches for file in folders.files_under(match)])
            )
        else:
            holdings += [
                h
                for match in matches
                for h in (_in_folder(key, match) if match.is_dir() else [Holding(match, [match])])
            ]
    if len(holdings) > 1 and all(folders.is_image(holding.path) for holding in holdings):  # as a shell expands *.png
        return [Holding(_common_folder([h.path for h in holdings]), [h.path for h in holdings])]
    return list({holding.path: holding for holding in holdings}.values())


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
    layout = [[file.relative_to(h.path).parent.as_posix() for file in h.files] for h in holdings]
    digest = hashlib.sha256(repr(layout).encode())
    for path in (*(file for holding in holdings for file in holding.files), *images):
        if path.is_file():  # a missing image is reported, with its row, when it is decoded
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def _matches(key: str, path: Path) -> tuple[Path, list[Path]]:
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
    return root, [
        match for match in matches if match.is_dir() or _is_table(match) or folders.is_image(match)
    ] or matches


def _mostly_images(files: Sequence[Path]) -> bool:
    # Text files do not count against them: some tools put one beside each image.
    return sum(map(folders.is_image, files)) > sum(_is_table(file) and _suffix(file) != ".txt" for file in files)


def _are_class_folders(matches: list[Path]) -> bool:
    if len({match.parent for match in matches}) > 1 or not all(map(Path.is_dir, matches)):
        return False
    contents = [list(match.iterdir()) for match in matches]
    return all(_mostly_images(inside) and not any(map(Path.is_dir, inside)) for inside in contents)


def _in_folder(key: str, folder: Path) -> list[Holding]:
    files = folders.files_under(folder)
    of_images = _mostly_images(files)
    used = list(filter(folders.is_image if of_images else _is_table, files))
    used = [file for file in used if _suffix(file) != ".txt"] or used  # beside other tables, a .txt file is a note
    if not used:
        raise JobError(f"{key}: {folder} holds no table and no image.")
    names = {part for file in used for part in file.relative_to(folder).parts[: -1 if of_images else None]}
    splits = {split_named(Path(name)) for name in names} - {None}
    if "train" in splits and len(splits) > 1:
        raise JobError(
            f"{key}: {folder} holds both training and held-out data. Name each apart, as in */train and */test."
        )
    if of_images and not folders.holds_clients(folder, used):
        return [Holding(folder, files)]
    members: dict[Path, list[Path]] = {}
    for file in used:
        if (owner := folder / file.relative_to(folder).parts[0]).is_dir() or not of_images:
            members.setdefault(owner, []).append(file)
    if stray := set(files).difference(*members.values()):
        log.warning(f"{folder}: skipped {len(stray)} files that are no client's data, such as {min(stray).name}.")
    return [Holding(path, own) for path, own in members.items()]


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


def _read_file(path: Path, options: Options) -> Table:
    try:
        if _suffix(path) == ".npz":
            return read_npz(path)
        for reader, suffixes in _READERS.items():
            if _suffix(path) in suffixes:
                module, function = reader.split(".")
                return getattr(importlib.import_module(f"fedloom.data.{module}"), function)(path, options)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise FedloomError(f"{path} is damaged or cut short ({error}). Copy or export it again.") from None
    except OSError as error:
        raise FedloomError(f"Cannot read {path}: {error.strerror or error}.") from None
    raise FedloomError(f"{path} is not of a type that fedloom reads. Save it as CSV, Excel, Parquet, JSON or npz.")
