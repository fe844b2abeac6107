"""A benchmark's ratios, drawn: a panel for each of a few suites, or a line for each of many."""

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .report import MANY, Result, by_suite, summary

_MAX_PANELS = 3


def write_plot(path: Path, machine: dict[str, str], results: Sequence[Result]) -> None:
    from matplotlib.figure import Figure

    suites, figure = by_suite(results), Figure(layout="constrained")
    figure.suptitle(f"Our speed over the peer's on {machine['gpu']}")
    (_panels if len(suites) <= _MAX_PANELS else _overview)(figure, suites)
    figure.savefig(path, dpi=110)


def _overview(figure: Any, suites: dict[str, list[Result]]) -> None:
    figure.set_size_inches(9, 1.2 + 0.3 * len(suites))
    axes, means = figure.subplots(), [statistics.geometric_mean(x.ratio for x in rows) for rows in suites.values()]
    for line, rows in enumerate(suites.values()):
        axes.scatter([row.ratio for row in rows], [line] * len(rows), s=18, alpha=0.6, lw=0, color=_colours(rows))
    axes.scatter(means, range(len(suites)), s=160, marker="|", color="black")
    axes.axvline(1, color="gray", linewidth=0.8, zorder=0)
    axes.set_xscale("log", base=2)
    axes.xaxis.get_major_locator().set_params(subs=(1, 1.5))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_xlabel("Each dot is a workload. The mark and the number are the geometric mean.", fontsize=9)
    axes.set_yticks(range(len(suites)), list(suites))
    axes.secondary_yaxis("right").set_yticks(range(len(suites)), [f"{mean:.2f}" for mean in means])
    axes.invert_yaxis()


def _panels(figure: Any, suites: dict[str, list[Result]]) -> None:
    heights = [1.0 + 0.2 * len(rows) if len(rows) <= MANY else 3.5 for rows in suites.values()]
    figure.set_size_inches(9, sum(heights) + 0.4)
    panels = figure.subplots(len(suites), squeeze=False, height_ratios=heights)[:, 0]
    for axes, (suite, rows) in zip(panels, suites.items(), strict=True):
        axes.set_title(f"{suite}: {summary(rows)}", loc="right", fontsize=9)
        (_bars if len(rows) <= MANY else _scatter)(axes, rows)


def _colours(rows: Sequence[Result]) -> list[str]:
    return ["tab:blue" if row.ratio >= 1 else "tab:orange" for row in rows]


def _bars(axes: Any, rows: Sequence[Result]) -> None:
    bars = axes.barh(
        range(len(rows)), [row.ratio for row in rows], color=_colours(rows), tick_label=[x.workload for x in rows]
    )
    axes.bar_label(bars, fmt="%.2f", padding=3, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.tick_params(labelsize=8)
    axes.margins(x=0.08, y=0.02)
    axes.invert_yaxis()


def _scatter(axes: Any, rows: Sequence[Result]) -> None:
    if plain := [(x.peer_us, x.peer_us / us) for x in rows if (us := x.others_us.get("data_parallel"))]:
        axes.scatter(*zip(*plain, strict=True), s=14, marker="x", color="tab:gray", label="data-parallel only")
    axes.scatter([row.peer_us for row in rows], [row.ratio for row in rows], s=10, label="default")
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlabel="the peer's time, µs")
    axes.legend(fontsize=8)
