"""A benchmark's results, as a table, JSON and a plot."""

import dataclasses
import json
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

VERSION = 1
_MAX_BARS = 32


@dataclass(frozen=True)
class Result:
    suite: str
    workload: str
    kernel: str
    us: float
    peer: str
    peer_us: float
    tflops: float | None = None
    gbps: float | None = None
    data_parallel_us: float | None = None

    @property
    def ratio(self) -> float:
        """Our speed over the peer's."""
        return self.peer_us / self.us

    def row(self) -> tuple[str, ...]:
        rates = (f"{rate:,.0f}" if rate else "" for rate in (self.tflops, self.gbps))
        return (
            self.workload,
            f"{self.us:,.1f}",
            *rates,
            self.peer,
            f"{self.peer_us:,.1f}",
            f"{self.ratio:.3f}",
            self.kernel,
        )


HEADERS = ("workload", "µs", "TFLOP/s", "GB/s", "peer", "peer µs", "ratio", "kernel")


def by_suite(results: Sequence[Result]) -> dict[str, list[Result]]:
    return {suite: [x for x in results if x.suite == suite] for suite in dict.fromkeys(x.suite for x in results)}


def summary(results: Sequence[Result]) -> str:
    ratios = [result.ratio for result in results]
    text = f"geometric mean {statistics.geometric_mean(ratios):.3f}, lowest {min(ratios):.3f}"
    if gains := [x.data_parallel_us / x.us for x in results if x.data_parallel_us]:
        text += f", {sum(ratio > 0.85 for ratio in ratios) / len(ratios):.1%} above 0.85"
        text += f"; over data-parallel {statistics.geometric_mean(gains):.3f}, at most {max(gains):.2f}"
    return text


def write_json(path: Path, machine: dict[str, str], results: Sequence[Result]) -> None:
    rows = [{**dataclasses.asdict(result), "ratio": result.ratio} for result in results]
    path.write_text(json.dumps({"version": VERSION, "machine": machine, "results": rows}, indent=1) + "\n")


def write_plot(path: Path, machine: dict[str, str], results: Sequence[Result]) -> None:
    from matplotlib.figure import Figure

    suites = by_suite(results)
    heights = [1.0 + 0.2 * len(rows) if len(rows) <= _MAX_BARS else 3.5 for rows in suites.values()]
    figure = Figure(figsize=(9, sum(heights) + 0.4), layout="constrained")
    figure.suptitle(f"Our speed over the peer's on {machine['gpu']}")
    for axes, (suite, rows) in zip(
        figure.subplots(len(suites), squeeze=False, height_ratios=heights)[:, 0], suites.items(), strict=True
    ):
        axes.set_title(f"{suite}: {summary(rows)}", loc="right", fontsize=9)
        (_bars if len(rows) <= _MAX_BARS else _scatter)(axes, rows)
    figure.savefig(path, dpi=110)


def _bars(axes: Any, rows: Sequence[Result]) -> None:
    colours = ["tab:blue" if row.ratio >= 1 else "tab:orange" for row in rows]
    bars = axes.barh(
        range(len(rows)), [row.ratio for row in rows], color=colours, tick_label=[x.workload for x in rows]
    )
    axes.bar_label(bars, fmt="%.2f", padding=3, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.tick_params(labelsize=8)
    axes.margins(x=0.08, y=0.02)
    axes.invert_yaxis()


def _scatter(axes: Any, rows: Sequence[Result]) -> None:
    if plain := [(row.peer_us, row.peer_us / row.data_parallel_us) for row in rows if row.data_parallel_us]:
        axes.scatter(*zip(*plain, strict=True), s=14, marker="x", color="tab:gray", label="data-parallel only")
    axes.scatter([row.peer_us for row in rows], [row.ratio for row in rows], s=10, label="default")
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlabel="the peer's time, µs")
    axes.legend(fontsize=8)
