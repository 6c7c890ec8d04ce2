"""Shows a run's progress: a bar in a terminal or notebook, and a line every few seconds in a log."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

from rich import progress as bars
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from fedloom.engine.assembly import Plan

_LOG_SECONDS = 5.0
_MOST_SITES = 20


class _Bar(bars.Progress):
    """With what each site is doing above it."""

    statuses: Callable[[], Mapping[str, str]] = dict

    def get_renderables(self) -> Iterable[RenderableType]:
        statuses, table = self.statuses(), Table.grid(padding=(0, 2))
        if len(statuses) > _MOST_SITES:
            counts = Counter(status.partition(" for ")[0] for status in statuses.values())
            statuses = {f"{count:,} sites": status for status, count in counts.most_common(_MOST_SITES)}
        for name, status in statuses.items():
            table.add_row(Text(name, "bold"), Text(status))
        yield from [table] * bool(statuses)
        yield from super().get_renderables()


class Display:
    def __init__(self, shown: bool, title: str = "") -> None:
        self._title = title
        self._console = Console(
            stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True, quiet=not shown
        )
        self._bar = _Bar(
            "round",
            bars.MofNCompleteColumn(),
            bars.BarColumn(bar_width=24),
            bars.TimeRemainingColumn(),
            "left",
            bars.TextColumn("{task.description}", markup=False),
            console=self._console,
            refresh_per_second=4,
            speed_estimate_period=3600,
            transient=True,
            redirect_stdout=False,
            disable=not (shown and (self._console.is_terminal or self._console.is_jupyter)),
        )
        self._scores = ""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def say(self, text: str) -> None:
        self._console.print(text)

    def watch(self, statuses: Callable[[], Mapping[str, str]]) -> None:
        self._bar.statuses = statuses
        self._bar.start()

    def started(self, plan: Plan, done: int, processes: int) -> None:
        job, execution = plan.job, plan.work.execution
        assert job.model and job.algorithm and job.rounds
        where = f"{execution.device}, {'bf16' if execution.bf16 else 'fp32'}, {processes} worker{'s' * (processes > 1)}"
        if job.runtime.has_sites:
            where = f"{job.runtime.name}, {'with' if job.privacy.secure_aggregation else 'without'} secure aggregation"
        elif job.runtime.name != "local":
            where += f" under {job.runtime.name}"
        rows = "" if job.privacy.hides_clients else f"{plan.dataset.rows['train']:,} training rows, "
        self.begin(
            self._title
            or f"{job.data.task}: {rows}{job.clients.count:,} "
            f"{'sites' if job.runtime.has_sites else 'clients'}, "
            f"{_short(job.model.name)}, {_short(job.algorithm.name)}; {where}",
            job.rounds,
            done,
        )

    def begin(self, title: str, rounds: int, done: int) -> None:
        self._console.print(title)
        if done:
            self._console.print(f"Resuming after round {done}.")
        self._rounds, self._first = rounds, done
        self._began = self._logged = time.perf_counter()
        for task in self._bar.task_ids:  # of an attempt that was broken off
            self._bar.remove_task(task)
        self._task = self._bar.add_task("", total=rounds, completed=done)
        self._bar.start()

    def round_ended(self, line: dict[str, Any]) -> None:
        for split in ("validation", "test"):
            if split in line:
                self._scores = f"{split} {scores_text(dict([next(iter(line[split].items()))]))}"
        text = ", ".join(filter(None, [f"loss {line['train_loss']:.4f}" if "train_loss" in line else "", self._scores]))
        self._bar.update(self._task, completed=line["round"], description=text)
        now = time.perf_counter()
        if self._bar.disable and now - self._logged >= _LOG_SECONDS:
            left = (now - self._began) / (line["round"] - self._first) * (self._rounds - line["round"])
            sites = (
                f"{line['clients']} of {len(own)} sites" if (own := self._bar.statuses()) and "clients" in line else ""
            )
            self._console.print(
                ", ".join(filter(None, [f"round {line['round']}/{self._rounds}, {left:.0f} s left", text, sites]))
            )
            self._logged = now


def scores_text(scores: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {value:.4g}" for name, value in scores.items())


def _short(name: str) -> str:
    return name.rpartition(":")[2].rpartition("/")[2]
