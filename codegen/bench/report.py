"""A benchmark's results, as a table and as JSON."""

import dataclasses
import json
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

VERSION = 1
MANY = 32  # workloads, beyond which a suite is shown as a distribution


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
    if len(results) > MANY:
        text += f", {sum(ratio > 0.85 for ratio in ratios) / len(ratios):.1%} above 0.85"
        text += f", {sum(ratio >= 0.97 for ratio in ratios) / len(ratios):.1%} at 0.97 or more"
    for name in dict.fromkeys(name for result in results for name in result.others_us):
        gains = [x.others_us[name] / x.us for x in results if name in x.others_us]
        text += f"; over {name} {statistics.geometric_mean(gains):.3f}, from {min(gains):.2f} to {max(gains):.2f}"
    return text


def write_json(path: Path, machine: dict[str, str], results: Sequence[Result]) -> None:
    rows = [{**dataclasses.asdict(result), "ratio": result.ratio} for result in results]
    path.write_text(json.dumps({"version": VERSION, "machine": machine, "results": rows}, indent=1) + "\n")
