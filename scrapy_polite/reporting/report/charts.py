"""Draws one key's timeline. No stranger's text goes into a chart, where ``$`` would be markup."""

from __future__ import annotations

from collections.abc import Sequence
from io import BytesIO
from math import isnan, nan
from typing import Any

from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from scrapy_polite.reporting.timeline import Bucket, Timeline, join

BLUE, INK, RED, AMBER, GREY = "#2563a8", "#1f2933", "#c0392b", "#f6dfb2", "#66717e"
# With fewer requests in a step, the chart would show only how they happened to fall.
MIN_PER_STEP = 10
MIN_STEPS, MAX_STEPS = 8, 120


def draw(timeline: Timeline, most_in_flight: float | None, crawl_began: float) -> bytes:
    """An SVG with three panels: the rate, the response time and the requests in flight."""
    steps = _steps(timeline)
    unit, size = _time_unit(steps[-1].end - crawl_began)

    def x(moment: float) -> float:
        return (moment - crawl_began) / size

    xs = [x(steps[0].start), *(x(step.end) for step in steps)]
    lengths = [max(step.length, 1e-6) for step in steps]
    figure = Figure(figsize=(10, 4.9))
    figure.subplots_adjust(left=0.055, right=0.985, top=0.94, bottom=0.095, hspace=0.42)
    rate, latency, load = panels = figure.subplots(3, sharex=True, height_ratios=[2, 1, 1])

    rates = [step.requests / length for step, length in zip(steps, lengths, strict=True)]
    units = (("second", 1), ("minute", 60))
    per, scale = next(((n, s) for n, s in units if max(rates) * s >= 1), ("hour", 3600))
    limits = [scale * s.requests / s.paces if s.paces and not s.is_hold else nan for s in steps]
    _area(rate, xs, [value * scale for value in rates], "Our rate")
    highest = max(rates) * scale
    if known := [limit for limit in limits if not isnan(limit)]:
        rate.stairs(limits, xs, baseline=None, color=INK, linestyle="--", label="Limit in force")
        highest = max(highest, min(max(known), 3 * highest))
    for field, marker, label in (("refused_at", "v", "Refusal"), ("failed_at", "x", "Error")):
        if at := [x(moment) for b in timeline.buckets if (moment := getattr(b, field))]:
            rate.plot(at, [highest * 1.13] * len(at), marker, color=RED, clip_on=False, label=label)
    _finish(rate, f"Requests per {per}", highest * 1.08)

    times = [1000 * step.took / step.requests if step.requests else nan for step in steps]
    latency.stairs(times, xs, baseline=None, color=BLUE, linewidth=1.6)
    _finish(latency, "Response time (ms)", max((t for t in times if not isnan(t)), default=0))

    loads = [step.busy / length for step, length in zip(steps, lengths, strict=True)]
    _area(load, xs, loads)
    if most_in_flight:
        load.axhline(most_in_flight, color=INK, linestyle="--", linewidth=1)
    _finish(load, "Requests in flight", max(*loads, most_in_flight or 0))
    load.set_xlabel(f"{unit} since the crawl began", color=GREY, fontsize=9)
    load.set_xlim(xs[0], max(xs[-1], xs[0] + 1e-3))

    handles = rate.get_legend_handles_labels()[0]
    if held := [step for step in steps if step.held > 0]:
        spans = [(x(step.start), step.length / size) for step in held]
        # A band is paler where short holds fill only a part of its step.
        shades = [to_rgba(AMBER, min(0.3 + 0.7 * step.held / step.length, 1)) for step in held]
        for panel in panels:
            panel.broken_barh(spans, panel.get_ylim(), facecolors=shades, zorder=0)
        handles.append(Patch(color=AMBER, label="Hold"))
    place: dict[str, Any] = {"loc": "lower right", "bbox_to_anchor": (1, 1), "borderpad": 0}
    rate.legend(handles=handles, ncols=len(handles), frameon=False, fontsize=9, **place)
    svg = BytesIO()
    figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
    return svg.getvalue()


def _steps(timeline: Timeline) -> list[Bucket]:
    """Join the buckets until each has enough requests, and enough width, to be drawn."""
    buckets = timeline.buckets
    shortest = (buckets[-1].end - buckets[0].start) / MAX_STEPS
    fewest = min(MIN_PER_STEP, timeline.requests / MIN_STEPS)

    def is_thin(step: Bucket) -> bool:
        return step.is_hold or step.requests < fewest or step.length < shortest

    steps = join(buckets, lambda a, b: a.is_hold == b.is_hold and is_thin(a))
    steps = join(steps, lambda a, b: a.is_hold == b.is_hold and is_thin(b))
    if len(steps) > MAX_STEPS / 2 and sum(step.held > 0 for step in steps) > MAX_STEPS / 4:
        # So many holds would turn the line into a solid block.
        steps = join(steps, lambda a, b: max(a.length, b.length) < 2 * shortest)
    return steps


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
