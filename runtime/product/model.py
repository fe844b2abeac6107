"""The cost model of the kernels that have stages: what a schedule asks of each unit of the GPU."""

import math
from collections.abc import Iterator

from ..core.archs import HOPPER, facts
from ..core.driver import Device
from ..integers import ceil_div
from .rates import GATHER_BYTES, PORTABLE_RATES, RATES, Rates, cold_share
from .schedule import FRACTIONS, Choice, Problem, Schedule, Strategy, Tiling, is_thin, overlapping_boxes

_H100 = facts(HOPPER)  # another card's multiplies and l2_bytes are scaled from this one's
_ADDS_PER_US = 128 * 1700
# The resources that every model has.
TENSOR_CORES, FEED, LATENCY = "the tensor cores", "loads into an SM", "the latency of loads"
L2, MEMORY, START = "L2", "memory", "starting the kernel"


class Model:
    def __init__(self, problem: Problem, tiling: Tiling, device: Device, rates: Rates = RATES) -> None:
        self._problem, self._tiling, self._rates = problem, tiling, rates
        self._memory_bytes = rates.memory_share * device.bytes_per_us
        (m, n, k), (cluster_m, cluster_n), sums = tiling.tile, tiling.cluster, tiling.sums
        self._blocks, size, products = tiling.blocks, tiling.format.size, 1 + 2 * tiling.format.split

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
        latency = rates.latency * (1 + rates.remote * (self._blocks > 1))
        feeding = fed_a * (not problem.gathered) / cluster_n + fed_b * b_share / cluster_m
        self._units = {  # what each takes for one iteration
            TENSOR_CORES: self._arithmetic(m, products),
            "shared memory": size * k * shared / rates.shared_bytes,
            "the gather": size * k * m * problem.gathered / GATHER_BYTES,
            FEED: size * k * feeding / rates.feed_bytes,
            LATENCY: latency / (tiling.stages - (1.5 if tiling.format.quantized else 1)),  # which release theirs late
            "issuing loads": rates.issue,
        }
        self._own_iteration = self._slowest(*self._units.values())
        depth = size * k * tiling.cluster_k
        a_bytes, b_bytes = depth * rows * a * cluster_m, depth * columns * b * b_share * cluster_n
        # Consecutive blocks share a tile of the larger operand.
        tall = problem.m > problem.n * sums
        shared_bytes = a_bytes * (n < problem.n * sums) if tall else b_bytes * (m < problem.m)
        merged = rates.paired * (self._blocks == 1) * shared_bytes
        if tiling.cluster[tall] == cluster_m * cluster_n > 1:  # only that operand is multicast
            merged = rates.merged * (b_bytes if tall else a_bytes)
        self._iteration_bytes = a_bytes + b_bytes - merged  # of one worker
        self._first_stage = size * k * (min(m, problem.m) + min(n, problem.n * sums) * b_share) / rates.first_bytes
        out = problem.alignments[2]
        self._store_bytes = rows * columns / sums * problem.out_bytes
        self._store_bytes *= 1 + rates.split_store * (out < 32) + rates.split_store_line * (1 - out / 128)
        strips, parts = ceil_div(min(m, problem.m), 16), tiling.cluster_k
        owners = strips if tiling.warps[0] > 1 else tiling.warps[1]
        finished = ceil_div(owners, parts) / owners  # the share of them that one block finishes
        self._store_bytes *= finished
        self._partial_bytes = 4 * 16 * strips * n * finished  # of one block
        strip = n // tiling.warps[1] // sums
        box, *_ = *overlapping_boxes(strip), strip
        box_bytes = math.gcd(box * problem.out_bytes, 128)
        boxes = ceil_div(min(n // sums, problem.n) * problem.out_bytes, box_bytes)
        self._store_bytes *= 1 + rates.narrow_box * (128 / box_bytes - 1)
        each = rates.accumulator + rates.turning * (tiling.warps[0] == 1) + rates.column_total * tiling.column_totals
        self._own_epilogue = (
            rates.epilogue + each * tiling.tile[0] * n / (32 * math.prod(tiling.warps)),
            min(m, problem.m) * boxes * finished / rates.box_rows,
        )
        self._summing = (parts > 1) * rates.cluster_sum + (parts - 1) * self._partial_bytes / rates.cluster_bytes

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
            yield Strategy("stream_k", most, round(FRACTIONS * self._tail_cost(workers)))
        if kind == "auto":
            yield from (Strategy("stream_k", count) for count in counts)

    def estimate(self, schedule: Schedule) -> float:
        (start, mainloop, storing, memory, reduction), power = self._phases(schedule), self._rates.memory_sharpness
        return start + math.pow((mainloop + storing) ** power + memory**power, 1 / power) + reduction

    def demands(self, schedule: Schedule) -> dict[str, float]:
        """How long each resource would take on its own. They overlap, so they add up to more than the estimate."""
        start, mainloop, storing, memory, reduction = self._phases(schedule)
        iterations = mainloop / self._iteration(schedule.workers)
        units = self._units | {L2: schedule.workers * self._iteration_bytes / self._rates.l2_bytes}
        others = {"the epilogue": storing, MEMORY: memory, START: start, "adding up shared tiles": reduction}
        return {name: iterations * time for name, time in units.items()} | others

    def _phases(self, schedule: Schedule) -> tuple[float, float, float, float, float]:
        """The start, the mainloop, the epilogues that it does not hide, memory's own time, and the reduction."""
        rates, workers = self._rates, schedule.workers
        waves, last = divmod(schedule.whole_tiles, workers)
        mainloop = schedule.k_tiles * (waves * self._iteration(workers) + bool(last) * self._iteration(last))
        stores = [(waves, self._epilogue(workers)), (bool(last), self._epilogue(last))]
        m, n, k, batch, out_bytes, _, a_share, *_ = self._problem
        # The more clusters read a line, the likelier it is that they sit on both halves of L2.
        a, b = (1 + rates.both_halves * (1 - 2.0 ** (1 - readers)) for readers in (schedule.tiles_n, schedule.tiles_m))
        form = self._tiling.format
        read = k * (form.size * m * a * a_share + form.b.bytes * n * b * self._problem.b_share * self._tiling.sums)
        memory = batch * (read + out_bytes * m * n) / self._memory_bytes

        reduction = 0.0
        if shared := schedule.shared_tiles:
            active = min(workers, shared * schedule.splits + schedule.tail_workers)
            rounds = ceil_div(shared * schedule.splits, workers)
            mainloop += rounds * ceil_div(schedule.head, schedule.splits) * self._iteration(active)
            reduction = rounds * (self._reduction(schedule, active) + rates.part * schedule.splits)
            if schedule.tail_workers:
                reduction += self._iterations_lost_to_tails(schedule, active) * self._iteration(active)
            stores.append((schedule.finishers == 1, self._epilogue(min(shared, workers))))
            tails = shared * (schedule.k_tiles - schedule.head) * self._iteration_bytes
            memory += rates.tail_misses * min(tails / self._memory_bytes, 4 * memory)

        mainloop += (waves + bool(last) + bool(shared)) * (self._program() + self._summing) + self._queueing(schedule)
        storing = sum(count * time for count, time in stores) * (1 - rates.staggered * self._staggers(schedule))
        if self._tiling.pingpong:  # one team stores while the other multiplies
            exposed = next((time for count, time in reversed(stores) if count), 0.0)
            mainloop, storing = self._slowest(mainloop, (storing - exposed) * rates.lone_team), exposed
        start = rates.launch + rates.cluster * (self._blocks > 1) + rates.wide_cluster * (self._blocks > 2)
        start += rates.block * workers * self._blocks + rates.cold * cold_share(batch * read) + self._first_stage
        return start, mainloop, storing, memory, reduction

    def _iterations_lost_to_tails(self, schedule: Schedule, active: int) -> float:
        """They slow the heads down, and may end after them."""
        tiles, part = schedule.shared_tiles / schedule.tail_workers, schedule.head / schedule.splits
        tails = tiles * (schedule.k_tiles - schedule.head) + (tiles + 1) * self._tail_cost(active)
        return self._rates.tails * part + max(0.0, tails - part)

    def _queueing(self, schedule: Schedule) -> float:
        """For the few lines of a small operand that many tiles read. L2 serves each line to one at a time."""
        problem, tiling, rates = self._problem, self._tiling, self._rates
        readers_of_b = schedule.tiles_m
        if schedule.tiles_n == 1 and tiling.stages % schedule.k_tiles == 0 and not schedule.shared_tiles:
            readers_of_b = min(readers_of_b, schedule.workers * tiling.stages // schedule.k_tiles)  # the stages keep it
        row = problem.k * tiling.format.size
        a, b = (
            readers * (1 + rates.queued_sector * (x < 32)) / math.sqrt(1 + rows * row / rates.queued_bytes)
            for readers, rows, x in zip((schedule.tiles_n, readers_of_b), problem[:2], problem.alignments, strict=False)
        )
        return rates.queued * max(a, b) * schedule.k_tiles * tiling.tile[2] * tiling.cluster_k / max(problem.k, 8)

    def _staggers(self, schedule: Schedule) -> bool:
        """As `multiply_in_steps` has it, for two warpgroups whose warps have one slice each.

        A reduction into `[n]` gets no credit, which would bring in tiles that measure a fifth slower with one.
        """
        tiling = self._tiling
        usual = tiling.warps == (8, 1) and tiling.tile[0] == 128 and not (tiling.pingpong or tiling.format.promotes)
        return usual and not tiling.column_totals and schedule.k_tiles > 2 * tiling.stages

    def iterations_to_add_parts(self) -> float:
        """How many of one worker's take as long as adding up a shared tile."""
        return (self._rates.handover + self._rates.spread + self._exchange(1)) / self._iteration(1)

    def _arithmetic(self, m: int, products: int) -> float:
        """Of one iteration. Preparing operands in registers overlaps little with the products, so the two add."""
        (_, n, k), form, rates = self._tiling.tile, self._tiling.format, self._rates
        warpgroups = math.prod(self._tiling.warps) // 4
        alone = warpgroups == 1
        if form.nibbles:  # not fitted: each sum of each group costs about two multiply-adds
            adding = 2 * m * n * k / (form.b.block or k) / _ADDS_PER_US
            multiplying = max(m, rates.fewest_fp8_rows) * n * k / 2 / rates.multiplies
            return multiplying + adding if alone else self._slowest(multiplying, 1.5 * adding)
        if form.quantized:
            converting = n * k / (rates.nibbles if form.b.bits == 4 else rates.bytes_converted)
            multiplying = (1 - rates.under_conversion) * max(m, rates.fewest_rows) * n * k / rates.multiplies
            multiplying *= not is_thin(form, m, self._blocks)
            return multiplying + converting + rates.few_warpgroups * (3 - warpgroups)
        splitting = (m + n) * k * form.split / rates.splits
        slowness = 1 + rates.lone_promotion * (alone and form.promotes and form.size == 1)
        return m * n * k * products * form.size / 2 / rates.multiplies * slowness + splitting + rates.iteration * alone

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
        return self._slowest(*self._own_epilogue, self._store_bytes / rate)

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
        self._units = {TENSOR_CORES: multiplying + converting, "shared memory": shared}

    def demands(self, schedule: Schedule) -> dict[str, float]:
        blocks = ceil_div(schedule.workers, self._sms)
        return {name: x * (blocks if name in self._units else 1) for name, x in super().demands(schedule).items()}

    def _epilogue(self, workers: int) -> float:
        rates = self._rates
        return rates.epilogue + self._store_bytes / min(rates.store_bytes, rates.all_store_bytes / max(1, workers))

    def _time_iteration(self, workers: int) -> float:
        blocks, rates = ceil_div(workers, self._sms), self._rates
        own = blocks * self._alone * (1 + rates.lone_warps * (blocks * math.prod(self._tiling.warps) <= 4))
        waiting = rates.latency / (self._tiling.stages - 1)
        return self._slowest(own, waiting, workers * self._iteration_bytes / rates.l2_bytes)
