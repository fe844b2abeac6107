"""Estimates how long attention takes, from a model of the GPU, and picks the quickest way to divide it."""

import functools
import math

from ...core.archs import PORTABLE_SKELETON, facts
from ...core.driver import Device
from ...integers import ceil_div
from ...tracing import opaque
from .schedule import Problem, Strategy, Tiling, divide, most_blocks

# These follow from the hardware's rates, and are not fitted to measurements.
_CLOCKS_PER_US = 1700
_PRODUCT_CLOCKS = 1 / 2048  # for one score and one column of Q or V
_SOFTMAX_CLOCKS = 0.07  # for one score; each further warpgroup hides more of it under its products
_BLOCK_CLOCKS = 200
_READING_ROWS = 24
_COPY_US = 0.06  # to issue the loads of one run of keys
_SM_BYTES_PER_US = 40e3  # between one SM and L2
_MEMORY_SHARE = 0.9  # of the peak
_BOUND_SHARE = 0.8  # of the peak, from which it limits a call
_LAUNCH_US, _PIECE_US, _MERGE_US = 2.0, 1.2, 2.0
_MANY = 8  # parts, from which each merges a share if they all run at once
_SHORT_US = 16.0  # the longest piece that blocks take in turn
_SHARPNESS = 5  # of the soft maximum of an SM's time and memory's
_SAMPLES = 32  # of the tiles of one head, whose lengths stand for all of them


@opaque
@functools.lru_cache(maxsize=4096)
def best_strategy(problem: Problem, tiling: Tiling, device: Device, sms: int) -> Strategy:
    tile, places = tiling.tile, device.places(sms, tiling.resident)
    pack = _pack(problem, tile[0]) if problem.may_pack else 1
    tile_queries = tile[0] // pack
    rows = ceil_div(problem.queries, tile_queries)
    samples = min(rows, _SAMPLES)
    firsts = (index * (rows - 1) // max(samples - 1, 1) * tile_queries for index in range(samples))
    blocks = [_blocks(problem, first, tile_queries, tile[1]) for first in firsts]
    block_us = _block_us(problem, tiling, device)
    timer = _Timer(problem, tile, block_us, device, places, blocks, rows * problem.group // pack)
    part_us = 4 * min(tile[0], pack * problem.queries) * problem.columns / 2 / _SM_BYTES_PER_US

    tiles, longest = problem.batches * problem.heads // pack * rows, most_blocks(problem, tile_queries, tile[1])
    uncut = Strategy(_LAUNCH_US + timer.waves(tiles, 1, longest, 0), pack, problem.masked or min(blocks) < max(blocks))
    options = [(uncut.us, tiles, 1, uncut)]
    known_lengths = problem._replace(ragged=False)  # the device divides a ragged batch about as well as we would
    shares = [(0, places * quarters // 4) for quarters in (4, 8, 12, 2, 1)]
    for cut_waves in sorted({0, min(1, tiles // places), tiles // places}) if problem.may_cut else ():
        for parts, pieces in (*shares, (2, 0), (3, 0)):
            strategy = Strategy(0.0, pack, uncut.uneven, cut_waves, parts, pieces)
            whole, splits, chunk = divide(known_lengths, tile, places, strategy)[5:8]
            if splits > 1:
                us = timer.waves(whole, 1, longest, 0) + timer.waves(tiles - whole, splits, chunk, part_us)
                shared = splits >= _MANY and tiles * splits <= places and tiling.skeleton != PORTABLE_SKELETON
                us += _MERGE_US + (1 if shared else splits) * part_us
                options.append((_LAUNCH_US + us, whole, splits, strategy))
    us, _, _, strategy = min(options, key=lambda option: option[:3])
    traffic = problem.batches * problem.heads // problem.group * problem.head_traffic
    in_turn = longest * block_us < _SHORT_US and not strategy.uneven
    return strategy._replace(us=us, in_turn=in_turn, memory_bound=traffic > _BOUND_SHARE * device.bytes_per_us * us)


def _pack(problem: Problem, rows: int) -> int:
    """The divisor of the group that makes the fewest tiles. Among equals, a ragged batch wastes less with more."""
    packs = [pack for pack in range(1, min(problem.group, rows) + 1) if problem.group % pack == 0]
    ordered = packs[::-1] if problem.ragged else packs
    return min(ordered, key=lambda pack: ceil_div(problem.queries, rows // pack) * (problem.group // pack))


def _blocks(problem: Problem, first: int, tile_queries: int, block_keys: int) -> int:
    left, right, top_left = problem.window
    level = first + (0 if top_left else problem.keys - problem.queries)
    begin = max(level - left, 0)
    end = min(level + right + min(tile_queries, problem.queries - first), problem.keys)
    return ceil_div(end, block_keys) - begin // block_keys if begin < end else 0


def _block_us(problem: Problem, tiling: Tiling, device: Device) -> float:
    """For one block of keys."""
    tile, loading = tiling.tile, problem.kv_size * tiling.tile[1] * problem.columns / _SM_BYTES_PER_US
    if tiling.skeleton == PORTABLE_SKELETON:
        # Every warp reads all of K and V from shared memory, which a few more rows would not add to.
        multiplying = (tile[0] + _READING_ROWS) * tile[1] * problem.columns / facts(device.arch).multiplies
        softmax_us = (math.prod(tile) * _SOFTMAX_CLOCKS + _BLOCK_CLOCKS) / _CLOCKS_PER_US / 2
        return tiling.resident * max(multiplying + softmax_us, loading)
    softmax = _SOFTMAX_CLOCKS / min(ceil_div(tile[0], 64), 3)
    clocks = math.prod(tile) * (problem.columns * _PRODUCT_CLOCKS + softmax) + _BLOCK_CLOCKS
    copy_us = _COPY_US if tile[0] >= 64 else _COPY_US / 2  # the decoding kernel looks up its pages together
    return max(clocks / _CLOCKS_PER_US, loading, tile[1] // math.gcd(problem.page, tile[1]) * copy_us)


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
        self._block_us, block_bytes = block_us, problem.kv_size * tile[1] * problem.columns
        # A last block is loaded about as far as the keys go.
        loaded = problem.keys / (max(1, ceil_div(problem.keys, tile[1])) * tile[1])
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
