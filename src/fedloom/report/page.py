"""report.html: one self-contained page about a run."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from fedloom.data.partitions import Population
from fedloom.data.table import Array
from fedloom.job.loading import CODE_KEYS, DATA_KEYS, FILE_KEYS, assign, lookup
from fedloom.report import charts
from fedloom.runs.folder import job_text
from fedloom.tasks.targets import LOWER_IS_BETTER

_MOST_BARS = 60
_MOST_COLOURS = 20
_MOST_CONFUSION = 20
_SHOTS = ("many_shot", "medium_shot", "few_shot")
Lines = Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class Split:
    owners: Array  # each row's client
    strata: Array  # and its class, or what stands in for one
    names: list[str] | None  # None where the strata are ranges of a number

    @classmethod
    def of(cls, population: Population, strata: Array, names: list[str] | None) -> Split:
        return cls(population.owners(), strata, names)


def run_page(job: Mapping[str, Any], summary: Mapping[str, Any], history: Lines, split: Split | None) -> str:
    job = _without_folders(job)
    details = summary["details"]
    return render(
        "run.html",
        job=job,
        job_text=job_text(job),
        summary=summary,
        curves=_curves(history, summary, job["stop"]["metric"]),
        traffic=_traffic(history) if summary["bytes_down"] else None,
        split=split and split_picture(split),
        classes=details.get("classes"),
        confusion=details.get("confusion") if len(details.get("classes", ())) <= _MOST_CONFUSION else None,
        models=details.get("models"),
        clients=[entry for entry in details.get("clients", []) if entry["own_rows"]],
        dropped=sum(line.get("dropped", 0) for line in history),
        round_seconds=float(np.median([line["seconds"] for line in history] or [0])),
    )


def site_page(job: Mapping[str, Any], summary: Mapping[str, Any], sent: Sequence[tuple[str, int, int]]) -> str:
    job = _without_folders(job)
    return render(
        "site.html",
        job=job,
        job_text=job_text(job),
        summary=summary,
        alone=summary.get("alone", {}),
        classes=summary["details"].get("classes"),
        alone_classes=summary.get("alone_details", {}).get("classes"),
        lower_is_better=LOWER_IS_BETTER,
        sent=sent,
    )


def vertical_page(job: Mapping[str, Any], summary: Mapping[str, Any], history: Lines) -> str:
    losses = [(line["round"], line["train_loss"]) for line in history if "train_loss" in line]
    series: Any = {"training": tuple(zip(*losses, strict=True))}
    return render(
        "vertical.html",
        job=job,
        job_text=job_text(job),
        summary=summary,
        curve=charts.lines(series, "round", "loss") if losses else None,
        classes=summary.get("details", {}).get("classes"),
        lower_is_better=LOWER_IS_BETTER,
    )


def render(template: str, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("fedloom.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["score"] = lambda value: "n/a" if value is None else f"{value:.{4 if abs(value) < 100 else 1}f}"
    environment.filters["count"] = "{:,}".format
    return environment.get_template(template).render(**values)


def split_picture(split: Split) -> dict[str, Any]:
    sizes = np.bincount(split.owners)
    order = np.argsort(-sizes, kind="stable")
    shown = order[np.linspace(0, len(order) - 1, min(len(order), _MOST_BARS)).round().astype(int)]
    bar = np.full(len(sizes), -1)
    bar[shown] = np.arange(len(shown))
    count = len(split.names) if split.names else int(split.strata.max()) + 1
    names = split.names or [f"range {index + 1} of {count}" for index in range(count)]
    rows = bar[split.owners] >= 0
    mixes = np.zeros((len(shown), count), np.int64)
    np.add.at(mixes, (bar[split.owners[rows]], split.strata[rows]), 1)
    bands = _bands(names, np.bincount(split.strata, minlength=count))
    labels, palette = [label for label, _ in bands], charts.colours(len(bands))
    counts = np.stack([mixes[:, members].sum(axis=1) for _, members in bands], axis=1)
    return {
        "chart": charts.stacked_bars(counts, palette, "clients, largest first"),
        "divergence": _divergence(mixes) if count > 1 and len(shown) > 1 else None,
        "legend": list(zip(labels, palette, strict=True)),
        "clients": len(sizes),
        "shown": len(shown),
        "sizes": [int(value) for value in (sizes.min(), np.median(sizes), sizes.max())],
        "by_class": split.names is not None,
    }


def divergences(mixes: Array) -> Array:
    """The Jensen-Shannon divergence, in bits, between each two rows of counts."""

    def entropy(shares: Array) -> Array:
        return -(shares * np.log2(np.where(shares > 0, shares, 1))).sum(axis=-1)

    shares = mixes / mixes.sum(axis=1, keepdims=True)
    own = entropy(shares)
    return (np.stack([entropy((row + shares) / 2) for row in shares]) - (own[:, None] + own) / 2).clip(0, 1)


def _divergence(mixes: Array) -> dict[str, Any]:
    values = divergences(mixes)
    chart = charts.heat_map(values, "clients, largest first", "Jensen-Shannon divergence")
    return {"chart": chart, "mean": float(values[np.triu_indices(len(values), 1)].mean())}


def _bands(names: list[str], totals: Array) -> list[tuple[str, Array]]:
    """A name and some strata for each colour. Beyond what colours can tell apart, the rare or neighbours share one."""
    common, rare = np.split(np.argsort(-totals, kind="stable"), [_MOST_COLOURS - 1])
    if len(rare) > 1 and 3 * totals[rare].sum() < totals.sum():
        return [*((names[index], np.array([index])) for index in common), (f"{len(rare):,} others", rare)]
    bands = np.array_split(np.arange(len(names)), min(len(names), _MOST_COLOURS))
    return [(names[band[0]] + (f" to {names[band[-1]]}" if len(band) > 1 else ""), band) for band in bands]


def _curves(history: Lines, summary: Mapping[str, Any], metric: str) -> dict[str, str]:
    def series(name: str) -> dict[str, charts.Series]:
        found = {}
        for split in ("test", "validation"):
            if scored := [line for line in history if name in line.get(split, {})]:
                found[split] = [line["round"] for line in scored], [line[split][name] for line in scored]
        return found  # type: ignore[return-value]

    losses, scores = series("loss"), series(metric)
    if teacher := series(f"teacher_{metric}").get("test"):
        scores["teacher, on test"] = teacher
    if trained := [line for line in history if "train_loss" in line]:
        losses["training"] = [line["round"] for line in trained], [line["train_loss"] for line in trained]
    groups = {name: found["test"] for name in _SHOTS if "test" in (found := series(name))}
    panels = {metric: scores, "loss": losses, "test accuracy by training rows": groups}
    panels["pseudo-labels"] = {
        label: tuple(zip(*points, strict=True))  # type: ignore[misc]
        for name, label in (("share", "share of unlabelled rows given one"), ("right", "share of those that is right"))
        if (
            points := [
                (at["round"], at["pseudo_labels"][name]) for at in history if name in at.get("pseudo_labels", {})
            ]
        )
    }
    spent = [(line["round"], line["epsilon"]) for line in history if "epsilon" in line]
    panels["epsilon"] = {"spent": tuple(zip(*spent, strict=True))} if spent else {}  # type: ignore[dict-item]
    panels["backdoor"] = (
        {"triggered test rows that get its class": own} if (own := series("backdoor").get("test")) else {}
    )
    return {name: charts.lines(s, "round", name, summary.get("best_round")) for name, s in panels.items() if s}


def _traffic(history: Lines) -> str:
    rounds = [line["round"] for line in history]
    totals = {
        name: list(accumulate(line[key] / 1e6 for line in history))
        for name, key in (("to clients", "bytes_down"), ("from clients", "bytes_up"))
    }
    return charts.lines({name: (rounds, values) for name, values in totals.items()}, "round", "megabytes so far")


def _without_folders(job: Mapping[str, Any]) -> dict[str, Any]:
    """A page that is passed around should not show how its author's disk is laid out."""
    short = copy.deepcopy(dict(job))
    for key in (*DATA_KEYS, *CODE_KEYS, *FILE_KEYS, "clients.partition.model"):
        if isinstance(value := lookup(short, key), str | list):
            assign(short, key, _last_part(value) if isinstance(value, str) else list(map(_last_part, value)))
    return short


def _last_part(path: str) -> str:
    name = path.removeprefix("hf:")
    if name == path:
        return Path(path).name
    return f"hf:{Path(name).name}" if Path(name).is_absolute() else path
