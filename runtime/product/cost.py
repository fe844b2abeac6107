"""Estimates how long a kernel takes, from a model of the GPU, and picks its quickest schedule."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from ..core.archs import HOPPER, HOPPER_SKELETON, PORTABLE_SKELETON, facts
from ..core.driver import Device
from ..integers import ceil_div
from ..planning.select import by_brackets
from ..tracing import opaque
from .schedule import (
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


class Rates(NamedTuple):
    """Fitted to an H100's times for many tiles and schedules on random shapes. Times are in µs, rates per µs."""

    launch: float = 2.36
    multiplies: float = 3.44e6  # for one SM
    shared_bytes: float = 5.83e5  # that one SM reads and writes
    feed_bytes: float = 4.54e5  # that one SM's TMA loads
    l2_bytes: float = 1.31e7  # out of L2, to all SMs
    memory_share: float = 0.866  # of the device's peak bandwidth
    both_halves: float = 0.403  # the extra cost of a line from memory that both halves of L2 want
    latency: float = 0.801  # of a load, which the stages must cover
    iteration: float = 0.0074  # of barriers, where no other warpgroup hides them
    epilogue: float = 0.00189
    store_bytes: float = 1.42e6  # out of one SM
    all_store_bytes: float = 5.98e6  # out of all SMs
    split_line: float = 0.608  # the extra cost of rows that straddle lines
    split_sector: float = 0.433  # and of rows that straddle sectors
    fed_line: float = 1.68  # the same two, for TMA rather than L2
    fed_sector: float = 0.896
    split_store: float = 0.206
    cluster: float = 0.0682
    wide_cluster: float = 0.106  # more, for one of over 2 blocks
    handover: float = 0.884  # from writing a partial sum to reading it
    spread: float = 0.825  # more, when several finish a strip
    partial_bytes: float = 8.22e4  # through one SM
    all_partial_bytes: float = 5.77e6
    tail_misses: float = 0.45  # the share of the tails' operands that must come from memory
    sharpness: float = 3.61  # of `_slowest`
    # These were read from the times of single stages, where B goes through registers.
    fewest_rows: float = 28  # that an instruction costs as much as
    nibbles: float = 9.0e4  # converted by one SM
    bytes_converted: float = 5.8e4
    splits: float = 3.5e4  # of fp32 elements
    lone_warpgroup: float = 0.05  # of latency in each stage, that no other hides
    # And these from the times of epilogue programs.
    late_bytes: float = 1.5e4  # of operands, that one SM's epilogue loads
    whole_strips: float = 4.0  # more for a shared tile, if its epilogue needs columns together
    slices: float = 2.0  # and for each of a warp's slices but the first
    # Only the portable kernels pay these.
    lone_warps: float = 0.0  # the extra cost where no second warp on a quarter of the SM hides the first one's waits
    half_lines: float = 0.0  # the extra cost to L2 of stages whose rows have only 64 bytes
    part: float = 0.0  # for each part of a shared tile
    refill: float = 0.0  # of the pipeline, for each tile whose tail a worker takes


RATES = Rates()
PORTABLE_RATES = Rates(  # fitted in the same way, except shared_bytes and bytes_converted
    launch=1.53,
    multiplies=2.38e6,
    shared_bytes=2.6e5,
    l2_bytes=1.47e7,
    both_halves=0.0445,
    latency=0.524,
    iteration=0.0115,
    epilogue=0.673,
    store_bytes=4.09e4,
    all_store_bytes=3.84e6,
    split_line=0.353,
    split_sector=1.36,
    split_store=0.162,
    handover=1.19,
    spread=1.72,
    partial_bytes=8.17e4,
    all_partial_bytes=7.08e6,
    tail_misses=0.154,
    sharpness=2.94,
    bytes_converted=6e4,
    late_bytes=math.inf,  # they load all of their operands late, under another block's work
    slices=0.0,
    lone_warps=0.0386,
    half_lines=0.268,
    part=0.046,
    refill=2.12,
)
_H100 = facts(HOPPER)  # another card's multiplies and l2_bytes are scaled from this one's
GATHER_BYTES = 5.4e4  # that one SM's threads copy in a µs: a quarter of L1's rate. This one is not fitted.


