"""Fits the cost model's rates to the times that `time_schedules.py` took, and says how well they then choose."""

import argparse
import itertools
import math
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pydantic import TypeAdapter
from scipy.optimize import least_squares

from cutlass_codegen.runtime.core.driver import Device
from cutlass_codegen.runtime.product import cost
from cutlass_codegen.runtime.product.rates import RATES
from cutlass_codegen.runtime.product.schedule import Problem, Schedule, Tiling

PULL = 0.3  # towards the present rates, which keeps those that the times say little about
# Free, the first two go beyond the hardware's limits, and mislead on other cards. Plain products never meet the others.
KEPT = {"memory_share", "shared_bytes"}
KEPT |= {"late_bytes", "whole_strips", "slices", "column_total", "splits", "lone_promotion"}
OUTLIER = 0.05  # the relative error beyond which a time counts for less


class Time(NamedTuple):
    problem: Problem
    tiling: Tiling
    schedule: Schedule
    us: float
    peer_us: float = math.nan  # cuBLAS's


Rates = Mapping[str, Any]  # for each skeleton


def read(path: Path) -> tuple[Device, list[list[Time]]]:
    """The times are grouped by shape."""
    first, *lines = path.read_text().splitlines()
    device = TypeAdapter(Device).validate_json(first)
    times = map(TypeAdapter(Time).validate_json, lines)
    return device, [list(same) for _, same in itertools.groupby(times, lambda x: x.problem)]


def estimates(times: Sequence[Time], device: Device, rates: Rates) -> list[float]:
    return [cost.model_of(x.problem, x.tiling, device, rates[x.tiling.skeleton]).estimate(x.schedule) for x in times]


def fit(shapes: Sequence[Sequence[Time]], device: Device, skeleton: str, only: Sequence[str] = ()) -> Any:
    """Least squares on logarithms. An error that all of a shape's times share changes no choice, so it counts half."""
    start = cost.rates_of(skeleton, device)
    shapes = [own for times in shapes if (own := [x for x in times if x.tiling.skeleton == skeleton])]
    free = {name: rate for name, rate in start._asdict().items() if name not in KEPT and 0 < rate < math.inf}
    free = {name: rate for name, rate in free.items() if name in only or not only}
    if not free:
        return start

    def rates(logs: Sequence[float]) -> Any:
        return start._replace(**{name: free[name] * math.exp(log) for name, log in zip(free, logs, strict=True)})

    def residuals(logs: Sequence[float]) -> list[float]:
        found = [PULL * log for log in logs]
        for times in shapes:
            errors = np.log(estimates(times, device, {skeleton: rates(logs)})) - np.log([x.us for x in times])
            found.extend(errors - errors.mean() / 2)
        return found

    return rates(least_squares(residuals, np.zeros(len(free)), loss="soft_l1", f_scale=OUTLIER, ftol=1e-4).x)


def quality(shapes: Sequence[Sequence[Time]], estimated: Sequence[Sequence[float]]) -> str:
    errors, losses = list[float](), []
    for times, own in zip(shapes, estimated, strict=True):
        pairs = list(zip(own, (x.us for x in times), strict=True))
        errors += (abs(estimate / us - 1) for estimate, us in pairs)
        losses.append(min(pairs)[1] / min(x.us for x in times))
    loss = f"{statistics.geometric_mean(losses) - 1:.1%} longer than the best, and at worst {max(losses) - 1:.0%}"
    return f"the median error is {statistics.median(errors):.1%}; its choices take {loss}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("times", type=Path)
    parser.add_argument("--only", nargs="+", default=(), choices=RATES._fields, metavar="RATE", help="fit just these")
    arguments = parser.parse_args()
    device, shapes = read(arguments.times)
    kept, held_out = [x for index, x in enumerate(shapes) if index % 4], shapes[::4]
    start = {x.tiling.skeleton: cost.rates_of(x.tiling.skeleton, device) for times in shapes for x in times}
    fitted = {skeleton: fit(kept, device, skeleton, arguments.only) for skeleton in start}
    for skeleton, rates in fitted.items():
        print(f"# {skeleton}")
        for name, old, new in zip(rates._fields, start[skeleton], rates, strict=True):
            if not math.isclose(new, old, rel_tol=0.005):
                print(f"{name}={new:.3g},")
    for name, rates in (("present", start), ("fitted", fitted)):
        verdict = quality(held_out, [estimates(times, device, rates) for times in held_out])
        print(f"The {name} rates, on {len(held_out)} shapes left out of the fit: {verdict}.")


if __name__ == "__main__":
    main()
