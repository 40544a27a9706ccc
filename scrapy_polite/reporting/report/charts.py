"""Draws one key's timeline. No stranger's text goes into a chart, where ``$`` would be markup."""

from __future__ import annotations

from collections.abc import Sequence
from io import BytesIO
from itertools import pairwise
from math import isnan, nan

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from scrapy_polite.reporting.report.timeline import Bucket, Timeline

BLUE, INK, RED, AMBER, GREY = "#2563a8", "#1f2933", "#c0392b", "#f6dfb2", "#66717e"
# With fewer requests in a bucket, the chart would show only how they happened to fall.
LEAST_PER_BUCKET, LEAST_BUCKETS = 6, 12


def draw(timeline: Timeline, max_load: float | None, crawl_began: float) -> bytes:
    edges, buckets = _steps(timeline)
    widths = [later - earlier for earlier, later in pairwise(edges)]
    ends = max([timeline.began + edges[-1], *(end for _, end in timeline.holds)]) - crawl_began
    unit, size = _time_unit(ends)
    xs = [(timeline.began - crawl_began + edge) / size for edge in edges]

    figure = Figure(figsize=(10, 4.9))
    figure.subplots_adjust(left=0.055, right=0.99, top=0.94, bottom=0.095, hspace=0.42)
    rate, latency, load = panels = figure.subplots(3, sharex=True, height_ratios=[2, 1, 1])

    rates = [bucket.requests / width for bucket, width in zip(buckets, widths, strict=True)]
    per, scale = next(
        ((n, s) for n, s in (("second", 1), ("minute", 60)) if max(rates) * s >= 1), ("hour", 3600)
    )
    limits = [scale * b.requests / b.paces if b.paces else nan for b in buckets]
    _area(rate, xs, [value * scale for value in rates], "Our rate")
    highest = max(rates) * scale
    if known := [limit for limit in limits if not isnan(limit)]:
        rate.stairs(limits, xs, baseline=None, color=INK, linestyle="--", label="Limit in force")
        highest = max(highest, min(max(known), 3 * highest))
    middles = [(left + right) / 2 for left, right in pairwise(xs)]
    for field, marker, label in (("refusals", "v", "Refusal"), ("errors", "x", "Error")):
        if at := [x for x, b in zip(middles, buckets, strict=True) if getattr(b, field)]:
            rate.plot(at, [highest * 1.13] * len(at), marker, color=RED, markersize=6, label=label)
    _finish(rate, f"Requests per {per}", highest * 1.08)

    times = [1000 * b.took / b.requests if b.requests else nan for b in buckets]
    latency.stairs(times, xs, baseline=None, color=BLUE, linewidth=1.6)
    _finish(latency, "Response time (ms)", max(time for time in times if not isnan(time)))

    loads = [100 * bucket.busy / width for bucket, width in zip(buckets, widths, strict=True)]
    _area(load, xs, loads)
    if max_load:
        load.axhline(max_load, color=INK, linestyle="--", linewidth=1)
    _finish(load, "Load (% of the time spent answering us)", max(*loads, max_load or 0))
    load.set_xlabel(f"{unit} since the crawl began", color=GREY, fontsize=9)
    load.set_xlim(xs[0], ends / size)

    holds = [((start - crawl_began) / size, (end - start) / size) for start, end in timeline.holds]
    for panel in panels if holds else ():
        panel.broken_barh(holds, panel.get_ylim(), color=AMBER, zorder=0, label="Hold")
    rate.legend(
        loc="lower right", bbox_to_anchor=(1, 1), ncols=5, frameon=False, fontsize=9, borderpad=0
    )
    svg = BytesIO()
    figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
    return svg.getvalue()


def _steps(timeline: Timeline) -> tuple[list[float], list[Bucket]]:
    def count() -> int:
        return max(timeline.buckets, default=0) + 1

    while count() > 2 * LEAST_BUCKETS and timeline.requests < LEAST_PER_BUCKET * count():
        timeline.widen()
    buckets = [timeline.buckets.get(n, Bucket()) for n in range(count())]
    edges = [n * timeline.width for n in range(count())]
    # The last bucket is only partly filled, so it joins the one before.
    if len(buckets) > 1:
        buckets[-2].add(buckets.pop())
        edges.pop()
    return [*edges, max(timeline.ended - timeline.began, edges[-1] + 0.001)], buckets


def _time_unit(seconds: float) -> tuple[str, int]:
    units = (("Days", 86400), ("Hours", 3600), ("Minutes", 60))
    return next(((name, size) for name, size in units if seconds > 3 * size), ("Seconds", 1))


def _area(panel: Axes, xs: Sequence[float], values: Sequence[float], label: str = "") -> None:
    panel.stairs(values, xs, fill=True, color=BLUE, alpha=0.16, linewidth=0)
    panel.stairs(values, xs, baseline=None, color=BLUE, linewidth=1.6, label=label)


def _finish(panel: Axes, title: str, highest: float) -> None:
    panel.set_title(title, loc="left", fontsize=10, color=INK, fontweight="bold")
    panel.set_ylim(0, 1.15 * highest or 1)
    panel.tick_params(colors=GREY, labelsize=9, length=0)
    panel.grid(axis="y", color="#e4e8ec", linewidth=0.8)
    panel.set_axisbelow(True)
    for side, spine in panel.spines.items():
        spine.set(visible=side == "bottom", color="#c5ccd3")
