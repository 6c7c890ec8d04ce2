"""`fedloom partition`: a job's split as files, with a job that reads them back."""

import re
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fedloom.data.joining import concatenate
from fedloom.data.table import Array, Table
from fedloom.data.writing import write_parquet
from fedloom.engine.dataset import encode
from fedloom.engine.parts import Given, choose_parts, for_task
from fedloom.engine.server_data import UNLABELED
from fedloom.engine.splitting import Division, divide
from fedloom.errors import FedloomError
from fedloom.job.loading import load_job, naming_job
from fedloom.job.schema import Job, Reading
from fedloom.report.page import Split, render, split_picture
from fedloom.runs.folder import job_text
from fedloom.storage import write_atomically, writing

_SPENT_KEYS = {
    "train",
    "test",
    "validation",
    "test_fraction",
    "validation_fraction",
    "imbalance",
    "ignore",
    "split_seed",
}


def write_partition(job_file: Path, overrides: Mapping[str, Any], out: Path) -> Division:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise FedloomError(f"{out} is not empty. Choose a new folder, so that no old client's file is mixed in.")
    with naming_job(job_file):
        parts = choose_parts(loaded := load_job(job_file, overrides), Given())
        division, tables = divide(parts, Given(), keeps_hidden=True)
        parts = for_task(loaded, parts, division.data.task)
        division = encode(parts, division, tables).division  # finds bad rows now, not when the files are used
    with writing(out):
        out.absolute().parent.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(prefix=f".{out.name}.", dir=out.absolute().parent))  # only its owner can read it
        try:
            _write(draft, parts.job, division, tables)
            draft.replace(out.absolute())
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    return division


def _write(folder: Path, job: Job, division: Division, tables: dict[str, Table]) -> None:
    data, population = division.data, division.population
    assert data.input and data.label
    columns = list(
        dict.fromkeys(name for name in (data.id, data.group, data.dialogue, *data.input, data.label) if name)
    )
    names = _file_names(division)

    def write(name: str, table: Table) -> str:
        (folder / name).parent.mkdir(exist_ok=True)
        write_parquet(folder / name, table, [column for column in columns if table.find(column)])
        return name

    def write_each(split: str, table: Table, owners: Array) -> list[str]:
        present = dict(zip(names, range(len(names)), strict=True)) | {"other": -1}
        rows = {name: np.flatnonzero(owners == owner) for name, owner in present.items()}
        return [write(f"{split}/{name}.parquet", table.take(own)) for name, own in rows.items() if len(own)]

    paths: dict[str, Any] = {"train": "clients"}
    for client, name in enumerate(names):
        table = tables["train"].take(population.rows(client))
        if division.unlabeled_owners is not None and (own := np.flatnonzero(division.unlabeled_owners == client)).size:
            table = concatenate([table.whole(), tables["unlabeled"].take(own).whole()])
        write(f"clients/{name}.parquet", table)
    if division.test_owners is not None:
        write_each("test", tables["test"], division.test_owners)
        paths["test"] = "test"
    for split in {"test", "validation"} & tables.keys() - paths.keys():
        paths[split] = write(f"{split}.parquet", tables[split])

    values = job.model_dump(exclude_none=True, exclude_defaults=True)
    values["data"] = paths | data.model_dump(
        exclude=_SPENT_KEYS | set(Reading.model_fields) - {"missing", "dialogue"}, exclude_none=True
    )
    values["data"] |= {} if "test" in paths else {"test_fraction": 0.0}
    values["data"] |= {"classes": division.classes.names} if division.classes else {}
    values["clients"] = division.clients.model_dump(exclude={"count", "labels_per_class"}, exclude_none=True) | {
        "partition": {"name": "file"}
    }
    values["server"] = job.server.model_dump(exclude=set(job.server.row_settings), exclude_none=True)
    values["server"] |= {"labeled": write("server.parquet", tables["server"])} if "server" in tables else {}
    if UNLABELED in tables:
        columns.remove(data.label)  # rows that were held out must not take their labels along
        values["server"]["unlabeled"] = write("server-unlabeled.parquet", tables[UNLABELED])
    write_atomically(
        folder / "job.toml", [job_text({key: value for key, value in values.items() if value != {}}).encode()]
    )
    picture = split_picture(Split.of(population, division.strata, division.strata_names))
    write_atomically(folder / "split.html", [render("partition.html", split=picture).encode()])


def _file_names(division: Division) -> list[str]:
    """Numbered, so that the files sort in the clients' order and no two names collide."""
    count = len(division.population)
    names = division.client_names or ["client"] * count
    safe = [re.sub(r"[^\w-]+", "-", name).strip("-")[:60] or "client" for name in names]
    return [f"{number:0{len(str(count))}}-{name}" for number, name in enumerate(safe, 1)]
