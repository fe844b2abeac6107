"""The host's side of a schedule: the numbers that `scheduler.hpp` divides the work by."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ..core.archs import HOPPER_SKELETON
from ..core.errors import ArgumentError
from ..formats import Format
from ..integers import bucket, bucket_width, ceil_div, gcd, is_whole, maximum, minimum, round_up
from ..planning.views import ALIGNMENT
from ..tracing import fixed, where

SCHEDULES = ("auto", "data_parallel", "split_k", "stream_k")
RASTERS = ("auto", "along_m", "along_n")
MAX_SPLITS = 1024
MAX_ITEMS = 2**30  # the scheduler counts in 32 bits
_LINE = 128
FRACTIONS = 16  # of an iteration or a tile, where a schedule needs less than a whole one
NO_TAILS = -1
_ROWS_GRANULE = 64  # every tile's height is a multiple of it, or serves fewer rows
_ROWS_BITS = range(4, 8)  # of M, from the widest bracket to the bucket

Choice = tuple[str, int | None]  # a schedule, and its splits


class Problem(NamedTuple):
    m: int
    n: int  # of the output
    k: int
    batch: int
    out_bytes: int  # of one element
    # The largest power of two, up to a 128-byte line, that the rows of A, B and the output start on.
    alignments: tuple[int, ...] = (_LINE,) * 3
    a_share: float = 1.0  # of A's elements that are distinct in memory
    gathered: bool = False  # threads copy A, and not TMA. An unstaged kernel loads single elements.
    grouped: bool = False  # a group's rows beyond its last warpgroup cost next to nothing
    b_share: float = 1.0

    @staticmethod
    def of(m: int, n: int, k: int, batch: int, out_bytes: int, row_bytes: Sequence[int]) -> "Problem":
        a, b, out = (gcd(_LINE, pitch) for pitch in row_bytes)
        # An input that TMA cannot address is repacked into whole lines.
        return Problem(m, n, k, batch, out_bytes, (*(where(x >= ALIGNMENT, x, _LINE) for x in (a, b)), out))

    def bucket(self) -> "Problem":
        """The largest problem that gets the same kernel and strategy. Unless it is large, it has the same tiles."""
        m, n, k = bucket(self.m, _ROWS_GRANULE, _ROWS_BITS[-1]), bucket(self.n, 16, 6), bucket(self.k, 64, 5)
        return self._replace(m=m, n=n, k=k, batch=bucket(self.batch, 1, 5))

    def buckets_of(self, rows: range) -> Iterator["Problem"]:
        """For a bucket: those that have all these sizes of M."""
        m = rows.start - 1
        while m < rows[-1]:
            yield self._replace(m=(m := bucket(m + 1, _ROWS_GRANULE, _ROWS_BITS[-1])))

    def brackets(self) -> Iterator[tuple["Problem", "Problem"]]:
        """For a bucket: ever closer pairs of problems with a rounder M, one below it and one above."""
        for bits in _ROWS_BITS:
            width = bucket_width((self.m - 1).bit_length(), _ROWS_GRANULE, bits)
            if (above := round_up(self.m, width)) == self.m:
                return
            yield self._replace(m=above - width), self._replace(m=above)


class Tiling(NamedTuple):
    tile: tuple[int, int, int]
    warps: tuple[int, int]
    cluster: tuple[int, int]
    stages: int
    pingpong: bool
    sums: int  # the columns of B that make one of the output
    raster: str
    format: Format = Format.of("bf16", "bf16")
    skeleton: str = HOPPER_SKELETON
    resident: int = 1  # the blocks that share an SM
    spreads: bool = True  # the parts of a shared tile may each finish some of it
    late_bytes: int = 0  # of the operands that a tile's epilogue must wait for
    cluster_k: int = 1
    column_totals: int = 0  # the epilogue's reductions into [n]
    swizzle: int = 0  # the width of a band, if the config fixes it

    @property
    def blocks(self) -> int:
        """Of a cluster."""
        return math.prod(self.cluster) * self.cluster_k

    def scratch_words(self, shared_tiles: int, slots: int) -> tuple[int, int]:
        """For a 64-bit counter for each warp of each shared tile, and for a tile of fp32 for each slot."""
        blocks = math.prod(self.cluster)
        return shared_tiles * (2 * blocks * math.prod(self.warps)), slots * (
            blocks * round_up(self.tile[0], 16) * self.tile[1]
        )


def is_thin(form: Format, rows: int, blocks: int) -> bool:
    """Whether a Hopper kernel with a tile of these rows, in a cluster of these blocks, has `thin_product.cuh`."""
    return form.quantized and not form.nibbles and rows == 8 and blocks == 1


def overlapping_boxes(columns: int) -> list[int]:
    """The widths that a Hopper kernel tries for the boxes of a strip, where only narrower ones divide it."""
    return [x for x in (64, 32) if columns % 32 and x < columns and -columns % x < 32]


class Tiles(NamedTuple):
    """How many of a cluster's tiles a problem has along each axis."""

    m: int
    n: int
    batches: int
    k: int


class Strategy(NamedTuple):
    """How to schedule any problem of a bucket. `divide` turns it into numbers for one of them."""

    kind: str  # data_parallel, split_k or stream_k
    splits: int = 1
    tail_cost: int = NO_TAILS  # as `stream_k` takes it
    spreads: bool = True  # as a `Tiling` says


