"""Sends a job to the code for its runtime."""

from fedloom.engine.execute import DatasetCache, Finished, simulate
from fedloom.engine.parts import Given, choose_parts
from fedloom.engine.rounds import Narrator
from fedloom.errors import missing_extra
from fedloom.job.loading import LoadedJob
from fedloom.runs.folder import RunFolder
from fedloom.runtimes.process import repeatable


def launch(
    loaded: LoadedJob, given: Given, folder: RunFolder, observer: Narrator, datasets: DatasetCache | None = None
) -> Finished:
    with repeatable():
        parts = choose_parts(loaded, given)
        if parts.job.runtime.has_sites:
            with missing_extra("deploy", f"The {parts.job.runtime.name} runtime"):
                from fedloom.deploy.rehearsal import rehearse
            return rehearse(loaded, parts, given, folder, observer)
        if parts.job.runtime.name == "mpi":
            from fedloom.engine.ranks import run_on_ranks

            return run_on_ranks(loaded, parts, given, folder, observer)
        return simulate(loaded, parts, given, folder, observer, datasets)
