"""Estimates how long a kernel takes, from a model of the GPU, and picks its quickest schedule."""

import functools
import math
from typing import Any

from ..core.archs import HOPPER_SKELETON, PORTABLE_SKELETON, UNSTAGED_SKELETON
from ..core.driver import Device
from ..integers import ceil_div
from ..planning.select import by_brackets
from ..tracing import folded, opaque
from . import correction
from .model import Model, PortableModel
from .rates import CHAIN_US, GROUPED_RATES, H100_RATES, PORTABLE_RATES, RATES, SIX_STACKS
from .schedule import (
    MAX_ITEMS,
    Choice,
    Problem,
    Schedule,
    Strategy,
    Tiles,
    Tiling,
    count_tiles,
    data_parallel,
    divide,
)
from .unstaged import UnstagedModel, UnstagedRates

_HOPEFUL = 1.15  # times a kernel's lowest estimate, beyond which a schedule is not worth correcting


def likely_workers(sms: int, tiling: Tiling, device: Device) -> int:
    """How many clusters run at once, before the driver can be asked. One of over 2 blocks strands SMs in each GPC."""
    size = tiling.blocks
    return max(1, (device.places(sms, tiling.resident) if size <= 2 else int(0.92 * sms)) // size)


@opaque
def copy_us(size: int, device: Device) -> float:
    return CHAIN_US + RATES.launch + 2 * size / (RATES.memory_share * device.bytes_per_us) if size else 0.0


def best_schedule(
    problem: Problem, tiling: Tiling, device: Device, workers: int, choice: Choice
) -> tuple[float, Schedule]:
    """The estimated time, and the problem's schedule by the best strategy for its bucket."""
    schedule = _schedule(problem.bucket(), count_tiles(problem, tiling), tiling, device, workers, choice)
    return _estimate(problem, tiling, device, workers, schedule), schedule


@functools.lru_cache(maxsize=8192)
def best_strategy(
    problem: Problem, tiling: Tiling, device: Device, workers: int, choice: Choice
) -> tuple[float, Strategy]:
    """The quickest, and its estimated time."""
    if math.prod((tiles := count_tiles(problem, tiling))[:3]) >= MAX_ITEMS:  # a larger tile may yet serve
        return float(math.prod(tiles)), Strategy("data_parallel")
    model, whole = model_of(problem, tiling, device), data_parallel(tiles, tiling, workers)
    strategies: dict[Schedule, Strategy] = {}
    for strategy in model.strategies(whole, workers, choice):
        strategy = strategy._replace(spreads=tiling.spreads)
        strategies.setdefault(divide(whole, workers, strategy), strategy)
    estimates = {schedule: model.estimate(schedule) for schedule in strategies}
    most = _HOPEFUL * min(estimates.values())
    us, schedule = min(
        (_corrected(problem, tiling, device, workers, x, us), x) for x, us in estimates.items() if us <= most
    )
    return us, strategies[schedule]


@folded
@functools.lru_cache(maxsize=4096)
def _schedule(bucket: Problem, tiles: Tiles, tiling: Tiling, device: Device, workers: int, choice: Choice) -> Schedule:
    whole = data_parallel(tiles, tiling, workers)
    if choice[0] == "data_parallel":
        return whole
    return divide(whole, workers, _strategy(bucket, tiling, device, workers, choice))


@opaque
def _strategy(bucket: Problem, tiling: Tiling, device: Device, workers: int, choice: Choice) -> Strategy:
    return by_brackets(lambda x: best_strategy(x, tiling, device, workers, choice), bucket, bucket.brackets())[1]


@opaque
def _estimate(problem: Problem, tiling: Tiling, device: Device, workers: int, schedule: Schedule) -> float:
    """Only a report uses this, so a trace leaves it out."""
    return _corrected(problem, tiling, device, workers, schedule, model_of(problem, tiling, device).estimate(schedule))


def _corrected(problem: Problem, tiling: Tiling, device: Device, workers: int, schedule: Schedule, us: float) -> float:
    if not correction.applies(problem, tiling, device, workers):
        return us
    return us * correction.network().factor(correction.features(problem, tiling, schedule, us))


@opaque
@functools.lru_cache(maxsize=1024)
def most_splits(tile: Problem, tiling: Tiling, device: Device) -> int:
    """The most parts that are worth cutting one tile into: each takes as long as it then takes to add them up."""
    model, k_tiles = model_of(tile, tiling, device), ceil_div(tile.k, tiling.tile[2])
    assert isinstance(model, Model)
    return max(1, min(int(k_tiles / model.iterations_to_add_parts()), k_tiles, 16))


MODELS: dict[str, tuple[type[Model | UnstagedModel], Any]] = {
    HOPPER_SKELETON: (Model, RATES),
    PORTABLE_SKELETON: (PortableModel, PORTABLE_RATES),
    UNSTAGED_SKELETON: (UnstagedModel, UnstagedRates()),
}


def rates_of(skeleton: str, device: Device) -> Any:
    """For products that are neither grouped nor quantized."""
    return H100_RATES if skeleton == HOPPER_SKELETON and device.bytes_per_us < SIX_STACKS else MODELS[skeleton][1]


def model_of(problem: Problem, tiling: Tiling, device: Device, rates: Any = None) -> Model | UnstagedModel:
    """With the fitted rates, unless others are given."""
    model, fitted = MODELS[tiling.skeleton]
    if problem.grouped and tiling.skeleton == HOPPER_SKELETON:
        fitted = GROUPED_RATES
    elif not tiling.format.quantized:  # whose conversions were set against one table, for both cards
        fitted = rates_of(tiling.skeleton, device)
    return model(problem, tiling, device, rates or fitted)
