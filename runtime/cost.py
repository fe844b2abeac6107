"""Estimates how long a kernel takes, from a model of a Hopper GPU."""

import math
from typing import NamedTuple

from .driver import Device
from .schedule import Problem, Schedule, Tiling, data_parallel


class Rates(NamedTuple):
    """Fitted to the times of many tiles on random shapes. Times are in µs, and rates are per µs."""

    launch: float = 2.0
    multiplies: float = 3.2e6  # for one SM
    shared_bytes: float = 2.4e5  # that one SM reads and writes
    feed_bytes: float = 1.0e5  # from L2 into one SM
    l2_bytes: float = 7.0e6  # out of L2, to all SMs
    memory_share: float = 0.9  # of the device's peak bandwidth
    latency: float = 0.7  # of a load, which the stages must cover
    iteration: float = 0.02  # of barriers, where no other warpgroup hides them
    epilogue: float = 0.2
    store_bytes: float = 6.0e4  # out of one SM
    padding: float = 0.5  # what an out-of-bounds row costs TMA, against a real one
    cluster: float = 0.2
    sharpness: float = 6.0  # of `_slowest`


RATES = Rates()


def likely_workers(sms: int, cluster: tuple[int, int]) -> int:
    """How many clusters run at once, before the driver can be asked. One of over 2 blocks strands SMs in each GPC."""
    size = math.prod(cluster)
    return max(1, (sms if size <= 2 else int(0.92 * sms)) // size)


def copy_us(size: int, device: Device) -> float:
    return RATES.launch + 2 * size / (RATES.memory_share * device.bytes_per_us) if size else 0.0


def best_schedule(
    problem: Problem, tiling: Tiling, device: Device, workers: int, choice: tuple[str, int | None]
) -> tuple[float, Schedule]:
    schedule = data_parallel(problem, tiling, workers)
    return estimate(problem, tiling, device, schedule), schedule


def estimate(problem: Problem, tiling: Tiling, device: Device, schedule: Schedule, rates: Rates = RATES) -> float:
    full_waves, last = divmod(schedule.tiles, schedule.workers)
    waves = full_waves + bool(last)
    mainloop = full_waves * _iteration_us(problem, tiling, schedule.workers, rates)
    mainloop += _iteration_us(problem, tiling, last, rates) if last else 0
    mainloop *= schedule.k_tiles
    epilogue = _epilogue_us(problem, tiling, rates)
    if tiling.pingpong:  # one team stores while the other multiplies
        busy = _slowest(rates, mainloop, (waves - 1) * epilogue) + 2 * epilogue
    else:
        busy = mainloop + waves * epilogue
    m, n, k, batch, out_bytes = problem
    traffic = batch * (2 * k * (m + n * (1 + tiling.gated)) + out_bytes * m * n)
    memory = traffic / (rates.memory_share * device.bytes_per_us)
    return rates.launch + rates.cluster * (tiling.cluster != (1, 1)) + _slowest(rates, busy, memory)


def _slowest(rates: Rates, *times: float) -> float:
    """A soft maximum: units that are both near their limits get in each other's way, and share a power budget."""
    return float(sum(time**rates.sharpness for time in times) ** (1 / rates.sharpness))


def _iteration_us(problem: Problem, tiling: Tiling, workers: int, rates: Rates) -> float:
    (m, n, k), (cluster_m, cluster_n), (warps_m, warps_n) = tiling.tile, tiling.cluster, tiling.warps
    rows, columns = min(m, problem.m), min(n, problem.n * (1 + tiling.gated))
    shared = 2 * k * (m * (warps_n + 1) + n * (m // 64 + 1))  # each wgmma reads 64 rows of A and all its columns of B
    fed = 2 * k * (rows + columns + rates.padding * (m - rows + n - columns))
    from_l2 = 2 * k * workers * (rows * cluster_m + columns * cluster_n)
    multiplying = m * n * k / rates.multiplies + rates.iteration * (warps_m * warps_n == 4)
    waiting = rates.latency / (tiling.stages - 1)
    return _slowest(
        rates, multiplying, shared / rates.shared_bytes, fed / rates.feed_bytes, from_l2 / rates.l2_bytes, waiting
    )


def _epilogue_us(problem: Problem, tiling: Tiling, rates: Rates) -> float:
    m, n, _ = tiling.tile
    return rates.epilogue + min(m, problem.m) * n // (1 + tiling.gated) * problem.out_bytes / rates.store_bytes
