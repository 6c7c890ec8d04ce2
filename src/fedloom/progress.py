"""Shows a run's progress: a bar in a terminal or notebook, and a line every few seconds in a log."""

import time
from collections.abc import Mapping
from typing import Any, Self

from rich import progress as bars
from rich.console import Console

from fedloom.engine.assembly import Plan

_LOG_SECONDS = 5.0


class Display:
    def __init__(self, shown: bool, title: str = "") -> None:
        self._title = title
        self._console = Console(
            stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True, quiet=not shown
        )
        self._bar = bars.Progress(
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

    def started(self, plan: Plan, done: int) -> None:
        job, execution = plan.job, plan.work.execution
        assert job.model and job.algorithm and job.rounds
        self._console.print(
            self._title
            or f"{job.data.task}: {len(plan.work.examples['train']):,} training rows, {job.clients.count:,} clients, "
            f"{_short(job.model.name)}, {_short(job.algorithm.name)}; {execution.device}, "
            f"{'bf16' if execution.bf16 else 'fp32'}, {plan.processes} worker{'s' if plan.processes > 1 else ''}"
        )
        if done:
            self._console.print(f"Resuming after round {done}.")
        self._rounds, self._first = job.rounds, done
        self._began = self._logged = time.perf_counter()
        self._task = self._bar.add_task("", total=job.rounds, completed=done)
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
            self._console.print(f"round {line['round']}/{self._rounds}, {left:.0f} s left, {text}")
            self._logged = now


def scores_text(scores: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {value:.4g}" for name, value in scores.items())


def _short(name: str) -> str:
    return name.rpartition(":")[2]
