"""`fedloom compare`: runs entries by seeds on one split. Each run has a folder of its own, so a comparison resumes."""

import dataclasses
import json
import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedloom.engine import defaults, stopping
from fedloom.engine.execute import DatasetCache
from fedloom.engine.gathering import gather
from fedloom.engine.parts import Given, choose_parts
from fedloom.engine.server_needs import check_named
from fedloom.engine.summary import with_measures
from fedloom.errors import DivergedError, FedloomError
from fedloom.job.loading import LoadedJob, dotted, load_job, naming_job
from fedloom.job.schema import TEXT_TASKS, Job
from fedloom.job.settings import JobError, Part
from fedloom.launch import launch
from fedloom.progress import Display
from fedloom.runs.folder import MEASURES, RunFolder
from fedloom.storage import safe_name
from fedloom.workflows.entries import Entry, Settings, combinations, described, entries_of, full_key
from fedloom.workflows.result_files import RESULT_FILES, write_results
from fedloom.workflows.results import NOT_PRIVATE, Comparison, Row, Trial

log = logging.getLogger("fedloom")


@dataclass(frozen=True)
class _Cell:
    entry: Entry
    point: Settings  # of the sweep


def compare(
    job: str | os.PathLike[str] | Mapping[str, Any],
    *,
    out: str | os.PathLike[str],
    algorithms: Sequence[str] | None = None,
    seeds: int = 1,
    sweep: Mapping[str, Sequence[Any]] | None = None,
    overrides: Mapping[str, Any] | None = None,
    progress: bool = True,
) -> Comparison:
    """Runs a comparison and writes its page, CSV and LaTeX files. The arguments are those of `fedloom compare`."""
    if seeds < 1:
        raise FedloomError("--seeds should be 1 or more.")
    folder = Path(out).expanduser()
    if not (folder / "runs").is_dir():
        for path in (folder / name for name in RESULT_FILES if (folder / name).exists()):
            raise FedloomError(f"{path} exists, but {folder} holds no comparison. Choose another --out.")
    with naming_job(job):
        runner = _Runner(job, dict(overrides or {}), algorithms, dict(sweep or {}), folder / "runs", progress)
        rows = [runner.row(cell, seeds) for cell in runner.cells]
    comparison = Comparison(rows)
    write_results(comparison, folder)
    return comparison


