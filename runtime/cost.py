"""Estimates how long a kernel takes, from a model of the H100."""

import math

from .schedule import Problem, Schedule, Tiling, data_parallel

CYCLES_PER_US = 1600.0


def likely_workers(sms: int, cluster: tuple[int, int]) -> int:
    """How many clusters run at once, before the driver can be asked. One of over 2 blocks strands SMs in each GPC."""
    size = math.prod(cluster)
    return max(1, (sms if size <= 2 else int(0.92 * sms)) // size)


def copy_us(size: int) -> float:
    return 2.0 + 2 * size / 2.5e6 if size else 0.0


def best_schedule(
    problem: Problem, tiling: Tiling, workers: int, choice: tuple[str, int | None]
) -> tuple[float, Schedule]:
    schedule = data_parallel(problem, tiling, workers)
    m, n, k = tiling.tile
    iteration = max(m * n * k / 2048, 2 * k * (m + n) / 46)
    epilogue = m * n / 20
    waves = -(-schedule.tiles // schedule.workers)
    cycles = waves * schedule.k_tiles * iteration + epilogue * (1 if tiling.pingpong else waves)
    return 2.0 + cycles / CYCLES_PER_US, schedule
