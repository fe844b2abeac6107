"""A benchmark's results, as a table, JSON and a plot."""

import dataclasses
import json
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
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
    others_us: dict[str, float] = field(default_factory=dict)  # of further peers, and of variants of our own call
    max_us: float | None = None  # where `us` is the mean of several problems
    unit: str = "µs"  # in a table

    @property
    def ratio(self) -> float:
        """Our speed over the peer's."""
        return self.peer_us / self.us

    def cells(self) -> dict[str, str]:
        def time(us: float) -> str:
            return f"{us / 1e3:,.4f}" if self.unit == "ms" else f"{us:,.1f}"

        return {
            "workload": self.workload,
            self.unit: time(self.us),
            **({f"max {self.unit}": time(self.max_us)} if self.max_us else {}),
            **{name: f"{x:,.0f}" if x else "" for name, x in (("TFLOP/s", self.tflops), ("GB/s", self.gbps))},
            "peer": self.peer,
            f"peer {self.unit}": time(self.peer_us),
            "ratio": f"{self.ratio:.3f}",
            **{f"over {name}": f"{us / self.us:.3f}" for name, us in self.others_us.items()},
            "kernel": self.kernel,
        }


def table(results: Sequence[Result]) -> tuple[list[str], list[list[str]]]:
    """Its headers and rows."""
    rows = [result.cells() for result in results]
    headers = sorted(dict.fromkeys(key for row in rows for key in row), key="kernel".__eq__)
    return headers, [[row.get(key, "") for key in headers] for row in rows]


def by_suite(results: Sequence[Result]) -> dict[str, list[Result]]:
    return {suite: [x for x in results if x.suite == suite] for suite in dict.fromkeys(x.suite for x in results)}


def summary(results: Sequence[Result]) -> str:
    ratios = [result.ratio for result in results]
    text = f"geometric mean {statistics.geometric_mean(ratios):.3f}, lowest {min(ratios):.3f}"
    if len(results) > _MAX_BARS:
        text += f", {sum(ratio > 0.85 for ratio in ratios) / len(ratios):.1%} above 0.85"
    for name in dict.fromkeys(name for result in results for name in result.others_us):
        gains = [x.others_us[name] / x.us for x in results if name in x.others_us]
        text += f"; over {name} {statistics.geometric_mean(gains):.3f}, from {min(gains):.2f} to {max(gains):.2f}"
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
    if plain := [(x.peer_us, x.peer_us / us) for x in rows if (us := x.others_us.get("data_parallel"))]:
        axes.scatter(*zip(*plain, strict=True), s=14, marker="x", color="tab:gray", label="data-parallel only")
    axes.scatter([row.peer_us for row in rows], [row.ratio for row in rows], s=10, label="default")
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlabel="the peer's time, µs")
    axes.legend(fontsize=8)
