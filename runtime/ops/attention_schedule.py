"""Divides attention among the SMs, and estimates how long that takes. `attention/scheduler.hpp` carries it out."""

import functools
import math
from typing import NamedTuple

from ..core.archs import facts
from ..core.driver import Device

UNBOUNDED = 2**30
SLOTS_PER_WORKER = 4  # of partial results; the device's own division of a ragged batch relies on this

# These follow from the hardware's rates, and are not fitted to measurements.
_CLOCKS_PER_US = 1700
_PRODUCT_CLOCKS = 1 / 2048  # for one score and one column of Q or V
_SOFTMAX_CLOCKS = 0.07  # for one score; each further warpgroup hides more of it under its products
_BLOCK_CLOCKS = 200
_READING_ROWS = 24
_COPY_US = 0.06  # to issue the loads of one run of keys
_SM_BYTES_PER_US = 40e3  # between one SM and L2
_MEMORY_SHARE = 0.9  # of the peak
_LAUNCH_US, _PIECE_US, _MERGE_US = 2.0, 1.2, 2.0
_SECTION_BYTES = 20e6  # each half of L2 keeps its own copy of what both read
_SHARPNESS = 5  # of the soft maximum of an SM's time and memory's
_LEAST_CHUNK = 4
_SAMPLES = 32


class Window(NamedTuple):
    left: int
    right: int
    top_left: bool


class Problem(NamedTuple):
    batches: int
    heads: int
    group: int  # query heads for each head of K and V
    queries: int  # of a sequence; the mean of a packed batch
    keys: int
    columns: int  # of K and V together
    window: Window
    ragged: bool  # the lengths are on the device
    page: int  # 0 if there are none


class Division(NamedTuple):
    """The fields that the kernel takes have its parameters' names."""

    workers: int
    pack: int
    head_tiles: int
    tile_queries: int
    section: int
    whole_tiles: int
    splits: int
    chunk: int
    tiles: int
    ragged: bool

    @property
    def slots(self) -> int:
        if self.ragged:
            return SLOTS_PER_WORKER * self.workers
        return (self.tiles - self.whole_tiles) * self.splits

    @property
    def draws_tickets(self) -> bool:
        return self.ragged or self.whole_tiles + self.slots > self.workers

    @property
    def kind(self) -> str:
        return "ragged" if self.ragged else "split_keys" if self.slots else "data_parallel"


