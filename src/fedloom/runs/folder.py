"""The run folder: its lock, checkpoint, metrics and final files."""

import json
import math
import os
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock
import tomli_w

from fedloom import codec
from fedloom.errors import FedloomError
from fedloom.storage import make_durable, write_atomically, writing

FORMAT = 1
PARTY_FILE = "party.json"  # in the folder of each party's part of a model
MEASURES = "measures.json"  # in private/: what DP keeps out of the summary
_LOCK_SECONDS = 1.0  # the workers of a killed run hold the lock for a moment longer


class RunFolder:
    def __init__(self, path: Path, is_kept: bool = True) -> None:
        """A folder that is not kept gets no checkpoint, model or report."""
        self.path, self.is_kept = path, is_kept
        self.model, self.report, self.private = path / "model", path / "report.html", path / "private"
        self.client_states = self.private.absolute() / "clients"
        self._job, self._metrics, self._summary = path / "job.toml", path / "metrics.jsonl", path / "summary.json"
        self._identity, self._checkpoint = self.private / "run.json", self.private / "checkpoint"
        self._lock = self.private / "lock"

    def check(self) -> None:
        """Refuses a folder in use, or one in which the run would overwrite files that are not a run's."""
        if self.path.exists() and not self.path.is_dir():
            raise FedloomError(f"{self.path} is a file. Give --out a folder.")
        ours = (self._job, self._metrics, self._summary, self.model, self.report)
        if not self._identity.exists() and (found := [path for path in ours if path.exists()]):
            raise FedloomError(
                f"{found[0]} exists, but {self.path} holds no run that can resume. Choose another --out."
            )
        if self._lock.exists():
            with self.locked():
                pass
        elif not self._identity.exists() and self.private.exists() and any(self.private.iterdir()):
            raise FedloomError(f"{self.private} exists and is not a run's. Choose another --out.")

    @contextmanager
    def locked(self) -> Iterator[None]:
        lock = filelock.FileLock(self._lock, timeout=_LOCK_SECONDS)
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            self.private.mkdir(mode=0o700, exist_ok=True)
            try:
                lock.acquire()
            except filelock.Timeout:
                raise FedloomError(
                    f"Another run is writing {self.path}. Wait for it, or choose another --out."
                ) from None
        try:
            yield
        finally:
            lock.release()

    def has_progress(self) -> bool:
        if self._summary.exists() and not self._checkpoint.exists():
            raise FedloomError(f"{self.path} holds a finished run without its checkpoint. Choose another --out.")
        return self._checkpoint.exists()

    def summary_of(self, job: Mapping[str, Any]) -> dict[str, Any] | None:
        """The summary, if exactly this job has already finished here."""
        files = (self._summary, self._job, self.report, self.model / "config.json", self.model / "model.safetensors")
        if all(path.exists() for path in files) and self._job.read_bytes() == job_text(job).encode():
            return self.read_summary()
        return None

    @property
    def has_summary(self) -> bool:
        return self._summary.exists()

    def read_summary(self) -> dict[str, Any]:
        return json.loads(self._summary.read_bytes())

    def read_job(self) -> dict[str, Any]:
        return tomllib.loads(self._job.read_text(encoding="utf-8"))

    def read_identity(self) -> dict[str, Any]:
        try:
            stored = json.loads(self._identity.read_bytes())
        except (OSError, ValueError) as error:
            raise FedloomError(f"Cannot read {self._identity} ({error}). Choose another --out.") from None
        if stored["format"] > FORMAT:
            raise FedloomError(f"{self.path} has format {stored['format']}, newer than this fedloom reads. Upgrade it.")
        return stored

    def read_checkpoint(self) -> Any:
        return codec.read(self._checkpoint)

    def begin(self, identity: Mapping[str, Any], job: Mapping[str, Any], metrics_bytes: int) -> None:
        """Claims the folder, and forgets whatever was written after the checkpoint."""
        if metrics_bytes > (self._metrics.stat().st_size if self._metrics.exists() else 0):
            raise FedloomError(
                f"{self._metrics} lacks rounds that the checkpoint has. Restore it or choose another --out."
            )
        write_atomically(self._identity, [as_json({"format": FORMAT, **identity}, indent=1)])
        write_atomically(self._job, [job_text(job).encode()])
        with writing(self._metrics):
            self._summary.unlink(missing_ok=True)  # its presence means that the run has finished
            self._metrics.touch()
            os.truncate(self._metrics, metrics_bytes)

    def append_metrics(self, line: Mapping[str, Any]) -> int:
        """Returns the file's new size."""
        with writing(self._metrics), self._metrics.open("ab") as file:
            file.write(as_json(line))
            return file.tell()

    def read_metrics(self) -> list[dict[str, Any]]:
        return [json.loads(line) for line in self._metrics.read_bytes().splitlines()]

    def write_checkpoint(self, progress: Any) -> None:
        with writing(self._metrics):
            make_durable(self._metrics)
        write_atomically(self._checkpoint, codec.encode(progress))

    def finish(self, report: str, summary: Mapping[str, Any]) -> None:
        write_atomically(self.report, [report.encode()])
        write_atomically(self._summary, [as_json(summary, indent=1)])


def job_text(job: Mapping[str, Any]) -> str:
    return tomli_w.dumps(json.loads(json.dumps(job, default=repr)))


def as_json(value: Any, indent: int | None = None) -> bytes:
    """Strict JSON, in which NaN and infinity become null."""

    def finite(node: Any) -> Any:
        if isinstance(node, Mapping):
            return {key: finite(child) for key, child in node.items()}
        if isinstance(node, list | tuple):
            return [finite(child) for child in node]
        return None if isinstance(node, float) and not math.isfinite(node) else node

    return json.dumps(finite(value), indent=indent, ensure_ascii=False).encode() + b"\n"
