"""What the server knows before any site joins: the job, as it runs between sites, and the server's own rows."""

import dataclasses
import glob
import logging
from dataclasses import dataclass, field
from pathlib import Path

from fedloom.data import roles
from fedloom.data.reading import Options
from fedloom.data.sources import load_files
from fedloom.data.table import Table
from fedloom.deploy.terms import Terms, shared_part
from fedloom.engine import defaults
from fedloom.engine.gathering import key_of, text_columns
from fedloom.engine.parts import Given, Parts, choose_parts
from fedloom.engine.server_data import UNLABELED, fitted_to
from fedloom.engine.splitting import Division, set_unlabelled_aside
from fedloom.job.loading import LoadedJob
from fedloom.job.schema import Data
from fedloom.job.settings import JobError
from fedloom.tasks.layout import Layout

log = logging.getLogger("fedloom")


@dataclass(frozen=True)
class Premises:
    loaded: LoadedJob
    parts: Parts
    tables: dict[str, Table]
    digests: dict[str, str] = field(default_factory=dict)
    layout: Layout | None = None  # a rehearsal has these three from the pooled rows
    division: Division | None = None
    classes: list[str] | None = None

    @property
    def terms(self) -> Terms:
        return Terms(shared_part(self.parts.job), self.parts.code)


def premises_of(loaded: LoadedJob) -> Premises:
    """Never reads data.train. The sites' own rows take its place, and that of the partition."""
    job = loaded.job
    runtime = job.runtime if job.runtime.has_sites else job.runtime.model_copy(update={"name": "grpc"})
    loaded = dataclasses.replace(loaded, job=job.model_copy(update={"runtime": runtime}))
    parts = choose_parts(loaded, Given())
    if (
        job.data.imbalance > 1
        or job.server.labels_per_class
        or job.clients.kept_labels is not None
        or (job.server.unlabeled_rows and not job.server.unlabeled)
    ):
        raise JobError(
            "data.imbalance, labels_per_class and server.unlabeled_rows move rows or hide labels, which only a "
            "simulation can do. Remove them; server.labeled and server.unlabeled name the server's own files."
        )
    if not parts.job.privacy.secure_aggregation:
        log.warning(
            "The job switches secure aggregation off, so the server will see each site's update and statistics."
        )
    data, paths = job.data, {"server": job.server.labeled}
    for split in ("test", "validation"):
        if (own := getattr(data, split)) and not any(map(_exists, own)):
            log.warning(f"data.{split} ({own[0]}) is not on this machine, so the sites hold rows out for that.")
            data = data.model_copy(update={split: None})
        paths[split] = getattr(data, split)
    data = defaults.held_out(job, data.filled(scale=True), [split for split, own in paths.items() if own])
    options = Options(data, text_columns(data, None))
    paths[UNLABELED] = job.server.unlabeled
    keys = {name: key_of(name) for name, own in paths.items() if own}
    sources = {name: load_files(key, paths[name] or [], options) for name, key in keys.items()}
    if labelled := [source.table for name, source in sources.items() if name != UNLABELED]:
        data = _with_columns_of(data, labelled[0], keep_order=parts.model is not None)
    data = data.model_copy(update={"train": None})
    clients = job.clients.model_copy(update={"count": None, "partition": None})
    parts = dataclasses.replace(parts, job=parts.job.model_copy(update={"data": data, "clients": clients}))
    digests = {keys[name]: source.digest() for name, source in sources.items()}
    return Premises(loaded, parts, {name: source.table for name, source in sources.items()}, digests)


def own_tables(premises: Premises, layout: Layout) -> dict[str, Table]:
    tables, label = premises.tables, layout.label.name
    data = premises.parts.job.data.model_copy(
        update={"task": layout.task, "label": label, "input": [f.name for f in layout.inputs]}
    )
    return set_unlabelled_aside(data, fitted_to(data, tables, premises.parts.job.server), Options(data))


def _with_columns_of(data: Data, table: Table, keep_order: bool) -> Data:
    """The server's own table says which columns a site needs, so that a site can be told before others join."""
    found = roles.assign_roles(data, table, None, keep_order)
    return data if found.task == "image-classification" else data.filled(label=found.label, input=found.input)


def _exists(pattern: str) -> bool:
    return pattern.startswith("hf:") or Path(pattern).exists() or bool(glob.glob(pattern))  # noqa: PTH207
