"""Sends a job to the code for its runtime."""

from typing import TYPE_CHECKING, Any

from fedloom.engine.execute import DatasetCache, Finished, simulate
from fedloom.engine.parts import Given, choose_parts
from fedloom.engine.rounds import Narrator
from fedloom.errors import FedloomError, missing_extra
from fedloom.job.loading import LoadedJob
from fedloom.runs.folder import RunFolder
from fedloom.runtimes.process import repeatable

if TYPE_CHECKING:
    from fedloom.vertical import journal
    from fedloom.vertical.plan import Plan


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


def plan_parties(loaded: LoadedJob) -> Plan:
    with missing_extra("vertical", "A job with parties"):
        from fedloom.vertical.plan import plan_of
    return plan_of(loaded)


def launch_parties(loaded: LoadedJob, given: Given, folder: RunFolder, narrator: journal.Narrator) -> dict[str, Any]:
    plan = plan_parties(loaded)
    if any(own is not None for own in (given.model, given.algorithm, given.loss, given.step)):
        raise FedloomError("A job with parties takes no model, algorithm, loss or step from Python.")
    with missing_extra("vertical", "A job with parties"):
        from fedloom.vertical import simulation
    if not plan.job.runtime.has_sites:
        return simulation.simulate(plan, given.train, given.test, folder, narrator)
    from fedloom.deploy.parties.serving import rehearse

    return simulation.simulate(plan, given.train, given.test, folder, narrator, rehearse)
