"""A comparison's files: CSV, LaTeX and the page."""

import itertools
import math
import re
from pathlib import Path

import numpy as np

from fedloom.data.writing import write_csv
from fedloom.report import charts
from fedloom.report.page import render
from fedloom.storage import write_atomically
from fedloom.workflows.entries import described, shown
from fedloom.workflows.results import Comparison, Row, Spread

RESULT_FILES = ("report.html", "results.csv", "clients.csv", "results.tex")
_TEX = {character: rf"\{character}" for character in "&%$#_{}"} | {"±": r"$\pm$"}
_TEX |= {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": "$<$",
    ">": "$>$",
    "[": "{[}",
}


def write_results(comparison: Comparison, folder: Path) -> None:
    records = comparison.records()
    write_csv(folder / "results.csv", list(records[0]), [list(record.values()) for record in records])
    write_csv(
        folder / "clients.csv",
        ["sweep", "client", "training_rows", "test_rows", "entry", comparison.metric, f"{comparison.metric}_std"],
        [
            [described(rows[0].point), line["name"], line["rows"], line["test_rows"], column, score.mean, score.std]
            for rows in comparison.points
            if (table := comparison.client_table(rows))
            for line in table["lines"]
            for column, score in zip(table["columns"], line["scores"], strict=True)
            if score
        ],
    )
    write_atomically(folder / "results.tex", [_latex(comparison).encode()])
    write_atomically(folder / "report.html", [_page(comparison, folder).encode()])


def _latex(comparison: Comparison) -> str:
    header, lines = comparison.table()
    top, *body = [
        " & ".join(re.sub(r".", lambda c: _TEX.get(c[0], c[0]), cell) for cell in line) + r" \\"
        for line in (header, *lines)
    ]
    columns = "l" + "r" * (len(header) - 2) + "l"
    return "\n".join(
        [
            "% Needs the booktabs package.",
            rf"\begin{{tabular}}{{{columns}}}",
            r"\toprule",
            top,
            r"\midrule",
            *body,
            r"\bottomrule",
            r"\end{tabular}",
            "",
        ]
    )


def _page(comparison: Comparison, folder: Path) -> str:
    header, lines = comparison.table()
    palette = charts.colours(len(comparison.points[0]))
    sections = [
        {
            "title": described(rows[0].point),
            "charts": _curves(comparison, rows),
            "clients": comparison.client_table(rows),
            "grids": [
                (
                    row.name,
                    described(trial.choice),
                    trial.summary and trial.summary["validation"][comparison.metric],
                    trial is row.trials[0],
                )
                for row in rows
                for trial in row.grid
            ],
        }
        for rows in comparison.points
    ]
    return render(
        "compare.html",
        caveat=comparison.caveat,
        header=header,
        lines=lines,
        links=[
            row.trials[0].summary and (row.trials[0].folder / "report.html").relative_to(folder).as_posix()
            for row in comparison.rows
        ],
        metric=comparison.metric,
        seeds=len(comparison.rows[0].trials),
        legend=[(row.name, colour) for row, colour in zip(comparison.points[0], palette, strict=True)],
        sweep=_sweep_chart(comparison),
        sections=sections,
        failures=[
            (row.name, described(row.point), trial.seed, trial.failure)
            for row in comparison.rows
            for trial in row.trials
            if trial.failure
        ],
    )


def _curves(comparison: Comparison, rows: list[Row]) -> list[str]:
    by_round: list[charts.Band] = []
    by_bytes: list[charts.Band] = []
    for row in rows:
        scores: dict[int, list[tuple[float, float]]] = {}
        for trial in (trial for trial in row.trials if trial.summary):
            sent = itertools.accumulate(line["bytes_up"] + line["bytes_down"] for line in trial.history)
            for line, so_far in zip(trial.history, sent, strict=True):
                if (score := line.get("test", {}).get(comparison.metric)) is not None:
                    scores.setdefault(line["round"], []).append((score, so_far / 1e6))
        rounds = sorted(scores)
        means, megabytes = (np.array([np.mean([pair[k] for pair in scores[r]]) for r in rounds]) for k in (0, 1))
        spreads = np.array([np.std([pair[0] for pair in scores[r]], ddof=min(1, len(scores[r]) - 1)) for r in rounds])
        by_round.append((np.array(rounds), means, spreads))
        by_bytes.append((megabytes, means, spreads) if megabytes.any() else (np.empty(0),) * 3)
    panels = {"round": by_round, "megabytes sent, both ways": by_bytes}
    return [
        charts.bands(b, label, f"test {comparison.metric}")
        for label, b in panels.items()
        if any(len(x) for x, _, _ in b)
    ]


def _sweep_chart(comparison: Comparison) -> str | None:
    if len(comparison.points) < 2:
        return None
    curves: list[charts.Band] = []
    for rows in zip(*comparison.points, strict=True):
        scores = [row.score(comparison.metric) or Spread(math.nan, None) for row in rows]
        curves.append(
            (
                np.arange(1, len(rows) + 1),
                np.array([s.mean for s in scores]),
                np.array([s.std or 0 for s in scores]),
            )
        )
    ticks = [", ".join(map(shown, rows[0].point.values())) for rows in comparison.points]
    return charts.bands(curves, ", ".join(comparison.rows[0].point), f"test {comparison.metric}", ticks)