class Schedule(NamedTuple):
    """A worker is a cluster, and tiles are counted in the cluster's."""

    workers: int
    tiles_m: int
    tiles_n: int
    batches: int
    band: int
    along_n: int
    k_tiles: int
    whole_tiles: int
    splits: int
    head: int
    tail_workers: int
    finishers: int

    @property
    def tiles(self) -> int:
        return self.tiles_m * self.tiles_n * self.batches

    @property
    def shared_tiles(self) -> int:
        return self.tiles - self.whole_tiles

    @property
    def slots(self) -> int:
        """How many tiles of partial sums the scratch must hold."""
        return self.shared_tiles * self.splits + (self.shared_tiles + self.tail_workers) * (self.tail_workers > 0)

    def __str__(self) -> str:
        if not self.shared_tiles:
            return "data_parallel"
        return "stream_k" if self.whole_tiles or self.tail_workers else "split_k"


def choice_of(schedule: object, splits: Any) -> Choice:
    """Checks the two options. `splits` alone means split-K."""
    splits = None if splits is None else checked_splits(splits)
    if schedule is None:
        schedule = "split_k"
    if schedule not in SCHEDULES:
        raise ArgumentError(f"schedule is {schedule!r}, and must be one of {', '.join(SCHEDULES)}.")
    if splits is not None and schedule != "split_k":
        raise ArgumentError(f"splits belongs to the schedule split_k, not to {schedule}.")
    return str(schedule), splits


def checked_splits(splits: Any) -> int:
    if not is_whole(splits, 1, MAX_SPLITS):
        raise ArgumentError(f"splits is {splits!r}, and must be a whole number from 1 to {MAX_SPLITS}.")
    return int(splits)


def count_tiles(problem: Problem, tiling: Tiling) -> Tiles:
    (tile_m, tile_n, tile_k), (cluster_m, cluster_n) = tiling.tile, tiling.cluster
    m, n = ceil_div(problem.m, tile_m * cluster_m), ceil_div(problem.n * tiling.sums, tile_n * cluster_n)
    return Tiles(m, n, problem.batch, maximum(ceil_div(problem.k, tile_k * tiling.cluster_k), 1))


def divide(whole: Schedule, workers: int, strategy: Strategy) -> Schedule:
    """`whole` is the problem's data-parallel schedule."""
    if fixed(strategy.kind) == "stream_k":
        schedule = stream_k(whole, workers, strategy.splits, strategy.tail_cost)
    else:
        schedule = split_k(whole, workers, strategy.splits)
    return schedule if strategy.spreads else schedule._replace(finishers=1)


def data_parallel(counts: Tiles, tiling: Tiling, workers: int) -> Schedule:
    tiles_m, tiles_n, batches, k_tiles = counts
    height, width = tiling.tile[0] * tiling.cluster[0], tiling.tile[1] * tiling.cluster[1]
    tiles = tiles_m * tiles_n * batches
    if tiles >= MAX_ITEMS:
        raise ArgumentError(f"the output has {tiles:,} tiles, and the limit is 2^30.")
    # A band crosses the shorter side, so the larger operand is read the fewest times. Its width makes a wave square.
    # Consecutive clusters go to different GPCs, so in a lone wave those that share the larger operand are kept apart.
    tall, apart = tiles_m * height > tiles_n * width, where(tiles <= workers, tiling.blocks > 1, False)
    along_n = tall != apart if tiling.raster == "auto" else tiling.raster == "along_n"
    sides = (round(FRACTIONS * math.sqrt(workers * x)) or 1 for x in (height / width, width / height))
    across, side = where(along_n, tiles_n, tiles_m), where(along_n, *sides)
    band = where(tiles <= workers, across, ceil_div(across, maximum(1, (FRACTIONS * across + side // 2) // side)))
    band = minimum(tiling.swizzle, across) if tiling.swizzle else band
    return Schedule(
        minimum(workers, tiles), tiles_m, tiles_n, batches, band, along_n + 0, k_tiles, tiles, 1, k_tiles, 0, 1
    )


def split_k(whole: Schedule, workers: int, splits: int) -> Schedule:
    """Every tile in `splits` parts, or in as many as it has iterations."""
    splits = minimum(minimum(splits, whole.k_tiles), MAX_ITEMS // whole.tiles)
    if splits == 1:
        return whole
    pieces = whole.tiles * splits
    finishers = where(pieces <= workers, _finishers(splits), 1)
    return whole._replace(workers=minimum(workers, pieces), whole_tiles=0, splits=splits, finishers=finishers)


def stream_k(whole: Schedule, workers: int, splits: int, tail_cost: int) -> Schedule:
    """Whole waves stay data-parallel, and the tiles of the last are cut into `splits` parts that run at once.

    Unless `tail_cost` is NO_TAILS, the workers that are still idle take the tiles' tails. They are given less by that
    many FRACTIONS of an iteration for each tile that they touch, which is what writing its partial sum costs.
    """
    tiles = whole.whole_tiles
    shared, k_tiles = tiles % workers, whole.k_tiles
    if not shared:
        return whole
    splits = minimum(minimum(splits, workers // shared), k_tiles)
    idle, work = workers - shared * splits, shared * k_tiles
    part = ceil_div(FRACTIONS * work + (shared + idle) * tail_cost, FRACTIONS * workers)
    has_tails = minimum(minimum(idle, tail_cost - NO_TAILS), MAX_ITEMS - work) > 0
    head = where(has_tails, minimum(k_tiles, splits * part), k_tiles)
    if maximum(splits - 1, k_tiles - head) == 0:
        return whole
    tail_workers = minimum(idle, shared * (k_tiles - head))
    busy = where(tiles > workers, workers, shared * splits + tail_workers)
    return Schedule(busy, *whole[1:7], tiles - shared, splits, head, tail_workers, _finishers(splits))


def _finishers(splits: int) -> int:
    """Two parts are quickest summed in the registers of the first; more, by all of them."""
    return where(splits > 2, splits, 1)