def likely_workers(sms: int, tiling: Tiling, device: Device) -> int:
    """How many clusters run at once, before the driver can be asked. One of over 2 blocks strands SMs in each GPC."""
    size = math.prod(tiling.cluster)
    return max(1, (device.places(sms, tiling.resident) if size <= 2 else int(0.92 * sms)) // size)


@opaque
def copy_us(size: int, device: Device) -> float:
    return RATES.launch + 2 * size / (RATES.memory_share * device.bytes_per_us) if size else 0.0


def best_schedule(
    problem: Problem, tiling: Tiling, device: Device, workers: int, choice: Choice
) -> tuple[float, Schedule]:
    """The estimated time, and the problem's schedule by the best strategy for its bucket."""
    schedule = _schedule(problem.bucket(), count_tiles(problem, tiling), tiling, device, workers, choice)
    return _estimate(problem, tiling, device, schedule), schedule


@functools.lru_cache(maxsize=8192)
def best_strategy(
    problem: Problem, tiling: Tiling, device: Device, workers: int, choice: Choice
) -> tuple[float, Strategy]:
    """The quickest, and its estimated time."""
    model, whole = model_of(problem, tiling, device), data_parallel(count_tiles(problem, tiling), tiling, workers)
    strategies: dict[Schedule, Strategy] = {}
    for strategy in model.strategies(whole, workers, choice):
        strategy = strategy._replace(spreads=tiling.spreads)
        strategies.setdefault(divide(whole, workers, strategy), strategy)
    us, schedule = min((model.estimate(schedule), schedule) for schedule in strategies)
    return us, strategies[schedule]


@opaque
@functools.lru_cache(maxsize=4096)
def _schedule(bucket: Problem, tiles: Tiles, tiling: Tiling, device: Device, workers: int, choice: Choice) -> Schedule:
    _, strategy = by_brackets(lambda x: best_strategy(x, tiling, device, workers, choice), bucket, bucket.brackets())
    return divide(data_parallel(tiles, tiling, workers), workers, strategy)


@opaque
def _estimate(problem: Problem, tiling: Tiling, device: Device, schedule: Schedule) -> float:
    """Only a report uses this, so a trace leaves it out."""
    return model_of(problem, tiling, device).estimate(schedule)


@opaque
@functools.lru_cache(maxsize=1024)
def most_splits(tile: Problem, tiling: Tiling, device: Device) -> int:
    """The most parts that are worth cutting one tile into: each takes as long as it then takes to add them up."""
    model, k_tiles = model_of(tile, tiling, device), ceil_div(tile.k, tiling.tile[2])
    adding = RATES.handover + RATES.spread + model._exchange(1)
    return max(1, min(int(k_tiles * model._iteration(1) / adding), k_tiles, 16))


class Model:
    def __init__(self, problem: Problem, tiling: Tiling, device: Device, rates: Rates = RATES) -> None:
        self._problem, self._tiling, self._rates = problem, tiling, rates
        self._memory_bytes = rates.memory_share * device.bytes_per_us
        (m, n, k), (cluster_m, cluster_n), sums = tiling.tile, tiling.cluster, tiling.sums
        self._blocks, size, products = cluster_m * cluster_n, tiling.format.size, 1 + 2 * tiling.format.split

        self._iterations: dict[int, float] = {}
        b_share = tiling.format.b.bytes / size  # of the bytes that B would have if it were like A

        if problem.grouped and tiling.warps[0] > 1 and m == 16 * tiling.warps[0] and not tiling.pingpong:
            m = min(m, 64 * ceil_div(problem.m, 64))
        # The mean rows and columns of a block's tile that are in bounds.
        rows, columns = (
            extent / (ceil_div(extent, side * blocks) * blocks)
            for extent, side, blocks in ((problem.m, m, cluster_m), (problem.n * sums, n, cluster_n))
        )
        a, b = (1 + rates.split_line * (1 - x / 128) + rates.split_sector * (x < 32) for x in problem.alignments[:2])
        fed_a, fed_b = (  # the fullest block sets the pace
            extent * (1 + rates.fed_line * (1 - x / 128) + rates.fed_sector * (x < 32))
            for extent, x in zip((min(m, problem.m), min(n, problem.n * sums)), problem.alignments, strict=False)
        )
        # Each wgmma reads 64 rows of A and all its columns of B.
        shared: float = m * (tiling.warps[1] + 1) + n * (m // 64 + 1)
        if tiling.warps[0] == 1:  # B goes through registers, and every wgmma reads all of A
            shared = 2 * n * b_share + m * (products + products * n // 64)
        self._own_iteration = self._slowest(
            self._arithmetic(m, products),
            size * k * shared / rates.shared_bytes,
            size * k * m * problem.gathered / GATHER_BYTES,
            size * k * (fed_a * (not problem.gathered) / cluster_n + fed_b * b_share / cluster_m) / rates.feed_bytes,
            rates.latency / (tiling.stages - (1.5 if tiling.format.quantized else 1)),  # which release theirs late
        )
        self._iteration_bytes = size * k * (rows * a * cluster_m + columns * b * b_share * cluster_n)  # of one worker
        self._store_bytes = rows * n / sums * problem.out_bytes * (1 + rates.split_store * (problem.alignments[2] < 32))
        self._partial_bytes = 4 * min(m, 16 * ceil_div(problem.m, 16)) * n  # of one block

    def strategies(self, whole: Schedule, workers: int, choice: Choice) -> Iterator[Strategy]:
        """The few that are worth estimating. `whole` is the data-parallel schedule."""
        kind, splits = choice
        most = max(1, min(workers // (whole.tiles % workers or workers), whole.k_tiles))
        counts = sorted({most, *(count for count in (2, 3, 4, 6, 8, 12, 16, 24, 32) if count < most)})
        if kind in ("auto", "data_parallel"):
            yield Strategy("data_parallel")
        if kind == "split_k":
            for count in [splits] if splits else {2, *counts} - {1}:
                yield Strategy("split_k", count)
        if kind in ("auto", "stream_k"):
            yield Strategy("stream_k", most, self._tail_cost(workers))
        if kind == "auto":
            yield from (Strategy("stream_k", count) for count in counts)

    def estimate(self, schedule: Schedule) -> float:
        rates, workers = self._rates, schedule.workers
        waves, last = divmod(schedule.whole_tiles, workers)
        mainloop = schedule.k_tiles * (waves * self._iteration(workers) + bool(last) * self._iteration(last))
        stores = [(waves, self._epilogue(workers)), (bool(last), self._epilogue(last))]
        m, n, k, batch, out_bytes, _, a_share, *_ = self._problem
        # The more clusters read a line, the likelier it is that they sit on both halves of L2.
        a, b = (1 + rates.both_halves * (1 - 2.0 ** (1 - readers)) for readers in (schedule.tiles_n, schedule.tiles_m))
        form = self._tiling.format
        read = k * (form.size * m * a * a_share + form.b.bytes * n * b * self._tiling.sums)
        memory = batch * (read + out_bytes * m * n) / self._memory_bytes

        reduction = 0.0
        if shared := schedule.shared_tiles:
            active = min(workers, shared * schedule.splits + schedule.tail_workers)
            rounds = ceil_div(shared * schedule.splits, workers)
            mainloop += rounds * ceil_div(schedule.head, schedule.splits) * self._iteration(active)
            reduction = rounds * self._reduction(schedule, active)
            stores.append((schedule.finishers == 1, self._epilogue(min(shared, workers))))
            tails = shared * (schedule.k_tiles - schedule.head) * self._iteration_bytes
            memory += rates.tail_misses * min(tails / self._memory_bytes, 4 * memory)

        mainloop += (waves + bool(last) + bool(shared)) * self._program()
        storing = sum(count * time for count, time in stores)
        if self._tiling.pingpong:  # one team stores while the other multiplies, but has half the warps to do it
            exposed = next((time for count, time in reversed(stores) if count), 0.0)
            busy = self._slowest(mainloop, storing - exposed) + exposed + rates.epilogue
        else:
            busy = mainloop + storing
        start = rates.launch + rates.cluster * (self._blocks > 1) + rates.wide_cluster * (self._blocks > 2)
        return start + self._slowest(busy, memory) + reduction

    def _arithmetic(self, m: int, products: int) -> float:
        """Of one iteration. Preparing operands in registers overlaps so little with the products that the two add."""
        (_, n, k), form, rates = self._tiling.tile, self._tiling.format, self._rates
        alone = math.prod(self._tiling.warps) == 4
        if form.quantized:
            converting = n * k / (rates.nibbles if form.b.bits == 4 else rates.bytes_converted)
            return max(m, rates.fewest_rows) * n * k / rates.multiplies + converting + rates.lone_warpgroup * alone
        splitting = (m + n) * k * form.split / rates.splits
        return m * n * k * products * form.size / 2 / rates.multiplies + splitting + rates.iteration * alone

    def _slowest(self, *times: float) -> float:
        """A soft maximum: units that are both near their limits get in each other's way, and share a power budget."""
        power, total = self._rates.sharpness, 0.0
        for time in times:
            if time > 0:
                total += time**power
        return float(total ** (1 / power))

    def _iteration(self, workers: int) -> float:
        """The time of one iteration along K, while this many workers are busy."""
        if workers not in self._iterations:
            self._iterations[workers] = self._time_iteration(workers)
        return self._iterations[workers]

    def _time_iteration(self, workers: int) -> float:
        return self._slowest(self._own_iteration, workers * self._iteration_bytes / self._rates.l2_bytes)

    def _epilogue(self, workers: int) -> float:
        rates = self._rates
        rate = min(rates.store_bytes, rates.all_store_bytes / max(1, workers * self._blocks))
        return rates.epilogue + self._store_bytes / rate

    def _program(self) -> float:
        """What an epilogue program adds to each tile. A second team does not hide it, since the two share L1."""
        tiling, rates = self._tiling, self._rates
        slices = tiling.tile[0] // (16 * tiling.warps[0]) if tiling.warps[0] > 1 else 1
        return tiling.late_bytes / rates.late_bytes + rates.slices * (slices - 1) * (not tiling.spreads)

    def _exchange(self, workers: int) -> float:
        """The time to write or read one part's sums, while this many workers do the same."""
        rates = self._rates
        return self._partial_bytes / min(rates.partial_bytes, rates.all_partial_bytes / (workers * self._blocks))

    def _tail_cost(self, workers: int) -> float:
        """Of taking up another tile's tail, in iterations."""
        return (self._exchange(workers) + self._rates.refill) / self._iteration(workers)

    def _reduction(self, schedule: Schedule, active: int) -> float:
        shared, rates = schedule.shared_tiles, self._rates
        parts = schedule.splits + (1 + schedule.tail_workers / shared if schedule.tail_workers else 0)
        if schedule.finishers > 1:
            return rates.handover + rates.spread + self._exchange(active) * (1 + parts / schedule.splits)
        writing = self._exchange(max(1, active - shared)) if schedule.splits > 1 else 0.0
        writing += rates.whole_strips * (not self._tiling.spreads)
        return rates.handover + writing + (parts - 1) * self._exchange(min(shared, active))


class PortableModel(Model):
    """Blocks share an SM, and each tile fills its pipeline afresh, which `epilogue` includes."""

    def __init__(self, problem: Problem, tiling: Tiling, device: Device, rates: Rates = PORTABLE_RATES) -> None:
        (m, n, k), (warps_m, warps_n), form = tiling.tile, tiling.warps, tiling.format
        l2_bytes = rates.l2_bytes * device.sms / _H100.sms / (1 + rates.half_lines * (k * form.size < 128))
        super().__init__(problem, tiling, device, rates._replace(l2_bytes=l2_bytes))
        multiplies = rates.multiplies * facts(device.arch).multiplies / _H100.multiplies
        multiplying = m * n * k * (1 + 2 * form.split) * form.size / 2 / multiplies
        converting = n * k * warps_m * form.quantized / rates.bytes_converted
        shared = k * (m * form.size * (warps_n + 1) + n * form.b.bytes * (warps_m + 1)) / rates.shared_bytes
        self._sms, self._alone = device.sms, self._slowest(multiplying + converting, shared) + rates.iteration

    def _time_iteration(self, workers: int) -> float:
        blocks, rates = ceil_div(workers, self._sms), self._rates
        own = blocks * self._alone * (1 + rates.lone_warps * (blocks * math.prod(self._tiling.warps) <= 4))
        waiting = rates.latency / (self._tiling.stages - 1)
        return self._slowest(own, waiting, workers * self._iteration_bytes / rates.l2_bytes)

    def _reduction(self, schedule: Schedule, active: int) -> float:
        late = 0.0  # the iterations by which the tails end after the heads
        if schedule.tail_workers:
            tiles = schedule.shared_tiles / schedule.tail_workers
            tails = tiles * (schedule.k_tiles - schedule.head) + (tiles + 1) * self._tail_cost(active)
            late = max(0.0, tails - schedule.head / schedule.splits)
        extra = self._rates.part * schedule.splits + late * self._iteration(active)
        return super()._reduction(schedule, active) + extra


MODELS = {HOPPER_SKELETON: (Model, RATES), PORTABLE_SKELETON: (PortableModel, PORTABLE_RATES)}


def model_of(problem: Problem, tiling: Tiling, device: Device, rates: Rates | None = None) -> Model:
    """With the skeleton's fitted rates, unless others are given."""
    model, fitted = MODELS[tiling.skeleton]
    return model(problem, tiling, device, rates or fitted)