class _Runner:
    def __init__(
        self,
        source: Any,
        overrides: Settings,
        names: Sequence[str] | None,
        sweep: dict[str, Sequence[Any]],
        folder: Path,
        progress: bool,
    ) -> None:
        self._source, self._folder, self._progress = source, folder, progress
        self._datasets = DatasetCache()
        # Which algorithm takes a parameter is known only for each entry.
        self._parameters = {key: value for key, value in overrides.items() if _is_parameter(key)}
        self._common = {key: value for key, value in overrides.items() if key not in self._parameters}
        job = load_job(source, self._common).job
        if not (job.algorithm or job.model or job.data.task):  # the rows may be text, which has another default
            found = gather(choose_parts(load_job(source, self._common), Given()), Given())[0].task
            self._common |= {"data.task": found} if found in TEXT_TASKS else {}
            job = load_job(source, self._common).job
        by_hand = any(full_key(job, key) in ("train.lr", "train.optimizer") for key in sweep)
        self._job = job = job.filled(algorithm=Part(name="fedavg") if by_hand else defaults.algorithm(job))
        entries = entries_of(job, names)
        sweep = {full_key(job, key): values for key, values in sweep.items()}
        for key in {"seed", "algorithm", "algorithm.name"} & sweep.keys():
            raise JobError(f"{key} cannot be swept. Use --seeds and --algorithms.")
        self.cells = [_Cell(entry, point) for point in combinations(sweep) for entry in entries]
        self._common.setdefault("data.split_seed", job.seed if job.data.split_seed is None else job.data.split_seed)
        if job.runtime.name not in (None, "local", "ray") or job.privacy.secure_aggregation:
            log.warning("A comparison is simulated here, without masking. Its models are the same within rounding.")
            self._common |= {"privacy.secure_aggregation": None} | {
                "runtime.name": "ray" if job.runtime.name == "ray" else "local"
            }
        if job.privacy.dp:
            log.warning(NOT_PRIVATE)
        self._check(job)

    def row(self, cell: _Cell, seeds: int) -> Row:
        """The grid is tried with the first seed; its winner then runs with the others."""
        first = self._job.seed
        trials = [self._trial(cell, choice, first) for choice in cell.entry.grid]
        winner = max(trials, key=_merit) if len(trials) > 1 else trials[0]
        others = [self._trial(cell, winner.choice, seed) for seed in range(first + 1, first + seeds)]
        return Row(cell.entry.name, cell.point, [winner, *others], trials if len(trials) > 1 else [])

    def _check(self, job: Job) -> None:
        """Finds mistakes in any entry before the first one trains."""
        taken: set[str] = set()
        wants_validation = wants_own_rows = False
        for cell in self.cells:
            if clash := set(cell.point) & {*cell.entry.settings, *cell.entry.grid[0]}:
                raise JobError(f"{clash.pop()} is swept, but entry {cell.entry.name} sets it too. Remove one.")
            for choice in cell.entry.grid:
                parts = choose_parts(self._loaded(cell, choice, job.seed), Given())
                check_named(parts)
                taken |= {f"algorithm.{name}" for name in type(parts.algorithm).model_fields}
                wants_own_rows |= parts.personal is not None
                wants_validation |= len(cell.entry.grid) > 1 or defaults.stops_early(parts.job)
        for key in {*self._parameters, *filter(_is_parameter, self.cells[0].point)} - taken:
            raise JobError(f"no algorithm in this comparison has the parameter {key}.")
        if wants_own_rows and job.clients.own_test_rows is None:
            self._common["clients.own_test_rows"] = True
        if wants_validation and job.data.validation is None:
            if job.data.validation_fraction == 0:
                raise JobError("a grid is chosen on validation rows, but data.validation_fraction is 0. Raise it.")
            self._common["data.validation_fraction"] = job.data.validation_fraction or 0.1

    def _loaded(self, cell: _Cell, choice: Settings, seed: int) -> LoadedJob:
        fixed = dict(dotted(self._job.compare.get(cell.entry.name, {})))
        shared = {key: value for key, value in self._parameters.items() if key not in fixed}
        loaded = load_job(
            self._source, self._common | cell.entry.settings | shared | cell.point | choice | {"seed": seed}
        )
        optional = {key for key in (*shared, *cell.point) if _is_parameter(key)}
        mine = {key for key in loaded.leftovers if not _is_parameter(key)}
        return dataclasses.replace(loaded, leftovers=frozenset(mine | optional))

    def _trial(self, cell: _Cell, choice: Settings, seed: int) -> Trial:
        steps = [described(cell.point, ","), cell.entry.name, described(choice, ","), f"seed-{seed}"]
        folder = RunFolder(self._folder.joinpath(*map(safe_name, filter(None, steps))))
        summary, failure = None, None
        with Display(self._progress, title=" ".join(filter(None, steps))) as display:
            try:
                summary = launch(self._loaded(cell, choice, seed), Given(), folder, display, self._datasets).summary
            except DivergedError as error:
                failure = str(error)
        if summary and (measures := folder.private / MEASURES).exists():
            summary = with_measures(summary, json.loads(measures.read_bytes()))
        return Trial(seed, choice, folder.path, folder.read_job(), folder.read_metrics(), summary, failure)


def _is_parameter(key: str) -> bool:
    return key.startswith("algorithm.") and key != "algorithm.name"


def _merit(trial: Trial) -> tuple[float, float]:
    if trial.summary is None:
        return -float("inf"), 0
    scores = trial.summary["validation"]
    return stopping.merit(trial.job["stop"]["metric"], scores), -scores["loss"]
