"""A participant's run folder: the job, a line for each round, the summary and the report."""

from collections.abc import Mapping
from typing import Any, Protocol

from fedloom.engine.identity import difference
from fedloom.errors import FedloomError
from fedloom.runs.folder import RunFolder
from fedloom.vertical.plan import Plan


class Narrator(Protocol):
    def say(self, text: str) -> None: ...

    def begin(self, title: str, rounds: int, done: int) -> None: ...

    def round_ended(self, line: dict[str, Any]) -> None: ...


class Journal:
    def __init__(self, plan: Plan, folder: RunFolder, contents: dict[str, str], narrator: Narrator) -> None:
        """`contents` has a digest of each file. Refuses a folder that holds another job."""
        self._plan, self._identity, self._narrator, self.folder = plan, plan.identity(contents), narrator, folder
        if folder.has_progress() and (changed := difference(folder.read_identity(), self._identity, plan.values)):
            raise FedloomError(f"Cannot resume {folder.path}: {changed}. Undo that, or choose another --out.")
        if folder.has_progress() and (done := folder.read_checkpoint()) > plan.rounds:
            raise FedloomError(
                f"{folder.path} has already run {done} rounds, more than rounds = {plan.rounds}. "
                "Raise rounds, or choose another --out."
            )

    @property
    def is_finished(self) -> bool:
        return self.folder.has_summary and self.folder.read_job()["rounds"] == self._plan.rounds

    def begin(self, history: list[dict[str, Any]]) -> None:
        job = self._plan.job
        assert job.algorithm
        self.folder.begin(self._identity, self._plan.values, 0)
        for line in history:
            self.folder.append_metrics(line)
        title = f"{job.algorithm.name} between {', '.join(self._plan.parties)}, encrypted"
        self._narrator.begin(title, self._plan.rounds, len(history))

    def add(self, line: dict[str, Any]) -> None:
        self.folder.append_metrics(line)
        self.folder.write_checkpoint(line["round"])
        self._narrator.round_ended(line)

    def finish(self, summary: Mapping[str, Any]) -> None:
        if self.folder.is_kept:
            from fedloom.report.page import vertical_page  # matplotlib is slow to import

            self.folder.write_checkpoint(summary["rounds"])
            self.folder.finish(vertical_page(self._plan.shared_values, summary, self.folder.read_metrics()), summary)
