"""Charts as inline SVG. Names from the data go in the page, not here, where long ones would not fit."""

import io
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize, to_hex
from matplotlib.figure import Figure
from matplotlib.patches import PathPatch
from matplotlib.path import Path
from matplotlib.ticker import MaxNLocator

from fedloom.data.table import Array

_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "fedloom",
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#98a2b3",
    "xtick.color": "#475467",
    "ytick.color": "#475467",
    "axes.labelcolor": "#475467",
    "legend.frameon": False,
}
_SHADES = 20
Band = tuple[Array, Array, Array]  # x, mean and spread
Series = tuple[Sequence[float], Sequence[float]]


def colours(count: int) -> list[str]:
    if count <= 20:
        return [to_hex(matplotlib.colormaps["tab10" if count <= 10 else "tab20"](index)) for index in range(count)]
    return [to_hex(colour) for colour in matplotlib.colormaps["turbo"](np.linspace(0, 1, count))]


def lines(series: Mapping[str, Series], x_label: str, y_label: str, mark: int | None = None) -> str:
    """`mark` is a round to point out."""
    with matplotlib.rc_context(_STYLE):
        axes = _axes(x_label, y_label, width=4.6)
        for (name, (x, y)), colour in zip(series.items(), colours(len(series)), strict=True):
            axes.plot(x, np.array(y, float), color=colour, label=name, marker="o" if len(x) <= 25 else "", markersize=3)
        if mark is not None:
            axes.axvline(mark, color="#98a2b3", linestyle=":", label="kept")
        axes.grid(axis="y", color="#eaecf0")
        if len(series) > 1 or mark is not None:
            axes.legend()
        return _svg(axes)


def bands(curves: Sequence[Band], x_label: str, y_label: str, ticks: Sequence[str] | None = None) -> str:
    """A line with its spread for each curve, in the order of `colours`. `ticks` name the positions 1, 2, ..."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):  # of glyphs that the browser has
        axes = _axes(x_label, y_label, width=4.6)
        for (x, mean, spread), colour in zip(curves, colours(len(curves)), strict=True):
            axes.plot(x, mean, color=colour, marker="o" if len(x) <= 25 else "", markersize=3)
            axes.fill_between(x, mean - spread, mean + spread, color=colour, alpha=0.15, linewidth=0)
        if ticks:
            axes.set_xticks(range(1, len(ticks) + 1), ticks)
        axes.grid(axis="y", color="#eaecf0")
        return _svg(axes)


def stacked_bars(counts: Array, palette: Sequence[str], x_label: str) -> str:
    """One bar for each row of `counts`, and one colour for each column."""
    with matplotlib.rc_context(_STYLE):
        axes = _axes(x_label, "rows", width=9.6)
        tops, centres = counts.cumsum(axis=1), np.arange(1, len(counts) + 1)
        edges = np.stack([centres - 0.42, centres + 0.42], axis=1).ravel()
        for column in reversed(range(counts.shape[1])):  # one outline for each colour keeps the page small
            heights = np.stack([tops[:, column], np.zeros(len(counts))], axis=1).ravel()[:-1]
            axes.stairs(heights, edges, fill=True, color=palette[column], linewidth=0)
        axes.set_xlim(0.4, len(counts) + 0.6)
        return _svg(axes)


def heat_map(values: Array, label: str, value_label: str) -> str:
    """A square of values from 0 to 1, drawn as shapes: the page loads no image."""
    with matplotlib.rc_context(_STYLE):
        axes = _axes(label, "", width=4.6)
        edges = np.arange(len(values) + 1) + 0.5
        shades = matplotlib.colormaps["Blues"].resampled(_SHADES)
        levels = np.minimum(values * _SHADES, _SHADES - 1).astype(int)
        for level in np.unique(levels):  # one outline for each shade keeps the page small
            rows, columns = np.nonzero(levels == level)
            corners = np.stack([edges[columns], edges[rows]], axis=1)[:, None] + [[0, 0], [1, 0], [1, 1], [0, 1]]
            axes.add_patch(PathPatch(Path.make_compound_path_from_polys(corners), color=shades(level), linewidth=0.2))
        axes.set(xlim=(edges[0], edges[-1]), ylim=(edges[-1], edges[0]), aspect="equal")
        axes.yaxis.set_major_locator(MaxNLocator(8, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
        axes.figure.colorbar(ScalarMappable(Normalize(0, 1), shades), ax=axes, label=value_label)
        return _svg(axes)


def _axes(x_label: str, y_label: str, width: float) -> Axes:
    figure = Figure(figsize=(width, 2.7))
    figure.subplots_adjust(left=0.72 / width, right=1 - 0.12 / width, bottom=0.17, top=0.94)
    axes = figure.add_subplot(xlabel=x_label, ylabel=y_label)
    axes.xaxis.set_major_locator(MaxNLocator(8, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    return axes


def _svg(axes: Axes) -> str:
    text = io.StringIO()
    figure: Any = axes.figure
    figure.savefig(text, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    svg = text.getvalue()
    return re.sub(r' id="[\w.]+_\d+"', "", svg[svg.index("<svg") :])  # ids that would repeat within the page
