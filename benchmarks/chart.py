"""Draws one row of bar charts for each case, or one column of a case against another."""

from __future__ import annotations

from collections.abc import Sequence
from math import inf
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.harness.contenders import OURS
from benchmarks.report import Result, number

OUR_COLOR, PEER_COLOR = "#1f6fb2", "#a6adb4"


def draw(results: Sequence[Result], path: Path) -> None:
    figure = Figure(figsize=(11, 2.2 * len(results) + 0.4), layout="constrained")
    figure.suptitle("scrapy-polite (blue) beside its peers. Shorter is better.", fontsize=13)
    rows = figure.subfigures(len(results), 1, squeeze=False)
    for result, (row,) in zip(results, rows, strict=True):
        row.suptitle(result.title, x=0.005, ha="left", fontweight="bold", fontsize=11)
        (panels,) = row.subplots(1, len(result.charted), sharey=True, squeeze=False)
        for column, panel in zip(result.charted, panels, strict=True):
            _bars(panel, column, {name: cells[column] for name, cells in result.rows.items()})
        panels[0].invert_yaxis()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def plot(result: Result, path: Path) -> None:
    assert result.plotted
    across, up = result.plotted
    figure = Figure(figsize=(7.5, 4.2), layout="constrained")
    panel = figure.subplots()
    for index, (name, cells) in enumerate(result.rows.items()):
        color = OUR_COLOR if name.partition(",")[0] in OURS else "#66717e"
        point = cells[across], cells[up]
        panel.plot(
            *point, "*" if "auto" in name else "o", color=color, ms=14 if "auto" in name else 7
        )
        offset = (0, 9 if index % 2 else -15)
        panel.annotate(name, point, offset, textcoords="offset points", ha="center", fontsize=9)
    panel.set(title=f"{result.title}. Lower and further right is better.", xlabel=across, ylabel=up)
    panel.margins(0.12)
    panel.spines[["top", "right"]].set_visible(False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def _bars(panel: Axes, title: str, values: dict[str, float]) -> None:
    longest = max((value for value in values.values() if value != inf), default=0) or 1
    lengths = [min(value, 1.1 * longest) for value in values.values()]
    colors = [OUR_COLOR if name.partition(",")[0] in OURS else PEER_COLOR for name in values]
    bars = panel.barh(list(values), lengths, color=colors)
    for bar, value in zip(bars, values.values(), strict=True):
        if value == inf:
            bar.set(hatch="///", facecolor="none", edgecolor=PEER_COLOR)
    panel.bar_label(bars, [number(value) for value in values.values()], padding=3, fontsize=9)
    panel.set_title(title, loc="left", fontsize=10)
    panel.set(xlim=(0, 1.45 * longest), xticks=[])
    panel.tick_params(length=0, labelsize=9)
    panel.spines[["top", "right", "bottom"]].set_visible(False)
