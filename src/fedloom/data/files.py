"""Finds a job's data files and reads each with the reader for its format."""

import glob
import hashlib
from collections.abc import Collection, Sequence
from pathlib import Path

from fedloom.data.arrays import read_npz
from fedloom.data.table import Table, concatenate
from fedloom.errors import FedloomError, suggest
from fedloom.job.settings import JobError


def find_files(key: str, patterns: Sequence[str]) -> list[Path]:
    if not patterns:
        raise JobError(f"{key} is an empty list. Name a file.")
    files: list[Path] = []
    for pattern in patterns:
        path = Path(pattern)
        # The part that exists is taken literally: a folder's name may hold [ or *.
        root = next(folder for folder in (path, *path.parents) if folder.exists())
        found = [""] if root == path else glob.glob(str(path.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
        matches = sorted(root / name for name in found if (root / name).is_file())
        if path.is_dir():
            raise JobError(f"{key}: {path} is a folder. Name its files, such as {path / '*.csv'}.")
        if not matches:
            beside = [file.name for file in root.iterdir()] if root == path.parent and root.is_dir() else []
            hint = suggest(path.name, sorted(beside), "files there") if beside else ""
            raise JobError(f"{key}: no file matches {path}. Paths are relative to the job file. {hint}".strip())
        files += matches
    return list(dict.fromkeys(files))


def read_files(files: Sequence[Path], as_text: Collection[str]) -> Table:
    return concatenate([_read(path, as_text) for path in files])


def files_digest(files: Sequence[Path]) -> str:
    digest = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def _read(path: Path, as_text: Collection[str]) -> Table:
    name = path.name.lower()
    if name.endswith(".npz"):
        return read_npz(path)
    from fedloom.data import arrow  # slow to import, and npz jobs do without

    if name.endswith(".parquet"):
        return arrow.read_parquet(path)
    if name.endswith((".csv", ".csv.gz")):
        return arrow.read_csv(path, as_text)
    raise FedloomError(f"{path} is not of a type that fedloom reads. Save it as .csv, .csv.gz, .parquet or .npz.")