@functools.lru_cache(maxsize=4096)
def divide(
    problem: Problem, tile: tuple[int, int], resident: int | None, device: Device, sms: int, packs: bool = True
) -> tuple[float, Division]:
    """The quickest division, with its time in µs. A tile holds several heads only if `packs`."""
    block_us = _block_us(problem, tile, resident, device)
    sms = device.places(sms, resident)
    pack = _pack(problem, tile[0]) if packs else 1
    tile_queries, head_tiles = tile[0] // pack, problem.heads // pack
    rows = -(-problem.queries // tile_queries)
    tiles = problem.batches * head_tiles * rows
    samples = min(rows, _SAMPLES)
    firsts = (index * (rows - 1) // max(samples - 1, 1) * tile_queries for index in range(samples))
    blocks = [_blocks(problem, first, tile_queries, tile[1]) for first in firsts]
    # Sampling may miss the longest tile, and no tile may need more than `splits` parts.
    reach = problem.window.left + problem.window.right + tile_queries
    longest = max(1, *blocks) if samples == rows else max(1, min(-(-problem.keys // tile[1]), -(-reach // tile[1]) + 1))
    timer = _Timer(problem, tile, block_us, device, sms, blocks, readers=rows * problem.group // pack)
    part_us = 4 * min(tile[0], pack * problem.queries) * problem.columns / 2 / _SM_BYTES_PER_US

    options = [(timer.waves(tiles, 1, longest, 0), tiles, 1, longest)]
    for whole in {0, tiles // sms * sms, max(tiles // sms - 1, 0) * sms} - {tiles}:
        rest = tiles - whole
        for wanted in {2, 3, *(waves * sms // rest for waves in (1, 2, 3)), sms // rest // 2, sms // rest // 4} - {0}:
            chunk = -(-longest // wanted)
            splits = -(-longest // chunk)
            if splits > 1 and rest * splits <= SLOTS_PER_WORKER * sms:
                time = timer.waves(whole, 1, longest, 0) + timer.waves(rest, splits, chunk, part_us)
                options.append((time + _MERGE_US + splits * part_us, whole, splits, chunk))
    time, whole, splits, chunk = min(options)

    workers = min(sms, whole + (tiles - whole) * splits)
    if problem.ragged:
        workers, whole, splits, chunk = sms, 0, 1, _LEAST_CHUNK
    section = _section(problem, head_tiles, problem.group // pack, uneven=min(blocks) < max(blocks))
    division = Division(workers, pack, head_tiles, tile_queries, section, whole, splits, chunk, tiles, problem.ragged)
    return _LAUNCH_US + time, division


def _pack(problem: Problem, rows: int) -> int:
    """The divisor of the group that makes the fewest tiles. Among equals, a ragged batch wastes less with more."""
    packs = [pack for pack in range(1, min(problem.group, rows) + 1) if problem.group % pack == 0]
    ordered = packs[::-1] if problem.ragged else packs
    return min(ordered, key=lambda pack: -(-problem.queries // (rows // pack)) * (problem.group // pack))


def _blocks(problem: Problem, first: int, tile_queries: int, block_keys: int) -> int:
    left, right, top_left = problem.window
    level = first + (0 if top_left else problem.keys - problem.queries)
    begin = max(level - left, 0)
    end = min(level + right + min(tile_queries, problem.queries - first), problem.keys)
    return -(-end // block_keys) - begin // block_keys if begin < end else 0


def _section(problem: Problem, head_tiles: int, sharing: int, uneven: bool) -> int:
    """Uneven tiles are sorted over as many heads as L2 holds. Even ones go head by head."""
    if not uneven:
        return sharing
    kv_heads = problem.batches * head_tiles // sharing
    fit = max(1, int(_SECTION_BYTES // max(2 * problem.keys * problem.columns, 1)))
    return sharing * -(-kv_heads // -(-kv_heads // fit))


def _block_us(problem: Problem, tile: tuple[int, int], resident: int | None, device: Device) -> float:
    """For one block of keys. The `resident` blocks of a portable kernel share an SM."""
    loading = 2 * tile[1] * problem.columns / _SM_BYTES_PER_US
    if resident:  # every warp reads all of K and V from shared memory, which a few more rows would not add to
        multiplying = (tile[0] + _READING_ROWS) * tile[1] * problem.columns / facts(device.arch).multiplies
        return resident * max(
            multiplying + (math.prod(tile) * _SOFTMAX_CLOCKS + _BLOCK_CLOCKS) / _CLOCKS_PER_US / 2, loading
        )
    softmax = _SOFTMAX_CLOCKS / min(tile[0] // 64, 3)
    clocks = math.prod(tile) * (problem.columns * _PRODUCT_CLOCKS + softmax) + _BLOCK_CLOCKS
    return max(clocks / _CLOCKS_PER_US, loading, tile[1] // math.gcd(problem.page, tile[1]) * _COPY_US)


class _Timer:
    def __init__(
        self,
        problem: Problem,
        tile: tuple[int, int],
        block_us: float,
        device: Device,
        sms: int,
        blocks: list[int],
        readers: int,
    ) -> None:
        self._sms, self._mean, self._longest = sms, sum(blocks) / len(blocks), max(1, *blocks)
        self._evenness = min(blocks) / self._longest
        self._block_us, block_bytes = block_us, 2 * tile[1] * problem.columns
        # A last block is loaded only as far as the keys go.
        loaded = problem.keys / (max(1, -(-problem.keys // tile[1])) * tile[1])
        self._memory_us = block_bytes * loaded / readers / (_MEMORY_SHARE * device.bytes_per_us)

    def waves(self, tiles: int, splits: int, chunk: int, extra_us: float) -> float:
        """Even pieces go in waves. Uneven ones, taken longest first, end together."""
        if not tiles:
            return 0.0
        pieces = tiles * max(1, splits * self._mean / self._longest)
        length = tiles * self._mean / pieces

        def wave(busy: float, blocks: float) -> float:
            block = (self._block_us**_SHARPNESS + (busy * self._memory_us) ** _SHARPNESS) ** (1 / _SHARPNESS)
            return blocks * float(block) + _PIECE_US + extra_us

        full, rest = divmod(pieces, self._sms)
        stepped = full * wave(self._sms, length) + (wave(rest, length) if rest else 0)
        level = pieces / self._sms * wave(self._sms, length)
        return max(self._evenness * stepped + (1 - self._evenness) * level, wave(1, chunk))
