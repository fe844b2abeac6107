"""The cost model of the unstaged kernels, whose time is a few trips to memory unless some unit is kept busy."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from ..core.archs import HOPPER, facts
from ..core.driver import Device
from ..integers import ceil_div
from .model import FEED, L2, LATENCY, MEMORY, START, TENSOR_CORES
from .rates import cold_share
from .schedule import Choice, Problem, Schedule, Strategy, Tiling

WARPS = 8
_CHUNK = 32  # along K, that one load brings
_H100 = facts(HOPPER)


class UnstagedRates(NamedTuple):
    """Fitted as `Rates` are. Times are in µs, rates per µs."""

    launch: float = 0.95
    block: float = 0.000536  # to start each
    cold: float = 0.85  # more, where the inputs are too large to be taken for granted in L2
    trip: float = 0.357  # of a step's loads
    load: float = 0.00528  # of a warp's own time, for each load
    instruction: float = 0.00797  # and for each mma.sync
    conversion: float = 0.017  # and for each 8 columns of a quantized step
    finish: float = 0.2  # from a tile's last product to its stores
    summed_bytes: float = 4.05e5  # through one SM's shared memory
    feed_bytes: float = 1.09e5  # through one SM's L1
    split_line: float = 0.253  # the extra cost of rows that straddle lines
    elements: float = 4.0  # and of loading single elements
    copied: float = 0.2  # what A costs where it is copied through a buffer, as a share of the usual
    l2_bytes: float = 1.15e7
    store_bytes: float = 5.21e6
    narrow_store: float = 0.416  # the extra cost of stores from a tile of 16 columns
    memory_share: float = 0.866
    sharpness: float = 1.66


class UnstagedModel:
    def __init__(self, problem: Problem, tiling: Tiling, device: Device, rates: UnstagedRates) -> None:
        self._problem, self._tiling, self._device, self._rates = problem, tiling, device, rates

    def strategies(self, whole: Schedule, workers: int, choice: Choice) -> Iterator[Strategy]:
        yield Strategy("data_parallel")

    def estimate(self, schedule: Schedule) -> float:
        (*times, start), power = self.demands(schedule).values(), self._rates.sharpness
        return start + math.pow(sum(time**power for time in times), 1 / power)

    def demands(self, schedule: Schedule) -> dict[str, float]:
        problem, tiling, device, rates = self._problem, self._tiling, self._device, self._rates
        (m, n, k), (warps_m, warps_n), form = tiling.tile, tiling.warps, tiling.format
        warps_k, slowness = WARPS // (warps_m * warps_n), 1 + rates.elements * problem.gathered
        rows, columns = min(m, problem.m), min(n, problem.n * tiling.sums)
        k = _CHUNK if problem.gathered else k

        # One warp's part of a tile, from start to end.
        loads = (m / warps_m + n / warps_n * form.b.bytes / form.size) / 8 * k / _CHUNK * slowness
        step = rates.trip + loads * rates.load + m * n * k / (warps_m * warps_n * 2048) * rates.instruction
        step += form.quantized * n / warps_n / 8 * rates.conversion
        summing = 8 * m * n * warps_k / rates.summed_bytes
        alone = ceil_div(problem.k, k * warps_k) * step + summing + rates.finish

        # And what a tile asks of each unit.
        a, b = (1 + rates.split_line * (1 - x / 128) for x in problem.alignments[:2])
        a *= rates.copied if form.quantized else 1
        a_bytes, b_bytes = problem.k * rows * form.size * a, problem.k * columns * form.b.bytes * b
        feeding = (a_bytes * warps_n + b_bytes * warps_m) * slowness / rates.feed_bytes + summing
        multiplying = m * n * problem.k / facts(device.arch).multiplies
        share = device.sms / _H100.sms
        written = problem.batch * problem.m * problem.n * problem.out_bytes
        in_l2 = (
            schedule.tiles * (a_bytes + b_bytes) / rates.l2_bytes
            + written * (1 + rates.narrow_store * 16 / n) / rates.store_bytes
        )
        read = problem.batch * problem.k * (problem.m * form.size + problem.n * tiling.sums * form.b.bytes)

        each = ceil_div(schedule.tiles, min(device.sms, schedule.workers))
        return {
            LATENCY: ceil_div(schedule.tiles, schedule.workers) * alone,
            FEED: each * feeding,
            TENSOR_CORES: each * multiplying,
            L2: in_l2 / share,
            MEMORY: (read + written) / (rates.memory_share * device.bytes_per_us),
            START: rates.launch + rates.block * schedule.workers + rates.cold * cold_share(read),
        }
